//! Seeing the fields of a module that no visitor does.
//!
//! burn's visitors see parameters alone. A module's `Debug` text shows the rest: each plain value,
//! and for each plain `Tensor` its kind, but never a tensor's values.

use std::collections::HashMap;
use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};

use burn::module::ParamId;

/// What a module's text shows.
#[derive(Debug, Default)]
pub(crate) struct PlainFields {
    pub(crate) has_cells: bool,
    /// Whether a `BatchNorm` is in a field that visitors skip.
    pub(crate) has_hidden_norm: bool,
    /// That of the layer of each running statistic that was asked for.
    pub(crate) momenta: HashMap<ParamId, f64>,
}

impl PlainFields {
    /// `statistics` are those that a visitor finds in batch norms, two in each, in order.
    pub(crate) fn of(module: &impl Debug, statistics: &[ParamId]) -> Self {
        let text = format!("{module:?}");
        let mut rest = text.as_str();
        let momentum = |id: &ParamId| {
            rest = rest.split_once(&format!("{id:?}"))?.1;
            let (value, _) = rest.split_once("momentum: ")?.1.split_once([',', ' '])?;
            Some((*id, value.parse().ok()?))
        };
        Self {
            has_cells: !cells_in(&text).is_empty(),
            has_hidden_norm: 2 * text.matches("BatchNorm { gamma: ").count() > statistics.len(),
            momenta: statistics.iter().filter_map(momentum).collect(),
        }
    }
}

/// The field and the contents of each `Cell` and `RefCell`.
pub(crate) fn cells(module: &impl Debug) -> Vec<(String, String)> {
    cells_in(&format!("{module:?}"))
}

fn cells_in(text: &str) -> Vec<(String, String)> {
    let is_in_word = |c: char| c.is_alphanumeric() || c == '_';
    let cell = |(at, _)| {
        let (before, mut depth) = (text[..at].trim_end_matches("Ref"), 0);
        let is_last = |c: char| {
            depth += i32::from(c == '{') - i32::from(c == '}');
            c == '}' && depth == 0
        };
        let contents = text[at..]
            .split(is_last)
            .next()
            .filter(|_| !before.ends_with(is_in_word))?;
        let field = before
            .rsplit_once(": ")
            .and_then(|(before, _)| before.rsplit(|c| !is_in_word(c)).next());
        Some((field.unwrap_or("0").to_owned(), contents.to_owned()))
    };
    text.match_indices("Cell { value: ")
        .filter_map(cell)
        .collect()
}

/// A number that changes with a plain field, also one that is written through a shared reference.
pub(crate) fn fingerprint(module: &impl Debug) -> u64 {
    let mut hasher = DefaultHasher::new();
    format!("{module:?}").hash(&mut hasher);
    hasher.finish()
}

/// Each float field with its value, such as `prob: 0.1`. Those in a lock or a cell are state and not settings, as
/// most ints are, and are left out.
pub(crate) fn float_settings(module: &impl Debug) -> Vec<String> {
    let text = format!("{module:?}");
    let fields = text
        .split([',', '{', '}'])
        .filter_map(|field| field.trim().split_once(": "));
    let is_setting = |(name, value): &(&str, &str)| {
        let is_name = name.chars().all(|c| c.is_alphanumeric() || c == '_')
            && !["data", "value"].contains(name);
        is_name && value.parse::<f64>().is_ok() && value.parse::<i128>().is_err()
    };
    Vec::from_iter(
        fields
            .filter(is_setting)
            .map(|(name, value)| format!("{name}: {value}")),
    )
}

pub(crate) fn has_plain_int_tensor(module: &impl Debug) -> bool {
    format!("{module:?}").contains("BridgeTensor { kind: Int }")
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::module::Param;
    use burn::tensor::{Device, Int, Tensor};

    use super::*;

    #[test]
    fn debug_still_shows_the_kind_of_a_plain_tensor_and_not_its_values() {
        let ids = |end| Tensor::<1, Int>::arange(0..end, &Device::flex());
        assert!(has_plain_int_tensor(&ids(2)) && !has_plain_int_tensor(&ids(2).float()));
        assert!(!has_plain_int_tensor(&Param::initialized(0.into(), ids(2))));
        assert_eq!(fingerprint(&ids(2)), fingerprint(&ids(3)));
    }
}
