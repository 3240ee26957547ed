//! What a training step knows of how its tensors travel.

use burn::tensor::DType;

use super::across::Across;
use super::late::LateGather;
use super::local::Local;
use super::partial::{Addends, RankedSums};
use super::partition::Part;
use crate::comm::group::Call;
use crate::device::HOME;
use crate::device::report::Content;
use crate::error::Error;
use crate::params::{Entry, Values};
use crate::util::tensor::{AnyTensor, Flat, Tensors, cast};

/// Something of one part, which lies with that part's owner.
#[derive(Clone)]
pub(crate) struct Share<T> {
    pub(crate) part: Part,
    pub(crate) value: T,
}

impl<T> Share<T> {
    pub(crate) fn new(part: &Part, value: T) -> Self {
        Self {
            part: part.clone(),
            value,
        }
    }

    pub(super) fn zip(parts: Vec<&Part>, values: impl IntoIterator<Item = T>) -> Vec<Self> {
        let pairs = parts.into_iter().zip(values);
        pairs.map(|(part, value)| Self::new(part, value)).collect()
    }
}

/// A collective that has begun. Calling it waits for the result. Collectives are waited for in the order in which they began.
pub(crate) type Handle<'a, T> = Box<dyn FnOnce() -> Result<T, Error> + Send + 'a>;

/// The collectives among all owners of a partition. Each method takes and gives the shares of this process alone,
/// in the order of the partition, and every process of a group calls it.
pub(crate) trait Communicator: Send + Sync {
    /// Adds up a bucket of gradients over all replicas, and leaves each part's terms with its owner. They travel as
    /// `dtype`, or else in their entries' types. An entry that no replica has used gives no shares.
    fn reduce_scatter(
        &self,
        bucket: RankedSums,
        dtype: Option<DType>,
    ) -> Result<Handle<'_, Vec<Share<Addends>>>, Error>;

    /// Whether a collective may still be under way while its call makes other exchanges.
    fn is_asynchronous(&self) -> bool {
        false
    }

    /// Puts new weights together for every replica, which computes in `dtype`. The first bucket is needed first.
    fn all_gather(
        &self,
        buckets: Vec<Vec<Share<Flat>>>,
        dtype: Option<DType>,
    ) -> Result<NewWeights, Error>;

    /// Puts whole entries together at the home of every process.
    fn gather(
        &self,
        shares: Vec<Share<Flat>>,
        content: Content,
    ) -> Result<Handle<'_, Vec<Updated>>, Error>;

    /// Gives the owners their parts of `values`, which every process has at home.
    fn scatter(&self, values: Values, content: Content) -> Result<Vec<Share<Flat>>, Error>;
}

impl<'a> Local<'a> {
    /// The communicator among this process and the others of `call`. If it `overlaps`, new weights may arrive during
    /// the next call.
    pub(crate) fn join(
        self,
        call: &'a Call,
        overlaps: bool,
    ) -> Result<Box<dyn Communicator + 'a>, Error> {
        let transport = self.collective.transport;
        #[cfg(feature = "cuda")]
        if let Some(clique) = crate::comm::nccl::connect(call, self.collective.devices, transport)?
        {
            return Ok(Box::new(super::cards::Cards::new(self, call, clique)?));
        }
        Ok(match call.is_alone() {
            true => Box::new(self),
            false => Box::new(Across {
                call,
                transport,
                local: self,
                overlaps,
            }),
        })
    }
}

/// The whole value of an entry.
pub(crate) struct Updated {
    /// The index of the entry.
    pub(crate) index: usize,
    /// The value on each rank, or at home alone.
    pub(crate) copies: Vec<AnyTensor>,
}

impl Updated {
    pub(crate) fn at_home(&self) -> Flat {
        self.copies[HOME].clone().into_flat()
    }
}

/// The result of an all-gather.
#[derive(Default)]
pub(crate) struct NewWeights {
    /// The weights in the compute type. If they are at home alone, the next call takes them to the other devices.
    pub(crate) computed: Vec<Updated>,
    /// If there is a compute type, the weights in their own types too, at home.
    pub(crate) masters: Vec<Updated>,
    /// This takes the place of both if the weights are to arrive during the next call.
    pub(crate) late: Option<LateGather>,
    /// Whether the all-gather has already waited for the devices to write these weights. If not, its caller must
    /// wait, before another thread's stream reads them.
    pub(crate) are_computed: bool,
}

impl NewWeights {
    /// Casts `masters`, which have travelled in their own types, on the devices where they are.
    pub(super) fn from_masters(
        mut masters: Vec<Updated>,
        entries: &[Entry],
        dtype: Option<DType>,
    ) -> Self {
        let cast_all = |master: &Updated| {
            let dtype = entries[master.index].type_under(dtype);
            let copies = master.copies.iter().cloned();
            Updated {
                index: master.index,
                copies: copies
                    .map(|copy| cast(copy.into_flat(), dtype).into())
                    .collect(),
            }
        };
        let computed = masters.iter().map(cast_all).collect();
        masters.retain(|_| dtype.is_some());
        masters
            .iter_mut()
            .for_each(|master| master.copies.truncate(1));
        Self {
            computed,
            masters,
            ..Self::default()
        }
    }
}

impl Tensors for NewWeights {
    /// Those at home.
    fn tensors(&self) -> Vec<AnyTensor> {
        let all = self.computed.iter().chain(&self.masters);
        all.map(|updated| updated.copies[HOME].clone()).collect()
    }
}
