//! The struct or enum that a derive is on.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote};
use syn::ext::IdentExt;
use syn::{Data, DeriveInput, Error, Fields, Ident, Member, Result};

use crate::attr::{Grammar, Options};

/// A field, with what its attributes say.
pub(crate) struct Field<'a> {
    pub(crate) member: Member,
    pub(crate) syntax: &'a syn::Field,
    pub(crate) options: Options,
    /// The variable that `Variant::pattern` binds the field to, such as `__field0`.
    pub(crate) variable: Ident,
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
    /// Generates the variant with `value(field)` in each field, which can be an expression or a pattern.
    pub(crate) fn with(&self, value: impl Fn(&Field<'_>) -> TokenStream) -> TokenStream {
        let (path, values) = (&self.path, self.fields.iter().map(value));
        let members = self.fields.iter().map(|field| &field.member);
        quote!(#path { #(#members: #values),* })
    }

    /// Generates a pattern that binds each field to its `variable`.
    pub(crate) fn pattern(&self) -> TokenStream {
        self.with(|field| field.variable.to_token_stream())
    }
}

pub(crate) fn unsupported(input: &DeriveInput, derive: &str, kinds: &str) -> Error {
    let message = format!("`{derive}` can be derived for {kinds} only; implement it by hand here");
    Error::new_spanned(&input.ident, message)
}

pub(crate) fn fields<'a>(fields: &'a Fields, grammar: &Grammar) -> Result<Vec<Field<'a>>> {
    let mut all = Vec::new();
    for (syntax, member) in fields.iter().zip(fields.members()) {
        all.push(Field {
            member,
            syntax,
            options: grammar.read(&syntax.attrs)?,
            variable: format_ident!("__field{}", all.len()),
        });
    }
    Ok(all)
}

pub(crate) fn variants<'a>(
    input: &'a DeriveInput,
    derive: &str,
    grammar: &Grammar,
) -> Result<Vec<Variant<'a>>> {
    let variant = |name, path, syntax| {
        let fields = fields(syntax, grammar)?;
        Ok(Variant { name, path, fields })
    };
    let of_enum = |syntax: &'a syn::Variant| {
        grammar.refuse_on("a variant", &syntax.attrs)?;
        let name = &syntax.ident;
        variant(name, quote!(Self::#name), &syntax.fields)
    };
    let kinds = "structs, and enums with variants,";
    match &input.data {
        Data::Struct(data) => Ok(vec![variant(&input.ident, quote!(Self), &data.fields)?]),
        Data::Enum(data) if !data.variants.is_empty() => {
            data.variants.iter().map(of_enum).collect()
        }
        _ => Err(unsupported(input, derive, kinds)),
    }
}
