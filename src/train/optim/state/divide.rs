//! Deciding which owner holds each slice of the optimizer's state, and moving the state there.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::DType;

use super::OptimizerState;
use crate::comm::collective::{OwnerCount, Partition};
use crate::comm::group::{Call, MAIN};
use crate::compat::{Kind, is_elementwise, trial_steps};
use crate::error::Error;
use crate::train::optim::parameter::Parameter;
use crate::train::optim::sharing::Sharing;
use crate::train::sharded_weights::ShardedWeights;
use crate::wrapper::DataParallel;

impl OptimizerState {
    /// Decides which device or CPU replica of which process updates each slice of the trainable parameters of `model`,
    /// and sends the optimizer's state to that process. The `sharded` weights keep the slices that they have.
    pub(crate) fn divide<M: Module>(
        &mut self,
        model: &DataParallel<M>,
        sharded: Option<&ShardedWeights>,
        call: &Call,
    ) -> Result<(), Error> {
        let placement = &model.placement()?;
        if call.all("its optimizer", self.is_divided_for(placement))? {
            return Ok(());
        }
        let (layout, topology) = (&placement.layout, &placement.topology);
        // The optimizer has to see the sharded weights' whole shapes, but the module has one-element placeholders.
        let outline = sharded.map(|sharded| sharded.outline::<M>(model));
        let parameters = Parameter::all::<M>(outline.as_ref().unwrap_or(model), layout);
        let sharded = sharded.map_or_else(Arc::default, |it| it.partition().clone());
        if !call.is_alone() {
            self.agree_on_cuts(&parameters, call)?;
        }
        let mut lens = layout.trainable_lens();
        for of in parameters.iter().filter(|of| sharded.has(of.entry)) {
            self.check_sharded(of)?;
            lens[of.entry] = None;
        }
        let owners = topology.owners(self.stays_home);
        let own = OwnerCount {
            count: owners.len(),
            share_memory: owners.iter().all(|owner| owner.device == owners[0].device),
            wants_even_slices: topology.is_on_cards(),
            // A single process does not cut parameters into cache-sized slices, since joining those would cost it
            // another copy of the weights.
            wants_small_slices: !call.is_alone()
                && topology.devices.iter().all(|it| it.kind == Kind::Cpu),
        };
        let by_entry = HashMap::<_, _>::from_iter(parameters.iter().map(|of| (of.entry, of)));
        let can_cut = |entry| self.can_cut(by_entry[&entry]);
        let partition = Partition::new(&lens, &call.all_gather("its owners", own)?, can_cut);
        let partition = Partition::from_slices(partition.slices().chain(sharded.slices()));
        let new = Sharing {
            group: model.group().clone(),
            ids: layout.entries.iter().map(|entry| entry.id).collect(),
            parameters,
            owners,
            partition: Arc::new(partition),
            sharded,
        };
        self.move_to(&new, call)?;
        (self.sharing, self.divided_for) = (Some(Arc::new(new)), Arc::downgrade(placement));
        Ok(())
    }

    /// Sends optimizer state between processes for each parameter that `new` slices differently than before. The change
    /// takes effect in all processes or in none.
    fn move_to(&mut self, new: &Sharing, call: &Call) -> Result<(), Error> {
        let old = self.shared();
        if old.is_none() && call.is_alone() {
            return Ok(());
        }
        let stays = |of: &&Parameter| old.is_some_and(|old| old.has_same_ranges(new, of));
        let all = old
            .iter()
            .flat_map(|old| &old.parameters)
            .chain(&new.parameters);
        let own = Vec::from_iter(all.filter(|of| !stays(of)).map(|of| of.entry));
        let moving =
            HashSet::<_>::from_iter(call.all_gather("its optimizer's slices", own)?.concat());
        if moving.is_empty() {
            return Ok(());
        }
        let staying = new
            .parameters
            .iter()
            .filter(|of| !moving.contains(&of.entry));
        let staying = HashSet::<_>::from_iter(staying.map(|of| of.id));
        let own = self.read(self.ids().filter(|id| !staying.contains(id)))?;
        let own = new.scatter(call, self.gather(&new.group, call, own)?)?;
        call.vote()?;
        self.stepped.retain(|id, _| staying.contains(id));
        self.saved.retain(|id| staying.contains(&id));
        self.saved.append(own);
        Ok(())
    }

    /// Refuses to train a sharded weight that is not f32, or that the optimizer cannot update slice by slice.
    fn check_sharded(&mut self, of: &Parameter) -> Result<(), Error> {
        let Parameter { path, dtype, .. } = of;
        if *dtype != DType::F32 {
            return Err(Error::config(format!(
                "`{path}` is {dtype:?}, and a sharded weight trains only in f32; freeze it, or cast it and use `with_compute_dtype`"
            )));
        }
        if !self.can_cut(of) {
            return Err(Error::config(format!(
                "the optimizer needs the whole of `{path}`, as Muon, LAMB, Adafactor and clipping by a tensor's norm \
                 do; use one that goes element by element, such as AdamW, and `with_clip_norm`"
            )));
        }
        Ok(())
    }

    fn can_cut(&mut self, of: &Parameter) -> bool {
        let test = || is_elementwise(&self.blank, of.name(), of.shape.num_dims(), of.dtype);
        *self.can_cut.entry(of.id).or_insert_with(test)
    }

    /// Checks that all processes have the same optimizer, and learns from the main process which of `parameters` the
    /// optimizer can update slice by slice.
    fn agree_on_cuts(&mut self, parameters: &[Parameter], call: &Call) -> Result<(), Error> {
        let fact = |of: &Parameter| {
            let end = trial_steps(&self.blank, of.name(), of.shape.num_dims());
            format!("an optimizer for `{}` whose trial steps {end}", of.path)
        };
        let facts = Vec::from_iter(parameters.iter().map(fact));
        let cure = "give all processes the same optimizer, and freeze the same layers";
        call.agree("a new optimizer", &facts, cure, ())?;
        // Only the main process tests whether the optimizer works element by element, because the test opens burn's
        // default device, which is the first GPU.
        let test = || {
            let cuts = parameters.iter().map(|of| self.can_cut(of));
            Ok((Vec::from_iter(cuts), Vec::new()))
        };
        let (cuts, _) = call.broadcast(MAIN, "what its optimizer can cut", test)?;
        let ids = parameters.iter().map(|of| of.id);
        self.can_cut.extend(ids.zip(cuts));
        Ok(())
    }
}
