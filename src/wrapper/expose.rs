//! A model's fields by name.

use burn::module::Module;

use crate::error::Error;
use crate::wrapper::DataParallel;

/// A model's exposed fields by name, for run scripts and tuners. [Derive](derive@crate::Expose) it.
///
/// A wrapper has it whenever its module does. A write reaches every replica, and a read refreshes
/// nothing.
///
/// ```
/// # use burn::prelude::*;
/// use burn_data_parallel::{DataParallel, Expose};
///
/// #[derive(Module, Debug, Expose)]
/// struct Net { pub gain: f32 }
///
/// let mut model = DataParallel::new(Net { gain: 1.0 }, vec![Device::flex(); 2])?;
/// model.set_field("gain", 0.5_f32)?;
/// assert_eq!(model.field::<f32>("gain")?, &0.5);
/// assert_eq!(model.field_names(), ["gain"]);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
pub trait Expose {
    /// The names of the exposed fields, in the order of their declaration.
    fn field_names(&self) -> &'static [&'static str];

    /// The field called `name`.
    ///
    /// # Errors
    ///
    /// If there is no such field, or its type is not `T`.
    fn field<T: 'static>(&self, name: &str) -> Result<&T, Error>;

    /// Sets the field called `name`.
    ///
    /// # Errors
    ///
    /// If there is no such field, or its type is not `T`. Nothing changes then.
    fn set_field<T: 'static>(&mut self, name: &str, value: T) -> Result<(), Error>;
}

impl<M: Module + Expose> Expose for DataParallel<M> {
    fn field_names(&self) -> &'static [&'static str] {
        M::field_names(self)
    }

    fn field<T: 'static>(&self, name: &str) -> Result<&T, Error> {
        M::field(self, name)
    }

    fn set_field<T: 'static>(&mut self, name: &str, value: T) -> Result<(), Error> {
        // Checked first, so that a mistake does not cost a copy of the weights.
        M::field::<T>(self, name)?;
        M::set_field(self, name, value)?;
        self.publish_write();
        Ok(())
    }
}
