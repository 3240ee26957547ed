//! Variants of a module whose sharded weights are one-element placeholders: one with hooks that gather each weight on
//! use, one with whole weights, and an *outline* that has only the weights' shapes.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use burn::module::{
    Module, ModuleMapper, ModuleVisitor, Param, Reparameterization, Reparameterizer,
};
use burn::tensor::{Device, Tensor};
use itertools::chain;

use super::cut::Checkpointing;
use super::lora::{Adapter, take_adapters};
use super::pass::ShardedPass;
use super::{ShardedWeights, Weight};
use crate::compat::{Fetch, fetched_weight, isolate, leave_unchanged};
use crate::engine::runtime::{Member, or_abort};
use crate::error::Error;
use crate::util::tensor::{AnyTensor, Flat, cast, with_context, with_ndim};
use crate::wrapper::DataParallel;

/// Wraps the closure `f` so that it receives a module whose sharded weights are gathered on use, through `pass`. The
/// module is passed unchanged if `pass` is `None`, or has already gathered the whole model.
pub(crate) fn attached<M: Module, I, O>(
    pass: Option<&Arc<ShardedPass>>,
    f: &(impl Fn(&M, I) -> O + Sync + ?Sized),
) -> impl Fn(&M, I) -> O + Sync {
    move |module, batch| match pass.filter(|pass| !pass.is_whole.load(Relaxed)) {
        Some(pass) => f(&attach(pass, module.clone()), batch),
        None => f(module, batch),
    }
}

/// Returns `module` with a hook on each sharded weight, so that `val()` gathers the weight. The replica calls this once
/// for each batch.
fn attach<M: Module>(pass: &Arc<ShardedPass>, mut module: M) -> M {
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
        let hook = WeightHook {
            batch: batch.clone(),
            weight: weight.cloned(),
            adapter,
            placeholder: own,
        };
        Some((base, Some(hook)))
    })
}

impl ShardedPass {
    /// Gathers every sharded weight, and returns `module` with the whole weights in place of their placeholders. From
    /// then on, the modules that the user's closures receive get no hooks to gather weights.
    pub(crate) fn whole<M: Module>(&self, module: M) -> Result<M, Error> {
        self.is_whole.store(true, Relaxed);
        self.begin_batch();
        let mut failure = Ok(());
        let whole = replace(module, &mut |path, placeholder| {
            let weight = self.plan.weights.get(path).filter(|_| failure.is_ok())?;
            let value = self
                .gather(weight.entry, false)
                .map_err(|error| failure = Err(error));
            Some((shaped(value.ok()?, weight, &placeholder), None))
        });
        failure.map(|()| whole)
    }
}

impl ShardedWeights {
    /// Returns `module` in validation mode, with each sharded weight in its whole shape but with no memory behind it.
    pub(crate) fn outline<M: Module>(&self, module: &M) -> M {
        self.with_shapes(module.valid())
    }

    /// Applies `change` to `module`, which `change` sees with the sharded weights' whole shapes but not their values.
    /// In the result each sharded weight is a one-element placeholder again.
    pub(crate) fn change_outline<M: Module>(&self, module: M, change: impl FnOnce(M) -> M) -> M {
        replace(change(self.with_shapes(module)), &mut |path, outlined| {
            let ones = vec![1; self.weight(path)?.shape.num_dims()];
            let zero = Flat::zeros([1], (&self.plan.home.device, outlined.dtype()));
            Some((AnyTensor::from(zero).reshape(ones.into()), None))
        })
    }

    fn with_shapes<M: Module>(&self, module: M) -> M {
        replace(module, &mut |path, placeholder| {
            Some((nan_in_shape(self.weight(path)?, &placeholder), None))
        })
    }

    /// Gathers the whole of `model` in every process, as the collective call `name`. The result has the gradient
    /// checkpointing setting of the user's original model.
    pub(crate) fn gather_model<M: Module>(
        &self,
        model: &DataParallel<M>,
        name: &str,
    ) -> Result<M, Error> {
        model.collectively(|call| {
            model.open(call, name, || Ok(Vec::new()), ())?;
            let gather = |pass: &Arc<ShardedPass>| pass.whole(isolate::<M>(model));
            let (whole, _) = self.with_pass(model, call, None, gather)?;
            call.vote()?;
            Ok(whole.map(&mut Checkpointing(self.plan.had_checkpointing)))
        })
    }
}

/// Returns the flat `value` reshaped to the shape of `weight`, and cast to the type of its `placeholder`.
fn shaped(value: Flat, weight: &Weight, placeholder: &AnyTensor) -> AnyTensor {
    AnyTensor::from(cast(value, placeholder.dtype())).reshape(weight.shape.clone())
}

/// Returns a single NaN expanded to the shape of `weight`, with the type and the device of `like`. Layers can read the
/// shape from it, and code that mistakes it for the weight gets NaN rather than a plausible answer.
pub(super) fn nan_in_shape(weight: &Weight, like: &AnyTensor) -> AnyTensor {
    let on = (&like.device().without_autodiff(), like.dtype());
    with_ndim!(weight.shape.num_dims(), |D| {
        let nan = Tensor::<D>::full([1; D], f32::NAN, on);
        AnyTensor::from(nan.expand::<D, _>(weight.shape.clone()))
    })
}

