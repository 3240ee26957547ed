//! Parsing the derives' attributes, and checking that their options go together.

use proc_macro2::Span;
use syn::meta::ParseNestedMeta;
use syn::parse::Parse;
use syn::spanned::Spanned;
use syn::{Attribute, Error, Expr, ExprPath, LitInt, LitStr, Meta, Result, Token, parse_quote};

/// What the attributes on one field or struct say.
#[derive(Default)]
pub(crate) struct Options {
    /// The name of each option that is given. `#[expose]` with nothing inside counts as the option `expose`.
    pub(crate) words: Vec<&'static str>,
    /// The option that takes no value, such as `rows`, `sum` or `skip`. No two of those go together.
    pub(crate) mode: Option<&'static str>,
    pub(crate) dim: Option<usize>,
    /// The value from `#[gather(pad = value)]`, with which the replicas' tensors are padded to one shape.
    pub(crate) pad: Option<Expr>,
    /// The function from `#[scatter(weight = path)]`, which gives a shard's weight when the shards' results are
    /// averaged.
    pub(crate) weight: Option<ExprPath>,
    pub(crate) rename: Option<LitStr>,
}

/// The only pairs of options that can be combined.
const GO_TOGETHER: [[&str; 2]; 4] = [
    ["dim", "pad"],
    ["expose", "rename"],
    ["expose", "nested"],
    ["nested", "rename"],
];

impl Options {
    /// Notes the option `word`, unless it is given twice or cannot be combined with an earlier one.
    fn add(&mut self, word: &'static str, span: Span) -> Result<()> {
        for &earlier in &self.words {
            if earlier == word {
                let message = format!("`{word}` is given twice; keep one");
                return Err(Error::new(span, message));
            }
            if !GO_TOGETHER.contains(&[earlier, word]) && !GO_TOGETHER.contains(&[word, earlier]) {
                let message = format!("`{word}` cannot be combined with `{earlier}`; keep one");
                return Err(Error::new(span, message));
            }
        }
        self.words.push(word);
        Ok(())
    }
}

/// The options that an attribute such as `#[scatter(...)]` allows on a field or on a struct, and its usage message.
pub(crate) struct Grammar {
    attribute: &'static str,
    words: &'static [&'static str],
    usage: &'static str,
}

pub(crate) const SCATTER_FIELD: Grammar = Grammar {
    attribute: "scatter",
    words: &["shared", "clone", "rows", "samples", "apart", "dim"],
    usage: "on a field, write `#[scatter(shared)]`, `#[scatter(clone)]`, `#[scatter(rows)]`, \
            `#[scatter(samples)]`, `#[scatter(apart)]` or `#[scatter(dim = 1)]`; `weight` goes on \
            the struct",
};

pub(crate) const SCATTER_STRUCT: Grammar = Grammar {
    attribute: "scatter",
    words: &["weight"],
    usage: "on a struct, write `#[scatter(weight = path::to::function)]`; the other options go on \
            its fields",
};

pub(crate) const GATHER_FIELD: Grammar = Grammar {
    attribute: "gather",
    words: &["sum", "mean", "rows", "samples", "pad", "dim"],
    usage: "write `#[gather(sum)]`, `#[gather(mean)]`, `#[gather(rows)]`, `#[gather(samples)]`, \
            `#[gather(pad)]`, `#[gather(pad = 1)]` or `#[gather(dim = 1)]`",
};

pub(crate) const EXPOSE_FIELD: Grammar = Grammar {
    attribute: "expose",
    words: &["skip", "rename", "nested"],
    usage: "write `#[expose]`, `#[expose(nested)]`, `#[expose(skip)]` or `#[expose(rename = \"name\")]`",
};

impl Grammar {
    pub(crate) fn read(&self, attrs: &[Attribute]) -> Result<Options> {
        let mut options = Options::default();
        for attr in attrs.iter().filter(|a| a.path().is_ident(self.attribute)) {
            match &attr.meta {
                Meta::Path(path) if path.is_ident("expose") => options.add("expose", path.span()),
                Meta::List(list) if !list.tokens.is_empty() => {
                    attr.parse_nested_meta(|meta| self.read_option(&meta, &mut options))
                }
                _ => Err(Error::new_spanned(attr, self.usage)),
            }?;
        }
        Ok(options)
    }

    /// Fails if `attrs` has this attribute, which has no meaning on `place`, such as "a variant".
    pub(crate) fn refuse_on(&self, place: &str, attrs: &[Attribute]) -> Result<()> {
        let name = self.attribute;
        if let Some(attr) = attrs.iter().find(|attr| attr.path().is_ident(name)) {
            let message = format!("`#[{name}]` has no meaning on {place}; move it to a field");
            return Err(Error::new_spanned(attr, message));
        }
        Ok(())
    }

    /// Parses one option, such as `dim = 1`, into `options`.
    fn read_option(&self, meta: &ParseNestedMeta<'_>, options: &mut Options) -> Result<()> {
        let Some(&word) = self.words.iter().find(|word| meta.path.is_ident(word)) else {
            return Err(meta.error(format!("unknown option; {}", self.usage)));
        };
        match word {
            "dim" => {
                let usage = "write the dimension as a number from 0, such as `dim = 1`";
                let dim: LitInt = value(meta, usage)?;
                let not_an_index = |_| Error::new(dim.span(), usage);
                options.dim = Some(dim.base10_parse().map_err(not_an_index)?);
            }
            "pad" if meta.input.peek(Token![=]) => {
                let usage = "give a number or a constant, such as `pad = -1`";
                options.pad = Some(value(meta, usage)?);
            }
            "pad" => options.pad = Some(parse_quote!(0)),
            "weight" => {
                let usage = "name a function, without quotes: `weight = Self::tokens`";
                options.weight = Some(value(meta, usage)?);
            }
            "rename" => {
                let usage = "give the name in quotes: `rename = \"name\"`";
                options.rename = Some(value(meta, usage)?);
            }
            _ if meta.input.is_empty() || meta.input.peek(Token![,]) => options.mode = Some(word),
            _ => return Err(meta.error(format!("`{word}` takes no value; write it alone"))),
        }
        options.add(word, meta.path.span())
    }
}

fn value<T: Parse>(meta: &ParseNestedMeta<'_>, usage: &str) -> Result<T> {
    let input = meta.value().map_err(|_| meta.error(usage))?;
    input.parse().map_err(|e| Error::new(e.span(), usage))
}
