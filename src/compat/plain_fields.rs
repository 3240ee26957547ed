//! Seeing the fields of a module that no visitor does.
//!
//! burn's visitors see parameters alone. A module's `Debug` text shows the rest: each plain value,
//! and for each plain `Tensor` its kind, but never a tensor's values.

use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};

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
