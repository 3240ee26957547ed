//! An output that stays on its replica.

use burn::tensor::StreamId;

use super::{Gather, Join, Measure, Piece, Scatter, Split};
use crate::engine::runtime::ReplicaId;
use crate::error::Error;

/// An output of any type that stays on its replica, such as a decoder's key-value cache.
///
/// Create a `Kept` in a closure and return it. The caller gets a handle on every replica's value, and nothing is moved.
/// Pass the handle in a later input with the same number of rows, and each replica gets its own value back, along with
/// the same rows. Dropping the handle frees the values.
///
/// ```
/// # use burn::{nn::Relu, prelude::*};
/// use burn_data_parallel::{DataParallel, Kept};
///
/// let model = DataParallel::new(Relu::new(), vec![Device::flex(); 2])?;
/// let x = Tensor::<2>::ones([5, 3], &Device::flex());
/// let state = model.par_run(x.clone(), |net, x| Kept::new(net.forward(x)))?;
/// let y = model.par_run((x, state), |_, (x, state)| x + state.into_inner())?;
/// assert_eq!(y.sum().into_scalar::<f32>(), 30.0);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
///
/// A handle works with the `DataParallel` that made it and with its clones, from any thread, until their devices
/// change. A call consumes the handle even if it fails, so pass a clone if you may want to try again.
#[derive(Clone, Debug)]
pub struct Kept<T> {
    /// Inside the user's closure, only that replica's value. In the handle that the caller gets, one value per shard.
    values: Vec<T>,
    origin: Option<KeptOrigin>,
}

#[derive(Clone, Debug)]
struct KeptOrigin {
    shards: Vec<KeptShard>,
    /// The stream (one thread's queue of device work) in which the values were computed. Their next use must wait for
    /// it.
    stream: StreamId,
}

/// The replica that holds one value of a `Kept`, and the number of rows from which that value was computed.
pub(crate) type KeptShard = (ReplicaId, usize);

/// Returns the replica and the row count of the planned shard `piece`, or `None` if it is assigned to no replica.
fn kept_shard(piece: &Piece) -> Option<KeptShard> {
    Some((piece.replica.clone()?, piece.rows))
}

impl<T> Kept<T> {
    /// Wraps `value`, which a replica's closure is about to return, so that it stays on that replica and is not
    /// gathered.
    pub fn new(value: T) -> Self {
        Self {
            values: vec![value],
            origin: None,
        }
    }

    /// Returns this replica's value. Call it inside a closure.
    ///
    /// # Panics
    ///
    /// If `self` is the handle that a call has returned, which stands for the values of all replicas.
    #[track_caller]
    pub fn into_inner(mut self) -> T {
        assert!(
            self.origin.is_none(),
            "this `Kept` stands for values that are on the replicas; pass it in the input of a call, \
             and open it inside the closure"
        );
        self.values.remove(0)
    }
}

impl<T: Send> Gather for Kept<T> {
    fn gather(mut parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        if join.is_listing() {
            return Ok(parts.remove(0));
        }
        if parts.iter().any(|part| part.origin.is_some()) {
            return Err(join.error(
                "this `Kept` is the result of another call; pass it in the input, not by capture",
            ));
        }
        let shards: Option<_> = join.shards().iter().map(kept_shard).collect();
        let Some(shards) = shards.filter(|_| !join.is_whole) else {
            return Err(join.error(
                "a `Kept` stands for a whole shard in a call of `DataParallel`; it cannot be inside \
                 `Samples` or go through `gather`, so keep a `Vec` with a value for each row",
            ));
        };
        let stream = StreamId::current();
        Ok(Self {
            values: parts.into_iter().map(Self::into_inner).collect(),
            origin: Some(KeptOrigin { shards, stream }),
        })
    }
}

const NOT_FROM_A_CALL: &str = "this `Kept` was made outside a closure, so it is on no replica; pass \
    an `Option<Kept<_>>` that is `None` at first, and make the value inside the closure";

impl<T: Send> Scatter for Kept<T> {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        match &self.origin {
            Some(origin) => batch.keep_to(&origin.shards),
            None => Err(batch.error(NOT_FROM_A_CALL)),
        }
    }

    fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        let refuse = |reason| Error::scatter("input", reason);
        let KeptOrigin { shards, stream } = self.origin.ok_or_else(|| refuse(NOT_FROM_A_CALL))?;
        let planned = split.pieces.iter().map(kept_shard);
        if !planned.eq(shards.into_iter().map(Some)) {
            return Err(refuse(
                "a `Kept` can only go back to the replicas that made it, which `par_verify`, \
                 `scatter` and `Samples` do not do; make it inside the closure instead",
            ));
        }
        split.transport.follow(stream, split.endpoints())?;
        Ok(self.values.into_iter().map(Self::new).collect())
    }
}
