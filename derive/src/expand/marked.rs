//! Turning a field's attribute into the wrapper type with the same meaning, such as `Sum` for `#[gather(sum)]`.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::Ident;
use syn::spanned::Spanned;

use crate::ast::Field;

impl Field<'_> {
    /// Generates the `where` bound that the field's type must meet to derive the trait called `name`.
    pub(super) fn bound(&self, name: &str) -> TokenStream {
        let ty = &self.syntax.ty;
        let span = ty.span();
        let derived = exported(name, span);
        let support = quote_spanned!(span=> ::burn_data_parallel::derive_support);
        match self.options.mode {
            Some("rows") => quote_spanned!(span=> #ty: #support::RowList),
            Some("samples") => quote_spanned!(span=> #ty: #support::RowList<Row: #derived>),
            Some("shared") => quote_spanned!(span=> #ty: #support::Shareable),
            Some("clone") => {
                quote_spanned!(span=> #ty: ::core::clone::Clone + ::core::marker::Send)
            }
            Some(mode @ ("sum" | "mean")) => {
                let marker = exported(mode, span);
                quote_spanned!(span=> #marker<#ty>: #derived)
            }
            _ => quote_spanned!(span=> #ty: #derived),
        }
    }

    /// Generates an expression that puts the field's variable in the wrapper types that its attribute's options stand
    /// for, such as `Sum` for `#[gather(sum)]`.
    pub(super) fn wrap(&self) -> TokenStream {
        let (value, support) = (&self.variable, quote!(::burn_data_parallel::derive_support));
        let mut value = match self.options.mode {
            Some("shared") => quote!(#support::Shareable::mark(#value)),
            Some("clone") => quote!(#support::Cloned(#value)),
            Some(mode) => {
                let marker = exported(mode, Span::call_site());
                match mode {
                    "rows" | "samples" => quote!(#marker(#support::RowList::into_list(#value))),
                    _ => quote!(#marker(#value)),
                }
            }
            None => quote!(#value),
        };
        if let Some(fill) = &self.options.pad {
            value = quote!(#support::Padded(#value, #support::PadValue::into_fill(#fill)));
        }
        match self.options.dim {
            Some(dim) => quote!(::burn_data_parallel::Along::<#dim, _>(#value)),
            None => value,
        }
    }

    /// Generates an expression that takes `value` out of the wrapper types that `wrap` has put it in.
    pub(super) fn unwrap(&self, value: TokenStream) -> TokenStream {
        let support = quote!(::burn_data_parallel::derive_support);
        // Each option of the field's attribute has added one newtype wrapper, which one `.0` takes off.
        let unwrap_each = self.options.words.iter().map(|_| quote!(.0));
        match self.options.mode {
            Some("shared") => quote!(#support::Shareable::unmark(#value)),
            Some("rows" | "samples") => quote!(#support::RowList::from_list(#value.0)),
            _ => quote!(#value #(#unwrap_each)*),
        }
    }
}

/// Generates the path of the main crate's type or trait that is `word` with a capital letter, such as `Sum` for `sum`.
fn exported(word: &str, span: Span) -> TokenStream {
    let name = Ident::new(&(word[..1].to_uppercase() + &word[1..]), span);
    quote_spanned!(span=> ::burn_data_parallel::#name)
}
