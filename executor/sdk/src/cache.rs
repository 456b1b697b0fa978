//! What is slow to make and safe to lose, kept on disk between processes.
//!
//! An entry is a file named after the hash of its key. It is replaced whole, and carries a checksum
//! of its key and contents, so whatever goes wrong only makes it absent. Nothing here fails.

use std::fs::{self, DirBuilder, File};
use std::hash::Hash;
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use xxhash_rust::xxh3::Xxh3Default;

const MAGIC: &[u8] = b"stream-executor cache 1\n";
/// The most that each of the 256 folders holds, which makes 2 GiB in all. A write that would exceed
/// it first removes the oldest entries.
const MAX_FOLDER_BYTES: u64 = 8 << 20;

/// Starts the name of an entry that is being written, or whose writer was killed.
const PARTIAL: &str = ".partial-entry-";

/// One entry of the disk cache.
pub struct Entry {
    key: u128,
    path: Option<PathBuf>,
}

/// `STREAM_EXECUTOR_CACHE`, or a folder in the user's cache.
fn root() -> Option<PathBuf> {
    let setting = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    match setting("STREAM_EXECUTOR_CACHE") {
        Some(folder) => (folder != Path::new("off")).then_some(folder),
        None => {
            let home = || Some(env::home_dir()?.join(".cache"));
            let users = setting("XDG_CACHE_HOME").filter(|path| path.is_absolute()).or_else(home);
            Some(users.filter(|path| path.is_absolute())?.join("stream-executor/plans"))
        }
    }
}

impl Entry {
    /// The entry for `key`, which has to hold all that the contents depend on.
    pub fn new(key: impl Hash) -> Self {
        Self::under(root(), key)
    }

    fn under(root: Option<PathBuf>, key: impl Hash) -> Self {
        let mut hasher = Xxh3Default::new();
        key.hash(&mut hasher);
        let key = hasher.digest128();
        let name = format!("{key:032x}");
        Self { key, path: root.map(|root| root.join(&name[..2]).join(&name[2..])) }
    }

    fn checksum(&self, contents: &[u8]) -> [u8; 16] {
        let mut hasher = Xxh3Default::new();
        hasher.update(&self.key.to_le_bytes());
        hasher.update(contents);
        hasher.digest128().to_le_bytes()
    }

    /// The entry's contents, if they are there and whole.
    pub fn read(&self) -> Option<Vec<u8>> {
        // Opening a pipe would wait for a writer.
        let path = self.path.as_ref().filter(|path| path.is_file())?;
        let mut bytes = Vec::new();
        File::open(path).ok()?.take(MAX_FOLDER_BYTES).read_to_end(&mut bytes).ok()?;
        let (checksum, contents) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
        (*checksum == self.checksum(contents)).then(|| contents.to_vec())
    }

    /// Stores the entry's contents. A failure is only logged.
    pub fn write(&self, contents: &[u8]) {
        let Some(path) = &self.path else { return };
        if let Err(error) = replace(path, &[MAGIC, &self.checksum(contents), contents].concat()) {
            tracing::info!("not caching {}: {error}", path.display());
        }
    }
}

fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let room =
        MAX_FOLDER_BYTES.checked_sub(bytes.len() as u64).ok_or(io::ErrorKind::FileTooLarge)?;
    // Entries hold code that will be run, so nobody else may write them.
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    trim(folder, room)?;
    let mut file = tempfile::NamedTempFile::with_prefix_in(PARTIAL, folder)?;
    file.write_all(bytes)?;
    file.persist(path).map(drop).map_err(|error| error.error)
}

/// Keeps the newest entries that fit in `room`, and any file that is not an entry.
fn trim(folder: &Path, mut room: u64) -> io::Result<()> {
    let is_entry = |name: &[u8]| {
        (name.len() == 30 && name.iter().all(u8::is_ascii_hexdigit))
            || name.starts_with(PARTIAL.as_bytes())
    };
    let mut entries: Vec<_> = (fs::read_dir(folder)?.flatten())
        .filter(|entry| is_entry(entry.file_name().as_encoded_bytes()))
        .filter_map(|entry| {
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len().next_multiple_of(4096), entry.path()))
        })
        .collect();
    entries.sort();
    for (_, bytes, path) in entries.into_iter().rev() {
        match room.checked_sub(bytes) {
            Some(left) => room = left,
            // Another process may have got there first.
            None => _ = fs::remove_file(path),
        }
    }
    Ok(())
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Entry").field(&self.path).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(root: &Path, key: &str) -> Entry {
        Entry::under(Some(root.to_owned()), key)
    }

    #[test]
    fn an_entry_with_any_damage_is_absent() {
        let root = tempfile::tempdir().unwrap();
        let own = entry(root.path(), "key");
        let other = entry(root.path(), "other");
        own.write(b"contents");
        other.write(b"contents");
        let path = own.path.as_ref().unwrap();
        let whole = fs::read(path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped[..], &whole[..at]] {
                fs::write(path, damaged).unwrap();
                assert_eq!(own.read(), None);
            }
        }
        fs::copy(other.path.unwrap(), path).unwrap();
        assert_eq!(own.read(), None);
        own.write(b"again");
        assert_eq!(own.read().unwrap(), b"again");
    }

    #[test]
    fn a_reader_sees_one_writers_whole_entry() {
        let root = tempfile::tempdir().unwrap();
        std::thread::scope(|scope| {
            for writer in 0..4u8 {
                let entry = entry(root.path(), "key");
                scope.spawn(move || {
                    for _ in 0..50 {
                        entry.write(&[writer; 20_000]);
                        let found = entry.read().unwrap();
                        assert_eq!(found, [found[0]; 20_000]);
                    }
                });
            }
        });
    }

    #[test]
    fn a_place_that_cannot_be_written_only_keeps_nothing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let entry = entry(file.path(), "key");
        entry.write(b"contents");
        assert_eq!(entry.read(), None);
    }

    #[test]
    fn a_full_folder_loses_its_oldest_entry_and_nothing_else() {
        let root = tempfile::tempdir().unwrap();
        let entries =
            [1, 2, 3].map(|key| Entry { key, path: Some(root.path().join(format!("{key:030x}"))) });
        fs::write(root.path().join("notes"), vec![0; MAX_FOLDER_BYTES as usize]).unwrap();
        entries.iter().for_each(|entry| entry.write(&vec![0; MAX_FOLDER_BYTES as usize * 2 / 5]));
        assert_eq!(entries.map(|entry| entry.read().is_some()), [false, true, true]);
        assert!(root.path().join("notes").exists());
    }

    #[test]
    fn an_entry_of_version_1_is_read() {
        let root = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cache-v1"));
        assert_eq!(entry(root, "key").read().unwrap(), b"contents");
    }
}
