//! Sending gradients while the backward pass still runs.
//!
//! The gradients of the last layers are ready long before those of the first. So the parameters are put into a few
//! *buckets*, in the order in which their gradients were ready in the previous call. Each replica has a *gradient hook*
//! on its backward pass, which sends each full bucket to the *reducer*. The reducer, on a thread of its own, waits for
//! that bucket from all replicas, and passes it to the destination to be reduced:
//!
//! ```text
//! replicas  | forward | backward 1 | backward 2 | backward 3 | backward 4 |
//! reducer                          | bucket 1 | | bucket 2 | | bucket 3 | | bucket 4 |
//! ```
//!
//! Sending early is a guess, since a gradient can grow after it has been sent: a layer may be used more often than last
//! time. So the replicas also keep their gradients. If a gradient has grown, or was misread, the reducer's work is
//! dropped, and all gradients are reduced after the backward pass, as they are without overlap.
//!
//! In a group, all processes have the same buckets, and their reducers handle them in the same order. A process that
//! has no backward pass contributes the sums of its earlier batches.

mod background;
mod hook;
mod order;
mod reducer;

pub(crate) use background::count_buckets;
pub(super) use background::{Background, warn_of_no_overlap};
pub(super) use hook::GradientHook;
pub(super) use order::GradientOrder;
