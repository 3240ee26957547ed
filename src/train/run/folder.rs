//! The folder that holds a run's checkpoints. Only the main process uses it.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use burn::module::ParamId;
use serde::{Deserialize, Serialize};

use super::freezing::Trains;
use crate::error::Error;
use crate::train::trainer::{is_damaged, read_extra};
use crate::util::file::{NewFile, io_error};

const LOCK: &str = ".lock";
const BEST: &str = "best.bpk";

/// The name under which a checkpoint stores its `RunState`.
pub(super) const RUN_STATE: &str = "run";

/// The state of a `Run` that a checkpoint stores beside the trainer's. A new field needs a default, so that older
/// checkpoints still load.
#[derive(Serialize, Deserialize)]
pub(super) struct RunState {
    pub(super) updates: u64,
    /// The epoch of the next update.
    pub(super) epoch: u64,
    /// The position of the next update's first row in its epoch's order of rows.
    pub(super) place: usize,
    /// A description of the data set's length and shuffle, by which a resumed run detects that its data has changed.
    pub(super) data: String,
    pub(super) freezing: Trains,
    /// The loss that the user passed to `Run::keep_if_best`. Only the checkpoint with the lowest loss, `best.bpk`, has
    /// one.
    pub(super) loss: Option<f64>,
}

/// The checkpoint that a run resumes from.
#[derive(Serialize, Deserialize)]
pub(super) struct Latest {
    pub(super) path: PathBuf,
    /// The run's state, or `None` if `Trainer::save` wrote the checkpoint without a `Run`.
    pub(super) state: Option<RunState>,
}

pub(super) struct Folder {
    path: PathBuf,
    keep_last: usize,
    lock: File,
    /// The random text that this job has written into the lock file. On many shared disks a lock holds only within one
    /// node. A job on another node then overwrites the text, and this job notices and stops saving.
    token: String,
}

impl Folder {
    /// Creates the folder if it is missing, and locks it for this job.
    pub(super) fn take(path: &Path, keep_last: usize) -> Result<Self, Error> {
        fs::create_dir_all(path).map_err(io_error(path))?;
        let lock_path = path.join(LOCK);
        let lock = File::options().append(true).create(true).open(lock_path);
        let mut lock = lock.map_err(io_error(path))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(in_use(path));
        }
        let token = ParamId::new().to_string();
        lock.set_len(0).map_err(io_error(path))?;
        lock.write_all(token.as_bytes()).map_err(io_error(path))?;
        lock.sync_all().map_err(io_error(path))?;
        Ok(Self {
            path: path.to_owned(),
            keep_last,
            lock,
            token,
        })
    }

    /// The path of the checkpoint that is saved after this number of `updates`.
    pub(super) fn checkpoint(&self, updates: u64) -> PathBuf {
        self.path.join(format!("update-{updates:08}.bpk"))
    }

    pub(super) fn best_path(&self) -> PathBuf {
        self.path.join(BEST)
    }

    /// Renames the finished checkpoint `file` into place, and only then deletes the checkpoints beyond the latest
    /// `keep_last`. Fails if another job has taken over the folder.
    pub(super) fn commit(&self, file: NewFile) -> Result<(), Error> {
        let lock = self.path.join(LOCK);
        if fs::read(&lock).map_err(io_error(&lock))? != self.token.as_bytes() {
            return Err(in_use(&self.path));
        }
        file.commit()?;
        for old in self.checkpoints()?.0.iter().skip(self.keep_last) {
            fs::remove_file(old).map_err(io_error(old))?;
        }
        Ok(())
    }

    /// Returns the run's numbered checkpoints, and all other `.bpk` files except `best.bpk`. Both lists are newest
    /// first.
    fn checkpoints(&self) -> Result<(Vec<PathBuf>, Vec<PathBuf>), Error> {
        let (mut own, mut others) = (Vec::new(), Vec::new());
        for entry in fs::read_dir(&self.path).map_err(io_error(&self.path))? {
            let entry = entry.map_err(io_error(&self.path))?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let Some(stem) = name.strip_suffix(".bpk").filter(|_| name != BEST) else {
                continue;
            };
            let modified = || entry.metadata().and_then(|it| it.modified()).ok();
            match stem.strip_prefix("update-").map(str::parse::<u64>) {
                Some(Ok(updates)) => own.push((updates, entry.path())),
                _ => others.push((modified(), entry.path())),
            }
        }
        Ok((latest_first(own), latest_first(others)))
    }

    /// Returns the run's latest undamaged checkpoint. If the run has saved none at all, falls back to the newest file
    /// that `Trainer::save` wrote into the folder.
    pub(super) fn latest(&self) -> Result<Option<Latest>, Error> {
        let ((own, others), mut damaged) = (self.checkpoints()?, Vec::new());
        for path in &own {
            match open(path) {
                Err(error) if is_damaged(path) => damaged.push((path, error)),
                latest => {
                    let latest = latest?;
                    // Rename the damaged files, which would otherwise count among the `keep_last` checkpoints.
                    for (path, error) in damaged {
                        eprintln!(
                            "burn-data-parallel: {error}. The run goes on from {}",
                            latest.path.display()
                        );
                        fs::rename(path, path.with_extension("damaged")).map_err(io_error(path))?;
                    }
                    return Ok(Some(latest));
                }
            }
        }
        if let Some((_, error)) = damaged.first() {
            return Err(Error::format(format!(
                "{error}. The run has no earlier one; to begin it again, move its damaged checkpoints out of the folder"
            )));
        }
        for path in &others {
            match open(path) {
                Ok(latest) => return Ok(Some(latest)),
                Err(error) => eprintln!(
                    "burn-data-parallel: the run does not go on from a file in its folder: {error}"
                ),
            }
        }
        Ok(None)
    }

    /// The loss stored in `best.bpk`, or `None` if that file is missing or damaged.
    pub(super) fn best(&self) -> Option<f64> {
        open(&self.best_path()).ok()?.state?.loss
    }
}

impl Drop for Folder {
    /// Unlocks explicitly, because a child process that is just starting has the file open too, and would keep the lock
    /// for a moment.
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}

fn latest_first<T: Ord>(mut files: Vec<(T, PathBuf)>) -> Vec<PathBuf> {
    files.sort();
    files.into_iter().rev().map(|(_, path)| path).collect()
}

fn open(path: &Path) -> Result<Latest, Error> {
    let state = read_extra(path, RUN_STATE)?.map(|data| rmp_serde::from_slice(data.as_bytes()));
    let unreadable = |error| {
        let path = path.display();
        Error::format(format!(
            "cannot read the state of the run in {path} ({error}); update burn-data-parallel"
        ))
    };
    Ok(Latest {
        path: path.to_owned(),
        state: state.transpose().map_err(unreadable)?,
    })
}

fn in_use(folder: &Path) -> Error {
    Error::config(format!(
        "another job is using the folder {}; end that job, or give this run a folder of its own",
        folder.display()
    ))
}
