//! Where the time of parallel calls goes.
//!
//! A `Meter` times each stage of a call and counts the bytes of each transfer, if the user has turned reporting on. The
//! sums make up the public [`Report`], which `table` prints.

mod meter;
mod table;

use std::time::Duration;

use burn::tensor::Device;

pub(crate) use meter::{Content, Meter, Stage};

use crate::device::Endpoint;

/// Times and traffic, added up over calls. It prints as a table.
///
/// [`with_report`](crate::DataParallelConfig::with_report) turns reporting on, and
/// [`take_report`](crate::DataParallel::take_report) returns the report. Time outside the wrapper, such as loading data
/// or the `backward()` that follows a `par_run`, is not included.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The number of parallel calls that succeeded.
    pub calls: u64,
    /// Time spent splitting inputs and moving them to the replicas.
    pub scatter: Duration,
    /// Time spent copying weights and running statistics to the replicas.
    pub replicate: Duration,
    /// Time in which the replicas computed, from their start until the last had finished.
    pub apply: Duration,
    /// Time spent joining outputs, and on a loss that is computed from them.
    pub gather: Duration,
    /// Time spent adding up gradients and running statistics.
    pub reduce: Duration,
    /// Time spent in optimizer steps.
    pub update: Duration,
    /// Time spent reducing gradients while the backward pass still ran. It is a part of
    /// [`apply`](Self::apply), and in no other stage.
    pub hidden: Duration,
    /// The rows and times of each replica, in the order of the device list.
    pub replicas: Vec<ReplicaReport>,
    /// The bytes moved by each device that sent or received anything.
    pub traffic: Vec<Traffic>,
    /// Warnings about what made the calls slower than they could be, each with its cure.
    pub warnings: Vec<String>,
}

/// One replica's part of a [`Report`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReplicaReport {
    /// The replica's device.
    pub device: Device,
    /// The number of batch rows that the replica computed.
    pub rows: u64,
    /// Time until the replica's device had finished computing its shards.
    pub compute: Duration,
    /// The part of [`Report::apply`] in which this replica waited for slower replicas.
    pub waiting: Duration,
}

/// What one device sent and received, both counted together.
///
/// In a process group, the module's own device also counts the gradients and weights exchanged with other processes.
///
/// What burn moves by itself is not seen: a module's plain `Tensor` fields, an optimizer's state, and
/// gradients in the `backward()` that follows a `par_run`.
#[derive(Clone, derive_more::Debug)]
#[non_exhaustive]
pub struct Traffic {
    /// The device whose traffic this is.
    pub device: Device,
    /// Bytes of parameters.
    pub weight_bytes: u64,
    /// Bytes of the parameters' gradients.
    pub gradient_bytes: u64,
    /// Bytes of running statistics.
    pub statistic_bytes: u64,
    /// Bytes of inputs and outputs.
    pub batch_bytes: u64,
    /// The number of transfers.
    pub transfers: u64,
    /// The device with its name and back end. It is the key by which each transfer's bytes are added to this record.
    #[debug(skip)]
    endpoint: Endpoint,
}

impl Report {
    /// The time of all stages together.
    pub fn total(&self) -> Duration {
        self.scatter + self.replicate + self.apply + self.gather + self.reduce + self.update
    }

    /// Time spent copying weights, reducing gradients and updating weights while no replica computed. It leaves out the
    /// [`hidden`](Self::hidden) time, which overlapped with the backward pass.
    pub fn exposed(&self) -> Duration {
        self.replicate + self.reduce + self.update
    }

    /// The share of [`total`](Self::total), from 0 to 1, in which no replica computed its shard.
    /// More replicas do not shrink that time, so it limits the speed-up.
    pub fn serial_share(&self) -> f64 {
        match self.total() {
            Duration::ZERO => 0.0,
            total => 1.0 - self.apply.div_duration_f64(total),
        }
    }
}
