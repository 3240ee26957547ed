//! `autocast`, which casts a tensor to the float type that a trainer computes in.

use burn::tensor::Tensor;

use crate::engine::runtime::Member;
use crate::util::tensor::cast;

/// Casts `tensor` to the [compute type](crate::TrainerConfig::with_compute_dtype) of the trainer whose replica is
/// running. Anywhere else, returns `tensor` unchanged, so a model that calls this also runs without a trainer.
///
/// A trainer casts the weights, and never your data. Call `autocast` on each float input that is combined with a
/// weight, and leave the others, such as targets and timesteps, as they are.
///
/// ```
/// # use burn::{nn::LinearConfig, optim::SgdConfig, prelude::*, tensor::{DType, FloatDType}};
/// # use burn_data_parallel::{DataParallel, Loss, TrainerConfig};
/// use burn_data_parallel::autocast;
///
/// # let device = Device::flex().autodiff();
/// # let model = DataParallel::new(LinearConfig::new(3, 1).init(&device), vec![Device::flex(); 2])?;
/// let mut trainer = TrainerConfig::new().with_compute_dtype(FloatDType::BF16).init(model, SgdConfig::new().init())?;
/// let batch = (Tensor::<2>::ones([4, 3], &device), Tensor::<2>::full([4, 1], 999.0, &device));
/// trainer.step(1e-3, batch, |net, (x, y)| {
///     let guess = net.forward(autocast(x)).cast(DType::F32);
///     Loss::mean((guess - y).square().mean())
/// })?;
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
pub fn autocast<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    let dtype = Member::current("`autocast`").and_then(|member| member.notes.lock().compute_dtype);
    match dtype.filter(|_| tensor.dtype().is_float()) {
        Some(dtype) => cast(tensor, dtype),
        None => tensor,
    }
}
