//! Re-exports of the derive macros. Their docs are in this crate so that their examples can be tested.

/// Derives `Scatter`, which splits a struct, or the variant of an enum, into shards field by field.
///
/// | Attribute | On | Meaning |
/// |---|---|---|
/// | none | a field | the field is split by its own `Scatter` |
/// | `#[scatter(dim = 1)]` | a field | its tensors have the batch on this dimension |
/// | `#[scatter(rows)]` | a `Vec` | one element per row |
/// | `#[scatter(samples)]` | a `Vec` | one element per row, moved whole, as in `Samples` |
/// | `#[scatter(apart)]` | a field | it has a number of rows of its own, as in `Apart` |
/// | `#[scatter(shared)]` | a tensor, number or module | the whole value is copied to each shard's device |
/// | `#[scatter(clone)]` | any `Clone` field | a clone for each shard, not moved |
/// | `#[scatter(weight = path)]` | the struct or enum | `path(&shard)` is the shard's weight in means, where that is not its row count; it returns a number or a `Tensor<1>` |
///
/// ```
/// use burn::prelude::*;
/// use burn_data_parallel::Scatter;
///
/// #[derive(Scatter)]
/// #[scatter(weight = Self::real_tokens)]
/// struct Batch {
///     tokens: Tensor<2, Int>,
///     #[scatter(rows)]
///     lengths: Vec<usize>,
///     #[scatter(clone)]
///     language: String,
/// }
///
/// impl Batch {
///     fn real_tokens(&self) -> usize {
///         self.lengths.iter().sum()
///     }
/// }
/// ```
///
pub use burn_data_parallel_derive::Scatter;

/// Derives `Gather`, which joins the shards of a struct field by field. For an enum, every shard must have the same
/// variant.
///
/// | Attribute on a field | Meaning |
/// |---|---|
/// | none | the field is joined by its own `Gather` |
/// | `#[gather(dim = 1)]` | its tensors have the batch on this dimension |
/// | `#[gather(pad)]`, `#[gather(pad = -1)]` | its tensors are padded to one shape, with zeros or that value; may go with `dim` |
/// | `#[gather(rows)]` | a `Vec` with one element per row |
/// | `#[gather(samples)]` | a `Vec` with one element per row, each moved whole to the home device |
/// | `#[gather(sum)]` | a tensor or number, added up |
/// | `#[gather(mean)]` | a float tensor or number, averaged by the shards' weights |
///
/// ```
/// use burn::prelude::*;
/// use burn_data_parallel::Gather;
///
/// #[derive(Gather)]
/// struct Output {
///     #[gather(mean)]
///     loss: Tensor<1>,
///     #[gather(pad)]
///     tokens: Tensor<2, Int>,
///     #[gather(sum)]
///     hits: usize,
/// }
/// ```
///
pub use burn_data_parallel_derive::Gather;

/// Gives access to a model's fields, whether or not the model is wrapped.
///
/// On a struct `Net` the derive implements `Expose`, and makes a trait `NetFields` with `field()` and `field_mut()` for
/// each exposed field, for both `Net` and `DataParallel<Net>`. Fields that are plain `pub` are exposed, and other
/// fields only when marked.
///
/// | Attribute on a field | Meaning |
/// |---|---|
/// | `#[expose]` | expose it, although it is not `pub` |
/// | `#[expose(nested)]` | expose it, and its own exposed fields as `field.inner` |
/// | `#[expose(skip)]` | do not expose it |
/// | `#[expose(rename = "name")]` | expose it under this name; a tuple's field needs one |
///
/// The type of a nested field must implement `Expose`. It can be a struct of your own; burn's `Dropout`,
/// `GaussianNoise`, `LeakyRelu`, `Elu` or `MultiHeadAttention`, one of burn's norms with weights, or a transformer or
/// its layers; or a `Vec`, an array or an `Option` of any of these.
///
/// ```
/// use burn::prelude::*;
/// use burn_data_parallel::{DataParallel, Expose};
///
/// #[derive(Module, Debug, Expose)]
/// struct Net {
///     pub gain: f32,
///     #[expose(rename = "patience")]
///     epochs_without_gain: usize,
/// }
///
/// fn cool_down(net: &mut impl NetFields) {
///     *net.gain_mut() /= 2.0;
/// }
///
/// let mut net = Net { gain: 1.0, epochs_without_gain: 3 };
/// cool_down(&mut net);
/// let mut model = DataParallel::new(net, [Device::flex()]).unwrap();
/// cool_down(&mut model);
/// assert_eq!((model.gain(), model.patience()), (&0.25, &3));
/// ```
///
pub use burn_data_parallel_derive::Expose;

/// The items that the derives' generated code calls. They are not public API.
pub mod derive_support {
    pub use crate::engine::batch::derive_support::*;
    pub use crate::named::expose::support::*;
}
