//! The sharded optimizer update, as in ZeRO. Each *owner* (a device or a CPU replica) keeps the optimizer's state for
//! some *slices* of the parameters, and steps burn's optimizer on each slice as if it were a parameter. The new slices
//! are then all-gathered.
//!
//! | File | Job |
//! |---|---|
//! | `update` | one update, from the owners' gradients to new weights on every device |
//! | `norm` | the gradients' norm |
//! | `step` | the optimizer's step on some slices |
//! | `state`, `parameter_state`, `slice_state` | the optimizer's state, slice by slice |
//! | `sharing` | how that state is divided among the processes of a group, and sent between them |
//! | `parameter` | a trainable parameter's id, path, shape and type |

mod norm;
mod parameter;
mod parameter_state;
mod sharing;
mod slice_state;
mod state;
mod step;
mod update;

pub(crate) use state::OptimizerState;
pub(crate) use step::{Rate, check_rate};
pub(crate) use update::{Gradients, ShardedUpdate, Stepped};
