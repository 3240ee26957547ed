//! `#[derive(Scatter)]`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{DeriveInput, Result};

use super::{impl_header, self_type, send_bound};
use crate::ast::{self, Field};
use crate::valid::{self, Treatment};

pub(crate) fn scatter(input: &DeriveInput) -> Result<TokenStream> {
    let fields = ast::fields(input, "Scatter", valid::scatter_field)?;
    let weight = match valid::scatter_weight(&input.attrs)? {
        Some(path) => quote_spanned! {path.span()=>
            ::core::option::Option::Some(
                ::burn_data_parallel::derive_support::ShardWeight::into_weight(#path(self))
            )
        },
        None => {
            let plain = fields.iter().filter(|field| field.attrs.mode.is_none());
            let members = plain.map(|field| &field.member);
            quote! {
                ::core::option::Option::None
                    #(.or_else(|| ::burn_data_parallel::Scatter::weight(&self.#members)))*
            }
        }
    };

    let bounds = fields.iter().map(|field| field.bound("Scatter"));
    let bounds: Vec<_> = bounds.chain(send_bound(input)).collect();
    let implemented = quote!(::burn_data_parallel::Scatter);
    let header = impl_header(input, &implemented, &self_type(input), &bounds);

    let measures = fields.iter().filter_map(measure);
    let members: Vec<_> = fields.iter().map(|field| &field.member).collect();
    let parts: Vec<_> = (0..fields.len())
        .map(|i| format_ident!("__parts{i}"))
        .collect();
    let wrapped = fields
        .iter()
        .zip(&members)
        .map(|(f, m)| f.wrap(quote!(self.#m)));
    let next = |(field, parts): (&Field<'_, _>, _)| {
        field.unwrap(quote!(::core::iter::Iterator::next(&mut #parts)?))
    };
    let values = fields.iter().zip(&parts).map(next);

    Ok(quote! {
        #header {
            fn measure(
                &self,
                __batch: &mut ::burn_data_parallel::Measure,
            ) -> ::core::result::Result<(), ::burn_data_parallel::Error> {
                #(#measures?;)*
                ::core::result::Result::Ok(())
            }

            fn scatter(
                self,
                __split: &mut ::burn_data_parallel::Split<'_>,
            ) -> ::core::result::Result<::std::vec::Vec<Self>, ::burn_data_parallel::Error> {
                #(let mut #parts = ::core::iter::IntoIterator::into_iter(__split.field(#wrapped)?);)*
                ::core::result::Result::Ok(::core::iter::Iterator::collect(
                    ::core::iter::Iterator::map_while(__split.shards(), |_| {
                        ::core::option::Option::Some(Self { #(#members: #values,)* })
                    }),
                ))
            }

            fn weight(&self) -> ::core::option::Option<::core::primitive::f64> {
                #weight
            }
        }
    })
}

/// Measuring has only a borrow of the field, so it cannot use the wrapper types.
fn measure(field: &Field<'_, Treatment>) -> Option<TokenStream> {
    let (member, name) = (&field.member, field.label());
    let support = quote!(::burn_data_parallel::derive_support);
    Some(match (field.attrs.mode, field.attrs.dim) {
        (Some("clone"), _) => return None,
        (Some("rows"), _) => quote!(#support::measure_rows(__batch, #name, &self.#member)),
        (Some(_), _) => quote!(#support::measure_shared(__batch, #name, &self.#member)),
        (None, Some(dim)) => quote!(#support::measure_along(__batch, #name, #dim, &self.#member)),
        (None, None) => quote!(__batch.field(#name, &self.#member)),
    })
}
