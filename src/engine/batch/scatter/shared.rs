//! `Scatter` for `Shared`, whose value every replica receives whole.

use std::any::Any;

use burn::module::{Module, Param, ParamId, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType, Int, Tensor};

use super::{Measure, Scatter, Split};
use crate::compat::isolate;
use crate::device::report::Content;
use crate::engine::batch::Shared;
use crate::engine::weights::{Leaves, Placement};
use crate::error::Error;
use crate::params::{Layout, cast_weights, overwrite};
use crate::util::tensor::{cast, rename_kind, tracked, with_ndim};

impl<T: Module + 'static> Scatter for Shared<T> {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        let layout = Layout::of(&self.0);
        batch.signature = None;
        batch.shard_statistics |= layout.has_shard_statistics() && layout.flag_on;
        if let (None, Some(layer)) = (&batch.shared_norm, layout.training_norm(&self.0)) {
            batch.shared_norm = Some(format!("{layer} of a `Shared` model"));
        }
        (self.0.devices().into_iter()).for_each(|device| batch.note_device(device));
        match as_tensors(&self.0) {
            Some(tensors) if tensors.is_tracked() => return batch.allow_tracked(),
            Some(_) => {}
            None => batch.has_modules = true,
        }
        Ok(())
    }

    fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        if split.duplicates {
            return Ok(vec![Shared(self.0.clone()), self]);
        }
        if let Some(tensors) = as_tensors(&self.0) {
            let copies = tensors.scatter(split)?.into_iter();
            let unboxed = copies.flat_map(|copy| copy.downcast().map(|copy| Shared(*copy)));
            return Ok(unboxed.collect());
        }
        let copies = constant_replicas(self.0, split.float, split)?;
        Ok(copies.into_iter().map(Shared).collect())
    }
}

/// Returns one copy of `module` per shard, none of which receives gradients. The weights are cast to `float`, if given.
fn constant_replicas<T: Module + 'static>(
    module: T,
    float: Option<DType>,
    split: &mut Split<'_>,
) -> Result<Vec<T>, Error> {
    let store = split.store_for::<T>();
    let transport = split.transport;
    let endpoints: Vec<_> = split.endpoints().cloned().collect();
    let mut placement = Placement::new(&module, &endpoints, transport)?;
    placement.converts_ints &= split.converts_ints;
    let all = placement.topology.all();
    let mut templates = placement.home_template(&module, &all, transport)?;
    let copies = placement.copies(&module, &all, |_| false, &store, transport)?;
    placement.assemble(&module, &[], &copies, &mut templates, transport)?;
    if let Some(dtype) = float {
        for module in templates.modules.values_mut() {
            let values = cast_weights(module, &placement.layout, dtype);
            *module = overwrite(isolate(module), values);
        }
        // Running statistics keep their type, except in burn's own `BatchNorm`, which needs them in its input's type.
        for statistics in &mut templates.statistics {
            for (value, entry) in statistics.iter_mut().zip(&placement.layout.entries) {
                if let Some(value) = value.as_mut().filter(|_| entry.layer.is_plain_norm()) {
                    *value = cast(value.clone(), dtype);
                }
            }
        }
    }
    Ok(placement.instances(&templates, Leaves::None))
}

/// A tensor, or an `Option` or a `Vec` of tensors, that every replica gets whole (a `Shared` input). A module visitor
/// does not see bare tensors, so if they were handled as a `Module` they could not be checked for requiring gradients,
/// counted in the transferred bytes, or cached on the devices.
trait SharedTensors {
    fn is_tracked(&self) -> bool;

    /// Returns one copy per shard, each boxed in the original type: a tensor, an `Option` or a `Vec`.
    fn scatter(self: Box<Self>, split: &mut Split<'_>) -> Result<Vec<Box<dyn Any>>, Error>;
}

/// The tensors of an input that every replica gets whole, and a function that rebuilds the input's original type from
/// them: a tensor, an `Option` or a `Vec`.
struct List<T> {
    tensors: Vec<T>,
    rebuild: fn(Vec<T>) -> Box<dyn Any>,
}

fn as_tensors(value: &dyn Any) -> Option<Box<dyn SharedTensors>> {
    fn of_type<T: Clone + 'static>(value: &dyn Any) -> Option<Box<dyn SharedTensors>>
    where
        List<T>: SharedTensors,
    {
        let list = |tensors, rebuild| Some(Box::new(List { tensors, rebuild }) as _);
        if let Some(one) = value.downcast_ref::<T>() {
            return list(vec![one.clone()], |mut copy| Box::new(copy.remove(0)));
        }
        if let Some(option) = value.downcast_ref::<Option<T>>() {
            return list(option.as_slice().to_vec(), |mut copy| Box::new(copy.pop()));
        }
        let tensors = value.downcast_ref::<Vec<T>>()?;
        list(tensors.clone(), |copy| Box::new(copy))
    }
    fn of_ndim<const D: usize>(value: &dyn Any) -> Option<Box<dyn SharedTensors>> {
        (of_type::<Tensor<D>>(value))
            .or_else(|| of_type::<Tensor<D, Int>>(value))
            .or_else(|| of_type::<Tensor<D, Bool>>(value))
    }
    (1..=8).find_map(|ndim| with_ndim!(ndim, |D| of_ndim::<D>(value)))
}

impl<const D: usize, K: Basic> SharedTensors for List<Tensor<D, K>>
where
    Tensor<D, K>: Parameter,
    Param<Tensor<D, K>>: Module + 'static,
{
    fn is_tracked(&self) -> bool {
        self.tensors.iter().any(|tensor| tracked(tensor).is_some())
    }

    fn scatter(self: Box<Self>, split: &mut Split<'_>) -> Result<Vec<Box<dyn Any>>, Error> {
        let mut lists = vec![Vec::new(); split.pieces.len()];
        for tensor in self.tensors {
            let copies = match tracked(&tensor) {
                Some(found) => send_to_each(rename_kind(split.graph.link(found)), split)?,
                // A tensor that needs no gradient is wrapped in a `Param`, so that its device copies are cached from
                // batch to batch, as a module's weights are.
                None => {
                    let param = Param::initialized(ParamId::new(), split.adapted(tensor));
                    let copies = constant_replicas(param, None, split)?;
                    copies.iter().map(Param::val).collect()
                }
            };
            for (list, copy) in lists.iter_mut().zip(copies) {
                list.push(copy);
            }
        }
        Ok(lists.into_iter().map(self.rebuild).collect())
    }
}

/// Returns a copy of `tensor`, which autodiff tracks, on each shard's device. Neighbouring shards on one device share
/// one transfer.
fn send_to_each<const D: usize, K: Basic>(
    tensor: Tensor<D, K>,
    split: &Split<'_>,
) -> Result<Vec<Tensor<D, K>>, Error> {
    let mut copies = Vec::new();
    for pieces in split.pieces.chunk_by(|a, b| a.endpoint == b.endpoint) {
        let (transport, target) = (split.transport, &pieces[0].endpoint);
        let copy = transport.send(tensor.clone(), target, Some(Content::Batch))?;
        copies.extend(std::iter::repeat_n(copy, pieces.len()));
    }
    Ok(copies)
}
