//! Sharding a model: each large weight is cut into the processes' slices, and replaced by a one-element placeholder.
//!
//! Only the main process initializes the lazy parameters, in the order of a visit, so their random values do not depend
//! on the size of the group. Each weight is cut and dropped before the next is initialized.

use std::collections::HashMap;
use std::iter::zip;
use std::sync::Arc;

use burn::module::{Module, ModuleMapper, Param, ParamMapper};
use burn::tensor::{Bool, Device, Int, Tensor};
use parking_lot::Mutex;

use super::{Convert, Plan, ShardedWeights, Weight, lora};
use crate::comm::collective::{OwnerCount, Partition};
use crate::comm::group::{Call, MAIN};
use crate::compat::{Depths, Kind, Label, find_statistics, has_mappers, isolate};
use crate::device::Endpoint;
use crate::device::transport::Transport;
use crate::error::Error;
use crate::params::{Place, places};
use crate::util::tensor::{is_checkpointing, with_context};

/// The fewest elements that a matrix needs to be sharded. A smaller matrix costs more to gather than to keep whole.
const SMALLEST_MATRIX: usize = 1 << 12;
/// The fewest elements that a vector needs to be sharded. It is high so that biases and the scales of norms stay whole,
/// even in a wide model.
const SMALLEST_VECTOR: usize = 1 << 16;

/// Shards the large weights of `module` among the processes. Returns the module on `device` with a one-element
/// placeholder for each large weight, and this process's slices of those weights.
pub(crate) fn cut<M: Module>(
    module: M,
    call: &Call,
    device: &Device,
) -> Result<(M, ShardedWeights), Error> {
    if !Depths::work_on(device) {
        return Err(Error::config(format!(
            "weights cannot be sharded on {}; turn on the feature of burn-data-parallel for its back end, or use another device",
            Label(device)
        )));
    }
    let (places, adapted) = (places(&module), lora::adapted(&module)?);
    let (mut lens, mut facts) = (Vec::new(), Vec::new());
    for (Place { path, shape, .. }, is_statistic) in zip(&places, find_statistics(module.clone())) {
        let smallest = match shape.num_dims() {
            1 => SMALLEST_VECTOR,
            _ => SMALLEST_MATRIX,
        };
        let len = shape.num_elements();
        lens.push((!is_statistic && len >= smallest).then_some(len));
        facts.push(format!("{len} elements in `{path}`"));
    }
    // The two factors of a LoRA adapter, which follow its weight among the module's tensors, are never sharded.
    for factor in adapted.keys().flat_map(|entry| [entry + 1, entry + 2]) {
        lens[factor] = None;
    }

    let cure = "build the same model in all processes";
    let home = Endpoint::new(&device.clone().without_autodiff());
    let own = OwnerCount {
        count: 1,
        share_memory: false,
        wants_even_slices: home.kind == Kind::Cuda,
        wants_small_slices: home.kind == Kind::Cpu && !call.is_alone(),
    };
    let owners = call.agree("`init_sharded`", &facts, cure, own)?;
    let plan = Plan {
        weights: HashMap::new(),
        adapted,
        partition: Arc::new(Partition::new(&lens, &owners, |_| true)),
        process: call.rank(),
        home,
        had_checkpointing: module.devices().iter().any(is_checkpointing),
        prefetch: Mutex::default(),
        depths: Mutex::default(),
    };
    let mut cutter = Cutter {
        call,
        sharded: ShardedWeights {
            plan: Arc::new(plan),
            slices: HashMap::new(),
        },
        places: places.into_iter().enumerate(),
        failure: None,
    };
    let module = module.map(&mut cutter);
    cutter.failure.map_or(Ok(()), Err)?;
    // `isolate` leaves frozen tensors as plain constants, which combine with tensors of any checkpointing strategy.
    let module = isolate(&module.fork(device).map(&mut Checkpointing(true)));
    Ok((module, cutter.sharded))
}

