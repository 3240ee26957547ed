//! The record path of each tensor.

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{Bool, Int, Tensor};

/// Where a tensor stands in its module.
#[derive(Debug)]
pub(crate) struct Place {
    /// The tensor's key in a record, such as `encoder.layers.0.weight`.
    pub(crate) path: String,
    /// The field names that make up `path`, outermost first.
    pub(crate) names: Vec<String>,
    /// The types of the modules that contain the tensor, outermost first, such as `Struct:Linear`.
    pub(crate) containers: Vec<String>,
}

/// Returns the path and the enclosing modules of each tensor of `module`: first the floats, in visiting order, then the
/// ints and bools.
pub(crate) fn places<M: Module>(module: &M) -> Vec<Place> {
    let mut walker = Walker::default();
    module.visit(&mut walker);
    walker.places.append(&mut walker.others);
    walker.places
}

#[derive(Default)]
struct Walker {
    names: Vec<String>,
    containers: Vec<String>,
    places: Vec<Place>,
    others: Vec<Place>,
}

impl Walker {
    fn here(&self) -> Place {
        Place {
            path: self.names.join("."),
            names: self.names.clone(),
            containers: self.containers.clone(),
        }
    }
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
        self.places.push(self.here());
    }

    fn visit_int<const D: usize>(&mut self, _param: &Param<Tensor<D, Int>>) {
        self.others.push(self.here());
    }

    fn visit_bool<const D: usize>(&mut self, _param: &Param<Tensor<D, Bool>>) {
        self.others.push(self.here());
    }
}
