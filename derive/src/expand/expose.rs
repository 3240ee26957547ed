//! `#[derive(Expose)]`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{DeriveInput, Ident, Result};

use super::{impl_header, self_type};
use crate::ast::Field;
use crate::exposed;

pub(crate) fn expose(input: &DeriveInput) -> Result<TokenStream> {
    let fields = exposed::fields(input)?;
    let (by_method, by_name) = (by_method(input, &fields), by_name(input, &fields));
    Ok(quote!(#by_method #by_name))
}

/// Generates the `…Fields` trait of accessors, and its impls for the struct and for `DataParallel` of the struct.
fn by_method(input: &DeriveInput, fields: &[(Ident, Field<'_>)]) -> TokenStream {
    let (vis, generics, model) = (&input.vis, &input.generics, self_type(input));
    let (_, arguments, where_clause) = generics.split_for_impl();
    let name = format_ident!("{}Fields", input.ident);
    let module = &input.ident;
    let doc = format!("The exposed fields of `{module}`, whether or not it is wrapped.");

    let (mut declarations, mut methods) = (TokenStream::new(), TokenStream::new());
    for (getter, field) in fields {
        let (member, ty, label) = (&field.member, &field.syntax.ty, getter.unraw());
        let setter = format_ident!("{}_mut", getter);
        let get_doc = format!("The field `{label}`.");
        let set_doc = format!("The field `{label}`, to change it on every replica.");
        declarations.extend(quote! {
            #[doc = #get_doc]
            fn #getter(&self) -> &#ty;

            #[doc = #set_doc]
            fn #setter(&mut self) -> &mut #ty;
        });
        methods.extend(quote! {
            fn #getter(&self) -> &#ty {
                &self.#member
            }

            fn #setter(&mut self) -> &mut #ty {
                &mut self.#member
            }
        });
    }

    // `DataParallel` reaches the fields through `Deref`, so both impls have the same methods.
    let wrapper = quote!(::burn_data_parallel::DataParallel<#model>);
    let header = |target| impl_header(input, &quote!(#name #arguments), target, &[]);
    let headers = [&model, &wrapper].map(header);
    quote! {
        #[doc = #doc]
        #[allow(dead_code)]
        #vis trait #name #generics #where_clause { #declarations }

        #(#headers { #methods })*
    }
}

/// Generates the impl of `Expose`, which reads and sets fields by name. A path such as `field.inner` is passed on to
/// the nested field.
fn by_name(input: &DeriveInput, fields: &[(Ident, Field<'_>)]) -> TokenStream {
    let support = quote!(::burn_data_parallel::derive_support);
    let implemented = quote!(::burn_data_parallel::Expose);
    let (mut names, mut members) = (Vec::new(), Vec::new());
    let (mut nested_names, mut nested) = (Vec::new(), Vec::new());
    let (mut bounds, mut descriptions) = (Vec::new(), Vec::new());
    for (name, field) in fields {
        let (name, member, ty) = (name.unraw().to_string(), &field.member, &field.syntax.ty);
        if !input.generics.params.is_empty() {
            bounds.push(quote!(#ty: 'static));
        }
        if field.options.mode == Some("nested") {
            bounds.push(quote_spanned!(ty.span()=> #ty: ::burn_data_parallel::Expose));
            descriptions.push(quote!(#support::describe_nested(#name, &self.#member)));
            nested_names.push(name.clone());
            nested.push(member);
        } else {
            let text = quote!((&&&#support::Text::of(&self.#member)).show(&self.#member));
            descriptions.push(quote!([#support::describe(#name, &self.#member, #text)]));
        }
        names.push(name);
        members.push(member);
    }
    let header = impl_header(input, &implemented, &self_type(input), &bounds);
    let unknown = quote!(::core::result::Result::Err(#support::unknown_field(__name, self)));
    quote! {
        #header {
            fn field_names(&self) -> &'static [&'static ::core::primitive::str] {
                &[#(#names),*]
            }

            fn field<__T: 'static>(
                &self,
                __name: &::core::primitive::str,
            ) -> ::core::result::Result<&__T, ::burn_data_parallel::Error> {
                #(if let ::core::option::Option::Some(__rest) = #support::inside(__name, #nested_names) {
                    let __found = #implemented::field(&self.#nested, __rest);
                    return #support::from_inside(#nested_names, __found);
                })*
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
                #(if let ::core::option::Option::Some(__rest) = #support::inside(__name, #nested_names) {
                    let __found = #implemented::set_field(&mut self.#nested, __rest, __value);
                    return #support::from_inside(#nested_names, __found);
                })*
                match __name {
                    #(#names => #support::write_field(__name, &mut self.#members, __value),)*
                    _ => #unknown,
                }
            }

            fn parse_field(
                &mut self,
                __name: &::core::primitive::str,
                __text: &::core::primitive::str,
            ) -> ::core::result::Result<(), ::burn_data_parallel::Error> {
                use #support::{NotParsed as _, Parsed as _, ParsedOption as _, ParsedWithReason as _};
                #(if let ::core::option::Option::Some(__rest) = #support::inside(__name, #nested_names) {
                    let __found = #implemented::parse_field(&mut self.#nested, __rest, __text);
                    return #support::from_inside(#nested_names, __found);
                })*
                match __name {
                    #(#names => {
                        let __parser = (&&&&#support::Text::of(&self.#members)).parser();
                        #support::parse(__name, __text, __parser).map(|__value| self.#members = __value)
                    })*
                    _ => #unknown,
                }
            }

            fn describe_fields(&self) -> ::std::vec::Vec<::burn_data_parallel::FieldInfo> {
                use #support::{NotShown as _, Shown as _, ShownOption as _};
                let __all = ::core::iter::empty();
                #(let __all = ::core::iter::Iterator::chain(__all, #descriptions);)*
                ::core::iter::Iterator::collect(__all)
            }
        }
    }
}
