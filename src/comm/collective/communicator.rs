//! The `Communicator` trait, through which a training step moves its gradients and weights.

use burn::tensor::DType;
use serde::{Deserialize, Serialize};

use super::across::Across;
use super::late::LateGather;
use super::local::Local;
use super::partial::{Addends, DeviceSums};
use super::partition::Part;
use crate::comm::group::Call;
use crate::device::HOME;
use crate::device::report::Content;
use crate::error::Error;
use crate::params::Entry;
use crate::util::tensor::{AnyTensor, Flat, Tensors, cast};

/// A value, such as a gradient or a weight, for one part of an entry. The value is on the device of the part's owner.
#[derive(Clone, Serialize, Deserialize)]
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

/// A collective that has started. Calling the handle waits for the result. Handles must be called in the order in which
/// their collectives started.
pub(crate) type Handle<'a, T> = Box<dyn FnOnce() -> Result<T, Error> + Send + 'a>;

/// The collectives among all owners of a partition. Each method takes and returns only this process's shares, in the
/// order of the partition. Every process of a group must call the method.
pub(crate) trait Communicator: Send + Sync {
    /// Adds up a bucket of gradients over all replicas, and leaves each part's terms with the part's owner. The
    /// gradients travel as `dtype`, or else in their entries' types. An entry that no replica has used yields no
    /// shares.
    fn reduce_scatter(
        &self,
        bucket: DeviceSums,
        dtype: Option<DType>,
    ) -> Result<Handle<'_, Vec<Share<Addends>>>, Error>;

    /// Whether a collective may stay unfinished while its call makes other exchanges. If not, wait for its handle at
    /// once.
    fn is_asynchronous(&self) -> bool {
        false
    }

    /// Assembles the owners' new weights into whole entries for the replicas, which compute in `dtype`. `buckets` is in
    /// the order in which the next forward pass needs the weights.
    fn all_gather(
        &self,
        buckets: Vec<Vec<Share<Flat>>>,
        dtype: Option<DType>,
    ) -> Result<NewWeights, Error>;

    /// Assembles the owners' `shares` into whole entries on the home device of every process.
    fn gather(
        &self,
        shares: Vec<Share<Flat>>,
        content: Content,
    ) -> Result<Handle<'_, Vec<Updated>>, Error>;
}

impl<'a> Local<'a> {
    /// Returns the communicator among this process and the other processes of `call`. With `overlaps`, new weights may
    /// arrive during the next call.
    pub(crate) fn join(
        self,
        call: &'a Call,
        overlaps: bool,
    ) -> Result<Box<dyn Communicator + 'a>, Error> {
        let transport = self.collective.transport;
        #[cfg(feature = "cuda")]
        if let Some(comm) = crate::comm::nccl::connect(call, self.collective.devices, transport)? {
            return Ok(Box::new(super::cards::Cards::new(self, call, comm)?));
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

/// The whole value of an entry, assembled from its owners' parts.
pub(crate) struct Updated {
    /// The index of the entry.
    pub(crate) index: usize,
    /// The entry's value on each device, by device index, or only on the home device.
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
    /// The weights in the compute type. If they are only on the home device, the next call copies them to the other
    /// devices.
    pub(crate) computed: Vec<Updated>,
    /// The weights in their own types, on the home device. The list is empty unless the replicas have a compute type.
    pub(crate) masters: Vec<Updated>,
    /// The all-gather still to be started, if the weights are to arrive during the next call. `computed` and `masters`
    /// are then empty.
    pub(crate) late: Option<LateGather>,
    /// Whether the all-gather has already waited for the devices to write these weights. If not, its caller must
    /// wait, before another thread's stream reads them.
    pub(crate) are_computed: bool,
}

impl NewWeights {
    /// Makes the compute weights from `masters`, which have travelled in their own types, by casting each copy to
    /// `dtype` on its device.
    pub(super) fn from_masters(
        mut masters: Vec<Updated>,
        entries: &[Entry],
        dtype: Option<DType>,
    ) -> Self {
        let mut computed = Vec::new();
        for Updated { index, copies } in &mut masters {
            let dtype = entries[*index].type_under(dtype);
            let narrow = |copy: &AnyTensor| cast(copy.clone().into_flat(), dtype).into();
            computed.push(Updated {
                index: *index,
                copies: copies.iter().map(narrow).collect(),
            });
            copies.truncate(1);
        }
        masters.retain(|_| dtype.is_some());
        Self {
            computed,
            masters,
            ..Self::default()
        }
    }
}

impl Tensors for NewWeights {
    /// Returns the home device's copy of each compute weight and each master weight.
    fn tensors(&self) -> Vec<AnyTensor> {
        let all = self.computed.iter().chain(&self.masters);
        all.map(|updated| updated.copies[HOME].clone()).collect()
    }
}
