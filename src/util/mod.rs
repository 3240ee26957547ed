//! Small tools that use nothing of the crate but its error type.
//!
//! `tensor` handles tensors of any kind and shape. `bytes`, `pool` and `heap` save copies and page faults in host
//! memory. `file` replaces a file atomically, `panics` turns a panic into an error, and `random` derives numbers from a
//! seed.

pub(crate) mod bytes;
pub(crate) mod file;
pub(crate) mod heap;
pub(crate) mod panics;
pub(crate) mod pool;
pub(crate) mod random;
pub(crate) mod tensor;
