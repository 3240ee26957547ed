//! The struct or enum that a derive is on.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use syn::{Data, DeriveInput, Error, Fields, Ident, Member, Result};

use crate::attr::Grammar;
use crate::valid::{Treatment, treatment};

/// A field, with what its attributes say.
pub(crate) struct Field<'a> {
    pub(crate) member: Member,
    pub(crate) syntax: &'a syn::Field,
    pub(crate) attrs: Treatment,
}

impl Field<'_> {
    /// The field's name or index, as error messages print it.
    pub(crate) fn label(&self) -> String {
        match &self.member {
            Member::Named(name) => name.unraw().to_string(),
            Member::Unnamed(index) => index.index.to_string(),
        }
    }
}

/// A struct, or one variant of an enum.
pub(crate) struct Variant<'a> {
    pub(crate) name: &'a Ident,
    /// The path that constructs or matches the variant: `Self` for a struct, and `Self::Name` for an enum.
    pub(crate) path: TokenStream,
    pub(crate) fields: Vec<Field<'a>>,
}

impl Variant<'_> {
    /// Returns an identifier for each field, made of `stem` and the field's index, such as `__field0`.
    pub(crate) fn numbered(&self, stem: &str) -> Vec<Ident> {
        Vec::from_iter((0..self.fields.len()).map(|at| format_ident!("__{stem}{at}")))
    }

    /// Returns each field with the variable that `pattern` binds it to.
    pub(crate) fn bindings(&self) -> impl Iterator<Item = (&Field<'_>, Ident)> {
        self.fields.iter().zip(self.numbered("field"))
    }

    /// Returns a pattern that binds each field to a variable. `mode` is the binding mode: `ref`, or nothing.
    pub(crate) fn pattern(&self, mode: &TokenStream) -> TokenStream {
        let (path, bindings) = (&self.path, self.numbered("field"));
        let members = self.fields.iter().map(|field| &field.member);
        quote!(#path { #(#members: #mode #bindings),* })
    }
}

pub(crate) fn unsupported(input: &DeriveInput, derive: &str, kinds: &str) -> Error {
    let message = format!("`{derive}` can be derived for {kinds} only; implement it by hand here");
    Error::new_spanned(&input.ident, message)
}

pub(crate) fn variants<'a>(
    input: &'a DeriveInput,
    derive: &str,
    grammar: &Grammar,
) -> Result<Vec<Variant<'a>>> {
    let field = |(syntax, member): (&'a syn::Field, _)| {
        Ok(Field {
            member,
            syntax,
            attrs: treatment(&grammar.read(&syntax.attrs)?)?,
        })
    };
    let variant = |name, path, fields: &'a Fields| {
        let fields = fields.iter().zip(fields.members()).map(field);
        let fields = fields.collect::<Result<_>>()?;
        Ok(Variant { name, path, fields })
    };
    let of_enum = |syntax: &'a syn::Variant| {
        grammar.refuse_on("a variant", &syntax.attrs)?;
        let name = &syntax.ident;
        variant(name, quote!(Self::#name), &syntax.fields)
    };
    match &input.data {
        Data::Struct(data) => Ok(vec![variant(&input.ident, quote!(Self), &data.fields)?]),
        Data::Enum(data) if !data.variants.is_empty() => {
            data.variants.iter().map(of_enum).collect()
        }
        _ => Err(unsupported(
            input,
            derive,
            "structs, and enums with variants,",
        )),
    }
}
