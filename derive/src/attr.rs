//! Parsing the derives' attributes. This module checks their spelling, and `valid` checks that they go together.

use proc_macro2::{Span, TokenStream};
use quote::ToTokens;
use syn::meta::ParseNestedMeta;
use syn::parse::Parse;
use syn::spanned::Spanned;
use syn::{Attribute, Error, Expr, ExprPath, LitInt, LitStr, Meta, Result};

/// One word inside an attribute, such as `dim = 1`.
pub(crate) enum Word {
    /// `#[expose]`, with nothing inside.
    Bare,
    Flag(&'static str),
    Dim(usize),
    /// `pad`, with its value if it has one.
    Pad(Option<TokenStream>),
    Weight(ExprPath),
    Rename(LitStr),
}

impl Word {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Bare => "expose",
            Self::Flag(name) => name,
            Self::Dim(_) => "dim",
            Self::Pad(_) => "pad",
            Self::Weight(_) => "weight",
            Self::Rename(_) => "rename",
        }
    }
}

/// The words that one attribute allows in one place.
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
    pub(crate) fn read(&self, attrs: &[Attribute]) -> Result<Vec<(Word, Span)>> {
        let mut words = Vec::new();
        for attr in attrs.iter().filter(|a| a.path().is_ident(self.attribute)) {
            match &attr.meta {
                Meta::Path(path) if self.attribute == "expose" => {
                    words.push((Word::Bare, path.span()));
                }
                Meta::List(list) if !list.tokens.is_empty() => attr.parse_nested_meta(|meta| {
                    words.push((self.word(&meta)?, meta.path.span()));
                    Ok(())
                })?,
                _ => return Err(Error::new_spanned(attr, self.usage)),
            }
        }
        Ok(words)
    }

    /// Refuses this attribute where it has no meaning.
    pub(crate) fn refuse_on(&self, place: &str, attrs: &[Attribute]) -> Result<()> {
        let name = self.attribute;
        match attrs.iter().find(|attr| attr.path().is_ident(name)) {
            Some(attr) => Err(Error::new_spanned(
                attr,
                format!("`#[{name}]` has no meaning on {place}; move it to a field"),
            )),
            None => Ok(()),
        }
    }

    fn word(&self, meta: &ParseNestedMeta<'_>) -> Result<Word> {
        let Some(&name) = self.words.iter().find(|word| meta.path.is_ident(word)) else {
            return Err(meta.error(format!("unknown option; {}", self.usage)));
        };
        match name {
            "dim" => {
                let usage = "write the dimension as a number from 0, such as `dim = 1`";
                let dim = value::<LitInt>(meta, usage)?;
                let dim = dim
                    .base10_parse()
                    .map_err(|_| Error::new(dim.span(), usage));
                dim.map(Word::Dim)
            }
            "pad" if meta.input.peek(syn::Token![=]) => {
                let fill = value::<Expr>(meta, "give a number or a constant, such as `pad = -1`")?;
                Ok(Word::Pad(Some(fill.into_token_stream())))
            }
            "pad" => Ok(Word::Pad(None)),
            "weight" => value(
                meta,
                "name a function, without quotes: `weight = Self::tokens`",
            )
            .map(Word::Weight),
            "rename" => {
                value(meta, "give the name in quotes: `rename = \"name\"`").map(Word::Rename)
            }
            _ if meta.input.is_empty() || meta.input.peek(syn::Token![,]) => Ok(Word::Flag(name)),
            _ => Err(meta.error(format!("`{name}` takes no value; write it alone"))),
        }
    }
}

fn value<T: Parse>(meta: &ParseNestedMeta<'_>, usage: &str) -> Result<T> {
    let input = meta.value().map_err(|_| meta.error(usage))?;
    input.parse().map_err(|e| Error::new(e.span(), usage))
}
