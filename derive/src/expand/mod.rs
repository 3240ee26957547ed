//! Writing the code.

mod expose;
mod gather;
mod marked;
mod scatter;

use proc_macro2::TokenStream;
use quote::quote;
use syn::DeriveInput;

pub(crate) use expose::expose;
pub(crate) use gather::gather;
pub(crate) use scatter::scatter;

/// `impl Trait for Struct where ...`, with the struct's own generics and `bounds`.
///
/// A field's needs are bounds even where nothing is generic. A field that does not meet them then
/// gets one error, at its type, and not one for each use.
fn impl_header(
    input: &DeriveInput,
    implemented: &TokenStream,
    target: &TokenStream,
    bounds: &[TokenStream],
) -> TokenStream {
    let (generics, _, where_clause) = input.generics.split_for_impl();
    let own = where_clause.into_iter().flat_map(|w| &w.predicates);
    quote! {
        #[automatically_derived]
        impl #generics #implemented for #target where #(#own,)* #(#bounds,)*
    }
}

/// The struct with its generic arguments.
fn self_type(input: &DeriveInput) -> TokenStream {
    let (name, (_, arguments, _)) = (&input.ident, input.generics.split_for_impl());
    quote!(#name #arguments)
}

/// The bound that `Self` is `Send`, which a marker such as a `PhantomData` need not imply.
fn send_bound(input: &DeriveInput) -> Option<TokenStream> {
    (!input.generics.params.is_empty()).then(|| quote!(Self: ::core::marker::Send))
}
