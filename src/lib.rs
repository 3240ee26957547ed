//! Run one [burn] model on all your GPUs, CPU cores or machines, with the answer that one device
//! would give.
//!
//! ```
//! use burn::{nn::LinearConfig, optim::AdamConfig, prelude::*};
//! use burn_data_parallel::prelude::*;
//!
//! let devices = available_devices();
//! let device = devices[0].clone().autodiff();
//! let mut model = DataParallel::new(LinearConfig::new(3, 1).init(&device), devices)?;
//! let mut optim = AdamConfig::new().init();
//!
//! let (x, y) = (Tensor::<2>::ones([8, 3], &device), Tensor::<2>::zeros([8, 1], &device));
//! let step = model.par_backward((x, y), |net, (x, y)| {
//!     Loss::mean((net.forward(x) - y).square().mean())
//! })?;
//! model = optim.step(1e-3, model, step.grads);
//! # Ok::<(), burn_data_parallel::Error>(())
//! ```
//!
//! The [`prelude`] exports what most programs need. The table lists the whole crate by task:
//!
//! | To | See |
//! |---|---|
//! | wrap a model and run it | [`DataParallel`], [`DataParallelConfig`], [`Forward`], [`NotWrapped`] |
//! | choose devices | [`available_devices`], [`parse_devices`] |
//! | train | [`Trainer`], [`TrainerConfig`], [`Loss`], [`Update`], [`Evaluation`], [`autocast`] |
//! | load a data set, save while training, and resume exactly | `Run`, `RunConfig`, `Loader`, `LoaderConfig` |
//! | train with a process on each machine or card | [`ProcessGroup`] |
//! | train a model that is larger than a device | [`ShardedTrainer`]; for a loop that serves both trainers, [`Whole`] and [`Sharded`] |
//! | train in a loop with your own optimizer | [`DataParallel::par_backward`], [`Step`], [`ShardedOptimizer`] |
//! | serve requests, data sets and decoders | [`Service`], [`ServiceConfig`], [`DataParallel::par_run`], [`DataParallel::par_stream`], [`Kept`] |
//! | check the answer on your own model | [`Trainer::verify`], [`DataParallel::par_verify`], [`DataParallel::par_verify_backward`] |
//! | pass batches in | [`Scatter`](trait@Scatter) and its derive, [`Shared`], [`Along`], [`Rows`], [`Samples`]; by hand, [`Measure`] and [`Split`] |
//! | get outputs back | [`Gather`](trait@Gather) and its derive, [`Mean`], [`Sum`], [`Apart`]; by hand, [`Join`] |
//! | keep running state exact | `SyncBatchNorm`, [`all_reduce`], [`Reduce`] |
//! | reach a model's fields and state | [`Expose`](trait@Expose), [`FieldInfo`], [`Watch`], [`Snapshot`] |
//! | read and set weights by name, also PyTorch's | [`Exchange`], [`NamedTensors`], [`Imported`] |
//! | see where the time goes | [`Report`], [`ReplicaReport`], [`Traffic`] |
//! | handle a failure | [`Error`], [`FaultKind`] |
//! | build something else from the parts | [`scatter`], [`replicate`], [`parallel_apply`], [`gather`], [`Shard`], [`Workers`] |
//!
//! # Features
//!
//! | Feature | Gives |
//! |---|---|
//! | `flex` (default) | the CPU back end with SIMD and threads, and `SyncBatchNorm` on every back end |
//! | `train` (default) | `Run` and `Loader`, and `TrainStep` and `InferenceStep` for burn's `Learner` |
//! | `pytorch` (default) | reading the files of `torch.save` |
//! | `cuda`, `rocm` | NVIDIA's and AMD's GPUs, with fusion and autotune |
//! | `wgpu` | any vendor's GPUs, with fusion and autotune |
//! | `metal`, `vulkan` | `wgpu`, with kernels compiled for that API |
//! | `tch` | LibTorch, with its threads limited per replica |
//! | `mpi` | groups of processes under `mpirun` and `srun` |
//! | `remote` | the devices of other machines |
//! | `tracing` | a debug span for each stage and each replica |
#![cfg_attr(docsrs, feature(doc_cfg))]

mod comm;
mod compat;
mod derives;
mod device;
mod engine;
mod error;
#[cfg(all(doctest, feature = "flex", feature = "train"))]
#[path = "tests/manual.rs"]
mod manual;
mod named;
mod nn;
mod params;
pub mod prelude;
mod serve;
#[cfg(all(test, feature = "flex"))]
mod tests;
mod train;
mod util;
mod wrapper;

pub use comm::group::{ProcessGroup, Reduce};
#[doc(hidden)]
pub use derives::derive_support;
pub use derives::{Expose, Gather, Scatter};
pub use device::report::{ReplicaReport, Report, Traffic};
pub use device::{available_devices, parse_devices};
pub use engine::batch::{
    Along, Apart, Gather, Join, Kept, Mean, Measure, Rows, Samples, Scatter, Shard, Shared, Split,
    Sum, gather, scatter,
};
pub use engine::weights::replicate;
pub use engine::{Loss, Step, Workers, parallel_apply};
pub use error::{Error, FaultKind};
pub use named::exchange::{Exchange, Imported, NamedTensors};
pub use named::expose::{Expose, FieldInfo};
#[cfg(feature = "flex")]
pub use nn::{SyncBatchNorm, SyncBatchNormConfig};
pub use nn::{all_reduce, autocast};
pub use serve::{Service, ServiceConfig};
pub use train::{
    Evaluation, Sharded, ShardedOptimizer, ShardedTrainer, Trainer, TrainerConfig, Update, Whole,
};
#[cfg(feature = "train")]
pub use train::{Loader, LoaderConfig, Run, RunConfig};
pub use wrapper::{DataParallel, DataParallelConfig, Forward, NotWrapped, Snapshot, Watch};
