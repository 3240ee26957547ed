//! LoRA's adapters on a module with sharded weights.
//!
//! burn allows a parameter one reparameterization, and a sharded weight needs that for its hook. So the adapters are
//! taken off the module that a closure gets, and the hooks apply them.

use std::collections::{BTreeMap, HashMap};

use burn::module::{LoraAdapter, Module, ModuleVisitor, Param, Reparameterization};
use burn::tensor::{Tensor, TensorData};

use super::attach::{nan_in_shape, replace};
use super::{ShardedWeights, Weight};
use crate::device::transport::Transport;
use crate::error::Error;
use crate::params::{replace_tensors, visited_tensors};
use crate::util::tensor::{AnyTensor, cast, wide, widen};

/// It adds `scale * a @ b` to a weight.
#[derive(Clone)]
pub(crate) struct Adapter {
    pub(super) a: Tensor<2>,
    pub(super) b: Tensor<2>,
    /// One element.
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
        AnyTensor::new(adapter.apply::<2>(base.into_tensor(shape.into())))
    }

    /// The gradients of `a` and `b`, from that of the merged weight.
    pub(super) fn gradients(&self, grad: AnyTensor) -> [AnyTensor; 2] {
        let (Self { a, b, .. }, shape) = (self.plain(), grad.shape());
        let grad = cast(grad.into_tensor::<2, _>(shape), a.dtype());
        let both = [
            grad.clone().matmul(b.transpose()),
            a.transpose().matmul(grad),
        ];
        both.map(|grad| AnyTensor::new(self.scaled(grad)))
    }

    fn scaled(&self, tensor: Tensor<2>) -> Tensor<2> {
        let dtype = tensor.dtype();
        cast(widen(tensor) * self.scale.clone(), dtype)
    }
}

/// The entry and the path of each weight that has an adapter. The adapter's `a` and `b` are the next two entries.
pub(super) fn adapted<M: Module>(module: &M) -> Result<BTreeMap<usize, String>, Error> {
    #[derive(Default)]
    struct Finder {
        names: Vec<String>,
        entries: usize,
        adapted: BTreeMap<usize, String>,
        other: Option<String>,
    }
    impl ModuleVisitor for Finder {
        fn enter_module(&mut self, name: &str, container_type: &str) {
            match (container_type, name) {
                ("Reparameterization", LoraAdapter::NAME) => {
                    self.adapted.insert(self.entries - 1, self.names.join("."));
                }
                ("Reparameterization", _) => self.other = Some(self.names.join(".")),
                _ => {}
            }
            self.names.push(name.to_owned());
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.names.pop();
        }

        fn visit_float<const D: usize>(&mut self, _: &Param<Tensor<D>>) {
            self.entries += 1;
        }
    }
    let mut finder = Finder::default();
    module.visit(&mut finder);
    match finder.other {
        None => Ok(finder.adapted),
        Some(path) => Err(Error::config(format!(
            "`{path}` has another reparameterization than burn's LoRA, and sharded weights allow no other; merge it \
             with `materialize()`, or train it with `init`"
        ))),
    }
}

/// `module` without adapters, and by path those that the weights in `taken` had. Any other adapter is merged.
///
/// burn shows an adapter's scale to no visitor, and removes an adapter only by merging it. So it is given a weight
/// of one 0 and factors of one 1 to merge, which leaves the scale.
pub(super) fn take_adapters<M: Module>(
    module: M,
    taken: &BTreeMap<usize, String>,
) -> (M, HashMap<String, Adapter>) {
    let (tensors, mut probes) = (visited_tensors(&module), HashMap::new());
    for &entry in taken.keys() {
        let a = &tensors[entry + 1].tensor;
        let on = (&a.device().without_autodiff(), wide(a.dtype()));
        let [zero, one] = [0.0, 1.0].map(|it| AnyTensor::new(Tensor::<2>::full([1, 1], it, on)));
        probes.extend((entry..).zip([zero, one.clone(), one]));
    }
    let merged = replace_tensors(module, tensors.len(), |at| probes.remove(&at)).materialize();

    let entries = HashMap::<_, _>::from_iter(taken.iter().map(|(&entry, path)| (&**path, entry)));
    let matrix = |tensor: AnyTensor| tensor.clone().into_tensor(tensor.shape());
    let mut adapters = HashMap::new();
    let module = replace(merged, &mut |path, scale| {
        let [base, a, b] =
            [0, 1, 2].map(|at| Some(tensors[entries.get(path)? + at].tensor.clone()));
        let adapter = Adapter {
            a: matrix(a?),
            b: matrix(b?),
            scale: matrix(scale.without_autodiff()),
        };
        adapters.insert(path.to_owned(), adapter);
        Some((base?, None))
    });
    (module, adapters)
}

/// A module for an export, in which PyTorch's twin has no place for adapters.
pub(crate) struct Merged<M> {
    /// It has the shapes and types of the merged model, and the values of its small tensors.
    pub(crate) outline: M,
    /// Those of the sharded weights, by path.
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
        let outline = replace(module, &mut |path, stand_in| {
            // A merged weight has the type of its adapter.
            let like = adapters
                .get(path)
                .map_or(stand_in, |it| AnyTensor::new(it.a.clone()));
            Some((nan_in_shape(self.weight(path)?, &like), None))
        });
        Merged { outline, adapters }
    }
}

impl<M> Merged<M> {
    /// The sharded `weight` at `path` with its adapter, as a record has it. `base` is its whole value.
    pub(crate) fn value(
        &self,
        path: &str,
        weight: &Weight,
        mut base: TensorData,
        transport: &Transport,
    ) -> Result<TensorData, Error> {
        if let Some(adapter) = self.adapters.get(path) {
            let merged = adapter.merge(AnyTensor::from_data(base, &adapter.a.device()));
            base = transport.read_any(merged)?;
        }
        weight.to_saved(base)
    }
}
