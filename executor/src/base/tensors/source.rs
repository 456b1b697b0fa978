//! Reads a file at any offset, without keeping more files open than a process may.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, getrlimit};

/// How many sources in this process keep their file open.
static KEPT_OPEN: AtomicU64 = AtomicU64::new(0);

pub(super) enum Source {
    KeptOpen(File),
    /// It is opened again for each read. The path is absolute.
    Reopened {
        path: PathBuf,
        version: Version,
    },
}

/// Tells a file from one that has replaced it.
#[derive(PartialEq, Eq)]
pub(super) struct Version {
    device: u64,
    inode: u64,
    bytes: u64,
    modified: [i64; 2],
}

impl Version {
    fn of(file: &Metadata) -> Self {
        Self {
            device: file.dev(),
            inode: file.ino(),
            bytes: file.len(),
            modified: [file.mtime(), file.mtime_nsec()],
        }
    }
}

impl Source {
    /// Keeps `file` open, unless sources already hold half of the files that the process may open and
    /// `path` names this one. `metadata` is the file's.
    pub fn new(file: File, metadata: &Metadata, path: &Path) -> io::Result<Self> {
        let max_kept_open = getrlimit(Resource::Nofile).current.map_or(u64::MAX, |limit| limit / 2);
        if KEPT_OPEN.load(Relaxed) >= max_kept_open
            && path.metadata().is_ok_and(|named| Version::of(&named) == Version::of(metadata))
        {
            return Self::reopened(path, metadata);
        }
        KEPT_OPEN.fetch_add(1, Relaxed);
        Ok(Self::KeptOpen(file))
    }

    /// The file at `path`, for as long as it is the one that has `metadata`.
    pub fn reopened(path: &Path, metadata: &Metadata) -> io::Result<Self> {
        Ok(Self::Reopened { path: std::path::absolute(path)?, version: Version::of(metadata) })
    }

    /// Reading, unlike mapping, stays safe if the file shrinks.
    pub fn read_exact_at(&self, bytes: &mut [u8], start: u64) -> io::Result<()> {
        match self {
            Self::KeptOpen(file) => file.read_exact_at(bytes, start),
            Self::Reopened { path, version } => {
                let file = File::open(path)?;
                if Version::of(&file.metadata()?) != *version {
                    return Err(io::Error::other(
                        "it has changed since it was opened; open it again",
                    ));
                }
                file.read_exact_at(bytes, start)
            }
        }
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        if let Self::KeptOpen(_) = self {
            KEPT_OPEN.fetch_sub(1, Relaxed);
        }
    }
}

#[test]
fn a_file_that_is_replaced_between_reads_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let [path, other] = ["a", "b"].map(|name| folder.path().join(name));
    std::fs::write(&path, "old").unwrap();
    let source = Source::reopened(&path, &path.metadata().unwrap()).unwrap();
    let mut bytes = [0; 2];
    source.read_exact_at(&mut bytes, 1).unwrap();
    assert_eq!(&bytes, b"ld");

    std::fs::write(&other, "new").unwrap();
    std::fs::rename(other, path).unwrap();
    assert!(source.read_exact_at(&mut bytes, 1).is_err());
}
