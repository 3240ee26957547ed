//! Wrappers that say how a value relates to the batch.

use derive_more::{Deref, DerefMut, IntoIterator};

/// An input that every replica gets whole: a tensor, a number or a second model.
///
/// A shared model is a constant. Gradients flow through it but not into it, and its running
/// statistics stay as they are. Its copies on the other devices are kept, and only the tensors that
/// have changed are sent again.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # use burn_data_parallel::{DataParallel, Loss, Shared};
/// # let device = Device::flex().autodiff();
/// # let student = DataParallel::new(LinearConfig::new(4, 2).init(&device), vec![Device::flex(); 2])?;
/// # let teacher = LinearConfig::new(4, 2).init(&device).valid();
/// # let x = Tensor::<2>::ones([8, 4], &device);
/// let step = student.par_backward((x, Shared(teacher.clone())), |net, (x, teacher)| {
///     Loss::mean((net.forward(x.clone()) - teacher.forward(x)).square().mean())
/// })?;
/// # assert_eq!(step.grads.len(), 2);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Deref, DerefMut)]
pub struct Shared<T>(pub T);

/// An input or output with one element per row, such as lengths or file names.
///
/// The elements are handed out as they are: a tensor among them does not change device.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deref, DerefMut, IntoIterator)]
#[into_iterator(owned, ref, ref_mut)]
pub struct Rows<T>(pub Vec<T>);

impl<T> FromIterator<T> for Rows<T> {
    fn from_iter<I: IntoIterator<Item = T>>(rows: I) -> Self {
        Self(Vec::from_iter(rows))
    }
}

/// An input or output whose tensors have the batch on dimension `DIM`: `Along::<1, _>(tensor)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deref, DerefMut)]
pub struct Along<const DIM: usize, T>(pub T);

/// An output that is added up over the shards: a float or int tensor, or a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deref, DerefMut)]
pub struct Sum<T>(pub T);

/// An output that is averaged over the shards: a float tensor, an `f32` or an `f64`.
///
/// Each shard counts by its rows, or by the weight that the batch declares with
/// `#[scatter(weight = path)]`. A shard of weight 0 is left out, and if all are the mean is 0.
///
/// ```
/// # use burn::{nn::Relu, prelude::*};
/// # use burn_data_parallel::{DataParallel, Mean};
/// # let model = DataParallel::new(Relu::new(), vec![Device::flex(); 2])?;
/// let hits = Tensor::<1>::from_floats([1.0, 0.0, 0.0, 0.0, 0.0], &Device::flex());
/// let Mean(accuracy) = model.par_run(hits, |_, hits| Mean(hits.mean().into_scalar::<f32>()))?;
/// assert!((accuracy - 0.2).abs() < 1e-6);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Deref, DerefMut)]
pub struct Mean<T>(pub T);
