//! `Expose` for the wrapper, which reads and sets the wrapped module's fields by name.

use burn::module::Module;

use super::DataParallel;
use crate::error::Error;
use crate::named::expose::{Expose, FieldInfo};

impl<M: Module + Expose> Expose for DataParallel<M> {
    fn field_names(&self) -> &'static [&'static str] {
        M::field_names(self)
    }

    fn field<T: 'static>(&self, name: &str) -> Result<&T, Error> {
        M::field(self, name)
    }

    fn set_field<T: 'static>(&mut self, name: &str, value: T) -> Result<(), Error> {
        try_on_clone(self, |module| module.set_field(name, value))
    }

    fn parse_field(&mut self, path: &str, text: &str) -> Result<(), Error> {
        try_on_clone(self, |module| module.parse_field(path, text))
    }

    fn describe_fields(&self) -> Vec<FieldInfo> {
        M::describe_fields(self)
    }
}

/// Runs `write` on a clone of the module first, so that a failed write does not count as a change of the model.
fn try_on_clone<M: Module>(
    model: &mut DataParallel<M>,
    write: impl FnOnce(&mut M) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut module = M::clone(model);
    write(&mut module)?;
    model.replace(module);
    Ok(())
}
