//! Settings of burn's layers that no visitor sees, read from their `Debug` text.

use std::fmt::Debug;
use std::str::FromStr;

use burn::nn::{LayerNorm, LayerNormConfig};

use super::unknown_text::unknown_text;

/// Reads the epsilon of `norm` from its `Debug` text, since the field is private.
pub(crate) fn layer_norm_epsilon(norm: &LayerNorm) -> f64 {
    setting(&format!("{norm:?}"), "epsilon")
}

/// Parses the first field called `name` in `text`, the `Debug` text of a layer. Panics if there is no such field.
fn setting<T: FromStr>(text: &str, name: &str) -> T {
    let value = text.split_once(&format!(" {name}: "));
    let value = value.and_then(|(_, rest)| rest.split([',', ' ']).next()?.parse().ok());
    value.unwrap_or_else(|| unknown_text(&format!("a layer's `{name}`"), text))
}

pub(crate) fn set_layer_norm_epsilon(norm: &mut LayerNorm, epsilon: f64) {
    let config = LayerNormConfig::new(norm.gamma.dims()[0]).with_epsilon(epsilon);
    let old = std::mem::replace(norm, config.init(&norm.gamma.device()));
    (norm.gamma, norm.beta) = (old.gamma, old.beta);
}

/// The `norm_first` of each transformer layer in `module`, in order.
///
/// With `norm_first`, burn uses a layer's norms in another order than PyTorch: the last comes first.
pub(crate) fn norms_come_first(module: &impl Debug) -> Vec<bool> {
    let text = format!("{module:?}");
    let is_layer = |rest: &&str| {
        rest.starts_with("EncoderLayer { mha: ") || rest.starts_with("DecoderLayer { cross_attn: ")
    };
    let layers = text.split("Transformer").skip(1).filter(is_layer);
    layers.map(|layer| setting(layer, "norm_first")).collect()
}

/// For each `Gru` in `module`, in order, whether its `reset_after` is false.
pub(crate) fn resets_come_first(module: &impl Debug) -> Vec<bool> {
    let text = format!("{module:?}");
    let layers = text.split("Gru { update_gate: ").skip(1);
    Vec::from_iter(layers.map(|layer| !setting::<bool>(layer, "reset_after")))
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::nn::gru::GruConfig;
    use burn::nn::transformer::{TransformerDecoderConfig, TransformerEncoderConfig};
    use burn::tensor::Device;

    use super::*;
    use crate::compat::unknown_text::assert_stops;

    #[test]
    fn debug_still_shows_these_settings() {
        let device = Device::flex();
        let mut norm = LayerNormConfig::new(2).init(&device);
        set_layer_norm_epsilon(&mut norm, 1e-7);
        assert_eq!(layer_norm_epsilon(&norm), 1e-7);

        let encoder = TransformerEncoderConfig::new(2, 2, 1, 2).with_norm_first(true);
        let decoder = TransformerDecoderConfig::new(2, 2, 1, 1);
        let both = (encoder.init(&device), decoder.init(&device));
        assert_eq!(norms_come_first(&both), [true, true, false]);

        let gru = |after| GruConfig::new(2, 2, true).with_reset_after(after);
        let both = (gru(true).init(&device), gru(false).init(&device));
        assert_eq!(resets_come_first(&both), [false, true]);
        assert_stops(|| setting::<bool>(&format!("{norm:?}"), "epsilon"));
        assert_stops(|| setting::<f64>(&format!("{norm:?}"), "renamed"));
    }
}
