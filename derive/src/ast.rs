//! The struct that a derive is on.

use syn::ext::IdentExt;
use syn::{Data, DeriveInput, Error, Member, Result};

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

pub(crate) fn fields<'a, A>(
    input: &'a DeriveInput,
    derive: &str,
    read_attrs: impl Fn(&syn::Field) -> Result<A>,
) -> Result<Vec<Field<'a, A>>> {
    let Data::Struct(data) = &input.data else {
        return Err(Error::new_spanned(
            &input.ident,
            format!("`{derive}` can be derived for structs only; implement it by hand here"),
        ));
    };
    let field = |(syntax, member)| {
        Ok(Field {
            member,
            syntax,
            attrs: read_attrs(syntax)?,
        })
    };
    let fields = data.fields.iter().zip(data.fields.members());
    fields.map(field).collect()
}
