//! Reading a whole file, and replacing one at once.

use std::io::Write;
use std::path::Path;

use crate::error::Error;

pub(crate) fn read(path: &Path) -> Result<Vec<u8>, Error> {
    std::fs::read(path).map_err(|cause| io_error(path, cause))
}

/// Writes `parts`, one after another. Whatever happens meanwhile, the file is the old one or the new.
pub(crate) fn replace(path: &Path, parts: &[&[u8]]) -> Result<(), Error> {
    write_and_rename(path, parts).map_err(|cause| io_error(path, cause))
}

fn write_and_rename(path: &Path, parts: &[&[u8]]) -> std::io::Result<()> {
    // Through a link, replace the file that it points to.
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty());
    // `File::create_new` gives the usual permissions; a plain temporary file is private.
    let create = |path: &Path| std::fs::File::create_new(path);
    let mut file = tempfile::Builder::new().make_in(folder.unwrap_or(Path::new(".")), create)?;
    if let Ok(old) = path.metadata() {
        file.as_file().set_permissions(old.permissions())?;
    }
    parts.iter().try_for_each(|part| file.write_all(part))?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    Ok(())
}

fn io_error(path: &Path, cause: std::io::Error) -> Error {
    let path = path.to_owned();
    Error::Io { path, cause }
}
