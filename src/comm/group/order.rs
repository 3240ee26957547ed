//! One order for collectives that each process asks for when it needs them.
//!
//! Processes may take different branches, or have no rows, but a collective needs them all. So each process announces
//! its *wishes*, the collectives that it needs, to all others. A thread in every process merges these lists by one
//! rule: of the wishes that head the lists, take the earliest, and remove it from every list that it heads. That thread
//! runs the collective whether or not its own process has asked for it. The merged order depends only on the lists, not
//! on timing.
//!
//! A process that waits in an exchange, such as an `all_reduce`, cannot announce more until the other members have
//! reached the exchange. So each exchange is announced too, and the merge skips a list that is headed by an exchange
//! until all members have reached it.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::call::Call;
use super::mailbox::Lane;
use crate::error::Error;

const TOPIC: &str = "the collectives that it asks for";

/// How far a process has come in its work. The wish with the least progress goes first, so that a process that is behind
/// catches up and shares later collectives.
type Progress = (usize, usize);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
enum Announcement<T> {
    /// The announcing process asks for this collective.
    Wish(T, Progress),
    /// The announcing process is waiting in an exchange among the processes of these ranks.
    Exchange(Vec<usize>),
    End,
}

/// Announces to all processes, in order, the collectives that this process asks for.
#[derive(Clone)]
pub(crate) struct Announcer<T> {
    call: Call,
    /// The channel to this process's own `AgreedOrder`. If several threads announce, the lock makes all processes see the
    /// announcements in the same order.
    own: Arc<Mutex<Sender<Announcement<T>>>>,
}

/// Merges the announcements of all processes into one order of collectives, which is the same in every process.
pub(crate) struct AgreedOrder<T> {
    call: Call,
    own: Receiver<Announcement<T>>,
    /// Each process's oldest announcement that the merge has not yet consumed, or `None` until it has been received.
    heads: Vec<Option<Announcement<T>>>,
}

impl<T: Copy + Send + Serialize + 'static> Announcer<T> {
    /// Starts this process's list of announcements in `call`, and returns its announcer and the merged order. Every
    /// process of the call must do so.
    pub(crate) fn begin(call: &Call) -> (Self, AgreedOrder<T>) {
        let (sender, own) = mpsc::channel();
        let announcer = Self {
            call: call.on(Lane::Wishes),
            own: Arc::new(Mutex::new(sender)),
        };
        let clone = announcer.clone();
        let watcher =
            move |members: &[usize]| clone.announce(Announcement::Exchange(members.to_vec()));
        call.watch(Some(Box::new(watcher)));
        let order = AgreedOrder {
            call: announcer.call.clone(),
            own,
            heads: vec![None; call.size()],
        };
        (announcer, order)
    }

    pub(crate) fn wish(&self, collective: T, progress: Progress) {
        self.announce(Announcement::Wish(collective, progress));
    }

    /// Announces that this process will ask for no more collectives in this call.
    pub(crate) fn end(&self) {
        self.call.watch(None);
        self.announce(Announcement::End);
    }

    fn announce(&self, announcement: Announcement<T>) {
        let own = self.own.lock();
        let (announcement, _) = self.call.send_to_all(TOPIC, (announcement, Vec::new()));
        // `send` fails only if the `AgreedOrder` has been dropped after a failure, which the call reports anyway.
        let _ = own.send(announcement);
    }
}

impl<T: Copy + PartialEq + DeserializeOwned> AgreedOrder<T> {
    /// Returns the next collective to run, and whether this process has asked for it. Returns `None` once all lists
    /// have ended.
    pub(crate) fn next(&mut self) -> Result<Option<(T, bool)>, Error> {
        loop {
            self.receive_heads()?;
            if self.end_an_exchange() {
                continue;
            }
            let wishes = self.heads.iter().filter_map(wish_of);
            // If no wish is left, either all lists have ended, or the processes wait in different exchanges, which
            // fails the call.
            let Some((collective, _)) = wishes.min_by_key(|&(_, progress)| progress) else {
                return Ok(None);
            };
            for head in &mut self.heads {
                if wish_of(head).is_some_and(|(wanted, _)| wanted == collective) {
                    *head = None;
                }
            }
            return Ok(Some((collective, self.heads[self.call.rank()].is_none())));
        }
    }

    /// Waits for the next announcement of each process that has none in `heads`. This process's own comes first:
    /// waiting for a peer answers roll calls, which a process whose program is stuck must not do.
    fn receive_heads(&mut self) -> Result<(), Error> {
        let own = || self.own.recv().unwrap_or(Announcement::End);
        self.heads[self.call.rank()].get_or_insert_with(own);
        for from in self.call.peers() {
            if self.heads[from].is_none() {
                self.heads[from] = Some(self.call.receive(from, TOPIC)?.0);
            }
        }
        Ok(())
    }

    /// Removes from `heads` one exchange that all its members have reached, and returns whether there was such an
    /// exchange.
    fn end_an_exchange(&mut self) -> bool {
        let complete = self.heads.iter().find_map(|head| match head {
            Some(Announcement::Exchange(members)) => {
                let has_all = members.iter().all(|&member| self.heads[member] == *head);
                has_all.then(|| members.clone())
            }
            _ => None,
        });
        for &member in complete.iter().flatten() {
            self.heads[member] = None;
        }
        complete.is_some()
    }
}

fn wish_of<T: Copy>(head: &Option<Announcement<T>>) -> Option<(T, Progress)> {
    match head {
        Some(Announcement::Wish(collective, progress)) => Some((*collective, *progress)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::comm::group::ProcessGroup;

    #[test]
    fn all_get_one_order_in_which_a_process_that_is_behind_catches_up() {
        // A 0 is an exchange between the first two processes.
        let lists: [&[usize]; 3] = [&[1, 2, 0, 4, 5], &[1, 3, 0, 5], &[]];
        let orders = ProcessGroup::threads(3, |group| {
            let merge = |call: &Call| {
                let (announcer, mut order) = Announcer::begin(call);
                for &collective in lists[call.rank()] {
                    let progress = (0, collective);
                    match collective {
                        0 => drop(call.among(|rank| rank < 2).all_gather("a sum", ())?),
                        _ => announcer.wish(collective, progress),
                    }
                }
                call.vote()?;
                announcer.end();
                std::iter::from_fn(|| order.next().transpose()).collect::<Result<Vec<_>, _>>()
            };
            group.call(merge).unwrap()
        });
        for (order, list) in orders.iter().zip(lists) {
            assert_eq!(*order, [1, 2, 3, 4, 5].map(|it| (it, list.contains(&it))));
        }
    }
}
