//! What most programs use: `use burn_data_parallel::prelude::*;`. None of these names is in burn's own prelude.

pub use crate::batch::{Gather, Scatter};
pub use crate::derives::{Expose, Gather, Scatter};
pub use crate::device_list::parse_devices;
pub use crate::devices::available_devices;
pub use crate::engine::Loss;
pub use crate::exchange::{Exchange, NamedTensors};
pub use crate::expose::Expose;
pub use crate::group::ProcessGroup;
#[cfg(feature = "train")]
pub use crate::loader::LoaderConfig;
pub use crate::nn::autocast;
pub use crate::service::ServiceConfig;
pub use crate::trainer::{Trainer, TrainerConfig};
pub use crate::wrapper::{DataParallel, DataParallelConfig, Forward};
