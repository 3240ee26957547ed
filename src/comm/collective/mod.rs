//! Collectives, which copy and add up tensors among all devices at once.
//!
//! Sending a model to each of N devices in turn takes N times as long as sending it to one. A
//! *collective* cuts it into chunks and keeps every link busy, so that its time hardly grows with N.
//!
//! | File | Job |
//! |---|---|
//! | `chunks`, `unpack` | tensors to chunks, and back |
//! | `tuning` | which route, and how large the chunks are |
//! | `schedule` | the moves of each round, as plain data |
//! | `copy`, `reduce_scatter` | what a device does with a chunk that arrives: keep it, or add to it |
//! | `broadcast` | the copies among CUDA cards, where NCCL has the schedule |
//! | `partial` | weighted sums |
//!
//! A training step sees only a `Partition`, which says who owns which elements, and a `Communicator`, which moves them.
//!
//! | File | Job |
//! |---|---|
//! | `partition`, `communicator` | the `Partition` table and the `Communicator` trait |
//! | `local` | the communicator among the devices of one process |
//! | `cards` | the communicator among CUDA cards, in one process or in many, on NCCL |
//! | `across`, `late` | the communicator among processes, and its all-gather that overlaps the next call |

mod across;
#[cfg(feature = "cuda")]
mod broadcast;
#[cfg(feature = "cuda")]
mod cards;
mod chunks;
mod communicator;
mod copy;
mod late;
mod local;
mod partial;
mod partition;
mod reduce_scatter;
mod schedule;
#[cfg(all(test, feature = "flex"))]
mod tests;
mod tuning;
mod unpack;

use itertools::Itertools;

pub(crate) use communicator::{Communicator, Handle, NewWeights, Sliced, Updated};
pub(crate) use copy::Owned;
pub(crate) use late::LateGather;
pub(crate) use local::Local;
pub(crate) use partial::{Addends, DeviceSums, Squares, Sums};
pub(crate) use partition::{OwnerCount, Partition, Slice, range_of};

use self::schedule::{Move, Schedule};
use crate::device::Endpoint;
use crate::device::report::Content;
use crate::device::transport::{Transfer, Transport};
use crate::error::Error;
use crate::util::tensor::AnyTensor;

/// The devices that take part in a collective, the model's own device first, and the transport that reaches them.
#[derive(Clone, Copy)]
pub(crate) struct Collective<'a> {
    pub(crate) devices: &'a [Endpoint],
    pub(crate) transport: &'a Transport,
}

/// The data of each chunk on each device while a schedule runs. An implementation either copies chunks or adds them up.
trait Buffers {
    /// Returns the data that device `from` sends for `chunk`, or `None` if it holds none. `is_last` says that the
    /// device will not send this chunk again. A sum is sent only once.
    fn send(&mut self, chunk: usize, from: usize, is_last: bool) -> Option<AnyTensor>;

    /// Stores `data`, the chunk that the transfer `step` has delivered. If `is_sent_on`, the receiving device will
    /// later forward the chunk through `send`.
    fn receive(&mut self, step: Move, data: AnyTensor, is_sent_on: bool);
}

impl Collective<'_> {
    /// Carries out the transfers of `schedule`, one round of simultaneous transfers after another. It takes the data to
    /// send from `buffers`, and stores there what arrives.
    fn run(
        &self,
        schedule: &Schedule,
        content: Content,
        buffers: &mut dyn Buffers,
    ) -> Result<(), Error> {
        let transfers =
            |round| <[Move]>::chunk_by(round, |a, b| (a.chunk, a.from) == (b.chunk, b.from));
        let all = schedule.rounds.iter().flat_map(|round| transfers(round));
        let mut sends_left = all.counts_by(|moves| (moves[0].chunk, moves[0].from));
        for round in &schedule.rounds {
            let (mut sent, mut made) = (Vec::new(), Vec::new());
            for moves in transfers(round) {
                let Move { chunk, from, .. } = moves[0];
                let left = sends_left.entry((chunk, from)).or_default();
                *left -= 1;
                if let Some(tensor) = buffers.send(chunk, from, *left == 0) {
                    made.extend_from_slice(moves);
                    sent.push(Transfer {
                        tensor,
                        source: &self.devices[from],
                        targets: moves.iter().map(|step| &self.devices[step.to]).collect(),
                    });
                }
            }
            let arrived = self.transport.round(sent, Some(content))?;
            for (step, data) in made.into_iter().zip(arrived) {
                buffers.receive(step, data, sends_left.contains_key(&(step.chunk, step.to)));
            }
        }
        Ok(())
    }
}
