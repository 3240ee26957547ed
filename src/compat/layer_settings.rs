//! Settings of burn's layers that no visitor sees, read from their `Debug` text.

use std::fmt::Debug;

use burn::nn::{LayerNorm, LayerNormConfig};

/// `LayerNorm` keeps this private.
pub(crate) fn layer_norm_epsilon(norm: &LayerNorm) -> Option<f64> {
    let text = format!("{norm:?}");
    let (_, value) = text.rsplit_once("epsilon: ")?;
    value.trim_end_matches([' ', '}']).parse().ok()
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
    let setting = |layer: &str| Some(layer.split_once("norm_first: ")?.1.starts_with("true"));
    layers.filter_map(setting).collect()
}

/// For each `Gru` in `module`, in order, whether it lacks `reset_after`.
pub(crate) fn resets_come_first(module: &impl Debug) -> Vec<bool> {
    let text = format!("{module:?}");
    let setting = |layer: &str| Some(layer.split_once("reset_after: ")?.1.starts_with("false"));
    text.split("Gru { update_gate: ")
        .skip(1)
        .filter_map(setting)
        .collect()
}
#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::nn::transformer::{TransformerDecoderConfig, TransformerEncoderConfig};
    use burn::tensor::Device;

    use super::*;

    #[test]
    fn debug_still_shows_these_settings() {
        let device = Device::flex();
        let mut norm = LayerNormConfig::new(2).init(&device);
        set_layer_norm_epsilon(&mut norm, 1e-7);
        assert_eq!(layer_norm_epsilon(&norm), Some(1e-7));

        let encoder = TransformerEncoderConfig::new(2, 2, 1, 2).with_norm_first(true);
        let decoder = TransformerDecoderConfig::new(2, 2, 1, 1);
        let both = (encoder.init(&device), decoder.init(&device));
        assert_eq!(norms_come_first(&both), [true, true, false]);
    }
}
