//! `#[derive(Expose)]`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Ident, Member, Result, Type};

use super::{impl_header, self_type};
use crate::attr::EXPOSE_FIELD;
use crate::{ast, valid};

struct Exposed<'a> {
    name: Ident,
    member: Member,
    ty: &'a Type,
    is_nested: bool,
}

pub(crate) fn expose(input: &DeriveInput) -> Result<TokenStream> {
    EXPOSE_FIELD.refuse_on("a struct", &input.attrs)?;
    let Data::Struct(data) = &input.data else {
        return Err(ast::unsupported(input, "Expose", "structs"));
    };
    let mut fields = Vec::new();
    for (field, member) in data.fields.iter().zip(data.fields.members()) {
        fields.extend(valid::exposure(field)?.map(|(name, is_nested)| Exposed {
            name,
            member,
            ty: &field.ty,
            is_nested,
        }));
    }
    valid::distinct_methods(fields.iter().map(|field| &field.name))?;
    let (by_method, by_name) = (by_method(input, &fields), by_name(input, &fields));
    Ok(quote!(#by_method #by_name))
}

/// Generates the `…Fields` trait of accessors, and its impls for the struct and for `DataParallel` of the struct.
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

    // `DataParallel` reaches the fields through `Deref`, so both impls have the same method bodies.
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
    let mut bounds: Vec<_> = types.map(|ty| quote!(#ty: 'static)).collect();
    let nested = || fields.iter().filter(|field| field.is_nested);
    bounds.extend(
        nested().map(
            |Exposed { ty, .. }| quote_spanned!(ty.span()=> #ty: ::burn_data_parallel::Expose),
        ),
    );
    let header = impl_header(input, &implemented, &self_type(input), &bounds);

    let text = |field: &Exposed<'_>| field.name.unraw().to_string();
    let names: Vec<_> = fields.iter().map(text).collect();
    let members: Vec<_> = fields.iter().map(|field| &field.member).collect();
    // `descend` generates the code that forwards a path such as `field.inner` to `method` of the nested field.
    let descend = |method: TokenStream, borrow: TokenStream, arguments: TokenStream| {
        let each = nested().map(|field| {
            let (name, member) = (text(field), &field.member);
            quote! {
                if let ::core::option::Option::Some(__rest) = #support::inside(__name, #name) {
                    let __found = #implemented::#method(#borrow self.#member, __rest, #arguments);
                    return #support::from_inside(#name, __found);
                }
            }
        });
        quote!(#(#each)*)
    };
    let read = descend(quote!(field), quote!(&), quote!());
    let write = descend(quote!(set_field), quote!(&mut), quote!(__value));
    let parse = descend(quote!(parse_field), quote!(&mut), quote!(__text));
    let descriptions = fields.iter().map(|field| {
        let (name, member) = (text(field), &field.member);
        match field.is_nested {
            true => quote!(#support::describe_nested(#name, &self.#member)),
            false => quote! {
                [#support::describe(#name, &self.#member, (&&&#support::Text::of(&self.#member)).show(&self.#member))]
            },
        }
    });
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
                #read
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
                #write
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
                #parse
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
