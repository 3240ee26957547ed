//! A module's tensors as burn records them.
//!
//! burn's own `into_record` reads without a deadline, and its `load_record` replaces the ids.

use std::iter::zip;

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::{Bool, DType, Int, Tensor, TensorData};
use itertools::process_results;

use super::path::{Place, places};
use super::visited::{Lister, Visited};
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

/// Returns every tensor of `module` in the form that it is saved in: first the floats, and then the ints and bools.
pub(crate) fn recorded<M: Module>(module: &M) -> Vec<Recorded> {
    let mut lister = Lister::default();
    lister.as_saved = true;
    let record = |(Place { path, .. }, Visited { id, tensor })| Recorded { path, id, tensor };
    zip(places(module), lister.list(module))
        .map(record)
        .collect()
}

/// Loads `value(index)` into each tensor of `module`, where `index` is the tensor's position in `recorded`. Each tensor
/// keeps its id and its dtype.
pub(crate) fn load_recorded<M: Module>(
    module: M,
    value: impl FnMut(usize) -> Result<TensorData, Error>,
) -> Result<M, Error> {
    // `fuse` keeps `value` from being called again once it has failed.
    process_results((0..).map(value), |values| {
        let values = &mut values.fuse();
        module
            .map(&mut FloatLoader(values))
            .map(&mut OtherLoader(values))
    })
}

/// A module mapper that loads the iterator's next value into each float tensor that it meets, until the values end.
struct FloatLoader<'a>(&'a mut dyn Iterator<Item = TensorData>);

/// A module mapper that loads the iterator's next value into each int or bool tensor that it meets.
struct OtherLoader<'a>(&'a mut dyn Iterator<Item = TensorData>);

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

impl ModuleMapper for FloatLoader<'_> {
    load!(map_float: burn::tensor::Float);
}

impl ModuleMapper for OtherLoader<'_> {
    load!(map_int: Int, map_bool: Bool);
}
