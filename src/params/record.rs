//! A module's tensors as burn records them.
//!
//! burn's own `into_record` reads without a deadline, and its `load_record` replaces the ids.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{Bool, DType, Int, Tensor, TensorData};
use itertools::process_results;

use crate::error::Error;
use crate::util::tensor::AnyTensor;

/// A module's tensor of any kind, in the form that it is saved in: after its parameter's save mapper.
pub(crate) struct Recorded {
    pub(crate) path: String,
    pub(crate) id: ParamId,
    pub(crate) tensor: AnyTensor,
}

/// Identifies a tensor, by its path and id, for as long as it stays in its module. Both are needed, because cloned
/// layers share an id, and a new layer can take over a path.
pub(crate) type Key = (String, ParamId);

impl Recorded {
    pub(crate) fn key(&self) -> Key {
        (self.path.clone(), self.id)
    }
}

/// Returns every tensor of `module` in the form that it is saved in, in the order of a visit.
pub(crate) fn recorded<M: Module>(module: &M) -> Vec<Recorded> {
    let mut recorder = Recorder::default();
    module.visit(&mut recorder);
    recorder.found
}

/// Loads `value(index)` into each tensor of `module`, where `index` counts tensors of all kinds in visiting order. Each
/// tensor keeps its id and its dtype.
pub(crate) fn load_recorded<M: Module>(
    module: M,
    value: impl FnMut(usize) -> Result<TensorData, Error>,
) -> Result<M, Error> {
    // `fuse` keeps `value` from being called again once it has failed.
    process_results((0..).map(value), |values| {
        module.map(&mut RecordLoader(&mut values.fuse()))
    })
}

#[derive(Default)]
struct Recorder {
    names: Vec<String>,
    found: Vec<Recorded>,
}

macro_rules! record {
    ($($visit:ident: $Kind:ty),*) => {$(
        fn $visit<const D: usize>(&mut self, param: &Param<Tensor<D, $Kind>>) {
            self.found.push(Recorded {
                path: self.names.join("."),
                id: param.id,
                tensor: AnyTensor::from(param.transform_for_save().val()),
            });
        }
    )*};
}

impl ModuleVisitor for Recorder {
    fn enter_module(&mut self, name: &str, _container_type: &str) {
        self.names.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container_type: &str) {
        self.names.pop();
    }

    record!(visit_float: burn::tensor::Float, visit_int: Int, visit_bool: Bool);
}

/// A module mapper that loads the iterator's next value into each tensor that it meets, until the values end.
struct RecordLoader<'a>(&'a mut dyn Iterator<Item = TensorData>);

macro_rules! load {
    ($($map:ident: $Kind:ty),*) => {$(
        fn $map<const D: usize>(&mut self, param: Param<Tensor<D, $Kind>>) -> Param<Tensor<D, $Kind>> {
            let Some(data) = self.0.next() else { return param };
            let dtype = match (param.dtype(), data.dtype()) {
                (DType::QFloat(_), saved) | (_, saved @ DType::QFloat(_)) => saved,
                (own, _) => own,
            };
            let (tensor, id) = (Tensor::from_data(data, (&param.device(), dtype)), param.id);
            param.transform_for_load(tensor, id)
        }
    )*};
}

impl ModuleMapper for RecordLoader<'_> {
    load!(map_float: burn::tensor::Float, map_int: Int, map_bool: Bool);
}
