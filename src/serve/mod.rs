//! Inference on many batches at once: a `Service` for requests, and `par_stream` for a data set.
//!
//! Both run on *lanes*: threads that each make one ordinary call of `DataParallel` at a time, with a whole batch on one
//! replica. A service's lanes take requests from `queue.rs`, and `run.rs` joins them into a batch and splits the output
//! again. A stream's lanes take batches from an iterator. Results return through the channel in `reply.rs`.

mod lane;
mod queue;
mod reply;
mod run;
mod service;
mod stream;

pub use service::{Service, ServiceConfig};
