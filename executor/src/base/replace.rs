//! Writes a user's file whole, or not at all.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::{Error, Result};

/// Has `write` fill a file that then takes the place of `path`. It is public for the command.
pub fn replace_file(path: &Path, write: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
    replace(path, write).map_err(|error| Error::io("write", path, error))
}

/// Writes a temporary file in the folder of `path`, and then renames it to `path`.
fn replace(path: &Path, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let old = fs::metadata(path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        // Renaming would replace a device or a pipe, such as /dev/null, with a file.
        return write(&File::options().write(true).open(path)?);
    }
    // If `path` is a symbolic link, its target is replaced and the link is kept.
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().unwrap_or(&path);
    let permissions = fs::Permissions::from_mode(0o666);
    let file = tempfile::Builder::new().permissions(permissions).tempfile_in(folder);
    // Only the error's kind is kept. Its text names a temporary file that the user never asked for.
    let file = file.map_err(|error| io::Error::from(error.kind()))?;
    if let Some(old) = old {
        file.as_file().set_permissions(old.permissions())?;
    }
    write(file.as_file())?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    Ok(())
}
