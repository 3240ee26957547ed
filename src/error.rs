//! The crate's one error type.

use std::fmt;
use std::path::PathBuf;

use burn::tensor::Device;

pub(crate) const MAX_REPLICAS: usize = 1024;

/// Why a call failed. The message names the cause and the cure.
///
/// A failed call leaves the model, its running statistics and its optimizer as they were.
///
/// `Debug` prints the message too, so that `unwrap` and a `main` that returns the error show the cure.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device list is empty.
    #[error("no devices were given; pass at least one, such as `available_devices()`")]
    NoDevices,

    /// The device list is implausibly long.
    #[error(
        "more than {MAX_REPLICAS} devices were given; list each GPU once, or the CPU once per core"
    )]
    TooManyDevices,

    /// A setting, or a list of devices, cannot be used.
    #[error("{reason}")]
    #[non_exhaustive]
    Config {
        /// What is wrong, and what to use instead.
        reason: String,
    },

    /// The batch has no rows.
    #[error("the batch is empty (0 rows); skip empty batches before the call")]
    EmptyBatch,

    /// No process has passed a batch to the call. When training on streams, this means that every stream has ended.
    #[error(
        "the list of batches is empty in every process; if they come from a stream, it has ended"
    )]
    NoBatch,

    /// A `Loader`'s data set or batcher has failed.
    #[error(
        "cannot load {} of the data set: {message}; mend or remove the row, or go on with the next update",
        row_list(rows)
    )]
    #[non_exhaustive]
    Dataset {
        /// The index of the row at fault, or the indices of its whole batch if the row is not known.
        rows: Vec<usize>,
        /// What went wrong.
        message: String,
    },

    /// The input cannot be split among the replicas.
    #[error("cannot split `{path}`: {reason}")]
    #[non_exhaustive]
    Scatter {
        /// The part of the input at fault, such as `input.tokens`.
        path: String,
        /// What is wrong, and how to mend it.
        reason: String,
    },

    /// The replicas' outputs cannot be joined.
    #[error("cannot join `{path}`: {reason}")]
    #[non_exhaustive]
    Gather {
        /// The part of the output at fault, such as `output.logits`.
        path: String,
        /// What is wrong, and how to mend it.
        reason: String,
    },

    /// A replica panicked. If several did, the error describes the replica with the lowest index.
    #[error("replica {index} on {name} panicked: {message}")]
    #[non_exhaustive]
    Replica {
        /// The replica's place in the device list.
        index: usize,
        /// The replica's device.
        device: Box<Device>,
        /// The device's name in messages, such as `cuda:1`.
        name: String,
        /// The panic's message.
        message: String,
    },

    /// A device has failed. `kind` says whether it can still be used.
    #[error("{name} failed: {message}; {}", kind.cure())]
    #[non_exhaustive]
    Device {
        /// The device at fault.
        device: Box<Device>,
        /// The device's name in messages, such as `cuda:1`.
        name: String,
        /// What has happened to the device.
        kind: FaultKind,
        /// What the back end reported.
        message: String,
    },

    /// A device has failed, and a [`Trainer`](crate::Trainer) cannot go on by itself. Either weights or optimizer state
    /// were lost with the device, and must come from a checkpoint, or `with_recovery` has no replica left. In that case
    /// nothing is lost, and training can go on once a worker is back or other devices are set.
    #[error("{name} failed: {message}; {cure}")]
    #[non_exhaustive]
    Unrecoverable {
        /// The device that failed.
        device: Box<Device>,
        /// The device's name in messages, such as `cuda:1`.
        name: String,
        /// What the back end reported.
        message: String,
        /// What is lost, if anything, and how to go on.
        cure: &'static str,
    },

    /// Two workers answer this process, but cannot reach each other. Later calls send their tensors by way of this
    /// process, so the call can be made again.
    #[error("{reason}")]
    #[non_exhaustive]
    NoRoute {
        /// A message that names the two workers which cannot reach each other.
        reason: String,
    },

    /// A transfer between the CUDA cards of one process has failed or timed out, though every card answers. The next
    /// call restarts NCCL, so the call can be made again.
    #[error("{reason}")]
    #[non_exhaustive]
    Nccl {
        /// What NCCL or the CUDA driver has reported, and what to try.
        reason: String,
    },

    /// A collective call of a [`ProcessGroup`](crate::ProcessGroup) has failed. Every process gets this error, so all
    /// processes take the same branch.
    #[error("{}: {message}", at_fault(*rank, *kind))]
    #[non_exhaustive]
    Group {
        /// The rank of the process at fault. `None` if the processes disagree, as in their calls or settings, or if
        /// NCCL has stalled although all of them answer.
        rank: Option<usize>,
        /// What has happened to the process or its device, or `None` if no [`FaultKind`] describes the failure.
        kind: Option<FaultKind>,
        /// The cause and the cure.
        message: String,
    },

    /// Code on the calling thread panicked, such as a hand-written `Scatter` or `Gather`.
    #[error("the {stage} stage panicked: {message}")]
    #[non_exhaustive]
    Panic {
        /// What the crate was doing when the code panicked, such as `scatter` for splitting the input.
        stage: &'static str,
        /// The panic's message.
        message: String,
    },

    /// The queue of a [`Service`](crate::Service) is full. The request has not run.
    #[error("the service has {limit} requests waiting; try again later, or raise `with_max_queue`")]
    #[non_exhaustive]
    Overloaded {
        /// The largest number of requests that the queue holds.
        limit: usize,
    },

    /// A parallel call was made from inside the closure that another parallel call runs on each replica.
    #[error(
        "a parallel call was made from inside a replica; wrap only the outermost model, and call \
         plain methods on the replica that the closure receives"
    )]
    NestedCall,

    /// A training call was made on a module that tracks no gradients.
    #[error(
        "no parameter of the module requires a gradient; call `train()` on it, or build it on \
         `device.autodiff()`, and leave at least one parameter unfrozen"
    )]
    NotTraining,

    /// Two fields hold the same trainable parameter, and an optimizer would update only the first.
    #[error(
        "`{first}` and `{second}` are clones of one trainable parameter, and an optimizer would \
         update only the first; keep it in one field and use that field in both places"
    )]
    #[non_exhaustive]
    TiedParameter {
        /// The path of the first field that holds the parameter, which an optimizer would update.
        first: String,
        /// The path of a later field that holds a clone of the parameter, which would never be updated.
        second: String,
    },

    /// The losses that the replicas have computed on their rows of the batch cannot be combined.
    #[error("cannot use the loss: {reason}")]
    #[non_exhaustive]
    Loss {
        /// What is wrong, and how to mend it.
        reason: String,
    },

    /// A field of the module was asked for by name, but the module exposes no field of that name.
    #[error("no exposed field is named `{name}`; {}", field_cure(nearest.as_deref(), known))]
    #[non_exhaustive]
    UnknownField {
        /// The name asked for.
        name: String,
        /// The path of the exposed field that is most like `name`.
        nearest: Option<String>,
        /// The names of the exposed fields at the level where the path stopped matching.
        known: &'static [&'static str],
    },

    /// A field of the module that was accessed by name has another type than the one asked for.
    #[error("field `{name}` has type `{actual}`, not `{requested}`")]
    #[non_exhaustive]
    FieldType {
        /// The field's name.
        name: String,
        /// The field's type.
        actual: &'static str,
        /// The type asked for.
        requested: &'static str,
    },

    /// A field of the module was set by name from text that cannot be parsed as the field's type.
    #[error("cannot set field `{name}` of type `{type_name}` to `{text}`: {reason}")]
    #[non_exhaustive]
    FieldText {
        /// The field's path.
        name: String,
        /// The text given.
        text: String,
        /// The field's type.
        type_name: &'static str,
        /// What is wrong, and how to mend it.
        reason: String,
    },

    /// Tensors that were given by name, as from a weights file, do not fit the module or each other.
    #[error("the named tensors do not fit:\n  {}", first_lines(problems))]
    #[non_exhaustive]
    Mismatch {
        /// Every problem found, one line each. The message shows only the first few.
        problems: Vec<String>,
    },

    /// Stored data cannot be read or written in its format.
    #[error("{reason}")]
    #[non_exhaustive]
    Format {
        /// What is wrong with the data.
        reason: String,
    },

    /// A file cannot be read or written.
    #[error("cannot access {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// The system's error, which the message includes.
        cause: std::io::Error,
    },

    /// [`par_verify`](crate::DataParallel::par_verify) has found that the replicas do not give the
    /// answer of one device.
    #[error("`{name}` differs from one device's: {difference}; {cause}")]
    #[non_exhaustive]
    Differs {
        /// The first tensor that differs, such as `output.logits` or `gradient of head.weight`.
        name: String,
        /// How much the tensor differs, in words.
        difference: String,
        /// The likely cause, and its cure.
        cause: String,
    },

    /// The optimizer's state is lost, so nothing can be stepped or saved until some state is loaded.
    #[error(
        "the optimizer's state is lost; if a step has failed `with_in_place`, which keeps no second copy, `load` the \
         last checkpoint; if the record of a `ShardedOptimizer` could not be read, give it another through `load_record`"
    )]
    OptimizerStateLost,
}

