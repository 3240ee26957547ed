//! The sharded update: each owner has some *parts* of the parameters, and steps burn's optimizer on them.
//!
//! | File | Job |
//! |---|---|
//! | `update` | one update, from the owners' gradients to new weights on every rank |
//! | `norm` | the gradients' norm |
//! | `step` | the optimizer's step on some parts |
//! | `state`, `parameter_state`, `part_state` | the optimizer's state, part by part |
//! | `sharing` | how that state is divided, and its way between the processes of a group |
//! | `parameter` | what the optimizer knows of a parameter |

mod norm;
mod parameter;
mod parameter_state;
mod part_state;
mod sharing;
mod state;
mod step;
mod update;

pub(crate) use state::OptimizerState;
pub(crate) use step::{Rate, check_rate};
pub(crate) use update::{Gradients, ShardedUpdate, Stepped};
