//! Assembles a template of a module on each device, and makes replicas from the templates without a transfer.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::{Shape, TensorData};
use itertools::Itertools;

use super::param_store::{Held, ParamStore};
use super::placement::Placement;
use crate::comm::collective::{Collective, Owned};
use crate::compat::isolate;
use crate::device::report::Content;
use crate::device::transport::{Path, Transport, convert_ints};
use crate::device::{Endpoint, HOME};
use crate::engine::runtime::SharedGraph;
use crate::error::Error;
use crate::params::{
    Edit, Entry, Layout, Role, Values, edit, proxies, read, replace_tensors, visited_tensors,
};
use crate::util::tensor::AnyTensor;

/// The copies of a module's parameters on devices other than the model's own, keyed by the device's index.
pub(crate) type Copies = BTreeMap<usize, Arc<Held>>;

/// How autodiff tracks the parameters of a replica.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Leaves {
    /// The parameters are tracked as they are in the module that the replica is cloned from.
    AsIs,
    /// The trainable parameters are new leaves, so that the replica has an autodiff graph to itself.
    Own,
    /// No parameter is tracked.
    None,
}

/// The module and its running statistics on each device, by index, from which one call makes its replicas.
pub(crate) struct Templates<M> {
    pub(crate) modules: BTreeMap<usize, M>,
    /// The running statistics as they were when the call began. Empty if there are none.
    pub(crate) statistics: Vec<Values>,
}

impl Placement {
    /// Broadcasts `module`'s running statistics to the `used` devices, and returns them with `module` on its own device
    /// only. The statistics are read on every call, since the module's clones share them and can change them at any
    /// time.
    pub(crate) fn home_template<M: Module>(
        &self,
        module: &M,
        used: &[usize],
        transport: &Transport,
    ) -> Result<Templates<M>, Error> {
        let entries = &self.layout.entries;
        let mut templates = Templates {
            modules: BTreeMap::from([(HOME, module.clone())]),
            statistics: vec![Values::new(); self.topology.devices.len()],
        };
        if !self.layout.has(Role::Statistic) {
            return Ok(templates);
        }
        // `valid` applies the pending updates of each `RunningState`, which a visitor would miss.
        let values = read(&module.valid(), |index| {
            entries[index].role == Role::Statistic
        });
        // The statistics may have left the model's own device, since calling `fork` on a clone moves the running state
        // that clones share.
        let bring = |value| transport.send(value, self.topology.home(), None);
        let values = values.into_iter().map(|value| value.map(bring).transpose());
        let values: Values = values.collect::<Result<_, _>>()?;
        templates.statistics = self.broadcast(values, used, Content::Statistics, transport)?;
        Ok(templates)
    }

    /// Broadcasts each of `values` from the model's own device, and returns each device's copies. Only the `used`
    /// devices get any.
    fn broadcast(
        &self,
        values: Values,
        used: &[usize],
        content: Content,
        transport: &Transport,
    ) -> Result<Vec<Values>, Error> {
        let devices = &self.topology.endpoints(used);
        let owned = values.iter().flatten().map(|v| Owned::new(v.clone(), HOME));
        let copies = Collective { devices, transport }.all_gather(owned.collect(), content)?;
        let mut by_device = vec![vec![None; values.len()]; self.topology.devices.len()];
        for (index, copies) in values.iter().positions(Option::is_some).zip(copies) {
            for (&device, copy) in used.iter().zip(copies) {
                by_device[device][index] = Some(copy.into_flat());
            }
        }
        Ok(by_device)
    }

    /// Returns copies of `module`'s parameters on the `used` devices other than the model's own, except for the
    /// parameters that `is_linked` selects. The copies are not tracked by autodiff, so they can be kept from call to
    /// call.
    pub(crate) fn copies<M: Module>(
        &self,
        module: &M,
        used: &[usize],
        is_linked: impl Fn(&Entry) -> bool,
        store: &ParamStore,
        transport: &Transport,
    ) -> Result<Copies, Error> {
        let devices = &self.topology.endpoints(used);
        if devices.len() == 1 {
            return Ok(Copies::new());
        }
        let entries = &self.layout.entries;
        let is_apart = |entry: &Entry| entry.role == Role::Statistic || is_linked(entry);
        let is_wanted = |position: usize| !entries.get(position).is_some_and(is_apart);
        let visited = visited_tensors(module).into_iter().enumerate();
        let wanted = visited.map(|(position, tensor)| is_wanted(position).then_some(tensor));
        let all = store.refresh(wanted, entries, Collective { devices, transport })?;
        let mut copies = Copies::new();
        for (&device, mut held) in used[HOME + 1..].iter().zip(all) {
            let [from, to] = [HOME, device].map(|end| &self.topology.devices[end].device);
            for copy in held.iter_mut().flatten().filter(|_| self.converts_ints) {
                *copy = convert_ints(copy.clone(), from, to, transport)?;
            }
            copies.insert(device, Arc::new(held));
        }
        Ok(copies)
    }

