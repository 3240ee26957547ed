//! Reading a whole file, and replacing one at once.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;

use tempfile::NamedTempFile;

use crate::error::Error;

/// What the name of a file begins with until it is whole. Its writer holds a lock on it.
const PARTIAL: &str = ".burn-data-parallel-partial-";

pub(crate) fn read(path: &Path) -> Result<Vec<u8>, Error> {
    fs::read(path).map_err(io_error(path))
}

/// Has `write` fill a file. Whatever happens meanwhile, it is the old one or the new, which is on disk when this returns.
pub(crate) fn replace(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<(), Error>,
) -> Result<(), Error> {
    // Through a link, replace the file that it points to.
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let folder = target
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty());
    let folder = folder.unwrap_or(Path::new("."));
    clear_abandoned(folder);
    let file = begin(folder, &target).map_err(io_error(path))?;
    let mut writer = BufWriter::new(file);
    write(&mut writer)?;
    finish(writer, folder, &target).map_err(io_error(path))
}

/// Removes what killed writers have left. A file that cannot be removed is no reason not to save.
fn clear_abandoned(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(PARTIAL)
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
            .prefix(PARTIAL)
            .make_in(folder, |path| File::create_new(path))?;
        // Where there are no locks, nobody clears it either.
        let _ = file.as_file().lock();
        // Another writer may have cleared it just before the lock.
        if file.path().try_exists()? {
            if let Ok(old) = target.metadata() {
                file.as_file().set_permissions(old.permissions())?;
            }
            return Ok(file);
        }
    }
}

fn finish(writer: BufWriter<NamedTempFile>, folder: &Path, target: &Path) -> io::Result<()> {
    let file = writer.into_inner()?;
    file.as_file().sync_all()?;
    file.persist(target)?;
    // The new name is the folder's data. Some systems cannot open or sync a folder.
    File::open(folder)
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
        replace(&outer, |_| replace(&inner, |_| Ok(()))).unwrap();
        assert!(outer.exists() && inner.exists());
    }
}
