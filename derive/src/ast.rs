//! The struct or enum that a derive is on.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use syn::{Data, DeriveInput, Error, Fields, Ident, Member, Result};

use crate::attr::Grammar;

/// A field, with what its attributes say.
pub(crate) struct Field<'a, A> {
    pub(crate) member: Member,
    pub(crate) syntax: &'a syn::Field,
    pub(crate) attrs: A,
}

impl<A> Field<'_, A> {
    /// The field's name or index, as error messages print it.
    pub(crate) fn label(&self) -> String {
        match &self.member {
            Member::Named(name) => name.unraw().to_string(),
            Member::Unnamed(index) => index.index.to_string(),
        }
    }
}

/// A struct, or one variant of an enum.
pub(crate) struct Variant<'a, A> {
    pub(crate) name: &'a Ident,
    /// `Self`, or `Self::Name`.
    pub(crate) path: TokenStream,
    pub(crate) fields: Vec<Field<'a, A>>,
}

impl<A> Variant<'_, A> {
    /// The names that `pattern` gives the fields.
    pub(crate) fn bindings(&self) -> Vec<Ident> {
        (0..self.fields.len())
            .map(|at| format_ident!("__field{at}"))
            .collect()
    }

    /// Binds each field, with `mode` before its name.
    pub(crate) fn pattern(&self, mode: &TokenStream) -> TokenStream {
        let (path, bindings) = (&self.path, self.bindings());
        let members = self.fields.iter().map(|field| &field.member);
        quote!(#path { #(#members: #mode #bindings),* })
    }
}

fn read_fields<'a, A>(
    fields: &'a Fields,
    read_attrs: &impl Fn(&syn::Field) -> Result<A>,
) -> Result<Vec<Field<'a, A>>> {
    let field = |(syntax, member)| {
        Ok(Field {
            member,
            syntax,
            attrs: read_attrs(syntax)?,
        })
    };
    fields.iter().zip(fields.members()).map(field).collect()
}

fn unsupported(input: &DeriveInput, derive: &str, kinds: &str) -> Error {
    let message = format!("`{derive}` can be derived for {kinds} only; implement it by hand here");
    Error::new_spanned(&input.ident, message)
}

pub(crate) fn fields<'a, A>(
    input: &'a DeriveInput,
    derive: &str,
    read_attrs: impl Fn(&syn::Field) -> Result<A>,
) -> Result<Vec<Field<'a, A>>> {
    match &input.data {
        Data::Struct(data) => read_fields(&data.fields, &read_attrs),
        _ => Err(unsupported(input, derive, "structs")),
    }
}

pub(crate) fn variants<'a, A>(
    input: &'a DeriveInput,
    (derive, grammar): (&str, &Grammar),
    read_attrs: impl Fn(&syn::Field) -> Result<A>,
) -> Result<Vec<Variant<'a, A>>> {
    let variant = |name, path, fields| {
        let fields = read_fields(fields, &read_attrs)?;
        Ok(Variant { name, path, fields })
    };
    match &input.data {
        Data::Struct(data) => Ok(vec![variant(&input.ident, quote!(Self), &data.fields)?]),
        Data::Enum(data) if !data.variants.is_empty() => (data.variants.iter())
            .map(
                |syn::Variant {
                     attrs,
                     ident,
                     fields,
                     ..
                 }| {
                    grammar.refuse_on("a variant", attrs)?;
                    variant(ident, quote!(Self::#ident), fields)
                },
            )
            .collect(),
        _ => Err(unsupported(
            input,
            derive,
            "structs, and enums with variants,",
        )),
    }
}
