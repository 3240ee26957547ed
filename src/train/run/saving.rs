//! Saving a run's checkpoints in the background, while training goes on.
//!
//! A thread in each process writes the snapshot of an update. The file is committed only when the next step begins,
//! since the user's loop may still react to that update, for example by unfreezing a layer, and a resumed run would not
//! repeat that. If the loop changes the trainer, the file is dropped and the run saves anew.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use burn::module::Module;
use burn::tensor::StreamId;

use super::Run;
use super::folder::{Folder, RUN_STATE, RunState};
use crate::comm::group::ProcessGroup;
use crate::device::{Endpoint, STACK_BYTES};
use crate::error::Error;
use crate::util::file::NewFile;

#[derive(Default)]
pub(super) struct Saver {
    /// The run's folder in the main process, and `None` in the others.
    pub(super) folder: Option<Arc<Folder>>,
    /// The thread that writes the latest checkpoint, until it has been joined.
    writer: Option<JoinHandle<Result<(), Error>>>,
    /// A message on this channel lets the writer thread rename its checkpoint file into place. Dropping the sender
    /// discards the file.
    release: Option<Sender<()>>,
    /// The error of a failed save that has not been reported to the user yet.
    failure: Option<Error>,
    /// Whether the run is unchanged since the latest save began, and that save has not failed.
    pub(super) is_current: bool,
    /// Whether a scheduled checkpoint was discarded because the user changed the trainer, and so must be saved again.
    pub(super) is_owed: bool,
}

impl<M: Module, B, W> Run<M, B, W> {
    /// Waits for the previous save, and starts a new save in the background. All processes call this. A failure is kept
    /// for `Saver::check` to return.
    pub(super) fn begin_save(&mut self) {
        self.saver.wait();
        (self.saver.is_current, self.saver.is_owed) = (true, false);
        if let Err(error) = self.start_writer() {
            self.saver.fail(error);
        }
    }

    /// Saves the best checkpoint with its `loss`, and waits until it is on disk. All processes call this.
    pub(super) fn save_best(&self, loss: f64) -> Result<(), Error> {
        let (folder, state) = (self.saver.folder.as_ref(), self.stored_state(Some(loss)));
        let path = folder.map(|it| it.best_path()).unwrap_or_default();
        let commit = |file| folder.map_or(Ok(()), |it| it.commit(file));
        self.trainer.write(&path, commit, || Ok(Some(state)))
    }

    /// The name and the bytes of what a checkpoint stores of this run, beside the trainer's state.
    fn stored_state(&self, loss: Option<f64>) -> (&'static str, Vec<u8>) {
        let state = RunState {
            updates: self.updates,
            epoch: self.next.epoch,
            place: self.next.places.start,
            data: self.loader.order.describe(),
            freezing: self.freezing.changes::<M>(self.trainer.state.model()),
            loss,
        };
        let bytes = rmp_serde::to_vec_named(&state).expect("plain data");
        (RUN_STATE, bytes)
    }

    fn start_writer(&mut self) -> Result<(), Error> {
        let (model, state) = (&self.trainer.state.model, self.stored_state(None));
        let folder = self.saver.folder.clone();
        let path = folder.as_ref().map(|it| it.checkpoint(self.updates));
        let (snapshot, file, has_room, call) = model.collectively(|call| {
            let mut snapshot = self.trainer.snapshot(call, || Ok(Some(state)))?;
            let file = path.as_deref().map(NewFile::create).transpose()?;
            let fits = has_room(snapshot.bytes(), model.group());
            let has_room = call.all("its free memory", fits)?;
            // A GPU has no room to keep the snapshot's tensors beside the next update's, so they move to the host.
            let is_cpu = |endpoint: &Endpoint| endpoint.kind.is_cpu();
            if has_room && !model.placement()?.topology.devices.iter().all(is_cpu) {
                snapshot.move_to_host()?;
            }
            call.vote()?;
            Ok((snapshot, file, has_room, call.follow_up()))
        })?;
        let (release, released) = mpsc::channel();
        let (written, is_written) = mpsc::channel();
        let stream = StreamId::current();
        let write = move || {
            let file = stream.executes(|| {
                call.run(|call| {
                    let file = snapshot.write(call, file)?;
                    call.vote().map(|()| file)
                })
            });
            // The send may fail, because the training thread waits for the end of the write only when host memory is
            // short.
            let _ = written.send(());
            // Only the main process has the checkpoint folder. It has learned of any process's failure in
            // `call.vote()`, and reports it, so the others have nothing to report.
            let Some(folder) = folder else { return Ok(()) };
            match (file?, released.recv()) {
                (Some(file), Ok(())) => folder.commit(file),
                _ => Ok(()),
            }
        };
        let builder = thread::Builder::new().name("checkpoint".to_owned());
        let writer = builder.stack_size(STACK_BYTES).spawn(write);
        self.saver.writer = Some(writer.expect("a thread"));
        self.saver.release = Some(release);
        if !has_room {
            let _ = is_written.recv();
        }
        Ok(())
    }
}

impl Saver {
    /// Lets the writer thread rename the latest checkpoint into place as soon as it is written.
    pub(super) fn release(&mut self) {
        // The send may fail, because the writer thread ends early after a failure, and outside the main process.
        let _ = self.release.take().map(|release| release.send(()));
    }

    /// Notes that the user has changed the trainer since the latest update. A checkpoint that has not yet been cleared
    /// to be renamed into place is discarded, and has to be saved again.
    pub(super) fn outdate(&mut self) {
        self.is_owed |= self.release.take().is_some();
        self.is_current = false;
    }

    /// Waits until the latest checkpoint is on disk, or has failed.
    pub(super) fn wait(&mut self) {
        self.release();
        let writer = self.writer.take();
        if let Some(Err(error)) = writer.map(|it| it.join().expect("panics are caught")) {
            self.fail(error);
        }
    }

    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.is_current = false;
    }

    /// Whether a save is known to have failed. This never waits for a save that is still running.
    pub(super) fn has_failed(&mut self) -> bool {
        if self.folder.is_some() && self.writer.as_ref().is_some_and(JoinHandle::is_finished) {
            self.wait();
        }
        self.failure.is_some()
    }

    /// Returns the error of a failed save, if there is one, and forgets it.
    pub(super) fn check(&mut self) -> Result<(), Error> {
        self.failure.take().map_or(Ok(()), Err)
    }
}

impl Drop for Saver {
    fn drop(&mut self) {
        if thread::panicking() {
            self.outdate();
        }
        self.wait();
        if let Err(error) = self.check() {
            eprintln!("burn-data-parallel: the run's last checkpoint was not saved: {error}");
        }
    }
}

/// Whether this machine's processes can hold their share of a checkpoint of size `bytes` in half of its free memory.
fn has_room(bytes: usize, group: &ProcessGroup) -> bool {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let in_cgroup = system
        .cgroup_limits()
        .map_or(u64::MAX, |it| it.total_memory.saturating_sub(it.rss));
    // The main process may hold all the weights, which are a third of the file.
    let share = (group.local_share() + 1.0 / 3.0).min(1.0);
    bytes as f64 * share < system.available_memory().min(in_cgroup) as f64 / 2.0
}
