//! What a wrapper keeps from call to call.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use parking_lot::Mutex;

use super::{Copies, ParamStore, Placement, Templates};
use crate::compat::fingerprint;
use crate::error::Error;
use crate::params::{AnyTensor, overwrite, visited_tensors};
use crate::runtime::{HOME, Mesh, Stage};

/// What is known of one state of a module. It is replaced whenever the module can have changed, and
/// only the store is passed on. A version number would not do: two clones that diverge would count
/// alike.
pub(crate) struct Replicas<M> {
    placement: Mutex<Option<Arc<Placement>>>,
    copies: Mutex<Option<Arc<Copies>>>,
    /// The copies of single ranks, for calls that have not needed them all.
    by_rank: Mutex<BTreeMap<usize, Arc<Copies>>>,
    /// The module on some ranks after the home, if it has plain `Tensor` fields, and the fingerprint
    /// that it had. Any other module is put together for each call, since a `Cell` in it can change.
    templates: Mutex<Option<(u64, BTreeMap<usize, M>)>>,
    pub(crate) store: Arc<ParamStore>,
}

/// The value that an optimizer has given a parameter.
pub(crate) struct Updated {
    /// The index of its entry.
    pub(crate) index: usize,
    /// The value on each rank, or at home alone.
    pub(crate) copies: Vec<AnyTensor>,
}

impl<M> Replicas<M> {
    pub(crate) fn new(store: Arc<ParamStore>) -> Arc<Self> {
        Arc::new(Self {
            placement: Mutex::default(),
            copies: Mutex::default(),
            by_rank: Mutex::default(),
            templates: Mutex::default(),
            store,
        })
    }

    /// Those of the module's next state, which `is_step` says that an optimizer makes.
    pub(crate) fn successor(&self, is_step: bool) -> Arc<Self> {
        Self::new(Arc::new(self.store.fork(is_step)))
    }

    /// Stops trusting what is on a device that has failed.
    pub(crate) fn forget(&self, device: &Device) {
        self.forget_constants();
        *self.copies.lock() = None;
        self.by_rank.lock().clear();
        self.store.forget(device);
    }

    /// Has the plain `Tensor` fields sent again. A tracked one's copy lasts for one backward pass.
    pub(crate) fn forget_constants(&self) {
        *self.templates.lock() = None;
    }
}

impl<M: Module> Replicas<M> {
    pub(crate) fn placement(&self, module: &M, mesh: &Mesh) -> Result<Arc<Placement>, Error> {
        if let Some(known) = self.placement.lock().clone() {
            return Ok(known);
        }
        let survey = || Placement::new(module, mesh.endpoints(), &mesh.transport);
        let placement = Arc::new(mesh.stage(Stage::Replicate, &[], survey)?);
        *self.placement.lock() = Some(placement.clone());
        Ok(placement)
    }

    /// `module` with the values that an optimizer has given it, and what is known of it then. If every
    /// rank has those values, the next call has nothing to survey, compare or send.
    pub(crate) fn after_step(
        &self,
        module: &M,
        placement: &Arc<Placement>,
        updated: Vec<Updated>,
    ) -> (M, Arc<Self>) {
        let mut values = vec![None; placement.layout.entries.len()];
        for Updated { index, copies } in &updated {
            values[*index] = Some(copies[HOME].clone().into_flat());
        }
        let (module, next) = (overwrite(module.clone(), values), self.successor(false));
        *next.placement.lock() = Some(placement.clone());
        let ranks = &placement.topology.ranks;
        if ranks.len() > 1 {
            let (visited, mut all) = (visited_tensors(&module), self.copies.lock().clone());
            for Updated { index, copies } in updated {
                match (
                    next.store.insert(index, &visited[index], ranks, copies),
                    &mut all,
                ) {
                    (Some(away), Some(all)) => Arc::make_mut(all)[index] = Some(away),
                    _ => all = None,
                }
            }
            *next.copies.lock() = all;
        }
        (module, next)
    }

