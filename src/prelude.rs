//! The names that most programs use: `use burn_data_parallel::prelude::*;`. None of them is in burn's own prelude.
//!
//! [`DataParallel`] wraps a model, and [`TrainerConfig`] makes a [`Trainer`] for it. With the `train` feature,
//! `LoaderConfig` makes a `Loader`, and `RunConfig` makes a `Run`, which saves checkpoints while it trains and resumes
//! from them.

pub use crate::comm::group::ProcessGroup;
pub use crate::derives::{Expose, Gather, Scatter};
pub use crate::device::available_devices;
pub use crate::device::parse_devices;
pub use crate::engine::Loss;
pub use crate::engine::batch::{Gather, Scatter};
pub use crate::named::exchange::{Exchange, NamedTensors};
pub use crate::named::expose::Expose;
pub use crate::nn::autocast;
pub use crate::serve::ServiceConfig;
#[cfg(feature = "train")]
pub use crate::train::{LoaderConfig, RunConfig};
pub use crate::train::{Trainer, TrainerConfig};
pub use crate::wrapper::{DataParallel, DataParallelConfig, Forward};
