//! Saving a run's checkpoints behind its training.
//!
//! A thread in each process writes the snapshot of an update. The file is put in place only when the next step
//! begins, since the user's loop may still act on that update, as by unfreezing a layer, and a resumed run would not
//! repeat that. If the loop changes the trainer, the file is dropped and the run saves anew.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use burn::module::Module;
use burn::tensor::StreamId;

use super::folder::{Folder, RUN_STATE, RunState};
use crate::comm::group::ProcessGroup;
use crate::device::STACK_BYTES;
use crate::error::Error;
use crate::train::Trainer;
use crate::util::file::NewFile;

pub(super) struct Saver {
    /// Only the main process has it.
    folder: Option<Arc<Folder>>,
    /// The thread of the latest save, until it has been joined.
    writer: Option<JoinHandle<Result<(), Error>>>,
    /// A message here lets that thread put its file in place.
    release: Option<Sender<()>>,
    /// A failure that the user has yet to be told of.
    failure: Option<Error>,
    /// Whether the latest save has all that the run is now.
    pub(super) is_current: bool,
    /// Whether a save that was due has been dropped.
    pub(super) is_owed: bool,
}

impl Saver {
    pub(super) fn new(folder: Option<Arc<Folder>>, is_current: bool) -> Self {
        Self {
            folder,
            writer: None,
            release: None,
            failure: None,
            is_current,
            is_owed: false,
        }
    }

    /// Begins to save, once the save before has ended. All processes call this, and `check` reports a failure.
    pub(super) fn begin<M: Module, W>(&mut self, trainer: &Trainer<M, W>, state: &RunState) {
        self.wait();
        let path = self
            .folder
            .as_ref()
            .map(|folder| folder.checkpoint(state.updates));
        (self.is_current, self.is_owed) = (true, false);
        if let Err(error) = self.start_writer(trainer, state, path) {
            self.fail(error);
        }
    }

    /// Saves the best checkpoint, and waits until it is on disk. All processes call this.
    pub(super) fn save_best<M: Module, W>(
        &self,
        trainer: &Trainer<M, W>,
        state: &RunState,
    ) -> Result<(), Error> {
        trainer.state.model.collectively(|call| {
            let snapshot = trainer.snapshot(call, || Ok(encode(state)))?;
            let file = self
                .folder
                .as_ref()
                .map(|it| NewFile::create(&it.best_path()));
            if let Some((file, folder)) = snapshot
                .write(call, file.transpose()?)?
                .zip(self.folder.as_ref())
            {
                folder.commit(file)?;
            }
            call.vote()
        })
    }

    fn start_writer<M: Module, W>(
        &mut self,
        trainer: &Trainer<M, W>,
        state: &RunState,
        path: Option<PathBuf>,
    ) -> Result<(), Error> {
        let model = &trainer.state.model;
        let (snapshot, file, has_room, call) = model.collectively(|call| {
            let mut snapshot = trainer.snapshot(call, || Ok(encode(state)))?;
            let file = path.as_deref().map(NewFile::create).transpose()?;
            let has_room = has_room(snapshot.bytes(), model.group());
            let has_room = !call
                .all_gather("its free memory", has_room)?
                .contains(&false);
            // A card has no room to keep old tensors beside the next update's.
            if has_room
                && model
                    .placement()?
                    .topology
                    .devices
                    .iter()
                    .any(|rank| !rank.kind.is_cpu())
            {
                snapshot.move_to_host()?;
            }
            call.vote()?;
            Ok((snapshot, file, has_room, call.follow_up()))
        })?;
        let (release, released) = mpsc::channel();
        let (written, is_written) = mpsc::channel();
        let (folder, stream) = (self.folder.clone(), StreamId::current());
        let write = move || {
            let file = stream.executes(|| {
                call.run(|call| {
                    let file = snapshot.write(call, file)?;
                    call.vote().map(|()| file)
                })
            });
            // The step may not be waiting.
            let _ = written.send(());
            // The main process hears of any other's failure, and reports it for all.
            let Some(folder) = folder else { return Ok(()) };
            match (file?, released.recv()) {
                (Some(file), Ok(())) => folder.commit(file),
                _ => Ok(()),
            }
        };
        let builder = thread::Builder::new().name("checkpoint".to_owned());
        self.writer = Some(
            builder
                .stack_size(STACK_BYTES)
                .spawn(write)
                .expect("a thread"),
        );
        self.release = Some(release);
        if !has_room {
            let _ = is_written.recv();
        }
        Ok(())
    }

    /// Lets the latest file be put in place as soon as it is written.
    pub(super) fn release(&mut self) {
        // The thread has ended already if it has failed, or if it is not the main process's.
        let _ = self.release.take().map(|release| release.send(()));
    }

    /// Says that the run has changed since its latest update. A file that has not been released is out of date then.
    pub(super) fn outdate(&mut self) {
        self.is_owed |= self.release.take().is_some();
        self.is_current = false;
    }

    /// Waits until the latest checkpoint is on disk, or has failed.
    pub(super) fn wait(&mut self) {
        self.release();
        if let Some(Err(error)) = self
            .writer
            .take()
            .map(|it| it.join().expect("panics are caught"))
        {
            self.fail(error);
        }
    }

    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.is_current = false;
    }

    /// Whether a save is known to have failed. It does not wait.
    pub(super) fn has_failed(&mut self) -> bool {
        if self.folder.is_some() && self.writer.as_ref().is_some_and(JoinHandle::is_finished) {
            self.wait();
        }
        self.failure.is_some()
    }

    /// Gives the failure that is known, once.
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

fn encode(state: &RunState) -> Option<(&'static str, Vec<u8>)> {
    Some((
        RUN_STATE,
        rmp_serde::to_vec_named(state).expect("plain data"),
    ))
}

/// Whether half of this machine's free memory can hold its processes' share of a checkpoint of so many `bytes`.
fn has_room(bytes: usize, group: &ProcessGroup) -> bool {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let in_cgroup = system
        .cgroup_limits()
        .map_or(u64::MAX, |it| it.total_memory.saturating_sub(it.rss));
    // The main process may have all the weights, which are a third of the file.
    let share = (group.local_share() + 1.0 / 3.0).min(1.0);
    bytes as f64 * share < system.available_memory().min(in_cgroup) as f64 / 2.0
}