/// What has happened to the device of an [`Error::Device`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum FaultKind {
    /// The device has died, or has not answered within the timeout. Go on without it.
    Lost,
    /// The device still works, but has run out of memory.
    OutOfMemory,
    /// The device still works, but an operation has failed on it, and would fail again.
    Panicked,
}

fn at_fault(rank: Option<usize>, kind: Option<FaultKind>) -> String {
    match (rank, kind) {
        (Some(rank), _) => format!("the process of rank {rank} failed"),
        (None, Some(_)) => "the group failed".to_owned(),
        (None, None) => "the processes differ".to_owned(),
    }
}

impl FaultKind {
    fn cure(self) -> &'static str {
        match self {
            Self::Lost => "if it is gone, go on without it through `set_devices`",
            Self::OutOfMemory => {
                "it is out of memory, so use `with_micro_batch`, or give it less through `with_shares`"
            }
            Self::Panicked => {
                "mend the operation; if it ran on a worker, the worker's log has the panic, and you \
                 connect anew through `parse_devices` and `set_devices`"
            }
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// The device that failed, or on which a replica panicked.
    ///
    /// A panic may be a bug in the closure. Only [`FaultKind::Lost`] is a reason to give a device up.
    pub fn device(&self) -> Option<&Device> {
        match self {
            Self::Replica { device, .. }
            | Self::Device { device, .. }
            | Self::Unrecoverable { device, .. } => Some(device),
            _ => None,
        }
    }

    pub(crate) fn config(reason: impl Into<String>) -> Self {
        Self::Config {
            reason: reason.into(),
        }
    }

    pub(crate) fn scatter(path: &str, reason: impl Into<String>) -> Self {
        let (path, reason) = (path.to_owned(), reason.into());
        Self::Scatter { path, reason }
    }

    pub(crate) fn loss(reason: impl Into<String>) -> Self {
        Self::Loss {
            reason: reason.into(),
        }
    }

    /// An error that says how the processes of a group differ, and blames no single process.
    pub(crate) fn differing(message: String) -> Self {
        let (rank, kind) = (None, None);
        Self::Group {
            rank,
            kind,
            message,
        }
    }

    pub(crate) fn format(reason: impl Into<String>) -> Self {
        Self::Format {
            reason: reason.into(),
        }
    }

    /// Turns an `Error::Device` into an `Error::Unrecoverable` with this `cure`. Any other error is returned unchanged.
    pub(crate) fn unrecoverable(self, cure: &'static str) -> Self {
        match self {
            Self::Device {
                device,
                name,
                message,
                ..
            } => Self::Unrecoverable {
                device,
                name,
                message,
                cure,
            },
            other => other,
        }
    }

    /// Fails if an option was set to 0. Each pair says whether an option is 0, and names the option's setter.
    pub(crate) fn unless_zero<const N: usize>(setters: [(bool, &str); N]) -> Result<(), Self> {
        match setters.into_iter().find(|(is_zero, _)| *is_zero) {
            Some((_, setter)) => Err(Self::config(format!(
                "`{setter}` was given 0; give it more"
            ))),
            None => Ok(()),
        }
    }

    /// Fails with `Error::Mismatch` if there are any `problems`.
    pub(crate) fn unless_empty(problems: Vec<String>) -> Result<(), Self> {
        match problems.is_empty() {
            true => Ok(()),
            false => Err(Self::Mismatch { problems }),
        }
    }
}

fn row_list(rows: &[usize]) -> String {
    let (shown, rest) = rows.split_at(rows.len().min(PROBLEMS_SHOWN));
    match (shown, rest.len()) {
        ([row], _) => format!("row {row}"),
        (_, 0) => format!("the rows {shown:?}"),
        (_, more) => format!("the rows {shown:?} and {more} more"),
    }
}

fn field_cure(nearest: Option<&str>, known: &[&str]) -> String {
    match (nearest, known.join(", ")) {
        (None, _) => "nothing is exposed there".to_owned(),
        (Some(path), names) if names.is_empty() => format!("the nearest is `{path}`"),
        (Some(path), names) => format!("the nearest is `{path}`, and the names are: {names}"),
    }
}

/// The most problems or rows that an error message lists. One mistake, such as a wrong prefix, can cause thousands.
pub(crate) const PROBLEMS_SHOWN: usize = 12;

fn first_lines(problems: &[String]) -> String {
    let (shown, rest) = problems.split_at(problems.len().min(PROBLEMS_SHOWN));
    let more = (!rest.is_empty()).then(|| format!("and {} more", rest.len()));
    Vec::from_iter(shown.iter().cloned().chain(more)).join("\n  ")
}
