//! Writes a user's file whole, or not at all.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags};

use crate::{Error, Result};

/// Linux follows no more links than this.
const MAX_LINKS: usize = 40;
/// The permissions of a new file, before the umask.
const NEW_FILE_MODE: u32 = 0o666;

/// Has `write` fill a file that then takes the place of `path`. A stream, a pipe or a device is
/// written as it is. An [`Error`] that `write` wraps in an `io::Error` comes back unchanged.
///
/// It is public for the command.
pub fn replace_file(path: &Path, write: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
    let written = Destination::of(path).and_then(|destination| destination.write(write));
    written
        .map_err(|error| error.downcast().unwrap_or_else(|error| Error::io("write", path, error)))
}

/// Fails now if [`replace_file`] would surely fail later. It changes nothing.
pub fn check_replaceable(path: &Path) -> Result<()> {
    let checked = Destination::of(path).and_then(|destination| match destination {
        Destination::File(path) => Draft::beside(&path).map(drop),
        Destination::Stream(_) | Destination::Special(_) => Ok(()),
    });
    checked.map_err(|error| Error::io("write", path, error))
}

/// Whether `path` is a stream, a pipe or a device, which [`replace_file`] writes and does not replace.
pub fn is_written_in_place(path: &Path) -> bool {
    matches!(Destination::of(path), Ok(Destination::Stream(_) | Destination::Special(_)))
}

/// The real path of the regular file that [`replace_file`] would make or replace, if there is one.
pub fn replaced_path(path: &Path) -> Option<PathBuf> {
    let Ok(Destination::File(path)) = Destination::of(path) else { return None };
    Some(folder_of(&path).canonicalize().ok()?.join(path.file_name()?))
}

enum Destination {
    /// A regular file, or none yet. The path is no link.
    File(PathBuf),
    /// A stream that the process was started with. What it already holds is kept.
    Stream(File),
    /// A pipe or a device, which renaming would replace with a file.
    Special(PathBuf),
}

impl Destination {
    fn of(path: &Path) -> io::Result<Self> {
        let old = match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            other => Some(other?),
        };
        let name = path.as_os_str().as_encoded_bytes();
        let is_named_as_folder = name.ends_with(b"/") || name.ends_with(b"/.");
        if is_named_as_folder || old.as_ref().is_some_and(fs::Metadata::is_dir) {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        let Some(old) = old else { return follow_links(path) };
        for stream in [io::stdout().as_fd(), io::stderr().as_fd()] {
            let Ok(stream) = stream.try_clone_to_owned().map(File::from) else { continue };
            if stream.metadata().is_ok_and(|its| (its.dev(), its.ino()) == (old.dev(), old.ino())) {
                return Ok(Self::Stream(stream));
            }
        }
        // Renaming would get around a file's own protection.
        rustix::fs::access(path, Access::WRITE_OK)?;
        if old.is_file() { follow_links(path) } else { Ok(Self::Special(path.to_owned())) }
    }

    fn write(self, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        match self {
            Self::Stream(stream) => write(&stream),
            Self::Special(path) => write(&File::options().write(true).open(path)?),
            Self::File(path) => {
                let draft = Draft::beside(&path)?;
                if let Ok(old) = fs::metadata(&path) {
                    draft.file().set_permissions(old.permissions())?;
                }
                write(draft.file())?;
                draft.file().sync_all()?;
                draft.rename_to(&path)
            }
        }
    }
}

/// Where the links at `path` lead, so that their target is replaced and they are kept.
fn follow_links(path: &Path) -> io::Result<Destination> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { break };
        let folder = folder_of(&path).canonicalize()?;
        if folder.starts_with("/proc") && folder.ends_with("fd") {
            // As `/dev/fd/3` does, it names a stream and not that stream's file.
            if path.symlink_metadata()?.permissions().readonly() {
                return Err(io::Error::other("that stream is open only for reading"));
            }
            return File::options().append(true).open(path).map(Destination::Stream);
        }
        path = folder.join(target);
    }
    Ok(Destination::File(path))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// A file that is being written, in the folder where it will stay.
enum Draft {
    /// It vanishes however the process ends.
    Unnamed(File),
    /// For a file system that has no unnamed files, such as NFS. A signal leaves it behind.
    Named(tempfile::NamedTempFile),
}

impl Draft {
    fn beside(path: &Path) -> io::Result<Self> {
        let folder = folder_of(path);
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let unnamed = rustix::fs::open(folder, flags, Mode::from_raw_mode(NEW_FILE_MODE));
        if let Ok(file) = unnamed.map(File::from)
            && path_in_proc(&file).exists()
        {
            return Ok(Self::Unnamed(file));
        }
        let permissions = fs::Permissions::from_mode(NEW_FILE_MODE);
        let named = tempfile::Builder::new().permissions(permissions).tempfile_in(folder);
        named.map(Self::Named).map_err(without_path)
    }

    fn file(&self) -> &File {
        match self {
            Self::Unnamed(file) => file,
            Self::Named(named) => named.as_file(),
        }
    }

    fn rename_to(self, path: &Path) -> io::Result<()> {
        let temporary = match self {
            Self::Named(named) => named.into_temp_path(),
            Self::Unnamed(file) => {
                // A link cannot replace a file, so the draft has another name for a moment.
                let link = |name: &Path| {
                    let flags = AtFlags::SYMLINK_FOLLOW;
                    Ok(rustix::fs::linkat(CWD, path_in_proc(&file), CWD, name, flags)?)
                };
                let linked = tempfile::Builder::new().make_in(folder_of(path), link);
                linked.map_err(without_path)?.into_temp_path()
            }
        };
        Ok(temporary.persist(path)?)
    }
}

fn path_in_proc(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Keeps only an error's kind. Its text names a temporary file that the user never asked for.
fn without_path(error: io::Error) -> io::Error {
    match error.kind() {
        kind @ io::ErrorKind::NotFound => {
            io::Error::new(kind, "its folder does not exist; create that")
        }
        kind => kind.into(),
    }
}
