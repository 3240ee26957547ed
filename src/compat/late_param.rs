//! A parameter whose value is still on its way.
//!
//! burn's lazy parameters compute their value when it is first read, so a reader waits for the new value and can never
//! see an older one. But a new lazy parameter cannot take over the old one's mappers for saving and loading, which only
//! the `Debug` text shows. So a parameter with mappers waits for its value at once.
//!
//! Freezing a clone of a lazy parameter freezes the original too. So users receive the module only once its values have
//! arrived. The exception is the closure of a parallel call, after which the crate checks for frozen parameters.

use std::sync::{Arc, LazyLock};

use burn::module::Param;
use burn::tensor::{Device, Tensor};

use super::unknown_text::unknown_text;
use crate::util::tensor::{Flat, with_context};

/// An untracked tensor, such as a new weight, that may still be arriving from other processes. Its first reader blocks
/// until it is there.
#[derive(Clone)]
pub(crate) struct Late(Arc<LazyLock<Flat, Box<dyn FnOnce() -> Flat + Send>>>);

impl Late {
    pub(crate) fn new(wait: impl FnOnce() -> Flat + Send + 'static) -> Self {
        Self(Arc::new(LazyLock::new(Box::new(wait))))
    }

    pub(crate) fn wait(&self) -> Flat {
        Flat::clone(&self.0)
    }

    /// Returns the trainable `param` with this tensor, which may still be arriving, as its lazy value. If `param`
    /// transforms its value on saving or loading, this waits for the tensor now, since a lazy parameter would lose
    /// those mappers.
    pub(crate) fn replace<const D: usize>(self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (device, shape) = (param.lazy_device(), param.lazy_shape());
        let dims = shape.dims::<D>();
        let value = move |device: &Device, is_tracked| {
            with_context(self.wait().reshape(dims), device).set_require_grad(is_tracked)
        };
        match has_mappers(&param) {
            false => Param::uninitialized(param.id, value, device, true, shape),
            true => param.map(|_| value(&device, true)),
        }
    }
}

/// Whether `param` has a mapper that transforms its value when it is saved or loaded.
pub(crate) fn has_mappers<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    let text = format!("{param:?}");
    let has_any = text.contains("load: true") || text.contains("save: true");
    if !has_any && !text.contains("load: false, save: false") {
        unknown_text("whether a parameter has mappers", &text)
    }
    has_any
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use super::*;

    #[test]
    fn only_a_parameter_with_mappers_waits_at_once_and_it_keeps_them() {
        let late = Late::new(|| Flat::from_floats([3.0], &Device::flex()));
        let plain = Param::<Flat>::from_data([1.0], &Device::flex().autodiff());
        let mapped = late
            .clone()
            .replace(plain.clone().save_mapper(|value| value * 2.0));
        assert_eq!(mapped.transform_for_save().val().into_scalar::<f32>(), 6.0);
        let lazy = late.replace(plain);
        assert!(!lazy.is_initialized());
        assert!(lazy.is_require_grad() && lazy.val().into_scalar::<f32>() == 3.0);
    }
}
