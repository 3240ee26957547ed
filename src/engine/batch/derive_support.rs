//! Helpers for the code that `#[derive(Scatter)]` and `#[derive(Gather)]` generate. None of them is public API.

use burn::backend::Scalar;
use burn::module::Module;

pub use super::gather::PadValue;
pub use super::scatter::ShardWeight;

use super::{Gather, Join, Measure, Scatter, Shared, Split};
use crate::error::Error;

/// Wraps a batch's field marked `#[scatter(clone)]`, which is not split: every replica gets a clone of it.
#[derive(Debug)]
pub struct Cloned<T>(pub T);

impl<T: Clone + Send> Scatter for Cloned<T> {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        // The field is not per row, so the input cannot be concatenated with others. Clearing the hash of its shapes
        // keeps an inference `Service` from batching it with other requests.
        batch.signature = None;
        Ok(())
    }

    fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        Ok(split.shards().map(|_| Self(self.0.clone())).collect())
    }
}

/// Wraps an output's field marked `#[gather(pad)]`: the replicas' tensors are padded to one shape, then concatenated.
#[derive(Debug)]
pub struct Padded<T>(pub T, pub Scalar);

impl<T: Gather> Gather for Padded<T> {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        let fill = parts[0].1;
        let parts = parts.into_iter().map(|part| part.0).collect();
        let outer = join.pad.replace(fill);
        let joined = T::gather(parts, join);
        join.pad = outer;
        Ok(Self(joined?, fill))
    }
}

/// A list with one element per row of the batch, as a field marked `rows` or `samples` for a derive must be.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be marked `rows` or `samples`",
    note = "make the field a `Vec` with one element per row"
)]
pub trait RowList: Sized {
    /// The type of the list's elements, of which there is one per row of the batch.
    type Row: Send;

    /// Borrows the field as a slice of rows.
    fn as_list(&self) -> &[Self::Row];

    /// Converts the field into a `Vec` of rows.
    fn into_list(self) -> Vec<Self::Row>;

    /// Rebuilds the field from a `Vec` of rows.
    fn from_list(list: Vec<Self::Row>) -> Self;
}

impl<T: Send> RowList for Vec<T> {
    type Row = T;

    fn as_list(&self) -> &[T] {
        self
    }

    fn into_list(self) -> Self {
        self
    }

    fn from_list(list: Self) -> Self {
        list
    }
}

/// A value that every replica can get whole, as a field marked `#[scatter(shared)]` must be.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be marked `shared`, which is for tensors, numbers and modules",
    note = "for a value that has no device, write `#[scatter(clone)]`"
)]
// `Shareable` is not a subtrait of `Module`, or the compiler would print `Module`'s error message and not this trait's.
pub trait Shareable: Clone + Send {
    /// Always `Shared<Self>`. The associated type lets the derived code know that this wrapper implements `Scatter`.
    type Marked: Scatter;

    /// Wraps the value in `Shared`.
    fn mark(self) -> Self::Marked;

    /// Takes the value back out of its `Shared` wrapper.
    fn unmark(marked: Self::Marked) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T: Module + 'static> Shareable for T {
    type Marked = Shared<T>;

    fn mark(self) -> Shared<T> {
        Shared(self)
    }

    fn unmark(marked: Shared<T>) -> Self {
        marked.0
    }
}

/// The error for shards that return different variants of an enum.
pub fn other_variant(join: &Join<'_>, first: &str, shard: usize) -> Error {
    join.error(format!(
        "shard 0 returned `{first}` and shard {shard} another variant; return the same variant from \
         every shard"
    ))
}
