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

use std::collections::{HashMap, HashSet};

pub(crate) use copy::Owned;
pub(crate) use local_sum::{add_within_ranks, balance};
pub(crate) use partial::{Addends, Sums};
pub(crate) use reduce::Summand;

use self::schedule::{Move, Schedule};
use crate::error::Error;
use crate::params::AnyTensor;
use crate::runtime::{Content, Endpoint, Group, Rounds, Transfer, Transport};

/// The ranks that take part in a collective, the home first, and how they are reached.
#[derive(Clone, Copy)]
pub(crate) struct Collective<'a> {
    pub(crate) ranks: &'a [Endpoint],
    pub(crate) transport: &'a Transport,
}

impl<'a> From<Group<'a>> for Collective<'a> {
    fn from(group: Group<'a>) -> Self {
        Self {
            ranks: &group.topology.ranks,
            transport: &group.mesh.transport,
        }
    }
}

/// What the ranks hold of each chunk while a schedule runs.
trait Buffers {
    /// What rank `from` sends of `chunk`, if it has anything. A sum is sent only once.
    fn send(&mut self, chunk: usize, from: usize, is_last: bool) -> Option<AnyTensor>;

    /// Takes what has arrived. With `is_sent_on`, `send` will be asked for it later.
    fn receive(&mut self, step: Move, data: AnyTensor, is_sent_on: bool);

    /// Does what can be done while `round` is under way, so that it does not hold up the `next`.
    fn meanwhile(&mut self, round: &[Move], next: &[Move]);
}

impl Collective<'_> {
    /// The one runner: it carries out any schedule, round by round.
    fn run(
        &self,
        schedule: &Schedule,
        content: Content,
        buffers: &mut dyn Buffers,
    ) -> Result<(), Error> {
        let mut sends_left: HashMap<_, usize> = HashMap::new();
        let transfers =
            |round| <[Move]>::chunk_by(round, |a, b| (a.chunk, a.from) == (b.chunk, b.from));
        for moves in schedule.rounds.iter().flat_map(|round| transfers(round)) {
            *sends_left
                .entry((moves[0].chunk, moves[0].from))
                .or_default() += 1;
        }
        let senders: HashSet<_> = sends_left.keys().copied().collect();
        let receive =
            |buffers: &mut dyn Buffers, made: &[Move], arrivals: Vec<(usize, AnyTensor)>| {
                for (number, data) in arrivals {
                    let step = made[number];
                    buffers.receive(step, data, senders.contains(&(step.chunk, step.to)));
                }
            };

        let (mut rounds, mut made) = (Rounds::new(self.transport, Some(content)), Vec::new());
        buffers.meanwhile(&[], schedule.rounds.first().map_or(&[], Vec::as_slice));
        for (index, round) in schedule.rounds.iter().enumerate() {
            for moves in transfers(round) {
                let Move { chunk, from, .. } = moves[0];
                let source = &self.ranks[from];
                let targets: Vec<_> = moves.iter().map(|step| &self.ranks[step.to]).collect();
                receive(buffers, &made, rounds.make_way(source, &targets)?);
                let left = sends_left.entry((chunk, from)).or_default();
                *left -= 1;
                if let Some(tensor) = buffers.send(chunk, from, *left == 0) {
                    made.extend_from_slice(moves);
                    rounds.add(Transfer {
                        tensor,
                        source,
                        targets,
                    })?;
                }
            }
            buffers.meanwhile(
                round,
                schedule.rounds.get(index + 1).map_or(&[], Vec::as_slice),
            );
            receive(buffers, &made, rounds.end_round()?);
        }
        receive(buffers, &made, rounds.finish()?);
        buffers.meanwhile(&[], &[]);
        Ok(())
    }
}
