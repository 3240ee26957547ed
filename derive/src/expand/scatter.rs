//! `#[derive(Scatter)]`.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{DeriveInput, Result};

use super::batch_header;
use crate::ast::{self, Field, Variant};
use crate::attr::{SCATTER_FIELD, SCATTER_STRUCT};

pub(crate) fn scatter(input: &DeriveInput) -> Result<TokenStream> {
    let variants = ast::variants(input, "Scatter", &SCATTER_FIELD)?;
    let patterns: Vec<_> = variants.iter().map(Variant::pattern).collect();
    let weight = match SCATTER_STRUCT.read(&input.attrs)?.weight {
        Some(path) => quote_spanned! {path.span()=>
            ::core::option::Option::Some(
                ::burn_data_parallel::derive_support::ShardWeight::into_weight(#path(self))
            )
        },
        None => {
            let weights = variants.iter().map(first_weight);
            quote!(match self { #(#patterns => #weights,)* })
        }
    };
    let header = batch_header(input, "Scatter", &variants);

    let measures = variants.iter().map(|variant| {
        let measures = variant.fields.iter().map(measure);
        quote!(#(#measures?;)*)
    });
    let splits = variants.iter().map(split_variant);
    Ok(quote! {
        #header {
            fn measure(
                &self,
                __batch: &mut ::burn_data_parallel::Measure,
            ) -> ::core::result::Result<(), ::burn_data_parallel::Error> {
                match self { #(#patterns => { #measures })* }
                ::core::result::Result::Ok(())
            }

            fn scatter(
                self,
                __split: &mut ::burn_data_parallel::Split<'_>,
            ) -> ::core::result::Result<::std::vec::Vec<Self>, ::burn_data_parallel::Error> {
                match self { #(#patterns => { #splits })* }
            }

            fn weight(&self) -> ::core::option::Option<::core::primitive::f64> {
                #weight
            }
        }
    })
}

fn first_weight(variant: &Variant<'_>) -> TokenStream {
    let plain = variant.fields.iter().filter(|f| f.options.mode.is_none());
    let values = plain.map(|field| &field.variable);
    quote! {
        ::core::option::Option::None #(.or_else(|| ::burn_data_parallel::Scatter::weight(#values)))*
    }
}

/// Generates code that splits each field into an iterator with one value per shard, and then builds one struct or
/// variant per shard from those iterators.
fn split_variant(variant: &Variant<'_>) -> TokenStream {
    let variables = variant.fields.iter().map(|field| &field.variable);
    let wrapped = variant.fields.iter().map(Field::wrap);
    let shard = variant.with(|field| {
        let parts = &field.variable;
        field.unwrap(quote!(::core::iter::Iterator::next(&mut #parts)?))
    });
    quote! {
        #(let mut #variables = ::core::iter::IntoIterator::into_iter(__split.field(#wrapped)?);)*
        ::core::result::Result::Ok(::core::iter::Iterator::collect(
            ::core::iter::Iterator::map_while(__split.shards(), |_| ::core::option::Option::Some(#shard)),
        ))
    }
}

/// Generates the call that records one field's row count. An option's wrapper type, such as `Rows` for `rows`, takes
/// the field by value, but `Scatter::measure` only borrows it, so the call does directly what the wrapper would do.
fn measure(field: &Field<'_>) -> TokenStream {
    let (name, value) = (field.label(), &field.variable);
    let support = quote!(::burn_data_parallel::derive_support);
    let measure = quote!(::burn_data_parallel::Scatter::measure);
    let call = match (field.options.mode, field.options.dim) {
        (Some("rows"), _) => quote!(__batch.rows(#support::RowList::as_list(#value).len())),
        (Some("samples"), _) => quote!(__batch.samples(#support::RowList::as_list(#value))),
        (Some("apart"), _) => quote!(__batch.apart(#value)),
        (Some("shared"), _) => {
            quote!(#measure(&#support::Shareable::mark(::core::clone::Clone::clone(#value)), __batch))
        }
        // `Cloned::measure` ignores the wrapped value, so `()` is passed to avoid cloning the field.
        (Some("clone"), _) => quote!(#measure(&#support::Cloned(()), __batch)),
        (_, Some(dim)) => quote!(__batch.along(#dim, |__batch| #measure(#value, __batch))),
        (_, None) => quote!(#measure(#value, __batch)),
    };
    quote!(__batch.within(#name, |__batch| #call))
}
