//! The devices at run time: their worker threads, transfers between them, and measurements.

mod bookings;
pub(crate) mod deadline;
mod dispatch;
mod group;
mod heap;
mod member;
mod mesh;
mod rendezvous;
mod report;
mod topology;
mod transport;
mod turns;
mod workers;

pub(crate) use bookings::{Booking, Bookings, Request};
pub(crate) use group::Group;
pub(crate) use member::{Member, or_abort};
pub(crate) use mesh::{Mesh, ReplicaId};
pub(crate) use rendezvous::{Graphs, Rendezvous, Topic};
pub(crate) use report::{Content, Meter, Stage};
pub use report::{ReplicaReport, Report, Traffic};
pub(crate) use topology::{HOME, Topology};
#[cfg(feature = "remote")]
pub(crate) use transport::Calls;
#[cfg(feature = "flex")]
pub(crate) use transport::cpu_hop;
#[cfg(all(test, feature = "flex"))]
pub(crate) use transport::fake;
pub(crate) use transport::{
    BurnDriver, DEFAULT_BUCKET_BYTES, DEFAULT_TIMEOUT, Driver, Endpoint, Path, Read, Rounds,
    Transfer, Transport, distinct,
};
pub use workers::Workers;
pub(crate) use workers::{STACK_BYTES, refuse_nested_call};
