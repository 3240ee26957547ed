//! Letting go of a record's bytes once its optimizer has stepped.
//!
//! The tensors that burn loads are views of the record's bytes. The first step would change them in place, and so keep
//! those bytes beside a copy. If a tensor has a second handle, the step allocates a new tensor instead, and the
//! record's bytes are freed with that handle.

use burn::optim::{ModuleOptimizer, OptimizerRecord};

/// Loads `record` into `optimizer`, and returns a clone of the optimizer. Drop the clone after the next step, which
/// frees the record's bytes.
#[must_use]
pub(crate) fn load_for_step(
    optimizer: &mut ModuleOptimizer,
    record: OptimizerRecord,
) -> ModuleOptimizer {
    *optimizer = optimizer.clone().load_record(record);
    optimizer.clone()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use burn::module::ParamId;
    use burn::optim::AdamConfig;
    use burn::tensor::{AllocationProperty, Bytes, Device, Tensor};

    use super::*;
    use crate::compat::{ParamName, step_parameter};

    /// Whether an optimizer holds its record's bytes after a step.
    fn holds_bytes(has_second_handle: bool) -> bool {
        let (id, mut optimizer) = (ParamId::new(), AdamConfig::new().init());
        let step = |optimizer: &mut ModuleOptimizer| {
            let (name, ones) = (ParamName { id, path: "w" }, || {
                Tensor::ones([1024], &Device::flex())
            });
            step_parameter(optimizer, 0.1, name, &[1024].into(), ones(), ones())
        };
        step(&mut optimizer);
        let saved = Arc::<[u8]>::from(&optimizer.to_record().into_bytes().unwrap()[..]);
        let bytes = bytes::Bytes::from_owner(saved.clone());
        let bytes = Bytes::from_shared(bytes, AllocationProperty::Native);

        let second = load_for_step(&mut optimizer, OptimizerRecord::from_bytes(bytes).unwrap());
        let second = has_second_handle.then_some(second);
        step(&mut optimizer);
        drop(second);
        Arc::strong_count(&saved) > 1
    }

    #[test]
    fn burn_still_keeps_the_bytes_unless_there_is_a_second_handle() {
        assert_eq!([false, true].map(holds_bytes), [true, false]);
    }
}
