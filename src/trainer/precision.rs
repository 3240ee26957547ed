//! Computing in another type than the weights have.
//!
//! The model's own weights are the *masters*. The replicas run a copy of the module in the compute
//! type, which has a store of its own. Each owner also keeps the masters of its parts, so a step sends
//! masters only one way: home, where the model has to be up to date.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use burn::module::Module;
use burn::tensor::DType;

use super::owners::Owners;
use super::parts::Part;
use crate::compat::isolate;
use crate::devices::Label;
use crate::error::{Error, catch};
use crate::params::{
    AnyTensor, Entry, Flat, Layout, Role, Values, cast, cast_values, is_half, overwrite, places,
    read, read_state,
};
use crate::runtime::{Content, Endpoint, HOME, Stage};
use crate::store::{Placement, Replicas, Updated};
use crate::wrapper::DataParallel;

pub(super) struct Precision<M> {
    pub(super) dtype: DType,
    /// The devices that are known to compute in it.
    able: Vec<Endpoint>,
    /// The state of the model that all below was made from.
    source: Weak<Replicas<M>>,
    /// The parameters in the compute type, at home.
    weights: Values,
    /// What is known of the module in the compute type.
    pub(super) replicas: Arc<Replicas<M>>,
    /// On the owners' devices, by entry, first element and rank.
    masters: HashMap<[usize; 3], AnyTensor>,
}

impl<M: Module> Precision<M> {
    pub(super) fn new(dtype: DType, model: &DataParallel<M>) -> Result<Self, Error> {
        let mut precision = Self {
            dtype,
            able: Vec::new(),
            source: Weak::new(),
            weights: Values::new(),
            replicas: Replicas::new(Arc::default()),
            masters: HashMap::new(),
        };
        model.attempt(|| precision.check(model, &*model.placement()?))?;
        Ok(precision)
    }

    fn check(&mut self, model: &DataParallel<M>, placement: &Placement) -> Result<(), Error> {
        let (dtype, transport) = (self.dtype, &model.mesh().transport);
        let is_coarse = |entry: &Entry| entry.role == Role::Trainable && is_half(entry.dtype);
        if let Some(index) = placement.layout.entries.iter().position(is_coarse) {
            return Err(Error::config(format!(
                "`with_compute_dtype` needs f32 master weights, but `{}` is {:?}; load the model \
                 with `cast_to_module_dtype`, or train it as it is, without that option",
                places::<M>(model)[index].path,
                placement.layout.entries[index].dtype
            )));
        }
        for rank in &placement.topology.ranks {
            if self.able.contains(rank) {
                continue;
            }
            // A server is asked without a deadline.
            transport.sync([rank])?;
            let is_able = catch(|| rank.device.supports_dtype(dtype));
            if !is_able.map_err(|message| Error::on_device(&rank.device, message))? {
                return Err(Error::config(format!(
                    "{} cannot compute in {dtype:?}; choose another type for `with_compute_dtype`, \
                     or do without that device",
                    Label(&rank.device)
                )));
            }
            self.able.push(rank.clone());
        }
        Ok(())
    }

    /// Catches up with whatever has changed the model since the last step.
    pub(super) fn follow(
        &mut self,
        model: &DataParallel<M>,
        placement: &Placement,
    ) -> Result<(), Error> {
        let source = Arc::downgrade(model.replicas());
        if self.source.ptr_eq(&source) {
            return Ok(());
        }
        self.check(model, placement)?;
        (self.weights, self.masters) = Default::default();
        self.weights = (model.mesh()).stage(Stage::Replicate, &placement.topology.ranks, || {
            let is_parameter = |entry: &Entry| entry.role != Role::Statistic;
            Ok(cast_values::<M>(
                model,
                &placement.layout,
                self.dtype,
                is_parameter,
            ))
        })?;
        (self.source, self.replicas) = (source, self.replicas.successor(false));
        Ok(())
    }

    /// Stops trusting what is on the devices.
    pub(super) fn forget(&mut self) {
        (self.source, self.replicas) = (Weak::new(), Replicas::new(Arc::default()));
    }

    /// `master` in the compute type, with running state of its own.
    pub(super) fn module(&self, master: &M, layout: &Layout) -> M {
        if !layout.has(Role::Statistic) {
            return overwrite(master.clone(), self.weights.clone());
        }
        let module = isolate(master);
        let state = cast_values(&module, layout, self.dtype, |e| e.role == Role::Statistic);
        let values = state.into_iter().zip(self.weights.clone());
        overwrite(
            module,
            values.map(|(state, weight)| state.or(weight)).collect(),
        )
    }

    /// The masters of the owners' parts, on their devices.
    pub(super) fn masters(
        &mut self,
        owners: &Owners<'_>,
        (master, layout): (&M, &Layout),
    ) -> Result<Vec<AnyTensor>, Error> {
        let keys = || owners.parts.iter().map(|part| key(part));
        if let Some(kept) = keys().map(|key| self.masters.get(&key).cloned()).collect() {
            return Ok(kept);
        }
        let all = read(master, false, |index| {
            layout.entries[index].role == Role::Trainable
        });
        let masters = owners.scatter(&all, Content::Weights)?;
        self.masters = keys().zip(masters.iter().cloned()).collect();
        Ok(masters)
    }

    /// Takes the weights that a step has given `module`, which is in the compute type. `masters` has
    /// the same for the parts that have stepped, and `model` has taken the step.
    pub(super) fn take_step(
        &mut self,
        (module, placement): (&M, &Arc<Placement>),
        updated: Vec<Updated>,
        masters: Vec<(&Part, AnyTensor)>,
        model: &DataParallel<M>,
    ) {
        for Updated { index, copies } in &updated {
            self.weights[*index] = Some(copies[HOME].clone().into_flat());
        }
        self.replicas = self.replicas.after_step(module, placement, updated).1;
        self.masters
            .extend(masters.into_iter().map(|(part, value)| (key(part), value)));
        self.source = Arc::downgrade(model.replicas());
    }
}

fn key(part: &Part) -> [usize; 3] {
    [part.of.entry, part.range.start, part.rank]
}

/// The running state that `module` has reached, in the types of `master`. Elements that have not
/// changed keep the bits that the compute type has no room for.
pub(super) fn master_state<M: Module>(
    module: &M,
    master: &M,
    layout: &Layout,
) -> Vec<(usize, AnyTensor)> {
    let restore = |((index, new), (_, old)): ((usize, AnyTensor), (_, AnyTensor))| {
        let (shape, is_alike) = (new.shape(), new.shape() == old.shape());
        let (new, old): (Flat, Flat) = (new.into_flat(), old.into_flat());
        let mut value = cast(new.clone(), old.dtype());
        if is_alike && new.dtype() != old.dtype() {
            value = value.mask_where(cast(old.clone(), new.dtype()).equal(new), old);
        }
        (index, AnyTensor::from(value).reshape(shape))
    };
    let pairs = read_state(module, layout)
        .into_iter()
        .zip(read_state(master, layout));
    pairs.map(restore).collect()
}

/// Adds the likely cure to a panic about types.
pub(super) fn explain(mut error: Error, dtype: DType) -> Error {
    if let Error::Replica { message, .. } = &mut error
        && message.to_ascii_lowercase().contains("type")
    {
        message.push_str(&format!(
            " (the module and the batch are in {dtype:?}; cast any other float tensor where it is \
             used, as in `mask.cast(x.dtype())`)"
        ));
    }
    error
}
