//! `#[derive(Expose)]`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use syn::{DeriveInput, Ident, Member, Result, Type};

use super::{impl_header, self_type};
use crate::attr::EXPOSE_FIELD;
use crate::{ast, valid};

struct Exposed<'a> {
    name: Ident,
    member: Member,
    ty: &'a Type,
}

pub(crate) fn expose(input: &DeriveInput) -> Result<TokenStream> {
    EXPOSE_FIELD.refuse_on("a struct", &input.attrs)?;
    let fields = ast::fields(input, "Expose", valid::exposed_name)?.into_iter();
    let fields = fields.filter_map(|field| {
        Some(Exposed {
            name: field.attrs?,
            member: field.member,
            ty: &field.syntax.ty,
        })
    });
    let fields: Vec<_> = fields.collect();
    valid::distinct_methods(fields.iter().map(|field| &field.name))?;
    let (by_method, by_name) = (by_method(input, &fields), by_name(input, &fields));
    Ok(quote!(#by_method #by_name))
}

/// The `…Fields` trait, for the struct and for the struct in a wrapper.
fn by_method(input: &DeriveInput, fields: &[Exposed<'_>]) -> TokenStream {
    let (vis, generics, model) = (&input.vis, &input.generics, self_type(input));
    let (_, arguments, where_clause) = generics.split_for_impl();
    let name = format_ident!("{}Fields", input.ident);
    let doc = format!(
        "The exposed fields of `{}`, whether or not it is wrapped.",
        input.ident
    );

    let types: Vec<_> = fields.iter().map(|field| field.ty).collect();
    let members: Vec<_> = fields.iter().map(|field| &field.member).collect();
    let getters: Vec<_> = fields.iter().map(|field| &field.name).collect();
    let setters: Vec<_> = getters.iter().map(|n| format_ident!("{}_mut", n)).collect();
    let get_docs = getters
        .iter()
        .map(|n| format!("The field `{}`.", n.unraw()));
    let set_docs = (getters.iter())
        .map(|n| format!("The field `{}`, to change it on every replica.", n.unraw()));

    // In the wrapper the fields are reached through `Deref`, so the bodies are the same.
    let targets = [
        model.clone(),
        quote!(::burn_data_parallel::DataParallel<#model>),
    ];
    let impls = targets.map(|target| {
        let header = impl_header(input, &quote!(#name #arguments), &target, &[]);
        quote! {
            #header {#(
                fn #getters(&self) -> &#types {
                    &self.#members
                }

                fn #setters(&mut self) -> &mut #types {
                    &mut self.#members
                }
            )*}
        }
    });
    quote! {
        #[doc = #doc]
        #[allow(dead_code)]
        #vis trait #name #generics #where_clause {#(
            #[doc = #get_docs]
            fn #getters(&self) -> &#types;

            #[doc = #set_docs]
            fn #setters(&mut self) -> &mut #types;
        )*}

        #(#impls)*
    }
}

fn by_name(input: &DeriveInput, fields: &[Exposed<'_>]) -> TokenStream {
    let support = quote!(::burn_data_parallel::derive_support);
    let implemented = quote!(::burn_data_parallel::Expose);
    let is_generic = !input.generics.params.is_empty();
    let types = fields.iter().map(|field| field.ty).filter(|_| is_generic);
    let bounds: Vec<_> = types.map(|ty| quote!(#ty: 'static)).collect();
    let header = impl_header(input, &implemented, &self_type(input), &bounds);

    let names: Vec<_> = fields.iter().map(|f| f.name.unraw().to_string()).collect();
    let members: Vec<_> = fields.iter().map(|field| &field.member).collect();
    let unknown = quote! {
        ::core::result::Result::Err(#support::unknown_field(__name, #implemented::field_names(self)))
    };
    quote! {
        #header {
            fn field_names(&self) -> &'static [&'static ::core::primitive::str] {
                &[#(#names),*]
            }

            fn field<__T: 'static>(
                &self,
                __name: &::core::primitive::str,
            ) -> ::core::result::Result<&__T, ::burn_data_parallel::Error> {
                match __name {
                    #(#names => #support::read_field(__name, &self.#members),)*
                    _ => #unknown,
                }
            }

            fn set_field<__T: 'static>(
                &mut self,
                __name: &::core::primitive::str,
                __value: __T,
            ) -> ::core::result::Result<(), ::burn_data_parallel::Error> {
                match __name {
                    #(#names => #support::write_field(__name, &mut self.#members, __value),)*
                    _ => #unknown,
                }
            }
        }
    }
}
