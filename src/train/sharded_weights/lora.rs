//! LoRA's adapters on a module with sharded weights.
//!
//! burn allows one reparameterization per parameter, and a sharded weight needs it for the hook that gathers the
//! weight. So the adapters are taken off the module that a closure gets, and the hooks apply them.

use std::collections::{BTreeMap, HashMap};

use burn::module::{LoraAdapter, Module, Param, Reparameterization};
use burn::tensor::{Tensor, TensorData};

use super::attach::{nan_in_shape, replace};
use super::{ShardedWeights, Weight};
use crate::device::transport::Transport;
use crate::error::Error;
use crate::params::{places, replace_tensors, visited_tensors};
use crate::util::tensor::{AnyTensor, cast, wide, widen};

/// A LoRA adapter that has been taken off its parameter. It adds `scale * a @ b` to the weight.
#[derive(Clone)]
pub(crate) struct Adapter {
    pub(super) a: Tensor<2>,
    pub(super) b: Tensor<2>,
    /// The adapter's scale, as a tensor of one element.
    scale: Tensor<2>,
}

impl Adapter {
    pub(super) fn plain(&self) -> Self {
        Self {
            a: self.a.clone().without_autodiff(),
            b: self.b.clone().without_autodiff(),
            scale: self.scale.clone(),
        }
    }

    pub(super) fn merge(&self, base: AnyTensor) -> AnyTensor {
        let adapter = LoraAdapter {
            a: Param::initialized(Default::default(), self.scaled(self.a.clone())),
            b: Param::initialized(Default::default(), self.b.clone()),
            scale: 1.0,
        };
        let shape = [self.a.dims()[0], self.b.dims()[1]];
        AnyTensor::from(adapter.apply::<2>(base.into_tensor(shape.into())))
    }

    /// Returns the gradients of the factors `a` and `b`, given the gradient `grad` of the merged weight.
    pub(super) fn gradients(&self, grad: AnyTensor) -> [AnyTensor; 2] {
        let Self { a, b, .. } = self.plain();
        let grad = cast(grad.into_typed::<2, _>(), a.dtype());
        let both = [
            grad.clone().matmul(b.transpose()),
            a.transpose().matmul(grad),
        ];
        both.map(|grad| AnyTensor::from(self.scaled(grad)))
    }

    fn scaled(&self, tensor: Tensor<2>) -> Tensor<2> {
        let dtype = tensor.dtype();
        cast(widen(tensor) * self.scale.clone(), dtype)
    }
}

/// Returns the path of each weight that has a LoRA adapter, by its index among the module's float tensors. The
/// adapter's factors `a` and `b` have the next two indices.
pub(super) fn adapted<M: Module>(module: &M) -> Result<BTreeMap<usize, String>, Error> {
    let mut adapted = BTreeMap::new();
    for (entry, place) in places(module).into_iter().enumerate() {
        match place.reparameterization.as_deref() {
            None => {}
            Some(LoraAdapter::NAME) => _ = adapted.insert(entry, place.path),
            Some(_) => {
                return Err(Error::config(format!(
                    "`{}` has another reparameterization than burn's LoRA, and sharded weights allow no other; merge \
                     it with `materialize()`, or train it with `init`",
                    place.path
                )));
            }
        }
    }
    Ok(adapted)
}

/// Takes the LoRA adapters off the weights in `taken`, and returns the module and those adapters by path. Any other
/// adapter is merged into its weight.
///
/// burn shows an adapter's scale to no visitor, and removes an adapter only by merging it. So each weight is replaced
/// by a single 0 and each factor by a single 1 before the merge, whose result is then the scale.
pub(super) fn take_adapters<M: Module>(
    module: M,
    taken: &BTreeMap<usize, String>,
) -> (M, HashMap<String, Adapter>) {
    let (tensors, mut probes) = (visited_tensors(&module), HashMap::new());
    for &entry in taken.keys() {
        let a = &tensors[entry + 1].tensor;
        let on = (&a.device().without_autodiff(), wide(a.dtype()));
        let [zero, one] = [0.0, 1.0].map(|it| AnyTensor::from(Tensor::<2>::full([1, 1], it, on)));
        probes.extend((entry..).zip([zero, one.clone(), one]));
    }
    let merged = replace_tensors(module, tensors.len(), |at| probes.remove(&at)).materialize();

    let entries = HashMap::<_, _>::from_iter(taken.iter().map(|(&entry, path)| (&**path, entry)));
    let mut adapters = HashMap::new();
    let module = replace(merged, &mut |path, scale| {
        let [base, a, b] =
            [0, 1, 2].map(|at| Some(tensors[entries.get(path)? + at].tensor.clone()));
        let adapter = Adapter {
            a: a?.into_typed(),
            b: b?.into_typed(),
            scale: scale.without_autodiff().into_typed(),
        };
        adapters.insert(path.to_owned(), adapter);
        Some((base?, None))
    });
    (module, adapters)
}

/// A model prepared for export with its LoRA adapters merged, since PyTorch's version of the model has no adapters.
pub(crate) struct Merged<M> {
    /// A module with the shapes and types of the merged model. Only its unsharded tensors have real values.
    pub(crate) outline: M,
    /// The adapters of the sharded weights, by path. Each is merged when its weight is exported.
    adapters: HashMap<String, Adapter>,
}

impl ShardedWeights {
    pub(crate) fn has_adapters(&self) -> bool {
        !self.plan.adapted.is_empty()
    }

    pub(crate) fn merged<M: Module>(&self, module: &M) -> Merged<M> {
        let mut sharded = self.plan.adapted.clone();
        sharded.retain(|_, path| self.weight(path).is_some());
        let (module, adapters) = take_adapters(module.valid(), &sharded);
        let outline = replace(module, &mut |path, placeholder| {
            // A merged weight has the type of its adapter.
            let like = adapters
                .get(path)
                .map_or(placeholder, |it| AnyTensor::from(it.a.clone()));
            Some((nan_in_shape(self.weight(path)?, &like), None))
        });
        Merged { outline, adapters }
    }
}

impl<M> Merged<M> {
    /// Merges the LoRA adapter, if any, of the sharded `weight` at `path` into `base`, the weight's gathered value.
    /// Returns the result as a record stores it, after the parameter's `on_save` mapper.
    pub(crate) fn value(
        &self,
        path: &str,
        weight: &Weight,
        mut base: TensorData,
        transport: &Transport,
    ) -> Result<TensorData, Error> {
        if let Some(adapter) = self.adapters.get(path) {
            let merged = adapter.merge(AnyTensor::from_data(base, &adapter.a.device()));
            base = transport.read(merged)?;
        }
        weight.to_saved(base)
    }
}