    /// Returns a copy of `module` on every device, from which gradients flow back to `module`'s parameters. All copies
    /// are merged into one autodiff graph with `graph`.
    pub(crate) fn link<M: Module>(
        &self,
        module: &M,
        store: &ParamStore,
        transport: &Transport,
        mut graph: SharedGraph,
    ) -> Result<Templates<M>, Error> {
        let entries = &self.layout.entries;
        let all = self.topology.all();
        let mut templates = self.home_template(module, &all, transport)?;
        let tracked = proxies(module, |index| entries[index].is_tracked());
        let tracked = Values::from_iter(tracked.into_iter().map(|value| Some(graph.link(value?))));
        graph.merge(transport)?;
        let links = self.broadcast(tracked, &all, Content::Weights, transport)?;
        let mut stored = self.copies(module, &all, Entry::is_tracked, store, transport)?;
        // The copy on the model's own device also takes its tracked parameters from `links`, and keeps the module's
        // other parameters.
        stored.insert(HOME, Arc::default());
        self.assemble(module, &links, &stored, &mut templates, transport)?;
        Ok(templates)
    }

    /// Returns a clone of the module `template` for one replica, with running statistics of its own that start at
    /// `statistics`. `leaves` says how autodiff tracks its parameters.
    pub(crate) fn instance<M: Module>(
        &self,
        template: &M,
        statistics: &Values,
        leaves: Leaves,
    ) -> M {
        let replica = own_statistics(template, &self.layout);
        if statistics.is_empty() && leaves == Leaves::AsIs {
            return replica;
        }
        edit(replica, |index| {
            match (self.layout.entries[index].role, leaves) {
                (Role::Statistic, _) => statistics[index].clone().map_or(Edit::Keep, Edit::Set),
                (Role::Constant, _) | (_, Leaves::AsIs) => Edit::Keep,
                (Role::Trainable, Leaves::Own) => Edit::Leaf,
                _ => Edit::Detach,
            }
        })
    }

    /// Returns a module for each replica, cloned from the copy in `templates` that is on the replica's device.
    pub(crate) fn instances<M: Module>(&self, templates: &Templates<M>, leaves: Leaves) -> Vec<M> {
        let make = |&device: &usize| {
            let statistics = &templates.statistics[device];
            self.instance(&templates.modules[&device], statistics, leaves)
        };
        self.topology.device_of.iter().map(make).collect()
    }

    /// Builds a copy of `module` on each device in `stored`, and adds it to `templates`. Each parameter comes from the
    /// cached copies in `stored`, or else from the autodiff-tracked ones in `links`, indexed by device and then by
    /// tensor. Returns whether the module has plain `Tensor` fields, which had to be sent.
    pub(crate) fn assemble<M: Module>(
        &self,
        module: &M,
        links: &[Values],
        stored: &Copies,
        templates: &mut Templates<M>,
        transport: &Transport,
    ) -> Result<bool, Error> {
        let visited = visited_tensors(module).into_iter();
        let shapes = Vec::from_iter(visited.map(|visited| visited.tensor.shape()));
        let mut has_constants = false;
        for (&device, held) in stored {
            let target = &self.topology.devices[device];
            let tensor = |position: usize| {
                let among = |all: &[Values]| all.get(device)?.get(position)?.clone();
                let sent = || among(links).or_else(|| among(&templates.statistics));
                let stored = held.get(position).cloned().flatten();
                let tensor = stored.or_else(|| sent().map(AnyTensor::from))?;
                Some(tensor.reshape(shapes[position].clone()))
            };
            let fill = |frame: M| replace_tensors(frame, self.layout.entries.len(), tensor);
            let mut filled = fill(own_statistics(module, &self.layout));
            if filled.devices().iter().any(|on| *on != target.device) {
                filled = self.move_constants(filled, fill, target, transport)?;
                has_constants = true;
            }
            templates.modules.insert(device, filled);
        }
        Ok(has_constants)
    }

    /// Moves the plain `Tensor` fields of a module whose parameters `fill` has put on `target`.
    ///
    /// No visitor sees plain fields, so only `Module::to_device` can move them, and it moves every other tensor too. If
    /// the fields must pass through the host, the parameters are first swapped for one-element dummies on the host.
    fn move_constants<M: Module>(
        &self,
        filled: M,
        fill: impl Fn(M) -> M,
        target: &Endpoint,
        transport: &Transport,
    ) -> Result<M, Error> {
        let home = self.topology.home();
        let Some(host) = Path::detour(home, target)? else {
            return transport.send_constants(filled, home, target);
        };
        let visited = visited_tensors(&filled);
        let without_weights = replace_tensors(filled, self.layout.entries.len(), |position| {
            let shape = Shape::from(vec![1; visited[position].tensor.shape().num_dims()]);
            let data = match visited[position].tensor {
                AnyTensor::Float(_) => TensorData::from([0.0_f32]),
                AnyTensor::Int(_) => TensorData::from([0_i32]),
                AnyTensor::Bool(_) => TensorData::from([false]),
            };
            Some(AnyTensor::from_data(data, &host.device).reshape(shape))
        });
        let on_host = transport.send_constants(without_weights, home, &host)?;
        transport.send_constants(fill(on_host), &host, target)
    }
}

/// A clone of `module` that shares no running state with it.
pub(crate) fn own_statistics<M: Module>(module: &M, layout: &Layout) -> M {
    if layout.has(Role::Statistic) {
        isolate(module)
    } else {
        module.clone()
    }
}
