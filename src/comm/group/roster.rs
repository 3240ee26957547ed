//! Which processes of a group are alive: who has left, and who answers a roll call or a ping.

use std::collections::BTreeSet;
use std::time::Duration;

use super::mailbox::{Failure, MailState, Message};
use super::wire::Post;

/// How long processes have, after a timeout, to confirm that they are alive before they count as lost.
const ROLL_CALL: Duration = Duration::from_secs(2);

const STALLED: &str = "all processes answer, but NCCL did not finish within the timeout; start the job again from its \
    last checkpoint, with NCCL_DEBUG=INFO to see which link stalls, or with BURN_DATA_PARALLEL_NO_NCCL=1";

/// What a process knows of which processes in its group are alive. It shares a lock with the received messages, because
/// a wait for a message must also end when the sender leaves or another process times out.
#[derive(Default)]
pub(super) struct Roster {
    /// The ranks of the processes that have not left the group.
    pub(super) present: BTreeSet<usize>,
    pub(super) first_to_leave: Option<usize>,
    /// The processes that owe an answer to a ping.
    pub(super) pinged: BTreeSet<usize>,
    /// The ranks that have confirmed after a timeout that they are alive. The first begins this check (the roll call),
    /// which happens at most once in a group.
    answered: BTreeSet<usize>,
    /// The rank that was being waited for when the first timeout passed, or `None` if that wait was in NCCL.
    suspect: Option<usize>,
    /// The failure that a timeout has ended in. Once it is set, the group can make no further collective call.
    pub(super) broken: Option<Failure>,
}

impl Roster {
    pub(super) fn has_roll_call(&self) -> bool {
        !self.answered.is_empty()
    }

    /// Records that the process `rank` has confirmed after a timeout that it is alive. `suspect` is the rank that the
    /// timed-out wait was for. Only the first suspect reported is kept, and it is returned.
    pub(super) fn answer(&mut self, rank: usize, suspect: Option<usize>) -> Option<usize> {
        if !self.has_roll_call() {
            self.suspect = suspect;
        }
        self.answered.insert(rank);
        self.suspect
    }

    /// Returns the ranks that have neither left the group nor confirmed, after a timeout, that they are alive.
    fn silent(&self) -> Vec<usize> {
        self.present.difference(&self.answered).copied().collect()
    }
}

impl Post {
    /// After a timeout, tells all processes that this one is alive, waits for them to do the same, and returns a
    /// failure that names those that do not. If all do, it blames the rank that the first timed-out wait was for, which
    /// is `awaited` if that wait was this process's.
    pub(super) fn roll_call(&self, awaited: Option<usize>) -> Failure {
        let mailbox = &self.mailbox;
        let suspect = mailbox.state.lock().roster.answer(mailbox.rank, awaited);
        self.tell_all(&Message::Waiting { suspect });
        let state = &mut mailbox.state.lock();
        let is_open =
            |it: &mut MailState| it.roster.broken.is_none() && !it.roster.silent().is_empty();
        mailbox.changed.wait_while_for(state, is_open, ROLL_CALL);
        let silent = state.roster.silent();
        let others = match silent.get(1..) {
            None | Some([]) => String::new(),
            Some(others) => format!(", nor did the ranks {others:?}"),
        };
        let message = format!(
            "it did not answer within the timeout{others}; start the job again from its last \
             checkpoint, with a longer `with_timeout` if the process was only busy"
        );
        let failure = match silent.first().copied().or(suspect) {
            None => Failure::lost(None, STALLED),
            rank => Failure::lost(rank, &message),
        };
        state.roster.broken.get_or_insert(failure).clone()
    }

    /// Waits until all processes have left the group or stopped answering, and returns the ranks that have stopped
    /// answering.
    ///
    /// A process may go on by itself for any time after its last collective call. So each time that the timeout passes,
    /// the remaining processes are asked whether they are alive.
    #[cfg(feature = "mpi")]
    pub(super) fn wait_for_all_to_leave(&self) -> Vec<usize> {
        let (state, changed) = (&mut self.mailbox.state.lock(), &self.mailbox.changed);
        let timeout = *self.timeout.lock();
        let has_any = |it: &mut MailState| !it.roster.present.is_empty();
        let waits = |it: &mut MailState| has_any(it) && !it.roster.has_roll_call();
        while changed.wait_while_for(state, waits, timeout).timed_out() {
            state.roster.pinged = state.roster.present.clone();
            for &to in &state.roster.pinged {
                self.wire.send(to, Message::Ping);
            }
            let is_owed = |it: &mut MailState| !it.roster.pinged.is_empty();
            let patience = ROLL_CALL.max(timeout / 10);
            if changed.wait_while_for(state, is_owed, patience).timed_out() {
                return Vec::from_iter(state.roster.pinged.clone());
            }
        }
        changed.wait_while_for(state, has_any, ROLL_CALL);
        let has_answerers =
            |it: &mut MailState| !it.roster.present.is_disjoint(&it.roster.answered);
        changed.wait_while_for(state, has_answerers, ROLL_CALL.max(timeout));
        Vec::from_iter(state.roster.present.clone())
    }
}
