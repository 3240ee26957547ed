//! Communication among devices and processes. `group` connects the processes and runs the protocol by which they agree.
//! `collective` moves weights and gradients among devices and processes, and `nccl` does so among CUDA cards.

pub(crate) mod collective;
pub(crate) mod group;
#[cfg(feature = "cuda")]
pub(crate) mod nccl;
