//! Turning a field's attribute into the wrapper type with the same meaning, such as `Sum` for `#[gather(sum)]`.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;

use crate::ast::Field;
use crate::valid::Treatment;

impl Field<'_> {
    /// Generates the `where` bound that the field's type must meet to derive the trait called `name`.
    pub(super) fn bound(&self, name: &str) -> TokenStream {
        let ty = &self.syntax.ty;
        let span = ty.span();
        let implemented = syn::Ident::new(name, span);
        match self.attrs.mode {
            Some("rows") => {
                quote_spanned!(span=> #ty: ::burn_data_parallel::derive_support::RowList)
            }
            Some("samples") => {
                quote_spanned!(span=> #ty: ::burn_data_parallel::derive_support::RowList<Row: ::burn_data_parallel::#implemented>)
            }
            Some("shared") => {
                quote_spanned!(span=> #ty: ::burn_data_parallel::derive_support::Shareable)
            }
            Some("clone") => {
                quote_spanned!(span=> #ty: ::core::clone::Clone + ::core::marker::Send)
            }
            Some(mode @ ("sum" | "mean")) => {
                let marker = syn::Ident::new(marker_name(mode), span);
                quote_spanned!(span=> ::burn_data_parallel::#marker<#ty>: ::burn_data_parallel::#implemented)
            }
            _ => quote_spanned!(span=> #ty: ::burn_data_parallel::#implemented),
        }
    }

    /// Generates an expression that puts `value` in the wrapper types that the field's attributes stand for.
    pub(super) fn wrap(&self, value: impl ToTokens) -> TokenStream {
        let support = quote!(::burn_data_parallel::derive_support);
        let mut value = match self.attrs.mode {
            Some(mode @ ("rows" | "samples")) => {
                let marker = quote::format_ident!("{}", marker_name(mode));
                quote!(::burn_data_parallel::#marker(#support::RowList::into_list(#value)))
            }
            Some("shared") => quote!(#support::Shareable::mark(#value)),
            Some("clone") => quote!(#support::Cloned(#value)),
            Some(mode) => {
                let marker = quote::format_ident!("{}", marker_name(mode));
                quote!(::burn_data_parallel::#marker(#value))
            }
            None => quote!(#value),
        };
        if let Some(fill) = &self.attrs.pad {
            value = quote!(#support::Padded(#value, #support::PadValue::into_fill(#fill)));
        }
        match self.attrs.dim {
            Some(dim) => quote!(::burn_data_parallel::Along::<#dim, _>(#value)),
            None => value,
        }
    }

    /// Generates an expression that takes `value` out of the wrapper types that `wrap` put it in.
    pub(super) fn unwrap(&self, value: impl ToTokens) -> TokenStream {
        let Treatment { mode, dim, pad } = &self.attrs;
        if *mode == Some("shared") {
            return quote!(::burn_data_parallel::derive_support::Shareable::unmark(#value));
        }
        let layers = [mode.is_some(), dim.is_some(), pad.is_some()].into_iter();
        let peel = layers.filter(|&is_there| is_there).map(|_| quote!(.0));
        let value = quote!(#value #(#peel)*);
        match *mode {
            Some("rows" | "samples") => {
                quote!(::burn_data_parallel::derive_support::RowList::from_list(#value))
            }
            _ => value,
        }
    }
}

fn marker_name(mode: &str) -> &'static str {
    match mode {
        "rows" => "Rows",
        "samples" => "Samples",
        "apart" => "Apart",
        "sum" => "Sum",
        _ => "Mean",
    }
}