/// A callback that takes a parameter's path and tensor, and returns a new tensor and perhaps a hook for the parameter.
/// It returns `None` to leave the parameter unchanged.
type Make<'a> = &'a mut dyn FnMut(&str, AnyTensor) -> Option<(AnyTensor, Option<WeightHook>)>;

/// Replaces the float parameters of `module` by what `make` returns. A new tensor that autodiff tracks is used
/// unchanged. Any other takes the autodiff settings of the tensor that it replaces.
pub(super) fn replace<M: Module>(module: M, make: Make<'_>) -> M {
    struct ParamReplacer<'a>(Make<'a>);
    impl Reparameterizer for ParamReplacer<'_> {
        type Reparam = WeightHook;

        fn reparameterize<const D: usize>(
            &mut self,
            path: &str,
            param: Param<Tensor<D>>,
        ) -> (Param<Tensor<D>>, Option<WeightHook>) {
            let Some((new, hook)) = (self.0)(path, AnyTensor::from(param.val())) else {
                return (param, None);
            };
            let new: Tensor<D> = new.into_typed();
            let put = |old: Tensor<D>| match new.is_tracked() {
                true => new,
                false => with_context(new.without_autodiff(), &old.device())
                    .set_require_grad(old.is_require_grad()),
            };
            (param.map(put), hook)
        }
    }
    module.apply_reparameterization(ParamReplacer(make))
}

/// The state that all weights' hooks share during one run of the user's closure.
struct Batch {
    pass: Arc<ShardedPass>,
    member: Arc<Member>,
    /// How many uses of sharded weights the closure has added to its autodiff graph so far.
    fetched: AtomicUsize,
}

/// A reparameterization that gathers a sharded weight whenever a layer reads it, and reduce-scatters its gradient.
#[derive(Clone, derive_more::Debug)]
#[debug("Sharded")]
pub(super) struct WeightHook {
    batch: Arc<Batch>,
    /// The sharded weight. `None` for a small, unsharded weight, which has a hook only to apply its LoRA adapter.
    weight: Option<Weight>,
    adapter: Option<Adapter>,
    /// The replica's one-element placeholder for the weight, in the compute type.
    placeholder: AnyTensor,
}

impl WeightHook {
    /// Notes that the user's closure has to run again with all weights gathered. A module visitor or mapper needs them,
    /// because burn shows it the parameter's placeholder rather than the value that this hook would gather.
    fn ask_for_whole_weights(&self) {
        self.batch.member.notes.lock().needs_weights = true;
        self.batch.pass.was_visited.store(true, Relaxed);
    }

    /// Returns the gathered weight as a node of the autodiff graph. The node depends on the factors of any LoRA
    /// adapter, and on the weight's one-element placeholder in the module if the weight `trains`.
    fn in_graph(&self, trains: bool, device: &Device) -> AnyTensor {
        let Batch { pass, member, .. } = &*self.batch;
        let index = self.batch.fetched.fetch_add(1, Relaxed);
        let depth = pass.plan.depths.lock().get(index, device);
        // burn would keep an untracked weight in memory until the backward pass. So a frozen weight is tracked too,
        // through a dummy leaf that belongs to no parameter.
        let leaf = match trains {
            true => self.placeholder.clone(),
            false => Flat::zeros([1], device).require_grad().into(),
        };
        let factors = self.adapter.iter().flat_map(|it| [&it.a, &it.b]);
        let factors = factors.map(|factor| AnyTensor::from(factor.clone()));
        let parents = chain([leaf], factors).collect();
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
        let whole = shaped(whole, weight, &self.placeholder);
        self.adapter
            .iter()
            .fold(whole, |whole, it| it.plain().merge(whole))
    }
}

impl Module for WeightHook {
    fn visit<V: ModuleVisitor>(&self, _: &mut V) {
        self.ask_for_whole_weights();
    }

    fn map<Mapper: ModuleMapper>(self, _: &mut Mapper) -> Self {
        self.ask_for_whole_weights();
        self
    }

    fn valid(&self) -> Self {
        Self {
            adapter: self.adapter.as_ref().map(Adapter::plain),
            ..self.clone()
        }
    }

    leave_unchanged!();
}

impl Reparameterization for WeightHook {
    const NAME: &str = "sharded";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        let shape = base.shape();
        let value = match &self.adapter {
            Some(adapter) if self.weight.is_none() => adapter.merge(AnyTensor::from(base)),
            _ if base.is_autodiff() => self.in_graph(base.is_require_grad(), &base.device()),
            _ => self.value(),
        };
        value.into_tensor(shape)
    }
}

/// One use of a sharded weight in the autodiff graph. It gathers the weight on demand, and receives its gradient.
struct Use {
    hook: WeightHook,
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
        // The weight's placeholder gets a gradient of zero, which tells the training step that the loss has reached a
        // parameter.
        let zero = hook.placeholder.clone().without_autodiff();
        chain([zero], of_factors.into_iter().flatten()).collect()
    }
}
