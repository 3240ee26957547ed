//! `#[derive(Scatter)]`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{DeriveInput, Ident, Result};

use super::batch_header;
use crate::ast::{self, Field, Variant};
use crate::attr::SCATTER_FIELD;
use crate::valid;

pub(crate) fn scatter(input: &DeriveInput) -> Result<TokenStream> {
    let variants = ast::variants(input, "Scatter", &SCATTER_FIELD)?;
    let borrowed: Vec<_> = variants.iter().map(|v| v.pattern(&quote!(ref))).collect();
    let weight = match valid::scatter_weight(&input.attrs)? {
        Some(path) => quote_spanned! {path.span()=>
            ::core::option::Option::Some(
                ::burn_data_parallel::derive_support::ShardWeight::into_weight(#path(self))
            )
        },
        None => {
            let weights = variants.iter().map(first_weight);
            quote!(match *self { #(#borrowed => #weights,)* })
        }
    };
    let header = batch_header(input, "Scatter", &variants);

    let measures = variants.iter().map(|variant| {
        let measures = variant.bindings().map(measure);
        quote!(#(#measures?;)*)
    });
    let splits = variants.iter().map(split_variant);
    Ok(quote! {
        #header {
            fn measure(
                &self,
                __batch: &mut ::burn_data_parallel::Measure,
            ) -> ::core::result::Result<(), ::burn_data_parallel::Error> {
                match *self { #(#borrowed => { #measures })* }
                ::core::result::Result::Ok(())
            }

            fn scatter(
                self,
                __split: &mut ::burn_data_parallel::Split<'_>,
            ) -> ::core::result::Result<::std::vec::Vec<Self>, ::burn_data_parallel::Error> {
                match self { #(#splits)* }
            }

            fn weight(&self) -> ::core::option::Option<::core::primitive::f64> {
                #weight
            }
        }
    })
}

fn first_weight(variant: &Variant<'_>) -> TokenStream {
    let fields = variant.bindings();
    let plain = fields.filter(|(field, _)| field.attrs.mode.is_none());
    let values = plain.map(|(_, value)| value);
    quote! {
        ::core::option::Option::None #(.or_else(|| ::burn_data_parallel::Scatter::weight(#values)))*
    }
}

fn split_variant(variant: &Variant<'_>) -> TokenStream {
    let (path, fields, pattern) = (&variant.path, &variant.fields, variant.pattern(&quote!()));
    let members = fields.iter().map(|field| &field.member);
    let parts = variant.numbered("parts");
    let wrapped = variant.bindings().map(|(field, value)| field.wrap(value));
    let next = |(field, parts): (&Field<'_>, _)| {
        field.unwrap(quote!(::core::iter::Iterator::next(&mut #parts)?))
    };
    let values = fields.iter().zip(&parts).map(next);
    quote! {
        #pattern => {
            #(let mut #parts = ::core::iter::IntoIterator::into_iter(__split.field(#wrapped)?);)*
            ::core::result::Result::Ok(::core::iter::Iterator::collect(
                ::core::iter::Iterator::map_while(__split.shards(), |_| {
                    ::core::option::Option::Some(#path { #(#members: #values,)* })
                }),
            ))
        }
    }
}

/// Generates the call that measures one field's rows. `Scatter::measure` only borrows the field, so it calls a helper
/// function rather than use the wrapper types, which take the field by value.
fn measure((field, value): (&Field<'_>, Ident)) -> TokenStream {
    let (name, support) = (field.label(), quote!(::burn_data_parallel::derive_support));
    match (field.attrs.mode, field.attrs.dim) {
        (Some(mode), _) => {
            let measure = format_ident!("measure_{mode}");
            quote!(#support::#measure(__batch, #name, #value))
        }
        (None, Some(dim)) => quote!(#support::measure_along(__batch, #name, #dim, #value)),
        (None, None) => quote!(__batch.field(#name, #value)),
    }
}
