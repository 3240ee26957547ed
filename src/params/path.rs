//! The record path of each float tensor.

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::Tensor;

/// Where a tensor stands in its module.
#[derive(Debug)]
pub(crate) struct Place {
    /// Its key in a record, such as `encoder.layers.0.weight`.
    pub(crate) path: String,
    /// The types that hold it, outermost first, such as `Struct:Linear`.
    pub(crate) containers: Vec<String>,
}

/// One place per entry of the module's layout.
pub(crate) fn places<M: Module>(module: &M) -> Vec<Place> {
    let mut walker = Walker::default();
    module.visit(&mut walker);
    walker.places
}

#[derive(Default)]
struct Walker {
    names: Vec<String>,
    containers: Vec<String>,
    places: Vec<Place>,
}

impl ModuleVisitor for Walker {
    fn enter_module(&mut self, name: &str, container_type: &str) {
        self.names.push(name.to_owned());
        self.containers.push(container_type.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container_type: &str) {
        self.names.pop();
        self.containers.pop();
    }

    fn visit_float<const D: usize>(&mut self, _param: &Param<Tensor<D>>) {
        self.places.push(Place {
            path: self.names.join("."),
            containers: self.containers.clone(),
        });
    }
}
