//! `#[derive(Gather)]`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::{DeriveInput, Result};

use super::{impl_header, self_type, send_bound};
use crate::attr::GATHER_FIELD;
use crate::{ast, valid};

pub(crate) fn gather(input: &DeriveInput) -> Result<TokenStream> {
    GATHER_FIELD.refuse_on_struct(&input.attrs)?;
    let fields = ast::fields(input, "Gather", valid::gather_field)?;

    let bounds = fields.iter().map(|field| field.bound("Gather"));
    let bounds: Vec<_> = bounds.chain(send_bound(input)).collect();
    let implemented = quote!(::burn_data_parallel::Gather);
    let header = impl_header(input, &implemented, &self_type(input), &bounds);

    let members: Vec<_> = fields.iter().map(|field| &field.member).collect();
    let lists: Vec<_> = (0..fields.len())
        .map(|i| format_ident!("__list{i}"))
        .collect();
    let wrapped = fields
        .iter()
        .zip(&members)
        .map(|(f, m)| f.wrap(quote!(__part.#m)));
    let joined = fields.iter().zip(&lists).map(|(field, list)| {
        let name = field.label();
        field.unwrap(quote!(__join.field(#name, #list)?))
    });

    Ok(quote! {
        #header {
            fn gather(
                __parts: ::std::vec::Vec<Self>,
                __join: &mut ::burn_data_parallel::Join<'_>,
            ) -> ::core::result::Result<Self, ::burn_data_parallel::Error> {
                #(let mut #lists = ::std::vec::Vec::new();)*
                for __part in __parts {
                    #(#lists.push(#wrapped);)*
                }
                ::core::result::Result::Ok(Self { #(#members: #joined,)* })
            }
        }
    })
}
