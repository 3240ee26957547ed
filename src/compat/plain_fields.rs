//! Seeing the fields of a module that no visitor does.
//!
//! burn's visitors see parameters alone. A module's `Debug` text shows the rest: each plain value,
//! and for each plain `Tensor` its kind, but never a tensor's values. A user's module can print
//! anything, so its text cannot be checked. The readers are tried once on burn's own types instead.

use std::collections::HashMap;
use std::fmt::Debug;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::LazyLock;

use burn::module::ParamId;
use burn::nn::BatchNormConfig;
use burn::tensor::{Int, Tensor};

use super::device_kind::host;
use super::unknown_text::unknown_text;

/// The `Debug` text of a sample of burn's types if this file's parsers misread it, and `None` if they work.
static UNKNOWN_SAMPLE: LazyLock<Option<String>> = LazyLock::new(|| {
    let device = host().unwrap_or_default();
    let norm = BatchNormConfig::new(1).with_momentum(0.25).init(&device);
    let ids = Tensor::<1, Int>::zeros([1], &device);
    let text = format!("{:?}", (norm, ids, std::cell::Cell::new(0)));
    (!knows_sample(&text)).then_some(text)
});

fn knows_sample(text: &str) -> bool {
    let found = PlainFields::read(text, &[]);
    let has_momentum = settings_in(text).contains(&"momentum: 0.25".to_owned());
    found.has_cells && found.has_hidden_norm && has_momentum && text.contains(INT_TENSOR)
}

/// Returns the `Debug` text of `module`. Panics if burn no longer prints its types as this file's parsers expect.
fn text_of(module: &impl Debug) -> String {
    if let Some(sample) = &*UNKNOWN_SAMPLE {
        unknown_text("the plain fields of a module", sample);
    }
    format!("{module:?}")
}

const INT_TENSOR: &str = "BridgeTensor { kind: Int }";

/// What a module's `Debug` text shows about its fields that are not parameters, which burn's visitors skip.
#[derive(Debug, Default)]
pub(crate) struct PlainFields {
    pub(crate) has_cells: bool,
    /// Whether a `BatchNorm` is in a field that visitors skip.
    pub(crate) has_hidden_norm: bool,
    /// The momentum of the batch norm that each running statistic belongs to.
    momenta: HashMap<ParamId, f64>,
}

impl PlainFields {
    /// Parses the `Debug` text of `module`. `statistics` are the ids of its batch norms' running statistics, two for
    /// each layer, in the order of a visit.
    pub(crate) fn of(module: &impl Debug, statistics: &[ParamId]) -> Self {
        Self::read(&text_of(module), statistics)
    }

    /// Returns the momentum of the batch norm that owns `statistic`.
    ///
    /// # Panics
    ///
    /// If the module's text does not show the batch norm of `statistic`.
    pub(crate) fn momentum(&self, statistic: ParamId) -> f64 {
        *self.momenta.get(&statistic).expect(
            "the module's `Debug` text does not show the momentum of each BatchNorm; \
             derive `Debug`",
        )
    }

    fn read(text: &str, statistics: &[ParamId]) -> Self {
        let mut rest = text;
        let momentum = |id: &ParamId| {
            rest = rest.split_once(&format!("{id:?}"))?.1;
            let (value, _) = rest.split_once("momentum: ")?.1.split_once([',', ' '])?;
            Some((*id, value.parse().ok()?))
        };
        Self {
            has_cells: !cells_in(text).is_empty(),
            has_hidden_norm: 2 * text.matches("BatchNorm { gamma: ").count() > statistics.len(),
            momenta: statistics.iter().filter_map(momentum).collect(),
        }
    }
}

/// Returns the field name and the printed contents of each `Cell` and `RefCell` in `module`.
pub(crate) fn cells(module: &impl Debug) -> Vec<(String, String)> {
    cells_in(&text_of(module))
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

/// Hashes the module's `Debug` text, to detect a change to a field that is no parameter, even inside a `Cell`.
pub(crate) fn fingerprint(module: &impl Debug) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(format!("{module:?}"))
}

/// Lists each float in `module` with the name of its field, such as `prob: 0.1`, also inside an `Option` or a list.
/// Ints, and floats in a lock or a cell, are left out, because they are usually state and not settings.
pub(crate) fn float_settings(module: &impl Debug) -> Vec<String> {
    settings_in(&text_of(module))
}

fn settings_in(text: &str) -> Vec<String> {
    let (mut field, mut settings) = ("", Vec::new());
    let outside_strings = text.split('"').step_by(2);
    for word in
        outside_strings.flat_map(|text| text.split([' ', ',', '(', ')', '[', ']', '{', '}']))
    {
        let is_float = word.parse::<f64>().is_ok() && word.parse::<i128>().is_err();
        match word.strip_suffix(':') {
            Some(name) => field = name,
            None if is_float && !["data", "value"].contains(&field) => {
                settings.push(format!("{field}: {word}"))
            }
            None => {}
        }
    }
    settings
}

pub(crate) fn has_plain_int_tensor(module: &impl Debug) -> bool {
    text_of(module).contains(INT_TENSOR)
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::module::Param;
    use burn::tensor::Device;

    use super::*;

    #[test]
    fn debug_still_shows_the_kind_of_a_plain_tensor_and_not_its_values() {
        let ids = |end| Tensor::<1, Int>::arange(0..end, &Device::flex());
        assert!(has_plain_int_tensor(&ids(2)) && !has_plain_int_tensor(&ids(2).float()));
        assert!(!has_plain_int_tensor(&Param::initialized(0.into(), ids(2))));
        assert_eq!(fingerprint(&ids(2)), fingerprint(&ids(3)));
    }

    #[test]
    fn the_sample_shows_each_change_to_the_text_that_is_read() {
        let norm = BatchNormConfig::new(1).with_momentum(0.25);
        let ids = Tensor::<1, Int>::zeros([1], &Device::flex());
        let sample = (norm.init(&Device::flex()), ids, std::cell::Cell::new(0));
        let text = format!("{sample:?}");
        assert!(knows_sample(&text));
        for word in ["gamma", "momentum", "BridgeTensor", "Cell"] {
            assert!(!knows_sample(&text.replace(word, "renamed")), "{word}");
        }
    }
}
