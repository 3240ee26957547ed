//! Generating the derives' code.
//!
//! `scatter`, `gather` and `expose` each generate one derive. `marked` turns a field's attribute into the wrapper type
//! with the same meaning, such as `Sum` for `#[gather(sum)]`, so the generated code reuses that type's impl. This file
//! has the `impl` headers that the derives share.

mod expose;
mod gather;
mod marked;
mod scatter;

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::DeriveInput;

pub(crate) use expose::expose;
pub(crate) use gather::gather;
pub(crate) use scatter::scatter;

use crate::ast::Variant;

/// Generates the header `impl Trait for Struct where ...`, with the struct's own generics and the extra `bounds`.
///
/// The traits that a field needs are written as bounds even if nothing is generic. A field that lacks one then gets a
/// single error, at its type, rather than an error for each use.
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

/// Generates the `impl` header for the trait `name`, `Scatter` or `Gather`, with the bound that each field needs.
fn batch_header(input: &DeriveInput, name: &str, variants: &[Variant<'_>]) -> TokenStream {
    let fields = variants.iter().flat_map(|variant| &variant.fields);
    let mut bounds: Vec<_> = fields.map(|field| field.bound(name)).collect();
    // `Scatter` and `Gather` require `Send`. For a generic type, the fields' bounds need not imply that, as with a
    // `PhantomData` field.
    if !input.generics.params.is_empty() {
        bounds.push(quote!(Self: ::core::marker::Send));
    }
    let name = format_ident!("{name}");
    let implemented = quote!(::burn_data_parallel::#name);
    impl_header(input, &implemented, &self_type(input), &bounds)
}
