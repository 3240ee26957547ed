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
/// The elements are distributed unchanged: a tensor among them does not change device. For tensors, use [`Samples`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Deref, DerefMut, IntoIterator)]
#[into_iterator(owned, ref, ref_mut)]
pub struct Rows<T>(pub Vec<T>);

impl<T> FromIterator<T> for Rows<T> {
    fn from_iter<I: IntoIterator<Item = T>>(rows: I) -> Self {
        Self(Vec::from_iter(rows))
    }
}

/// An input or output with one element per row, each of which is moved whole: images of different
/// sizes, or the boxes found in each.
///
/// An element is a tensor, or anything else that is [`Scatter`](trait@crate::Scatter) or
/// [`Gather`](trait@crate::Gather). It is not split, so its tensors need not agree in their sizes.
///
/// ```
/// # use burn::{nn::Relu, prelude::*};
/// # use burn_data_parallel::{DataParallel, Samples};
/// # let model = DataParallel::new(Relu::new(), vec![Device::flex(); 2])?;
/// let image = |side| Tensor::<3>::ones([3, side, side], &Device::flex());
/// let images = Samples(vec![image(4), image(9), image(2)]);
/// let maps: Samples<_> = model.par_run(images, |net, images| {
///     images.into_iter().map(|image| net.forward(image)).collect()
/// })?;
/// assert_eq!(maps[1].dims(), [3, 9, 9]);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Deref, DerefMut, IntoIterator)]
#[into_iterator(owned, ref, ref_mut)]
pub struct Samples<T>(pub Vec<T>);

impl<T> FromIterator<T> for Samples<T> {
    fn from_iter<I: IntoIterator<Item = T>>(samples: I) -> Self {
        Self(Vec::from_iter(samples))
    }
}

/// A part of an input that has its own row count, such as the unlabelled rows of a batch.
///
/// The part is split in the same proportions as the rest of the batch. Every shard gets at least one of its rows, even
/// if replicas then sit idle or a micro-batch grows. A loss that is a mean over these rows must state their number:
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # use burn_data_parallel::{Apart, DataParallel, Loss};
/// # let device = Device::flex().autodiff();
/// # let model = DataParallel::new(LinearConfig::new(3, 1).init(&device), vec![Device::flex(); 2])?;
/// let (labelled, unlabelled) = (Tensor::<2>::ones([4, 3], &device), Tensor::<2>::ones([13, 3], &device));
/// model.par_backward((labelled, Apart(unlabelled)), |net, (x, Apart(extra))| {
///     let rows = extra.dims()[0];
///     Loss::mean(net.forward(x).mean()) + Loss::mean_over(net.forward(extra).mean(), rows)
/// })?;
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Deref, DerefMut)]
pub struct Apart<T>(pub T);

/// An input or output whose tensors have the batch on dimension `DIM`: `Along::<1, _>(tensor)`.
///
/// As an output, `Along::<0, _>` also allows each shard to return a tensor of one element for concatenation. That is
/// otherwise refused, as a scalar that lacks its [`Sum`] or [`Mean`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Deref, DerefMut)]
pub struct Along<const DIM: usize, T>(pub T);

/// An output that is added up over the shards: a float or int tensor, or a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deref, DerefMut)]
pub struct Sum<T>(pub T);

/// An output that is averaged over the shards: a float tensor, an `f32` or an `f64`.
///
/// Each shard is weighted by its row count, or by the weight that the batch declares with `#[scatter(weight = path)]`.
/// A shard of weight 0 is left out. If every shard has weight 0, the mean is 0.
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
