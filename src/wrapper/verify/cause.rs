//! Why replicas give another answer than one device, and what to do about it.

use super::answer::{Difference, Quantity};
use crate::engine::batch::Meaning;
use crate::error::Error;

pub(super) const RANDOMNESS: &str = "the cause is randomness, since two runs on one device differ too; \
    turn off dropout and its like while you verify";
pub(super) const SUM_AS_MEAN: &str = "the likely cause is a sum declared as a mean; use `Loss::sum` or \
    `Sum` for it, and declare the count of a mean that is not over rows";
pub(super) const MEAN_AS_SUM: &str = "the likely cause is a mean, or a term that does not depend on the \
    rows, declared as a sum; use `Loss::mean` or `Mean` for it";
const BATCH_AXIS: &str = "the likely cause is a wrong batch axis; use `Along` where the batch \
    is not on dimension 0, `Samples` in place of a `Vec` with one tensor \
    per row, and `Sum` or `Mean` for a summary of the rows";
const COUPLED_ROWS: &str = "the likely cause is that rows depend on each other, so compute that part on the \
    gathered output, as `par_backward_gathered` does";
const STATE: &str = "the likely cause is running state that is not a mean over rows; compute \
    its update from `all_reduce`";

impl Difference {
    /// Explains to the user why the replicas' result most likely differs from one device's, once randomness and a loss
    /// wrongly declared as a sum or mean are ruled out. `split_norm` names a plain `BatchNorm` that normalises each
    /// replica's rows by themselves, if the model has one.
    pub(super) fn guess_cause(&self, split_norm: Option<String>) -> String {
        if self.is_in_shape {
            return BATCH_AXIS.to_owned();
        }
        if let Some(layer) = split_norm {
            return format!(
                "the likely cause is {layer}, which normalises each shard by itself; make it a \
                 `SyncBatchNorm`, freeze it, or accept the difference if the shards are large"
            );
        }
        match self.quantity {
            Quantity::State => STATE.to_owned(),
            Quantity::Output(Meaning::Mean) => SUM_AS_MEAN.to_owned(),
            Quantity::Output(Meaning::Sum) => MEAN_AS_SUM.to_owned(),
            Quantity::Output(Meaning::Rows) => format!(
                "{COUPLED_ROWS}; or else the batch is on another axis, which `Along` declares"
            ),
            Quantity::Loss | Quantity::Gradient => format!(
                "{COUPLED_ROWS}; or else the loss is a mean over something other than rows, whose count \
                 `Loss::mean_over` takes, for each term by itself"
            ),
        }
    }

    pub(super) fn into_error(self, cause: String) -> Error {
        Error::Differs {
            name: self.name,
            difference: self.text,
            cause,
        }
    }
}
