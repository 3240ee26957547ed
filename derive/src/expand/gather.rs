//! `#[derive(Gather)]`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::{DeriveInput, Result};

use super::batch_header;
use crate::ast::{self, Field, Variant};
use crate::attr::GATHER_FIELD;

pub(crate) fn gather(input: &DeriveInput) -> Result<TokenStream> {
    GATHER_FIELD.refuse_on("a struct", &input.attrs)?;
    let variants = ast::variants(input, "Gather", &GATHER_FIELD)?;
    let header = batch_header(input, "Gather", &variants);

    let arms = variants.iter().map(join_variant);
    Ok(quote! {
        #header {
            fn gather(
                __parts: ::std::vec::Vec<Self>,
                __join: &mut ::burn_data_parallel::Join<'_>,
            ) -> ::core::result::Result<Self, ::burn_data_parallel::Error> {
                match __parts[0] { #(#arms)* }
            }
        }
    })
}

fn join_variant(variant: &Variant<'_>) -> TokenStream {
    let (path, name, pattern) = (&variant.path, variant.name.to_string(), variant.pattern());
    let list = |field: &Field<'_>| format_ident!("{}_parts", field.variable);
    let lists: Vec<_> = variant.fields.iter().map(list).collect();
    let wrapped = variant.fields.iter().map(Field::wrap);
    let joined = variant.with(|field| {
        let (name, list) = (field.label(), list(field));
        field.unwrap(quote!(__join.field(#name, #list)?))
    });
    quote! {
        #path { .. } => {
            #(let mut #lists = ::std::vec::Vec::new();)*
            for (__shard, __part) in ::core::iter::Iterator::zip(0.., __parts) {
                #[allow(unreachable_patterns)]
                match __part {
                    #pattern => { #(#lists.push(#wrapped);)* }
                    _ => return ::core::result::Result::Err(
                        ::burn_data_parallel::derive_support::other_variant(__join, #name, __shard)
                    ),
                }
            }
            ::core::result::Result::Ok(#joined)
        }
    }
}
