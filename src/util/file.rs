//! Replacing a file atomically, by writing a temporary file and renaming it.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use tempfile::NamedTempFile;

use crate::error::Error;

/// The name prefix of a temporary file that is still being written. Its writer holds a lock on the file.
const PARTIAL: &str = ".burn-data-parallel-partial-";

/// The name prefix of this machine's temporary files. It names the machine because, on many shared disks, a lock holds
/// only within one machine.
static OWN_PARTIAL: LazyLock<String> = LazyLock::new(|| {
    let node = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{PARTIAL}{:08x}-", crc32fast::hash(node.as_bytes()))
});

/// Another machine's temporary file counts as abandoned once nothing has been written to it for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// The most symbolic links that are followed in a row, which is also Linux's limit.
const MOST_LINKS: usize = 40;

/// A file under a temporary name, which is removed unless it is committed. Committing replaces the target atomically,
/// so a crash leaves either the old file or the new one.
pub(crate) struct NewFile {
    pub(crate) writer: BufWriter<NamedTempFile>,
    /// The path as the user gave it, before symbolic links are followed. Errors name this path.
    pub(crate) path: PathBuf,
    target: PathBuf,
}

impl NewFile {
    /// Creates the temporary file that is to replace `path`, and its folder if that is missing.
    pub(crate) fn create(path: &Path) -> Result<Self, Error> {
        let target = follow_links(path).map_err(io_error(path))?;
        let folder = folder_of(&target);
        fs::create_dir_all(folder).map_err(io_error(path))?;
        clear_abandoned(folder);
        Ok(Self {
            writer: BufWriter::new(begin(folder, &target).map_err(io_error(path))?),
            path: path.to_owned(),
            target,
        })
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.writer.write_all(bytes).map_err(io_error(&self.path))
    }

    /// Renames the temporary file to its target, and waits until it is on disk.
    pub(crate) fn commit(self) -> Result<(), Error> {
        finish(self.writer, &self.target).map_err(io_error(&self.path))
    }
}

fn folder_of(file: &Path) -> &Path {
    let folder = file.parent().filter(|it| !it.as_os_str().is_empty());
    folder.unwrap_or(Path::new("."))
}

/// Follows symbolic links from `path`, and returns the final target, which need not exist yet.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        let Ok(target) = fs::read_link(&path) else {
            return Ok(path);
        };
        path.pop();
        path.push(target);
    }
    Err(io::Error::other(
        "its links form a loop; remove the link, or point it at a file",
    ))
}

/// Removes the temporary files that killed writers have left in `folder`. Errors are ignored, so that a save goes on.
fn clear_abandoned(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if name.starts_with(PARTIAL)
            && (name.starts_with(&*OWN_PARTIAL) || age() > Some(ABANDONED_AFTER))
            && let Ok(file) = File::options().write(true).open(entry.path())
            && file.try_lock().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn begin(folder: &Path, target: &Path) -> io::Result<NamedTempFile> {
    loop {
        // `File::create_new` gives the usual permissions; a plain temporary file is private.
        let file = tempfile::Builder::new()
            .prefix(&*OWN_PARTIAL)
            .make_in(folder, |path| File::create_new(path))?;
        // A failure to lock is harmless: on a disk without locks, `clear_abandoned` cannot lock and remove the file
        // either.
        let _ = file.as_file().lock();
        // Another writer may have removed the file as abandoned just before it was locked. The loop then tries again.
        if file.path().try_exists()? {
            if let Ok(old) = target.metadata() {
                // Errors are ignored: FAT and many network shares refuse to set permissions, and give all files the
                // same ones.
                let _ = file.as_file().set_permissions(old.permissions());
            }
            return Ok(file);
        }
    }
}

fn finish(writer: BufWriter<NamedTempFile>, target: &Path) -> io::Result<()> {
    let file = writer.into_inner()?;
    file.as_file().sync_all()?;
    file.persist(target)?;
    // The rename is durable only once the folder is synced. Some systems cannot open or sync a folder, which is no
    // error.
    File::open(folder_of(target))
        .and_then(|folder| folder.sync_all())
        .or_else(|error| match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::Unsupported | ErrorKind::PermissionDenied => {
                Ok(())
            }
            _ => Err(error),
        })
}

pub(crate) fn io_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::Io {
        path: path.to_owned(),
        cause,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_still_being_written_is_not_cleared() {
        let folder = tempfile::tempdir().unwrap();
        let [outer, inner] = ["outer", "inner"].map(|name| folder.path().join(name));
        let [first, second] = [&outer, &inner].map(|path| NewFile::create(path).unwrap());
        second.commit().and(first.commit()).unwrap();
        assert!(outer.exists() && inner.exists());
    }

    #[test]
    fn what_a_killed_writer_of_this_node_has_left_is_cleared_at_once() {
        let folder = tempfile::tempdir().unwrap();
        let left = folder.path().join(format!("{}abcdef", *OWN_PARTIAL));
        File::create(&left).unwrap();
        NewFile::create(&folder.path().join("run")).unwrap();
        assert!(!left.exists());
    }
}
