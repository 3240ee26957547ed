//! The record path of each tensor.

use burn::module::{Flag, Module, ModuleVisitor, Param};
use burn::tensor::{Bool, Int, Shape, Tensor};

/// Where a tensor stands in its module.
#[derive(Debug)]
pub(crate) struct Place {
    /// The tensor's key in a record, such as `encoder.layers.0.weight`.
    pub(crate) path: String,
    /// The field names that make up `path`, outermost first.
    pub(crate) names: Vec<String>,
    /// The types of the modules that contain the tensor, outermost first, such as `Struct:Linear`.
    pub(crate) containers: Vec<String>,
    pub(crate) shape: Shape,
    /// The name of the parameter's reparameterization, such as LoRA's, if it has one.
    pub(crate) reparameterization: Option<String>,
}

/// Returns the path and the enclosing modules of each tensor of `module`: first the floats, in visiting order, then the
/// ints and bools. Lazy parameters stay uninitialised.
pub(crate) fn places<M: Module>(module: &M) -> Vec<Place> {
    let mut walker = Walker::default();
    module.visit(&mut walker);
    walker.places.append(&mut walker.others);
    walker.places
}

/// Returns the path of each training flag of `module`, such as a dropout's, and whether the flag is on.
#[cfg(feature = "train")]
pub(crate) fn flags<M: Module>(module: &M) -> Vec<(String, bool)> {
    let mut walker = Walker::default();
    module.visit(&mut walker);
    walker.flags
}

#[derive(Default)]
struct Walker {
    names: Vec<String>,
    containers: Vec<String>,
    places: Vec<Place>,
    others: Vec<Place>,
    flags: Vec<(String, bool)>,
}

impl Walker {
    fn here(&self, shape: Shape) -> Place {
        Place {
            path: self.names.join("."),
            names: self.names.clone(),
            containers: self.containers.clone(),
            shape,
            reparameterization: None,
        }
    }
}

impl ModuleVisitor for Walker {
    fn enter_module(&mut self, name: &str, container_type: &str) {
        // burn visits a reparameterization right after its parameter.
        if let ("Reparameterization", Some(param)) = (container_type, self.places.last_mut()) {
            param.reparameterization = Some(name.to_owned());
        }
        self.names.push(name.to_owned());
        self.containers.push(container_type.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container_type: &str) {
        self.names.pop();
        self.containers.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.places.push(self.here(param.lazy_shape()));
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.others.push(self.here(param.lazy_shape()));
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.others.push(self.here(param.lazy_shape()));
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.flags.push((self.names.join("."), flag.is_enabled()));
    }
}
