//! Gives every process of a job the bytes of process 0, through files on shared storage.
//!
//! No clock can tell a fresh file from one that an earlier job left. So each other process writes a
//! random ticket to `PATH.RANK`, and believes `PATH` only once that repeats the ticket. It then
//! removes its file, which tells process 0 that it has been served.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

/// Starts each file, so that one with other contents is never replaced.
const MAGIC: &[u8] = b"stream-executor rendezvous 1\n";
type Ticket = [u8; 8];

pub(super) fn exchange(
    path: &Path,
    rank: usize,
    size: usize,
    id: &mut [u8],
    timeout: Duration,
) -> io::Result<()> {
    let own = if rank == 0 { path.to_owned() } else { request_path(path, rank) };
    let exchanged = read(&own).and_then(|_| {
        let outcome = match rank {
            0 => serve(path, size, id, timeout),
            _ => request(path, rank, id, timeout),
        };
        // One that stays behind does no harm.
        _ = fs::remove_file(&own);
        outcome
    });
    exchanged.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

fn serve(path: &Path, size: usize, id: &[u8], timeout: Duration) -> io::Result<()> {
    let (mut tickets, mut served) = (vec![Ticket::default(); size], vec![false; size]);
    served[0] = true;
    write(path, &[id, tickets.as_flattened()].concat())?;
    poll(path, timeout, || {
        let before = tickets.clone();
        for rank in 1..size {
            match read(&request_path(path, rank))? {
                _ if served[rank] => {}
                Some(ticket) => tickets[rank] = ticket.try_into().unwrap_or_default(),
                None => served[rank] = tickets[rank] != Ticket::default(),
            }
        }
        if tickets != before {
            write(path, &[id, tickets.as_flattened()].concat())?;
        }
        Ok(served.iter().position(|served| !served))
    })
}

fn request(path: &Path, rank: usize, id: &mut [u8], timeout: Duration) -> io::Result<()> {
    let ticket: Ticket = (RandomState::new().hash_one(SystemTime::now()) | 1).to_le_bytes();
    write(&request_path(path, rank), &ticket)?;
    poll(path, timeout, || {
        let answer = read(path)?.unwrap_or_default();
        let (offered, tickets) = answer.split_at_checked(id.len()).unwrap_or_default();
        if tickets.as_chunks().0.get(rank) != Some(&ticket) {
            return Ok(Some(0));
        }
        id.copy_from_slice(offered);
        Ok(None)
    })
}

/// Calls `missing` until it names no process.
fn poll(
    path: &Path,
    timeout: Duration,
    mut missing: impl FnMut() -> io::Result<Option<usize>>,
) -> io::Result<()> {
    let start = Instant::now();
    while let Some(rank) = missing()? {
        if start.elapsed() > timeout {
            let reason = format!("process {rank} did not answer there within {timeout:?}");
            return Err(io::Error::new(ErrorKind::TimedOut, reason));
        }
        thread::sleep(
            (start.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(200)),
        );
        // NFS remembers that a name was absent until the folder is opened again.
        _ = File::open(folder(path));
    }
    Ok(())
}

fn request_path(path: &Path, rank: usize) -> PathBuf {
    path.with_added_extension(rank.to_string())
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// What follows the magic. An empty file, as `mktemp` makes, counts as none.
fn read(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let foreign = || {
        let reason = format!("{} is not a rendezvous file; name another path", path.display());
        Err(io::Error::new(ErrorKind::InvalidData, reason))
    };
    if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
        return foreign();
    }
    let (mut bytes, most) = (Vec::new(), (2 * size_of::<Ticket>() * super::Job::MAX_SIZE) as u64);
    match File::open(path).and_then(|file| file.take(most).read_to_end(&mut bytes)) {
        Ok(0) => Ok(None),
        Ok(_) => bytes.strip_prefix(MAGIC).map_or_else(foreign, |rest| Ok(Some(rest.to_vec()))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        // On NFS, a file that is replaced while it is open goes stale. It is there, but says nothing.
        Err(error) if error.kind() == ErrorKind::StaleNetworkFileHandle => Ok(Some(Vec::new())),
        Err(error) => Err(error),
    }
}

/// Replaces a file whole. Only its owner can read it, since the id lets anyone join.
fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(folder(path))?;
    file.write_all(&[MAGIC, contents].concat())?;
    file.persist(path).map(drop).map_err(|error| error.error)
}
