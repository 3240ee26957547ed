//! Letting go of a record's bytes once its optimizer has stepped.
//!
//! burn's loaded tensors are views of the record's bytes. The first step would change them in place, and so keep those
//! bytes beside a copy. If a tensor has a second handle, the step makes a new one, and the bytes go with that handle.

use burn::optim::{ModuleOptimizer, OptimizerRecord};

/// Loads `record`, and gives the second handle, which is to be dropped after the next step.
#[must_use]
pub(crate) fn load_for_step(
    optimizer: &mut ModuleOptimizer,
    record: OptimizerRecord,
) -> ModuleOptimizer {
    *optimizer = optimizer.clone().load_record(record);
    optimizer.clone()
}
