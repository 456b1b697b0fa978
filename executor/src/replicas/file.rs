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

/// The start of each rendezvous file. A file that starts otherwise is never replaced.
const MAGIC: &[u8] = b"stream-executor rendezvous 1\n";
/// Twice the size of the tickets of the largest job, which leaves room for the magic and the id.
const MAX_FILE_BYTES: usize = 2 * size_of::<Ticket>() * super::Job::MAX_SIZE;

/// A random number that identifies one request. Zero stands for no request.
type Ticket = [u8; 8];

pub(super) fn exchange(
    path: &Path,
    rank: usize,
    size: usize,
    id: &mut [u8],
    timeout: Duration,
) -> io::Result<()> {
    let own = if rank == 0 { path.to_owned() } else { request_path(path, rank) };
    let with_path =
        |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
    // Reading fails on a file that is not a rendezvous file, before anything can replace it.
    read(&own).map_err(with_path)?;
    let outcome = match rank {
        0 => serve(path, size, id, timeout),
        _ => request(path, rank, id, timeout),
    };
    // A file that cannot be removed does no harm, since no later job has its tickets.
    _ = fs::remove_file(&own);
    outcome.map_err(with_path)
}

/// The part of process 0: publishes `id` with every ticket, until each other process has read it.
fn serve(path: &Path, size: usize, id: &[u8], timeout: Duration) -> io::Result<()> {
    let mut tickets = vec![Ticket::default(); size];
    let mut served = vec![false; size];
    served[0] = true;
    write(path, &[id, tickets.as_flattened()].concat())?;
    poll(path, timeout, || {
        let before = tickets.clone();
        for rank in 1..size {
            let request = read(&request_path(path, rank))?;
            if served[rank] {
                continue;
            }
            match request {
                Some(ticket) => tickets[rank] = ticket.try_into().unwrap_or_default(),
                // A request that was there and is gone has been served.
                None => served[rank] = tickets[rank] != Ticket::default(),
            }
        }
        if tickets != before {
            write(path, &[id, tickets.as_flattened()].concat())?;
        }
        Ok(served.iter().position(|served| !served))
    })
}

/// The part of every other process: writes a ticket, and takes the id that is published with it.
fn request(path: &Path, rank: usize, id: &mut [u8], timeout: Duration) -> io::Result<()> {
    let ticket: Ticket = (RandomState::new().hash_one(SystemTime::now()) | 1).to_le_bytes();
    write(&request_path(path, rank), &ticket)?;
    poll(path, timeout, || {
        let answer = read(path)?.unwrap_or_default();
        let (offered, tickets) = answer.split_at_checked(id.len()).unwrap_or_default();
        let (tickets, _) = tickets.as_chunks();
        if tickets.get(rank) != Some(&ticket) {
            return Ok(Some(0));
        }
        id.copy_from_slice(offered);
        Ok(None)
    })
}

/// Calls `missing`, which gives the rank of a process to wait for, until it gives `None`.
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
        let pause = start.elapsed() / 8;
        thread::sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(200)));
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

/// The contents after the magic, or `None` if there is no file. An empty file, as `mktemp` makes,
/// counts as no file.
fn read(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let foreign = || {
        let reason = format!("{} is not a rendezvous file; name another path", path.display());
        Err(io::Error::new(ErrorKind::InvalidData, reason))
    };
    if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
        return foreign();
    }
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES as u64).read_to_end(&mut bytes))
    {
        Ok(0) => Ok(None),
        Ok(_) => bytes.strip_prefix(MAGIC).map_or_else(foreign, |rest| Ok(Some(rest.to_vec()))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        // On NFS, a file that is replaced while it is open goes stale. It counts as a file that
        // holds no ticket yet.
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
