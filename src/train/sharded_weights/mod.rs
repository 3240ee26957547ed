//! Weights that are nowhere whole. Each process keeps its parts of each large weight on its device.
//!
//! The wrapper holds the module with a *stand-in* of one zero in the place of each large weight. So losses, small
//! tensors, running state and freezing take the usual path. The parts belong to the same partition as those of the
//! small tensors, and the same update steps on them. It only leaves out the all-gather, which follows when a layer runs.
//!
//! | File | Job |
//! |---|---|
//! | `cut` | making the stand-ins and the parts, one weight at a time |
//! | `attach` | giving a closure a module whose `val()` gathers a weight |
//! | `lora` | LoRA's adapters on such a module |
//! | `pass` | the all-gathers and reduce-scatters of one call |
//! | `prefetch` | which weights to gather ahead |
//! | `records` | a whole weight's way to and from a file, through the main process |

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
pub(crate) use pass::{Pass, Setting, with_pass};
pub(crate) use records::distribute;

use self::prefetch::Prefetch;
use crate::comm::collective::{Part, Partition, Share, span_of};
use crate::compat::{Depths, cat};
use crate::device::Endpoint;
use crate::error::Error;
use crate::params::places;
use crate::util::tensor::{AnyTensor, Flat};

/// What all processes know of one large weight.
#[derive(Clone)]
pub(crate) struct Weight {
    /// The index of its stand-in in the module's layout.
    pub(crate) entry: usize,
    shape: Shape,
    dtype: DType,
    /// Its shape in a record.
    pub(crate) saved_shape: Shape,
    /// These two apply the parameter's mappers.
    to_saved: Arc<Convert>,
    from_saved: Arc<Convert>,
}

type Convert = dyn Fn(TensorData) -> Result<TensorData, Error> + Send + Sync;

/// What is the same for all values of the weights.
struct Plan {
    /// By path. An id would not do, since clones share it.
    weights: HashMap<String, Weight>,
    /// The entry and the path of each weight that has a LoRA adapter, whether it is sharded or not.
    adapted: BTreeMap<usize, String>,
    partition: Arc<Partition>,
    /// This process's place in the partition, and its device.
    process: usize,
    home: Endpoint,
    /// Whether the user's model had gradient checkpointing. Sharding always turns that on, and a whole model gets
    /// the user's setting back.
    had_checkpointing: bool,
    prefetch: Mutex<Prefetch>,
    depths: Mutex<Depths>,
}

/// A clone shares the tensors, and changes to it leave the original alone.
#[derive(Clone)]
pub(crate) struct ShardedWeights {
    plan: Arc<Plan>,
    /// The values of this process's parts.
    parts: HashMap<Part, Flat>,
}

impl ShardedWeights {
    pub(crate) fn weight(&self, path: &str) -> Option<&Weight> {
        self.plan.weights.get(path)
    }

    pub(crate) fn partition(&self) -> &Arc<Partition> {
        &self.plan.partition
    }

    /// The entries of the stand-ins.
    pub(crate) fn entries(&self) -> Vec<usize> {
        Vec::from_iter(self.plan.weights.values().map(|weight| weight.entry))
    }

    fn own_parts(&self, entry: usize) -> &[Part] {
        self.plan.partition.parts_in(entry, self.plan.process)
    }

    /// This process's parts of `entry`, with their values.
    pub(crate) fn shares(&self, entry: usize) -> impl Iterator<Item = Share<Flat>> {
        let parts = self.own_parts(entry).iter();
        parts.map(|part| Share::new(part, self.parts[part].clone()))
    }

    /// The number of elements that this process has of `entry`, if it has any.
    pub(crate) fn span_len(&self, entry: usize) -> Option<usize> {
        let parts = self.own_parts(entry);
        (!parts.is_empty()).then(|| span_of(parts).len())
    }

    /// All that this process has of `entry` as one tensor, if it has any.
    pub(crate) fn span(&self, entry: usize) -> Option<Flat> {
        self.span_len(entry)?;
        Some(cat(self.shares(entry).map(|share| share.value).collect()))
    }

    /// Undoes `span`.
    pub(crate) fn set_span(&mut self, entry: usize, span: Flat) {
        let parts = self.plan.partition.parts_in(entry, self.plan.process);
        let start = span_of(parts).start;
        for part in parts {
            let range = part.range.start - start..part.range.end - start;
            let value = AnyTensor::from(span.clone()).slice(range);
            self.parts.insert(part.clone(), value.into_flat());
        }
    }

    /// Puts in the values that an update has given some parts.
    pub(crate) fn commit(&mut self, new: Vec<Share<Flat>>) {
        let new = new.into_iter().map(|share| (share.part, share.value));
        self.parts.extend(new);
    }

    /// The same weights for `module`, in which new adapters have moved the stand-ins to other entries.
    pub(crate) fn renumbered<M: Module>(&self, module: &M) -> Result<Self, Error> {
        let (plan, mut entries) = (&self.plan, HashMap::new());
        let mut weights = plan.weights.clone();
        for (entry, place) in places(module).into_iter().enumerate() {
            if let Some(weight) = weights.get_mut(&place.path) {
                entries.insert(std::mem::replace(&mut weight.entry, entry), entry);
            }
        }
        let renumber = |part: Part| Part {
            entry: entries[&part.entry],
            ..part
        };
        let plan = Plan {
            weights,
            adapted: lora::adapted(module)?,
            partition: Arc::new(Partition::from_parts(plan.partition.parts().map(renumber))),
            home: plan.home.clone(),
            prefetch: Mutex::default(),
            depths: Mutex::default(),
            ..**plan
        };
        let parts = self.parts.clone().into_iter();
        Ok(Self {
            plan: Arc::new(plan),
            parts: parts.map(|(part, value)| (renumber(part), value)).collect(),
        })
    }
}