struct Cutter<'a> {
    call: &'a Call,
    /// The weights that have been sharded so far.
    sharded: ShardedWeights,
    /// The index and the path of each float tensor that the mapper has not reached yet.
    places: std::iter::Enumerate<std::vec::IntoIter<Place>>,
    failure: Option<Error>,
}

impl ModuleMapper for Cutter<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if self.failure.is_some() {
            return param;
        }
        self.cut(&param).unwrap_or_else(|error| {
            self.failure = Some(error);
            param
        })
    }
}

impl Cutter<'_> {
    fn cut<const D: usize>(&mut self, param: &Param<Tensor<D>>) -> Result<Param<Tensor<D>>, Error> {
        let (entry, Place { path, .. }) = self.places.next().expect("each tensor has a path");
        let is_main = self.call.rank() == MAIN;
        let saved_shape = || param.valid().transform_for_save().shape().to_vec();
        let form = is_main.then(|| (param.shape().to_vec(), saved_shape(), param.dtype()));
        // This is an all-gather rather than a broadcast, so that the main process cannot run ahead and fill its send
        // queue with the whole model.
        let form = self
            .call
            .all_gather("the next of its weights", form)?
            .swap_remove(MAIN);
        let (shape, saved_shape, dtype) = form.expect("the main process has drawn it");
        // Loading is the only way to fill a lazy parameter that keeps its mappers and does not run its initializer.
        let filled = |shape: Vec<usize>| {
            param.clone().transform_for_load(
                Tensor::zeros(shape, (&param.lazy_device(), dtype)),
                param.id,
            )
        };
        if !self.sharded.partition().has(entry) {
            // This tensor is not sharded. Zeros will do, since wrapping the model copies the main process's values.
            return Ok(if param.is_initialized() {
                param.clone()
            } else {
                filled(saved_shape)
            });
        }
        if !dtype.is_float() {
            return Err(Error::config(format!(
                "`{path}` is quantized, and cannot be sharded; dequantize it first"
            )));
        }
        let placeholder = filled(vec![1; D]);
        let transport = &Transport::default();
        let whole = is_main.then(|| transport.read(param.val())).transpose()?;
        if let Some(elements) = self.sharded.scatter(self.call, entry, whole, transport)? {
            self.sharded.set_own_elements(entry, elements);
        }

        let plan = Arc::get_mut(&mut self.sharded.plan).expect("it has no clone yet");
        let convert = |apply: fn(&ParamMapper<Tensor<D>>, Tensor<D>) -> Tensor<D>| -> Arc<Convert> {
            if !has_mappers(param) {
                return Arc::new(Ok);
            }
            let (mapper, device) = (placeholder.clone().consume().2, plan.home.device.clone());
            Arc::new(move |data| {
                let on = (&device, data.dtype());
                Transport::default().read(apply(&mapper, Tensor::from_data(data, on)))
            })
        };
        let weight = Weight {
            entry,
            shape: shape.into(),
            dtype,
            saved_shape: saved_shape.into(),
            to_saved: convert(ParamMapper::on_save),
            from_saved: convert(ParamMapper::on_load),
        };
        plan.weights.insert(path, weight);
        Ok(placeholder)
    }
}

/// Turns gradient checkpointing on or off, for the tensors that are on an autodiff device.
pub(crate) struct Checkpointing(pub(crate) bool);

macro_rules! set_strategy {
    ($($map:ident: $Kind:ty),*) => {$(
        fn $map<const D: usize>(&mut self, param: Param<Tensor<D, $Kind>>) -> Param<Tensor<D, $Kind>> {
            let device = param.device().without_autodiff().autodiff();
            let device = if self.0 { device.gradient_checkpointing() } else { device };
            param.map(|tensor| if tensor.is_autodiff() { with_context(tensor, &device) } else { tensor })
        }
    )*};
}

impl ModuleMapper for Checkpointing {
    set_strategy!(map_float: burn::tensor::Float, map_int: Int, map_bool: Bool);
}
