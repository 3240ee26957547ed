//! One order for collectives that each process asks for when it needs them.
//!
//! Processes may take different branches, or have no rows, but a collective needs them all. So each process announces
//! its requests for collectives to all others. A thread in every process merges these lists by one rule: of the
//! requests that head the lists, take the earliest, and remove it from every list that it heads. That thread runs the
//! collective whether or not its own process has asked for it. The merged order depends only on the lists, not on
//! timing.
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

/// How far a process has come when it requests a collective: the number of batches that it has begun, and its position
/// in that batch's forward and backward pass. The collective that was requested at the least progress runs first, so
/// that a process that is behind catches up and shares later collectives.
type Progress = (usize, usize);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
enum Announcement<T> {
    /// The sending process needs this collective, and has come this far in its work.
    Request(T, Progress),
    /// The sending process is blocked in a collective of its own program, such as an `all_reduce`, among these ranks.
    Exchange(Vec<usize>),
    End,
}

/// Tells all processes, in order, which collectives this process needs, so that all can run them in one order.
#[derive(Clone)]
pub(crate) struct Announcer<T> {
    call: Call,
    /// The channel to this process's own `AgreedOrder`, which merges all processes' requests for collectives. If
    /// several threads send, the lock makes all processes see the requests in the same order.
    own: Arc<Mutex<Sender<Announcement<T>>>>,
}

/// Merges all processes' requests for collectives into one order, which is the same in every process.
pub(crate) struct AgreedOrder<T> {
    call: Call,
    own: Receiver<Announcement<T>>,
    /// The oldest message from each rank that is not yet merged into the order of collectives, or `None` until it
    /// comes.
    heads: Vec<Option<Announcement<T>>>,
}

impl<T: Copy + Send + Serialize + 'static> Announcer<T> {
    /// Returns a handle through which this process requests collectives during `call`, and the order in which all
    /// processes then run the requested collectives. Every process of `call` must call this.
    pub(crate) fn begin(call: &Call) -> (Self, AgreedOrder<T>) {
        let (sender, own) = mpsc::channel();
        let announcer = Self {
            call: call.on(Lane::Requests),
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

    pub(crate) fn request(&self, collective: T, progress: Progress) {
        self.announce(Announcement::Request(collective, progress));
    }

    /// Announces that this process will ask for no more collectives in this call.
    pub(crate) fn end(&self) {
        self.call.watch(None);
        self.announce(Announcement::End);
    }

    fn announce(&self, announcement: Announcement<T>) {
        let own = self.own.lock();
        let (announcement, _) = self.call.send_to_all(TOPIC, (announcement, Vec::new()));
        // `send` fails only if the receiver has been dropped after a failure, which the collective call reports anyway.
        let _ = own.send(announcement);
    }
}

impl<T: Copy + PartialEq + DeserializeOwned> AgreedOrder<T> {
    /// Returns the next collective to run, and whether this process has requested it. Returns `None` once no process
    /// will request any more.
    pub(crate) fn next(&mut self) -> Result<Option<(T, bool)>, Error> {
        loop {
            self.receive_heads()?;
            if self.end_an_exchange() {
                continue;
            }
            let requests = self.heads.iter().filter_map(request_of);
            // If no collective is requested, either all processes have finished, or they are blocked in mismatched
            // collectives of their own, which is reported as an error there.
            let Some((collective, _)) = requests.min_by_key(|&(_, progress)| progress) else {
                return Ok(None);
            };
            for head in &mut self.heads {
                if request_of(head).is_some_and(|(wanted, _)| wanted == collective) {
                    *head = None;
                }
            }
            return Ok(Some((collective, self.heads[self.call.rank()].is_none())));
        }
    }

    /// Waits for the next message of each process that has none in `heads`. This process's own comes first: a thread
    /// that waits for a peer reports its process as alive after a timeout, which is wrong if its program is stuck.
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

    /// Finds a blocking collective, such as an `all_reduce`, that all its ranks have reached, and removes it from
    /// `heads`, so that their later requests can be read. Returns whether there was one.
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

fn request_of<T: Copy>(head: &Option<Announcement<T>>) -> Option<(T, Progress)> {
    match head {
        Some(Announcement::Request(collective, progress)) => Some((*collective, *progress)),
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
                        _ => announcer.request(collective, progress),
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
