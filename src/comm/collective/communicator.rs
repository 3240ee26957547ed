//! The `Communicator` trait, through which a training step moves its gradients and weights.

use burn::tensor::DType;
use serde::{Deserialize, Serialize};

use super::across::Across;
use super::late::LateGather;
use super::local::Local;
use super::partial::{Addends, DeviceSums};
use super::partition::Slice;
use crate::comm::group::Call;
use crate::device::HOME;
use crate::device::report::Content;
use crate::error::Error;
use crate::params::Entry;
use crate::util::tensor::{AnyTensor, Flat, Tensors, cast};

/// A value, such as a gradient or a weight, for one slice of a parameter. It is on the device that updates that slice.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Sliced<T> {
    pub(crate) slice: Slice,
    pub(crate) value: T,
}

impl<T> Sliced<T> {
    pub(crate) fn new(slice: &Slice, value: T) -> Self {
        Self {
            slice: slice.clone(),
            value,
        }
    }

    pub(crate) fn map<U>(self, f: impl FnOnce(T) -> U) -> Sliced<U> {
        Sliced::new(&self.slice, f(self.value))
    }
}

/// A collective that has started. Calling the handle waits for the result. Handles must be called in the order in which
/// their collectives started.
pub(crate) type Handle<'a, T> = Box<dyn FnOnce() -> Result<T, Error> + Send + 'a>;

/// The collectives among all devices that update slices of the parameters. Each method takes and returns only this
/// process's slices, sorted by parameter and then by first element. Every process of a group must call the method.
pub(crate) trait Communicator: Send + Sync {
    /// Adds up a bucket of gradients over all replicas, and leaves each slice on the device that updates it, perhaps as
    /// addends still to be summed. The gradients travel as `dtype`, or else in their parameters' types. A parameter
    /// that no replica has used yields nothing.
    fn reduce_scatter(
        &self,
        bucket: DeviceSums,
        dtype: Option<DType>,
    ) -> Result<Handle<'_, Vec<Sliced<Addends>>>, Error>;

    /// Whether a collective may stay in flight while the processes exchange other messages. If not, wait for its handle
    /// at once.
    fn is_asynchronous(&self) -> bool {
        false
    }

    /// Assembles the updated slices into whole weights for the replicas, which compute in `dtype`. `buckets` is in the
    /// order in which the next forward pass needs the weights.
    fn all_gather(
        &self,
        buckets: Vec<Vec<Sliced<Flat>>>,
        dtype: Option<DType>,
    ) -> Result<NewWeights, Error>;

    /// Assembles the `slices` of parameters into whole tensors on the model's own device, in every process.
    fn gather(
        &self,
        slices: Vec<Sliced<Flat>>,
        content: Content,
    ) -> Result<Handle<'_, Vec<Updated>>, Error>;
}

impl<'a> Local<'a> {
    /// Returns the communicator among this process and the other processes of the collective `call`. With `overlaps`,
    /// the all-gather of new weights may run on into the next forward pass.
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

/// The whole value of a parameter, assembled from the slices that different devices have updated.
pub(crate) struct Updated {
    /// The parameter's index among the module's float tensors.
    pub(crate) index: usize,
    /// The parameter's value on each device, by device index, or only on the model's own device.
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
    /// The weights in the type that the replicas compute in. If they are only on the model's own device, they are
    /// copied to the other devices before the next forward pass.
    pub(crate) computed: Vec<Updated>,
    /// The master weights of mixed precision, in their own types, on the model's own device. Empty without mixed
    /// precision.
    pub(crate) masters: Vec<Updated>,
    /// The all-gather still to be started, if the weights are to arrive during the next forward pass. `computed` and
    /// `masters` are then empty.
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
    /// Returns each compute weight and each master weight, as it is on the model's own device.
    fn tensors(&self) -> Vec<AnyTensor> {
        let all = self.computed.iter().chain(&self.masters);
        all.map(|updated| updated.copies[HOME].clone()).collect()
    }
}
