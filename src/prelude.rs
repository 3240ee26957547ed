//! What most programs use: `use burn_data_parallel::prelude::*;`. None of these names is in burn's own prelude.

#[cfg(feature = "train")]
pub use crate::LoaderConfig;
pub use crate::{
    DataParallel, DataParallelConfig, Exchange, Expose, Forward, Gather, Loss, NamedTensors,
    ProcessGroup, Scatter, ServiceConfig, Trainer, TrainerConfig, autocast, available_devices,
    parse_devices,
};
