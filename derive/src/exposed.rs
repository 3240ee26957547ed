//! Which fields `#[derive(Expose)]` exposes, and under which names.

use std::collections::HashSet;

use syn::ext::IdentExt;
use syn::{Data, DeriveInput, Error, Ident, Result, Visibility};

use crate::ast::{self, Field};
use crate::attr::EXPOSE_FIELD;

/// Returns each exposed field of the struct `input`, with the name under which it is exposed.
pub(crate) fn fields(input: &DeriveInput) -> Result<Vec<(Ident, Field<'_>)>> {
    EXPOSE_FIELD.refuse_on("a struct", &input.attrs)?;
    let Data::Struct(data) = &input.data else {
        return Err(ast::unsupported(input, "Expose", "structs"));
    };
    let (mut exposed, mut methods) = (Vec::new(), HashSet::new());
    let fields = ast::fields(&data.fields, &EXPOSE_FIELD)?;
    for field in fields.into_iter().filter(is_exposed) {
        let name = exposed_name(&field)?;
        for method in [name.unraw().to_string(), format!("{}_mut", name.unraw())] {
            if !methods.insert(method.clone()) {
                let message = format!(
                    "two exposed fields would make the method `{method}`; give one another name \
                     with `#[expose(rename = \"name\")]`"
                );
                return Err(Error::new(name.span(), message));
            }
        }
        exposed.push((name, field));
    }
    Ok(exposed)
}

fn is_exposed(field: &Field<'_>) -> bool {
    match field.options.words[..] {
        // An unmarked `pub(crate)` field is not exposed, since the generated trait could show it outside its crate.
        [] => matches!(field.syntax.vis, Visibility::Public(_)),
        _ => field.options.mode != Some("skip"),
    }
}

fn exposed_name(field: &Field<'_>) -> Result<Ident> {
    if let Some(name) = &field.options.rename {
        let usage = "the name becomes a method, so write it as one: `\"learning_rate\"`";
        return name.parse().map_err(|_| Error::new(name.span(), usage));
    }
    let usage = "this field has no name; write `#[expose(rename = \"name\")]` or `#[expose(skip)]`";
    let name = field.syntax.ident.clone();
    name.ok_or_else(|| Error::new_spanned(field.syntax, usage))
}
