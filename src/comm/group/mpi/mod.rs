//! The wire between real processes. One long-lived thread makes all MPI calls, and moves messages as plain bytes.
//!
//! MPI's collectives are not used: a process can never leave a collective that another has not joined, and Open MPI's
//! reduce-scatter takes half as long again as plain messages. MPI's blocking waits spin, so the thread polls instead.

mod poller;
mod speed;
mod tasks;
mod transfer;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use mpi::Threading;
use mpi::traits::Communicator;
use parking_lot::Mutex;

use self::poller::{Command, Poller};
use super::mailbox::{Mailbox, Message};
use super::wire::{Post, Wire};
use crate::error::Error;

/// The least time that `MPI_Finalize` is given before the process aborts, however short the user's timeout is.
const LEAST_TO_END: Duration = Duration::from_secs(30);

struct Mpi {
    commands: Sender<Command>,
    /// A channel that carries nothing, and disconnects once MPI has been finalised.
    has_ended: Mutex<Receiver<()>>,
}

/// Starts MPI on a thread of its own, and returns this process's connection to MPI's world and the name of its machine.
pub(super) fn start() -> Result<(Arc<Post>, String), Error> {
    let (tell, started) = mpsc::channel();
    let run = move || {
        // The sender is declared before MPI's `universe`, whose drop finalises MPI, so that it is dropped after that.
        let (_is_running, has_ended) = mpsc::channel();
        let Some((universe, _)) = mpi::initialize_with_threading(Threading::Funneled) else {
            return;
        };
        let world = universe.world();
        let [rank, size] = [world.rank(), world.size()].map(|number| number as usize);
        let host = mpi::environment::processor_name().unwrap_or_default();
        let (commands, inbox) = mpsc::channel();
        let wire = Mpi {
            commands,
            has_ended: Mutex::new(has_ended),
        };
        let post = Post::new(Arc::new(Mailbox::new(rank, size)), wire);
        let _ = tell.send((post.clone(), host));
        Poller::new(world, post).run(&inbox);
    };
    (thread::Builder::new().name("mpi".to_owned()).spawn(run))
        .map_err(|error| Error::config(format!("cannot start the thread for MPI: {error}")))?;
    started.recv().map_err(|_| {
        Error::config(
            "MPI has been started before in this process; leave that to `ProcessGroup::from_env`",
        )
    })
}

impl Wire for Mpi {
    fn send(&self, to: usize, message: Message) {
        let _ = self.commands.send(Command::Send(to, message));
    }

    fn expect(&self) {
        let _ = self.commands.send(Command::Expect);
    }

    /// Waits for the other processes to leave, and ends MPI. `MPI_Finalize` waits for every process, so if one is
    /// frozen this aborts instead, which is the only way to end the job under every launcher.
    fn close(&self, post: &Post) {
        let silent = post.wait_for_all_to_leave();
        if silent.is_empty() {
            let _ = self.commands.send(Command::Stop);
        } else {
            eprintln!(
                "burn-data-parallel: ending the job, since the processes of ranks {silent:?} do not answer"
            );
            let _ = self.commands.send(Command::Abort);
        }
        // The wait for `MPI_Finalize` is limited, because a process can also freeze after it has left the group, when
        // it is no longer pinged.
        let patience = LEAST_TO_END.max(*post.timeout.lock());
        if self.has_ended.lock().recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
            eprintln!(
                "burn-data-parallel: ending the job, since a process has frozen on its way out"
            );
            std::process::abort();
        }
    }
}
