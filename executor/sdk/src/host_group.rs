//! Collectives between devices of one process whose memory is the host's.
//!
//! Each replica takes a seat and waits. The last to come does the work of all while it holds the
//! lock, so none can give up and free its memory meanwhile.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::ops::{Collective, Combine, Pattern};
use crate::{DType, Error, GroupId, Membership, Result};

static ROOMS: Mutex<Vec<(GroupId, Weak<Room>)>> = Mutex::new(Vec::new());

/// One replica's place in such a group. It gives a library the groups of [`Library`](crate::Library).
pub struct HostGroup {
    room: Arc<Room>,
    rank: usize,
    size: usize,
    timeout: Duration,
}

/// Where one replica's dense operands are.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "they are the op's fields")]
#[non_exhaustive]
pub struct Operands {
    pub x: *const u8,
    pub out: *mut u8,
}

// SAFETY: they are only addresses, and each use of them answers for itself.
unsafe impl Send for Operands {}
// SAFETY: as above.
unsafe impl Sync for Operands {}

#[derive(Clone, Copy, PartialEq)]
enum Seat {
    Unclaimed,
    Away,
    /// For a collective of this pattern, type and count.
    Waiting(Pattern, DType, usize),
    Left,
}

struct Room {
    state: Mutex<State>,
    changed: Condvar,
    failure: OnceLock<Error>,
}

struct State {
    seats: Vec<Seat>,
    operands: Vec<Operands>,
    /// The number of collectives done.
    round: u64,
}

impl Room {
    fn new(size: usize) -> Arc<Self> {
        let nowhere = Operands { x: std::ptr::null(), out: std::ptr::null_mut() };
        let state =
            State { seats: vec![Seat::Unclaimed; size], operands: vec![nowhere; size], round: 0 };
        Arc::new(Self { state: state.into(), changed: Condvar::new(), failure: OnceLock::new() })
    }
}

/// What every id of this process starts with.
fn origin() -> Vec<u8> {
    [std::process::id() as usize, (&raw const ROOMS).addr()].map(usize::to_ne_bytes).concat()
}

impl HostGroup {
    /// A group of one.
    pub fn alone() -> Self {
        Self { room: Room::new(1), rank: 0, size: 1, timeout: Duration::ZERO }
    }

    /// Names a new group.
    pub fn create() -> GroupId {
        static CREATED: AtomicUsize = AtomicUsize::new(0);
        let number = CREATED.fetch_add(1, Ordering::Relaxed).to_ne_bytes();
        let mut bytes = origin().into_iter().chain(number);
        std::array::from_fn(|_| bytes.next().unwrap_or(0))
    }

    /// Takes a place in a group, without waiting for the others.
    pub fn join(&Membership { id, rank, size, timeout }: &Membership) -> Result<Self> {
        if !id.starts_with(&origin()) {
            let reason = "these devices exchange data only within one process; list them all there";
            return Err(Error::Unsupported(reason.to_owned()));
        }
        let mut rooms = ROOMS.lock();
        rooms.retain(|(_, room)| room.strong_count() > 0);
        let known =
            rooms.iter().find(|(known, _)| *known == id).and_then(|(_, room)| room.upgrade());
        let room = known.unwrap_or_else(|| {
            let room = Room::new(size);
            rooms.push((id, Arc::downgrade(&room)));
            room
        });
        drop(rooms);
        match &mut room.state.lock().seats {
            seats if seats.len() == size && seats.get(rank) == Some(&Seat::Unclaimed) => {
                seats[rank] = Seat::Away;
            }
            seats => {
                return Err(Error::Failed(format!(
                    "the group of {} has no free place for replica {rank} of {size}; give each \
                     replica its own rank, and all the same size",
                    seats.len()
                )));
            }
        }
        Ok(Self { room, rank, size, timeout })
    }

