//! Reads and sets a module's weights and gradients as plain arrays by name.
//!
//! A `Catalog` lists the module's tensors under their record paths. An export reads them into `NamedTensors` in host
//! memory. An import checks every value (`check.rs`) before it changes the module. `format.rs`, `stored.rs`, `load.rs`
//! and `pickle.rs` read and write files, and `pytorch/` converts names and layouts.

mod catalog;
mod check;
mod format;
mod load;
mod mean;
mod named;
#[cfg(feature = "pytorch")]
mod pickle;
mod pytorch;
mod stored;

use burn::module::Module;
use burn::optim::GradientsParams;

pub use named::NamedTensors;
pub use pytorch::Imported;
pub(crate) use pytorch::{export_each, import_each};

use self::catalog::{Catalog, Category};
use self::check::{Accepted, Needs};
use crate::compat::isolate;
use crate::error::Error;
use crate::params::{overwrite, read, register_gradients, replace_tensors};

/// Reads and sets the weights and gradients of any module, wrapped or not, by name.
///
/// Names and shapes are those of the module's record. Frozen parameters are left out, and a model
/// in validation mode gives the same names as in training.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// use burn_data_parallel::{DataParallel, Exchange, NamedTensors};
///
/// let layer = || LinearConfig::new(3, 2).init(&Device::flex());
/// let bytes = layer().named_parameters()?.to_bytes()?;
///
/// let mut model = DataParallel::new(layer(), vec![Device::flex(); 2])?;
/// model.set_parameters(&NamedTensors::from_bytes(&bytes)?)?;
/// assert!(model.named_parameters()?.names().eq(["bias", "weight"]));
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
///
/// The methods that read fail only if the module's device does.
pub trait Exchange: Module {
    /// Reads the trainable parameters into host memory.
    fn named_parameters(&self) -> Result<NamedTensors, Error> {
        export(self, Category::Parameter)
    }

    /// Returns the names of the trainable parameters in the order of their declaration, for exchanging them with a
    /// program that sends plain lists. [`NamedTensors`] itself is ordered by name.
    fn parameter_names(&self) -> Vec<String> {
        let catalog = Catalog::of(self);
        Vec::from_iter(catalog.parameters().map(|item| item.place.path.clone()))
    }

    /// Reads the running statistics, such as `BatchNorm`'s, into host memory.
    fn named_buffers(&self) -> Result<NamedTensors, Error> {
        export(self, Category::Buffer)
    }

    /// Sets every trainable parameter from `values`. Also sets any running statistics and int or bool parameters that
    /// `values` contains.
    ///
    /// Ids, devices, types and trainability stay, so an optimizer's state stays valid. Values of
    /// another float type are converted. Clones of the module are not touched.
    ///
    /// # Errors
    ///
    /// One [`Error::Mismatch`] lists every name that is missing, unknown or frozen, and every value
    /// that has another shape or is not finite. Nothing changes then.
    fn set_parameters(&mut self, values: &NamedTensors) -> Result<(), Error> {
        set(self, values, Needs::AllParameters)
    }

    /// Sets the tensors that `values` contains, and leaves the others unchanged. In all else it works like
    /// [`set_parameters`](Self::set_parameters).
    ///
    /// # Errors
    ///
    /// If a name is unknown or frozen, or a value has the wrong shape or is not finite. [`NamedTensors::retain`] can
    /// remove unwanted names. For a parameter that is cloned into several fields, give all of its names or none.
    fn set_some_parameters(&mut self, values: &NamedTensors) -> Result<(), Error> {
        set(self, values, Needs::SomeParameters)
    }

    /// Returns the gradients in `grads`, under the names of their parameters. A parameter without a gradient is left
    /// out.
    fn named_gradients(&self, grads: &GradientsParams) -> Result<NamedTensors, Error> {
        let catalog = Catalog::of(self);
        let values = catalog.items.iter().map(|item| item.form.gradient(grads));
        catalog.export(values.collect())
    }

    /// Converts gradients by name into the `GradientsParams` that an optimizer takes. This is the inverse of
    /// [`named_gradients`](Self::named_gradients).
    ///
    /// # Errors
    ///
    /// If a name is unknown or is not a trainable parameter's, or a value has the wrong shape or is not finite.
    fn gradients_from(&self, values: &NamedTensors) -> Result<GradientsParams, Error> {
        let values = Catalog::of(self).import(values, Needs::Gradients)?;
        Ok(register_gradients(self, values.floats))
    }

    /// Returns the `state_dict` of the equivalent PyTorch module: every tensor, whether it trains or not, converted as
    /// by [`NamedTensors::to_pytorch`]. An adapter such as LoRA is merged into its weight.
    ///
    /// # Errors
    ///
    /// If two tensors get the same PyTorch name, or the module lacks one of several tensors that PyTorch stacks into
    /// one, such as a gate of an LSTM.
    fn export_pytorch(&self) -> Result<NamedTensors, Error> {
        pytorch::export(self)
    }

    /// Loads the tensors of a PyTorch `state_dict` whose names match, into frozen parameters too, and reports which
    /// were loaded, skipped and missing. Names are converted as by [`NamedTensors::from_pytorch`].
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, prelude::*};
    /// # use burn_data_parallel::Exchange;
    /// let mut state = LinearConfig::new(3, 2).init(&Device::flex()).export_pytorch()?;
    /// state.remove("bias");
    /// let imported = LinearConfig::new(3, 2).init(&Device::flex()).import_pytorch(&state)?;
    /// assert_eq!((imported.loaded, imported.missing), (vec!["weight".into()], vec!["bias".into()]));
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If no name fits, a name is ambiguous, or a value has another shape or is not finite. Nothing
    /// changes then.
    fn import_pytorch(&mut self, state: &NamedTensors) -> Result<Imported, Error> {
        pytorch::import(self, state)
    }
}

impl<M: Module> Exchange for M {}

fn export<M: Module>(module: &M, kind: Category) -> Result<NamedTensors, Error> {
    let catalog = Catalog::of(module);
    catalog.export(read(module, |at| catalog.items[at].kind == kind))
}

fn set<M: Module>(module: &mut M, values: &NamedTensors, needs: Needs) -> Result<(), Error> {
    let catalog = Catalog::of(module);
    let Accepted { floats, mut others } = catalog.import(values, needs)?;
    let mut given = catalog.items.iter().zip(&floats);
    let sets_buffers = given.any(|(item, value)| item.kind == Category::Buffer && value.is_some());
    // Running statistics are written in place and shared with the module's clones, so this module first gets its own
    // copies of them.
    let own = if sets_buffers {
        isolate(module)
    } else {
        module.clone()
    };
    let (count, mut own) = (floats.len(), overwrite(own, floats));
    if others.iter().any(Option::is_some) {
        own = replace_tensors(own, count, |at| others[at.checked_sub(count)?].take());
    }
    *module = own;
    Ok(())
}
