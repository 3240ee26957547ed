//! Modules that are made from the one with stand-ins: for a closure, with whole weights, or with their shapes alone.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use burn::module::{
    Devices, Module, ModuleMapper, ModuleVisitor, Param, Reparameterization, Reparameterizer,
};
use burn::tensor::{Device, Tensor};

use super::cut::Checkpointing;
use super::lora::{Adapter, take_adapters};
use super::pass::{Pass, Setting};
use super::{ShardedWeights, Weight};
use crate::compat::{Fetch, fetched_weight, isolate};
use crate::engine::runtime::{Member, or_abort};
use crate::error::Error;
use crate::util::tensor::{AnyTensor, Flat, cast, with_context, with_ndim};
use crate::wrapper::DataParallel;

/// `f` for a module with stand-ins, if there is a `pass` that has not made its weights whole.
pub(crate) fn attached<M: Module, I, O>(
    pass: Option<&Arc<Pass>>,
    f: &(impl Fn(&M, I) -> O + Sync + ?Sized),
) -> impl Fn(&M, I) -> O + Sync {
    move |module, batch| match pass.filter(|pass| !pass.is_whole.load(Relaxed)) {
        Some(pass) => f(&attach(pass, module.clone()), batch),
        None => f(module, batch),
    }
}

/// `module`, whose `val()` gathers each large weight. It is called in the replica, once for each batch.
fn attach<M: Module>(pass: &Arc<Pass>, mut module: M) -> M {
    let batch = Arc::new(Batch {
        pass: pass.clone(),
        member: Member::current("a sharded step").expect("a replica runs this"),
        fetched: AtomicUsize::new(0),
    });
    pass.begin_batch();
    let mut adapters = HashMap::new();
    if !pass.plan.adapted.is_empty() {
        (module, adapters) = take_adapters(module, &pass.plan.adapted);
    }
    replace(module, &mut |path, own| {
        let (weight, adapter) = (pass.plan.weights.get(path), adapters.remove(path));
        if weight.is_none() && adapter.is_none() {
            return None;
        }
        let base = weight.map_or(own.clone(), |weight| nan_in_shape(weight, &own));
        let hook = Hook {
            batch: batch.clone(),
            weight: weight.cloned(),
            adapter,
            stand_in: own,
        };
        Some((base, Some(hook)))
    })
}

impl Pass {
    /// `module` with whole weights in the place of its stand-ins. Closures get it as it is from now on.
    pub(crate) fn whole<M: Module>(&self, module: M) -> Result<M, Error> {
        self.is_whole.store(true, Relaxed);
        self.begin_batch();
        let mut failure = Ok(());
        let whole = replace(module, &mut |path, stand_in| {
            let weight = self.plan.weights.get(path).filter(|_| failure.is_ok())?;
            let value = self
                .gather(weight.entry, false)
                .map_err(|error| failure = Err(error));
            Some((shaped(value.ok()?, weight, &stand_in), None))
        });
        failure.map(|()| whole)
    }
}

impl ShardedWeights {
    /// `module` in validation mode with the shapes of the whole model, and no memory behind them.
    pub(crate) fn outline<M: Module>(&self, module: &M) -> M {
        self.with_shapes(module.valid())
    }

    /// What `change` makes of `module`, which it gets with the shapes of the whole model but not its values.
    pub(crate) fn change_outline<M: Module>(&self, module: M, change: impl FnOnce(M) -> M) -> M {
        replace(change(self.with_shapes(module)), &mut |path, outlined| {
            let ones = vec![1; self.weight(path)?.shape.num_dims()];
            let on = (&self.plan.home.device, outlined.dtype());
            Some((
                AnyTensor::from(Flat::zeros([1], on)).reshape(ones.into()),
                None,
            ))
        })
    }

    fn with_shapes<M: Module>(&self, module: M) -> M {
        replace(module, &mut |path, stand_in| {
            Some((nan_in_shape(self.weight(path)?, &stand_in), None))
        })
    }

    /// The whole of `model` in every process, with the gradient checkpointing that the user's had. It is the collective call `name`.
    pub(crate) fn gather_model<M: Module>(
        &self,
        model: &DataParallel<M>,
        name: &str,
    ) -> Result<M, Error> {
        model.collectively(|call| {
            model.open((call, name), || Ok(Vec::new()), ())?;
            let setting = Setting {
                call,
                mesh: model.mesh(),
                placement: &*model.placement()?,
                compute_dtype: None,
            };
            let (whole, _) = self.with_pass(setting, |pass| pass.whole(isolate::<M>(model)))?;
            call.vote()?;
            Ok(whole.map(&mut Checkpointing(self.plan.had_checkpointing)))
        })
    }
}

/// The flat `value` of `weight` in its shape, and in the type of its stand-in.
fn shaped(value: Flat, weight: &Weight, stand_in: &AnyTensor) -> AnyTensor {
    AnyTensor::from(cast(value, stand_in.dtype())).reshape(weight.shape.clone())
}

/// One element in the shape of `weight`, which layers read, with the type and the device of `like`. Code that takes it
/// for the weight gets no plausible answer.
pub(super) fn nan_in_shape(weight: &Weight, like: &AnyTensor) -> AnyTensor {
    let on = (&like.device().without_autodiff(), like.dtype());
    with_ndim!(weight.shape.num_dims(), |D| {
        let nan = Tensor::<D>::full([1; D], f32::NAN, on);
        AnyTensor::new(nan.expand::<D, _>(weight.shape.clone()))
    })
}

/// Makes a new tensor for a parameter, and perhaps a hook, from its path and its tensor. `None` leaves it as it is.
type Make<'a> = &'a mut dyn FnMut(&str, AnyTensor) -> Option<(AnyTensor, Option<Hook>)>;

