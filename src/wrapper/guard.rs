//! The compile-time guard against wrapping a model twice.

use burn::module::Module;

mod sealed {
    #[diagnostic::on_unimplemented(
        message = "`NotWrapped` cannot be implemented by hand",
        note = "every module that neither is nor holds a `DataParallel` has it already"
    )]
    pub trait Sealed {}

    #[diagnostic::do_not_recommend]
    impl<M: burn::module::Module + Unpin> Sealed for M {}
}

/// Every [`Module`] that neither is nor holds a [`DataParallel`](crate::DataParallel).
///
/// This trait is sealed and needs no derive. Generic code that wraps a model names it as a bound:
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// use burn_data_parallel::{DataParallel, NotWrapped};
///
/// fn wrap<M: NotWrapped>(model: M) -> DataParallel<M> {
///     DataParallel::new(model, [Device::flex()]).unwrap()
/// }
/// wrap(LinearConfig::new(2, 2).init(&Device::flex()));
/// ```
///
/// Calling `wrap` on its own result does not compile:
///
/// ```compile_fail,E0277
/// # use burn::{nn::LinearConfig, prelude::*};
/// # use burn_data_parallel::{DataParallel, NotWrapped};
/// # fn wrap<M: NotWrapped>(model: M) -> DataParallel<M> {
/// #     DataParallel::new(model, [Device::flex()]).unwrap()
/// # }
/// wrap(wrap(LinearConfig::new(2, 2).init(&Device::flex())));
/// ```
///
/// A module is judged by its fields too, so this compiles:
///
/// ```
/// # use burn::{nn::Linear, prelude::*};
/// # use burn_data_parallel::DataParallel;
/// #[derive(Module, Debug)]
/// struct Net { layers: Vec<Linear> }
/// DataParallel::new(Net { layers: vec![] }, [Device::flex()]).unwrap();
/// ```
///
/// A module with a wrapper in a field does not compile:
///
/// ```compile_fail,E0277
/// # use burn::{nn::Linear, prelude::*};
/// # use burn_data_parallel::DataParallel;
/// #[derive(Module, Debug)]
/// struct Net { layers: Vec<DataParallel<Linear>> }
/// DataParallel::new(Net { layers: vec![] }, [Device::flex()]).unwrap();
/// ```
///
/// The trait cannot be implemented by hand:
///
/// ```compile_fail,E0277
/// # use burn::{nn::Linear, prelude::*};
/// # use burn_data_parallel::{DataParallel, NotWrapped};
/// #[derive(Module, Debug)]
/// struct Net { layer: DataParallel<Linear> }
/// impl NotWrapped for Net {}
/// ```
///
/// A `Box`, an `Arc` or an `impl Unpin` hides a wrapper from the guard. A parallel call made from
/// inside a replica is therefore refused at run time as well, with
/// [`Error::NestedCall`](crate::Error::NestedCall).
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be wrapped in `DataParallel`: it may be, or hold, one already",
    label = "not known to be an unwrapped module",
    note = "wrap only the outermost model, once; `into_inner()` takes a wrapper off",
    note = "in generic code, write the bound `M: NotWrapped` in place of `M: Module`"
)]
pub trait NotWrapped: Module + sealed::Sealed {}

// `DataParallel` is `!Unpin`. Auto traits look through fields, so a module that holds a wrapper is `!Unpin` too.
#[diagnostic::do_not_recommend]
impl<M: Module + Unpin> NotWrapped for M {}
