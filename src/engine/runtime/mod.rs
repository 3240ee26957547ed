//! The replicas at run time: their threads, which call may use them, and where they wait for each other.
//!
//! A `Mesh` owns a thread pool for each replica. A call books some replicas, and dispatches one job to each. Inside its
//! job a replica is a `Member` of the call's `Rendezvous`, through which it exchanges values with the other replicas.

mod bookings;
mod dispatch;
mod lanes;
mod member;
mod mesh;
#[cfg(feature = "cuda")]
mod on_cards;
mod rendezvous;
mod shared_graph;
mod threads;
mod turns;

pub(crate) use bookings::{Booking, BookingRequest};
pub(crate) use member::{Member, or_abort};
pub(crate) use mesh::{Mesh, ReplicaId};
pub(crate) use rendezvous::{Graphs, Peers, Rendezvous, Topic};
pub(crate) use shared_graph::SharedGraph;
pub(crate) use threads::{JoinOnDrop, ReplicaThreads, refuse_nested_call};
