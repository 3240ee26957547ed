//! Moving and adding up tensors among all ranks at once.
//!
//! Sending a model to each of N devices in turn takes N times as long as sending it to one. A
//! *collective* cuts it into chunks and keeps every link busy, so that its time hardly grows with N.
//!
//! | File | Job |
//! |---|---|
//! | `chunks`, `unpack` | tensors to chunks, and back |
//! | `tuning` | which route, and how large the chunks are |
//! | `schedule` | the moves of each round, as plain data |
//! | `copy`, `reduce` | what a rank does with a chunk: keep it, or add to it |
//! | `partial`, `local_sum` | weighted sums, and those of replicas that share a rank |

mod chunks;
mod copy;
mod local_sum;
mod partial;
mod reduce;
mod schedule;
mod tuning;
mod unpack;

use std::collections::HashSet;

pub(crate) use copy::Owned;
pub(crate) use local_sum::{add_within_ranks, balance};
pub(crate) use partial::Sums;

use self::schedule::{Move, Schedule};
use crate::error::Error;
use crate::params::AnyTensor;
use crate::runtime::{Content, Endpoint, Rounds, Transfer, Transport};

/// The ranks that take part in a collective, the home first, and how they are reached.
#[derive(Clone, Copy)]
pub(crate) struct Collective<'a> {
    pub(crate) ranks: &'a [Endpoint],
    pub(crate) transport: &'a Transport,
}

/// What the ranks hold of each chunk while a schedule runs.
trait Buffers {
    /// What rank `from` sends of `chunk`, if it has anything. This is asked once.
    fn send(&mut self, chunk: usize, from: usize) -> Option<AnyTensor>;

    /// Takes what has arrived. With `is_sent_on`, `send` will be asked for it later.
    fn receive(&mut self, step: Move, data: AnyTensor, is_sent_on: bool);
}

impl Collective<'_> {
    /// The one runner: it carries out any schedule, round by round.
    fn run(
        &self,
        schedule: &Schedule,
        content: Content,
        buffers: &mut dyn Buffers,
    ) -> Result<(), Error> {
        let moves = schedule.rounds.iter().flatten();
        let senders: HashSet<_> = moves.map(|step| (step.chunk, step.from)).collect();
        let mut rounds = Rounds::new(self.transport, content);
        for round in &schedule.rounds {
            let (mut transfers, mut made) = (Vec::new(), Vec::new());
            for moves in round.chunk_by(|a, b| (a.chunk, a.from) == (b.chunk, b.from)) {
                if let Some(tensor) = buffers.send(moves[0].chunk, moves[0].from) {
                    let source = &self.ranks[moves[0].from];
                    let targets = moves.iter().map(|step| &self.ranks[step.to]).collect();
                    transfers.push(Transfer {
                        tensor,
                        source,
                        targets,
                    });
                    made.extend_from_slice(moves);
                }
            }
            for (step, data) in made.into_iter().zip(rounds.run(transfers)?) {
                buffers.receive(step, data, senders.contains(&(step.chunk, step.to)));
            }
        }
        Ok(())
    }
}
