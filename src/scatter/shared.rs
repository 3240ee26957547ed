//! `Scatter` for what every replica gets whole.

use std::any::Any;

use burn::module::Module;
use burn::tensor::{Device, Tensor};

use super::{Measure, Scatter, Split};
use crate::blueprint::Blueprint;
use crate::error::Error;
use crate::knot::Knot;
use crate::markers::Shared;
use crate::params::Layout;
use crate::replicate::constant_replicas;
use crate::tensor::tracked;

impl<T: Module + 'static> Scatter for Shared<T> {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        let layout = Layout::of(&self.0);
        batch.shard_statistics |= layout.shard_statistics && layout.flag_on;
        match link_tensors(&mut self.0.clone(), None) {
            Some(true) => batch.allow_tracked(),
            _ => Ok(()),
        }
    }

    fn scatter(mut self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        let devices: Vec<Device> = split.shards().map(|(_, device)| device.clone()).collect();
        let blueprint = Blueprint::new(&self.0, &devices, split.wire)?;
        let is_tensors = link_tensors(&mut self.0, Some(&mut split.knot)).is_some();
        // A tracked tensor that no visitor sees would tie the replicas' own graphs together.
        if blueprint.layout.entries.is_empty() && !is_tensors && !split.differentiable {
            self.0 = detach_constants(&self.0, &blueprint.layout);
        }
        let replicas = constant_replicas(&self.0, &blueprint, split.wire)?;
        Ok(replicas.into_iter().map(Shared).collect())
    }
}

fn detach_constants<T: Module>(value: &T, layout: &Layout) -> T {
    if layout.flag_on {
        crate::params::isolate(value)
    } else {
        value.valid()
    }
}

/// If `value` is a float tensor, or an `Option` or a `Vec` of them, says whether any is tracked,
/// and links those into `knot`. A `Module` has no way to show its constant tensors.
fn link_tensors(value: &mut dyn Any, mut knot: Option<&mut Knot>) -> Option<bool> {
    fn of_rank<const D: usize>(value: &mut dyn Any, knot: &mut Option<&mut Knot>) -> Option<bool> {
        let tensors: &mut [Tensor<D>] = if value.is::<Tensor<D>>() {
            std::slice::from_mut(value.downcast_mut()?)
        } else if value.is::<Option<Tensor<D>>>() {
            value.downcast_mut::<Option<_>>()?.as_mut_slice()
        } else {
            value.downcast_mut::<Vec<_>>()?
        };
        let mut any_tracked = false;
        for tensor in tensors {
            let Some(found) = tracked(tensor) else {
                continue;
            };
            any_tracked = true;
            if let Some(knot) = knot {
                *tensor = knot.link(found);
            }
        }
        Some(any_tracked)
    }

    let ranks = [
        of_rank::<1>,
        of_rank::<2>,
        of_rank::<3>,
        of_rank::<4>,
        of_rank::<5>,
        of_rank::<6>,
    ];
    ranks.iter().find_map(|of_rank| of_rank(value, &mut knot))
}