    /// The number of replicas.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Fails once any collective of the group has.
    pub fn check(&self) -> Result<()> {
        self.room.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Releases all who wait, and fails every later collective.
    pub fn abort(&self) {
        let _state = self.room.state.lock();
        self.fail(Error::Failed("the group of replicas was aborted".to_owned()));
    }

    /// The state is locked, so no replica is between its last look and its wait.
    fn fail(&self, error: Error) -> Error {
        let failure = self.room.failure.get_or_init(|| error).clone();
        self.room.changed.notify_all();
        failure
    }

    /// Does a collective with the other replicas. Data that is only moved is moved here. For a
    /// reduction, one replica's `reduce` is given the operands of all, by rank.
    ///
    /// # Safety
    /// `op` has passed [`Collective::require_dense`] for this group, and `arguments` are those of
    /// its launch, in the host's memory.
    pub unsafe fn run(
        &self,
        op: &Collective,
        arguments: &[*mut u8],
        reduce: impl FnOnce(Combine, &[Operands]),
    ) -> Result<()> {
        let own = Seat::Waiting(op.pattern, op.x.dtype, op.count());
        let mut state = self.room.state.lock();
        self.check()?;
        state.seats[self.rank] = own;
        state.operands[self.rank] =
            Operands { x: arguments[op.x.index], out: arguments[op.out.index] };

        let is_other = |seat: &Seat| matches!(seat, Seat::Waiting(..)) && *seat != own;
        if let Some(other) = state.seats.iter().position(is_other) {
            return Err(self.fail(Error::Failed(format!(
                "replicas {} and {other} came to different collectives; launch the same ones on \
                 all, in the same order",
                self.rank
            ))));
        }
        if state.seats.iter().all(|seat| *seat == own) {
            Error::catch(|| {
                // SAFETY: each replica has made the caller's promise for this very op, and waits.
                unsafe { exchange(op, &state.operands, reduce) };
                Ok(())
            })
            .map_err(|panic| self.fail(panic))?;
            state.seats.fill(Seat::Away);
            state.round += 1;
            self.room.changed.notify_all();
            return Ok(());
        }

        let (round, start) = (state.round, Instant::now());
        while state.round == round {
            self.check()?;
            if let Some(gone) = state.seats.iter().position(|seat| *seat == Seat::Left) {
                return Err(self.fail(Error::Failed(format!(
                    "replica {gone} has left the group; execute every replica equally often"
                ))));
            }
            let Some(left) = self.timeout.checked_sub(start.elapsed()) else {
                let late = state.seats.iter().position(|seat| *seat != own).unwrap_or(0);
                return Err(self.fail(Error::Timeout(format!(
                    "replica {late} did not come to a collective within {:?}",
                    self.timeout
                ))));
            };
            self.room.changed.wait_for(&mut state, left);
        }
        Ok(())
    }
}

/// # Safety
/// `all` are the operands of `op` on each replica, and nothing else uses them.
unsafe fn exchange(op: &Collective, all: &[Operands], reduce: impl FnOnce(Combine, &[Operands])) {
    let bytes = op.count() * op.x.dtype.size();
    // SAFETY: the caller's promise. Operands overlap only where they are the very same.
    let send = |from: &Operands, offset: usize| unsafe {
        all.iter().for_each(|to| to.out.add(offset).copy_from(from.x, bytes));
    };
    match op.pattern {
        Pattern::AllReduce(combine) | Pattern::ReduceScatter(combine) => reduce(combine, all),
        Pattern::AllGather => all.iter().zip(0..).for_each(|(from, rank)| send(from, rank * bytes)),
        Pattern::Broadcast { root } => send(&all[root], 0),
    }
}

impl Drop for HostGroup {
    fn drop(&mut self) {
        self.room.state.lock().seats[self.rank] = Seat::Left;
        self.room.changed.notify_all();
    }
}

impl std::fmt::Debug for HostGroup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "HostGroup({} of {})", self.rank, self.size)
    }
}
