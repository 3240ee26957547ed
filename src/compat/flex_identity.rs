//! Telling whether two tensors share their memory.
//!
//! An optimizer rebuilds even the parameters that it leaves alone, and burn cannot say whether two tensors share their
//! memory. So finding the changed weights means comparing values. On the CPU back end, where comparing is slowest, the
//! primitive shows its address, and memory that two tensors share is never written.

use crate::util::tensor::AnyTensor;

/// Whether `a` and `b` are known to be the same memory. If not, they may still be equal.
#[cfg(feature = "flex")]
pub(crate) fn share_memory(a: &AnyTensor, b: &AnyTensor) -> bool {
    let primitive = |tensor: &AnyTensor| match tensor {
        AnyTensor::Float(tensor) if tensor.dtype().is_float() => {
            let tensor = tensor.clone();
            tensor.try_into_primitive::<burn::backend::Flex>().ok()
        }
        _ => None,
    };
    (primitive(a).zip(primitive(b)))
        .is_some_and(|(a, b)| std::ptr::eq(a.bytes(), b.bytes()) && a.layout() == b.layout())
}

#[cfg(not(feature = "flex"))]
pub(crate) fn share_memory(_: &AnyTensor, _: &AnyTensor) -> bool {
    false
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::module::Param;
    use burn::optim::{GradientsParams, SgdConfig};
    use burn::tensor::{Device, Tensor};

    use super::*;

    #[test]
    fn an_optimizer_still_rebuilds_the_parameters_that_it_leaves_alone() {
        let before = Param::<Tensor<1>>::from_data([1.0], &Device::flex());
        let mut optimizer = SgdConfig::new().init();
        let after = optimizer.step(0.1, before.clone(), GradientsParams::new());
        assert!(!std::ptr::eq(&*before, &*after));

        let [before, after, other] =
            [before.val(), after.val(), after.val() + 0.0].map(AnyTensor::from);
        assert!(share_memory(&before, &after) && !share_memory(&before, &other));
    }
}
