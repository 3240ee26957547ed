//! Checking that attributes go together, and saying what they mean.

use std::collections::HashSet;

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::ext::IdentExt;
use syn::{Attribute, Error, ExprPath, Ident, Result, Visibility};

use crate::attr::{EXPOSE_FIELD, SCATTER_STRUCT, Word};

/// How a field is split or joined.
#[derive(Default)]
pub(crate) struct Treatment {
    /// The field's option, if it has one of `shared`, `clone`, `rows`, `samples`, `apart`, `sum` and `mean`.
    pub(crate) mode: Option<&'static str>,
    pub(crate) dim: Option<usize>,
    /// The value to pad with.
    pub(crate) pad: Option<TokenStream>,
}

/// Refuses an option that is given twice, and any pair of options that `go_together` does not list.
fn check_pairs(words: &[(Word, Span)], go_together: &[[&str; 2]]) -> Result<()> {
    for (index, (word, span)) in words.iter().enumerate() {
        for (earlier, _) in &words[..index] {
            let (a, b) = (earlier.name(), word.name());
            if a == b {
                return Err(Error::new(*span, format!("`{a}` is given twice; keep one")));
            }
            if !go_together.contains(&[a, b]) && !go_together.contains(&[b, a]) {
                let message = format!("`{b}` cannot be combined with `{a}`; keep one");
                return Err(Error::new(*span, message));
            }
        }
    }
    Ok(())
}

pub(crate) fn treatment(words: &[(Word, Span)]) -> Result<Treatment> {
    check_pairs(words, &[["dim", "pad"]])?;
    let mut treatment = Treatment::default();
    for (word, _) in words {
        match word {
            Word::Dim(dim) => treatment.dim = Some(*dim),
            Word::Pad(fill) => treatment.pad = Some(fill.clone().unwrap_or(quote!(0))),
            word => treatment.mode = Some(word.name()),
        }
    }
    Ok(treatment)
}

/// Returns the function that `#[scatter(weight = path)]` names, which computes a shard's weight in means.
pub(crate) fn scatter_weight(attrs: &[Attribute]) -> Result<Option<ExprPath>> {
    let words = SCATTER_STRUCT.read(attrs)?;
    check_pairs(&words, &[])?;
    Ok(words.into_iter().find_map(|(word, _)| match word {
        Word::Weight(path) => Some(path),
        _ => None,
    }))
}

/// Returns the name under which `field` is exposed and whether it is `nested`, or `None` if it is not exposed.
pub(crate) fn exposure(field: &syn::Field) -> Result<Option<(Ident, bool)>> {
    let words = EXPOSE_FIELD.read(&field.attrs)?;
    let pairs = [
        ["expose", "rename"],
        ["expose", "nested"],
        ["nested", "rename"],
    ];
    check_pairs(&words, &pairs)?;
    let is_nested = words.iter().any(|(word, _)| word.name() == "nested");
    Ok(exposed_name(field, &words)?.map(|name| (name, is_nested)))
}

fn exposed_name(field: &syn::Field, words: &[(Word, Span)]) -> Result<Option<Ident>> {
    for (word, _) in words {
        match word {
            Word::Flag("skip") => return Ok(None),
            Word::Rename(name) => {
                let usage = "the name becomes a method, so write it as one: `\"learning_rate\"`";
                let parsed = name.parse().map_err(|_| Error::new(name.span(), usage));
                return parsed.map(Some);
            }
            _ => {}
        }
    }
    // An unmarked `pub(crate)` field is not exposed, since the generated trait could show it outside its crate.
    if words.is_empty() && !matches!(field.vis, Visibility::Public(_)) {
        return Ok(None);
    }
    let usage = "this field has no name; write `#[expose(rename = \"name\")]` or `#[expose(skip)]`";
    let name = field.ident.clone();
    name.map(Some)
        .ok_or_else(|| Error::new_spanned(field, usage))
}

/// Refuses exposed names whose methods would collide.
pub(crate) fn distinct_methods<'a>(names: impl Iterator<Item = &'a Ident>) -> Result<()> {
    let mut methods = HashSet::new();
    for name in names {
        for method in [name.unraw().to_string(), format!("{}_mut", name.unraw())] {
            if !methods.insert(method.clone()) {
                return Err(Error::new(
                    name.span(),
                    format!(
                        "two exposed fields would make the method `{method}`; give one another \
                         name with `#[expose(rename = \"name\")]`"
                    ),
                ));
            }
        }
    }
    Ok(())
}
