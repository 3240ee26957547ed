//! An optimizer whose state and work are split over the replicas.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::optim::{GradientsParams, ModuleOptimizer, OptimizerRecord};

use crate::comm::collective::Updated;
use crate::comm::group::Call;
use crate::compat::SavedState;
use crate::device::report::{Content, Stage};
use crate::error::Error;
use crate::params::{Role, Values, places, take_gradients};
use crate::train::optim::{OptimizerState, Rate, ShardedUpdate};
use crate::wrapper::DataParallel;

/// Any of burn's optimizers, with its state and work split over the replicas, as in the first
/// stage of ZeRO.
///
/// Each replica keeps the state of some slices of the weights, and updates those. The new weights equal those that the
/// plain optimizer would compute, also with parameter groups, clipping and per-layer rules. The record has the plain
/// optimizer's format, and loads with any number of replicas or none.
///
/// Use this type in loops that work on the gradients before the step. Otherwise a [`Trainer`](crate::Trainer) is faster
/// across devices, since it never gathers the gradients on the model's own device.
///
/// ```
/// # use burn::{nn::LinearConfig, optim::AdamConfig, prelude::*};
/// # use burn_data_parallel::{DataParallel, Loss, ShardedOptimizer};
/// # let device = Device::flex().autodiff();
/// # let mut model = DataParallel::new(LinearConfig::new(3, 1).init(&device), vec![Device::flex(); 2])?;
/// # let x = Tensor::<2>::ones([4, 3], &device);
/// let mut optim = ShardedOptimizer::new(AdamConfig::new().init());
/// let step = model.par_backward(x, |net, x| Loss::mean(net.forward(x).mean()))?;
/// optim.step(1e-3, &mut model, step.grads)?;
///
/// let plain = AdamConfig::new().init().load_record(optim.to_record()?);
/// # assert_eq!(plain.to_record().len(), 4);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("ShardedOptimizer {{ .. }}")]
pub struct ShardedOptimizer {
    /// The user's optimizer with its settings but without any state.
    blank: ModuleOptimizer,
    state: Result<OptimizerState, BadRecord>,
}

/// Makes the error that says why an optimizer record cannot be used. It is a function because every later method call
/// returns that error, and an `Error` is not `Clone`.
type BadRecord = fn() -> Error;

const UNREADABLE: BadRecord = || Error::OptimizerStateLost;
const FOREIGN: BadRecord = || {
    Error::format(
        "the record given to `load_record` is that of a model, or of another kind of optimizer; load one that this kind has recorded",
    )
};

impl ShardedOptimizer {
    /// Wraps `optimizer`, and keeps any state that it already has.
    pub fn new(optimizer: ModuleOptimizer) -> Self {
        Self {
            blank: OptimizerState::blank(&optimizer).blank,
            state: OptimizerState::new(&optimizer).map_err(|_| UNREADABLE),
        }
    }

    /// Updates `model` from `grads`. If the devices or the frozen parameters have changed since the last step, the
    /// optimizer's state is redistributed first.
    ///
    /// # Errors
    ///
    /// If a replica panics or a device fails. The model and the state are then unchanged.
    ///
    /// Also if the module has no trainable parameter or holds one twice, or the call is made from inside a
    /// replica.
    pub fn step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: &mut DataParallel<M>,
        grads: GradientsParams,
    ) -> Result<(), Error> {
        let lr = &lr.into();
        let (placement, updated) = model.collectively(|call| {
            let state = self.state.as_mut().map_err(|error| error())?;
            let (placement, grads) = (model.placement()?, take_gradients::<M>(model, grads));
            let facts = || {
                let all = places::<M>(model).into_iter().zip(&grads);
                let given = all.filter(|(_, grad)| grad.is_some());
                let given = given.map(|(place, _)| format!("a gradient for `{}`", place.path));
                Ok(model.rates(lr)?.into_iter().chain(given).collect())
            };
            model.open(call, "a step of `ShardedOptimizer`", facts, ())?;
            model.check_same(call)?;
            let updated = update(state, lr, model, call, grads)?;
            Ok((placement, updated))
        })?;
        model.take_step(&placement, updated, &[]);
        model.par_apply_edits();
        Ok(())
    }

    /// Returns the whole optimizer state, as the plain optimizer would record it. In a group every process must call
    /// this method, and receives the whole state under the ids of its own parameters.
    ///
    /// # Errors
    ///
    /// If the state is lost, or cannot be read from a device.
    pub fn to_record(&self) -> Result<OptimizerRecord, Error> {
        let state = self.state.as_ref().map_err(|error| error())?;
        state.save_everywhere()?.into_record()
    }

    /// Replaces the optimizer's state by the record of a sharded or a plain optimizer. In a group every process must
    /// call this method, and the main process's record is used.
    ///
    /// If `record` belongs to a model or to another kind of optimizer, the next step returns an error.
    #[must_use]
    pub fn load_record(self, record: OptimizerRecord) -> Self {
        let load = || {
            let mut state = OptimizerState::blank(&self.blank);
            let saved = &mut state.saved;
            saved.add(|| record).map_err(|_| UNREADABLE)?;
            // The check for another optimizer's record itself fails only where burn cannot load any record. The next
            // step reports that error.
            let is_foreign = |own: SavedState| own.is_foreign_to(&self.blank).unwrap_or(false);
            if saved.ids().filter_map(|id| saved.get(id)).any(is_foreign) {
                return Err(FOREIGN);
            }
            Ok(state)
        };
        let state = load();
        Self { state, ..self }
    }
}

/// Sends each slice of `grads` to the device that updates that slice of the parameter, and steps the optimizer there.
/// Returns the new weights, and leaves the optimizer's new state in `state`.
fn update<M: Module>(
    state: &mut OptimizerState,
    lr: &ModuleLearningRate,
    model: &DataParallel<M>,
    call: &Call,
    mut grads: Values,
) -> Result<Vec<Updated>, Error> {
    let (module, mesh): (&M, _) = (model, model.mesh());
    let placement = &model.placement()?;
    let (layout, topology) = (&placement.layout, &placement.topology);
    if !layout.has(Role::Trainable) {
        return Err(Error::NotTraining);
    }
    layout.check_untied(module)?;
    mesh.stage(Stage::Update, &[], || state.divide(model, None, call))?;
    state.check_rates(lr)?;
    let update = ShardedUpdate::new(state, mesh, placement, call, false)?;
    let transport = &mesh.transport;
    let (values, grads) = mesh.stage(Stage::Update, &topology.devices, || {
        for grad in grads.iter_mut().flatten() {
            *grad = transport.send(grad.clone(), topology.home(), Some(Content::Gradients))?;
        }
        let grads = update.local.scatter(grads, Content::Gradients)?;
        Ok((update.values(module, &model.cache)?, grads))
    })?;
    let bucket = grads.into_iter().map(|grad| grad.map(Into::into)).collect();
    let stepped = update.step(state, values, vec![bucket], Rate { lr, factor: 1.0 }, None)?;
    call.vote()?;
    state.commit(stepped.states);
    Ok(stepped.weights.computed)
}
