//! Sharded weights, as in FSDP. Each process keeps only its slices of each large weight on its device.
//!
//! The wrapper holds the module with a *placeholder*, a single zero, in the place of each large weight. So losses,
//! small tensors, running state and freezing take the usual path. The large weights' slices belong to the same
//! partition as those of the small tensors, and the same update steps on them. The update skips their all-gather, which
//! happens instead when a layer uses the weight.
//!
//! | File | Job |
//! |---|---|
//! | `cut` | making the placeholders and the slices, one weight at a time |
//! | `attach` | giving a closure a module whose `val()` gathers a weight |
//! | `lora` | LoRA's adapters on a module with sharded weights |
//! | `pass` | the all-gathers and reduce-scatters of one call |
//! | `prefetch` | which weights to gather ahead |
//! | `records` | gathering a whole weight for a file and scattering it from one, through the main process |

mod attach;
mod cut;
mod lora;
mod pass;
mod prefetch;
mod records;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::{DType, Shape, TensorData};
use parking_lot::Mutex;

pub(crate) use attach::attached;
pub(crate) use cut::cut;
pub(crate) use pass::ShardedPass;
pub(crate) use records::distribute;

use self::prefetch::Prefetch;
use crate::comm::collective::{Partition, Slice, Sliced, range_of};
use crate::compat::{Depths, cat};
use crate::device::Endpoint;
use crate::error::Error;
use crate::params::places;
use crate::util::tensor::{AnyTensor, Flat};

/// The description of one sharded weight, which is the same in all processes.
#[derive(Clone)]
pub(crate) struct Weight {
    /// The weight's index among the module's float tensors, where a one-element placeholder takes its place.
    pub(crate) entry: usize,
    shape: Shape,
    dtype: DType,
    /// The weight's shape in a record, which differs from `shape` if the parameter's mapper transposes or reshapes it.
    pub(crate) saved_shape: Shape,
    /// Applies the parameter's `on_save` mapper to the whole weight.
    to_saved: Arc<Convert>,
    /// Applies the parameter's `on_load` mapper to the whole weight.
    from_saved: Arc<Convert>,
}

type Convert = dyn Fn(TensorData) -> Result<TensorData, Error> + Send + Sync;

/// How a model's weights are sharded. Updates change the weights' values, but not this plan.
struct Plan {
    /// The sharded weights by path. A parameter id would not do as the key, since cloned parameters share it.
    weights: HashMap<String, Weight>,
    /// The path of each weight that has a LoRA adapter, sharded or not, by its index among the module's float tensors.
    adapted: BTreeMap<usize, String>,
    partition: Arc<Partition>,
    /// This process's rank in the group.
    process: usize,
    /// The device that holds this process's slices of the weights.
    home: Endpoint,
    /// Whether the user's model had gradient checkpointing. Sharding always turns that on, and a whole model gets
    /// the user's setting back.
    had_checkpointing: bool,
    prefetch: Mutex<Prefetch>,
    depths: Mutex<Depths>,
}

/// This process's slices of a model's sharded weights. A clone shares the tensors, but changes to the clone leave the
/// original alone.
#[derive(Clone)]
pub(crate) struct ShardedWeights {
    plan: Arc<Plan>,
    /// The value of each slice of a weight that this process holds.
    slices: HashMap<Slice, Flat>,
}

impl ShardedWeights {
    pub(crate) fn weight(&self, path: &str) -> Option<&Weight> {
        self.plan.weights.get(path)
    }

    pub(crate) fn partition(&self) -> &Arc<Partition> {
        &self.plan.partition
    }

    /// The index of each sharded weight among the module's float tensors.
    pub(crate) fn entries(&self) -> Vec<usize> {
        Vec::from_iter(self.plan.weights.values().map(|weight| weight.entry))
    }

    fn own_slices(&self, entry: usize) -> &[Slice] {
        self.plan.partition.slices_in(entry, self.plan.process)
    }

    /// This process's slices of the weight at index `entry` among the module's float tensors, with their values.
    pub(crate) fn slices(&self, entry: usize) -> impl Iterator<Item = Sliced<Flat>> {
        let slices = self.own_slices(entry).iter();
        slices.map(|slice| Sliced::new(slice, self.slices[slice].clone()))
    }

    /// How many elements of the weight at index `entry` this process holds, or `None` if it has no slice.
    pub(crate) fn own_len(&self, entry: usize) -> Option<usize> {
        let slices = self.own_slices(entry);
        (!slices.is_empty()).then(|| range_of(slices).len())
    }

    /// This process's slices of the weight at index `entry`, joined into one flat tensor, or `None` if it has none.
    pub(crate) fn own_elements(&self, entry: usize) -> Option<Flat> {
        self.own_len(entry)?;
        Some(cat(self.slices(entry).map(|sliced| sliced.value).collect()))
    }

    /// Cuts `elements` into this process's slices of the weight at index `entry`, and stores those. Does nothing in a
    /// process that has no slice.
    pub(crate) fn set_own_elements(&mut self, entry: usize, elements: Flat) {
        let slices = self.plan.partition.slices_in(entry, self.plan.process);
        for slice in slices {
            let start = slices[0].range.start;
            let range = slice.range.start - start..slice.range.end - start;
            let value = AnyTensor::from(elements.clone()).slice(range);
            self.slices.insert(slice.clone(), value.into_flat());
        }
    }

    /// Stores the `new` values that an update has computed for some of this process's slices of the weights.
    pub(crate) fn commit(&mut self, new: Vec<Sliced<Flat>>) {
        let new = new.into_iter().map(|sliced| (sliced.slice, sliced.value));
        self.slices.extend(new);
    }

    /// Returns these weights with their indices among the module's tensors taken anew from `module`, in which new LoRA
    /// adapters have shifted them.
    pub(crate) fn renumbered<M: Module>(&self, module: &M) -> Result<Self, Error> {
        let (plan, mut entries) = (&self.plan, HashMap::new());
        let mut weights = plan.weights.clone();
        for (entry, place) in places(module).into_iter().enumerate() {
            if let Some(weight) = weights.get_mut(&place.path) {
                entries.insert(std::mem::replace(&mut weight.entry, entry), entry);
            }
        }
        let renumber = |slice: Slice| Slice {
            entry: entries[&slice.entry],
            ..slice
        };
        let partition = Partition::from_slices(plan.partition.slices().map(renumber));
        let plan = Plan {
            weights,
            adapted: lora::adapted(module)?,
            partition: Arc::new(partition),
            home: plan.home.clone(),
            prefetch: Mutex::default(),
            depths: Mutex::default(),
            ..**plan
        };
        let renumbered = |(slice, value)| (renumber(slice), value);
        Ok(Self {
            plan: Arc::new(plan),
            slices: self.slices.clone().into_iter().map(renumbered).collect(),
        })
    }
}