    /// The parameters on the ranks after the home. They are sent only if they have changed, and only
    /// once however many threads ask.
    pub(crate) fn copies(
        &self,
        module: &M,
        placement: &Placement,
        mesh: &Mesh,
    ) -> Result<Arc<Copies>, Error> {
        if placement.topology.ranks.len() == 1 {
            return Ok(Arc::default());
        }
        let kept = || self.copies.lock().clone();
        if let Some(copies) = kept() {
            return Ok(copies);
        }
        let module = module.clone();
        mesh.exclusively(move || {
            if let Some(made_meanwhile) = kept() {
                return Ok(made_meanwhile);
            }
            let all = placement.topology.all();
            let made =
                placement.copies((&module, &all), |_| false, &self.store, &mesh.transport)?;
            Ok(self.copies.lock().insert(Arc::new(made)).clone())
        })?
    }

    /// As `copies`, for the `used` ranks alone. The others may be busy, or dead.
    fn copies_on(
        &self,
        (module, used): (&M, &[usize]),
        placement: &Placement,
        mesh: &Mesh,
    ) -> Result<Arc<Copies>, Error> {
        if used.len() == placement.topology.ranks.len() {
            return self.copies(module, placement, mesh);
        }
        let away = &used[HOME + 1..];
        let known = || {
            if let Some(all) = self.copies.lock().clone() {
                return Some(select(
                    &all,
                    &Vec::from_iter(away.iter().map(|rank| rank - 1)),
                ));
            }
            let by_rank = self.by_rank.lock();
            let each: Vec<_> = away
                .iter()
                .map(|rank| by_rank.get(rank))
                .collect::<Option<_>>()?;
            let on_each = |position: usize| {
                each.iter()
                    .map(|one| Some(one[position].as_ref()?[0].clone()))
                    .collect()
            };
            Some(Arc::new((0..each[0].len()).map(on_each).collect()))
        };
        if let Some(copies) = known() {
            return Ok(copies);
        }
        let module = module.clone();
        mesh.exclusively(move || {
            let made =
                placement.copies((&module, used), |_| false, &self.store, &mesh.transport)?;
            let each = away
                .iter()
                .enumerate()
                .map(|(at, &rank)| (rank, select(&made, &[at])));
            self.by_rank.lock().extend(each);
            Ok(Arc::new(made))
        })?
    }

    /// The module on the `used` ranks, of which the home is the first.
    pub(crate) fn templates(
        &self,
        module: &M,
        placement: &Placement,
        used: &[usize],
        mesh: &Mesh,
    ) -> Result<Templates<M>, Error> {
        let transport = &mesh.transport;
        let statistics = placement.statistics(module, used, transport)?;
        let mut modules = BTreeMap::from([(HOME, module.clone())]);
        // Running state can change its size, and a template's would then not fit.
        let sizes = || Vec::from_iter(statistics[HOME].iter().flatten().map(Tensor::dims));
        let current = || fingerprint(&(module, sizes()));
        let kept = self.templates.lock().as_ref().map(|(known, kept)| {
            let copy = |rank: &usize| Some((*rank, kept.get(rank)?.clone()));
            (*known, Vec::from_iter(used.iter().filter_map(copy)))
        });
        if let Some((_, kept)) = kept.filter(|(known, _)| *known == current()) {
            modules.extend(kept);
        }
        let lacking = used.iter().filter(|rank| !modules.contains_key(rank));
        let lacking = Vec::from_iter(lacking.copied());
        if !lacking.is_empty() {
            let ranks = [&[HOME], &lacking[..]].concat();
            let copies = self.copies_on((module, &ranks), placement, mesh)?;
            let made =
                placement.assemble((module, &ranks), &statistics, &[], &copies, transport)?;
            if made.has_constants {
                transport.hand_over(&placement.topology.endpoints(&lacking))?;
                let (current, mut kept) = (current(), self.templates.lock());
                kept.take_if(|(known, _)| *known != current);
                let (_, kept) = kept.get_or_insert((current, BTreeMap::new()));
                kept.extend(made.modules.clone());
            }
            modules.extend(made.modules);
        }
        Ok(Templates {
            modules,
            statistics,
        })
    }
}

/// Of each tensor's copies, those at these indices.
fn select(copies: &Copies, indices: &[usize]) -> Arc<Copies> {
    let some = |all: &Vec<AnyTensor>| indices.iter().map(|&at| all[at].clone()).collect();
    Arc::new(copies.iter().map(|all| all.as_ref().map(some)).collect())
}