/// A new tensor that is tracked goes in as it is. Any other takes the autodiff settings of the old one.
pub(super) fn replace<M: Module>(module: M, make: Make<'_>) -> M {
    struct Replacer<'a>(Make<'a>);
    impl Reparameterizer for Replacer<'_> {
        type Reparam = Hook;

        fn reparameterize<const D: usize>(
            &mut self,
            path: &str,
            param: Param<Tensor<D>>,
        ) -> (Param<Tensor<D>>, Option<Hook>) {
            let Some((new, hook)) = (self.0)(path, AnyTensor::new(param.val())) else {
                return (param, None);
            };
            let new: Tensor<D> = new.clone().into_tensor(new.shape());
            let put = |old: Tensor<D>| match new.is_tracked() {
                true => new,
                false => with_context(new.without_autodiff(), &old.device())
                    .set_require_grad(old.is_require_grad()),
            };
            (param.map(put), hook)
        }
    }
    module.apply_reparameterization(Replacer(make))
}

/// One run of the user's closure.
struct Batch {
    pass: Arc<Pass>,
    member: Arc<Member>,
    /// The number of weights that the closure has put in its graph.
    fetched: AtomicUsize,
}

/// Gives one weight its value, and takes its gradient.
#[derive(Clone)]
pub(super) struct Hook {
    batch: Arc<Batch>,
    /// `None` for a small weight, which has a hook only for the sake of its adapter.
    weight: Option<Weight>,
    adapter: Option<Adapter>,
    /// The replica's own stand-in, in the compute type.
    stand_in: AnyTensor,
}

impl Hook {
    /// burn shows a visitor or a mapper the parameter without its hook, which holds no real values, and then the hook.
    fn ask_for_whole_weights(&self) {
        self.batch.member.notes.lock().needs_weights = true;
        self.batch.pass.was_visited.store(true, Relaxed);
    }

    /// The weight as a result of its stand-in, if that trains, and of its adapter.
    fn in_graph(&self, trains: bool, device: &Device) -> AnyTensor {
        let Batch { pass, member, .. } = &*self.batch;
        let index = self.batch.fetched.fetch_add(1, Relaxed);
        let depth = pass.plan.depths.lock().get(index, device);
        // burn keeps a weight that it does not track, so a frozen one gets a leaf that is nobody's parameter.
        let leaf = match trains {
            true => self.stand_in.clone(),
            false => Flat::zeros([1], device).require_grad().into(),
        };
        let factors = self.adapter.iter().flat_map(|it| [&it.a, &it.b]);
        let factors = factors.map(|factor| AnyTensor::new(factor.clone()));
        let parents = [leaf].into_iter().chain(factors).collect();
        let source = Arc::new(Use {
            hook: self.clone(),
            trains,
        });
        let (weight, node) = fetched_weight(source, parents, depth);
        let fetched = trains.then(|| (node, weight.shape()));
        member.notes.lock().fetched_weights.extend(fetched);
        weight
    }

    fn sharded(&self) -> &Weight {
        self.weight
            .as_ref()
            .expect("only a sharded weight is fetched")
    }

    fn value(&self) -> AnyTensor {
        let (Batch { pass, member, .. }, weight) = (&*self.batch, self.sharded());
        let is_backward = member.notes.lock().sum_weight.is_some();
        let whole = or_abort(pass.gather(weight.entry, is_backward));
        let whole = shaped(whole, weight, &self.stand_in);
        self.adapter
            .iter()
            .fold(whole, |whole, it| it.plain().merge(whole))
    }
}

impl Module for Hook {
    fn visit<V: ModuleVisitor>(&self, _: &mut V) {
        self.ask_for_whole_weights();
    }

    fn map<Mapper: ModuleMapper>(self, _: &mut Mapper) -> Self {
        self.ask_for_whole_weights();
        self
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn fork(self, _: &Device) -> Self {
        self
    }

    fn to_device(self, _: &Device) -> Self {
        self
    }

    fn train(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        Self {
            adapter: self.adapter.as_ref().map(Adapter::plain),
            ..self.clone()
        }
    }

    fn materialize(self) -> Self {
        self
    }
}

impl std::fmt::Debug for Hook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Sharded")
    }
}

impl Reparameterization for Hook {
    const NAME: &str = "sharded";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        let shape = base.shape();
        let value = match &self.adapter {
            Some(adapter) if self.weight.is_none() => adapter.merge(AnyTensor::new(base)),
            _ if base.is_autodiff() => self.in_graph(base.is_require_grad(), &base.device()),
            _ => self.value(),
        };
        value.into_tensor(shape)
    }
}

/// One use of a sharded weight in the graph.
struct Use {
    hook: Hook,
    trains: bool,
}

impl Fetch for Use {
    fn value(&self) -> AnyTensor {
        self.hook.value()
    }

    fn take_gradient(&self, grad: AnyTensor) -> Vec<AnyTensor> {
        let (hook, Batch { pass, member, .. }) = (&self.hook, &*self.hook.batch);
        let of_factors = hook.adapter.as_ref().map(|it| it.gradients(grad.clone()));
        let sum_weight = member.notes.lock().sum_weight;
        if let Some(sum_weight) = sum_weight.filter(|_| self.trains) {
            pass.reduce(hook.sharded().entry, grad.into_flat(), sum_weight);
        }
        // The stand-in's gradient of zero tells the step that the loss has reached a parameter.
        let zero = hook.stand_in.clone().without_autodiff();
        [zero]
            .into_iter()
            .chain(of_factors.into_iter().flatten())
            .collect()
    }
}
