//! Collectives between devices of one process whose memory is the host's.
//!
//! Each replica posts its operands and waits. The last to arrive does the work of all while it
//! holds the lock, so no other can time out and free its memory meanwhile.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::ops::{Collective, Combine, Pattern};
use crate::{DType, Error, GroupId, Membership, Result};

static GROUPS: Mutex<Vec<(GroupId, Weak<Rendezvous>)>> = Mutex::new(Vec::new());

/// One replica's place in such a group. It gives a library the groups of
/// [`Library`](crate::Library).
pub struct HostGroup {
    rendezvous: Arc<Rendezvous>,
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

// SAFETY: the fields are only addresses, and every access through them is unsafe.
unsafe impl Send for Operands {}
// SAFETY: sharing the addresses reads no memory.
unsafe impl Sync for Operands {}

/// What one replica is doing.
#[derive(Clone, Copy, PartialEq)]
enum Status {
    NotJoined,
    Idle,
    /// The replica waits in a collective of this pattern, type and count.
    Waiting(Pattern, DType, usize),
    Left,
}

/// What the replicas of one group share.
struct Rendezvous {
    state: Mutex<State>,
    changed: Condvar,
    failure: OnceLock<Error>,
}

struct State {
    statuses: Vec<Status>,
    operands: Vec<Operands>,
    /// The number of collectives done.
    round: u64,
}

impl Rendezvous {
    fn new(size: usize) -> Arc<Self> {
        let nowhere = Operands { x: std::ptr::null(), out: std::ptr::null_mut() };
        let state = State {
            statuses: vec![Status::NotJoined; size],
            operands: vec![nowhere; size],
            round: 0,
        };
        Arc::new(Self { state: state.into(), changed: Condvar::new(), failure: OnceLock::new() })
    }
}

/// The bytes that every group id of this process starts with.
fn id_prefix() -> Vec<u8> {
    [std::process::id() as usize, (&raw const GROUPS).addr()].map(usize::to_ne_bytes).concat()
}

impl HostGroup {
    /// A group of one.
    pub fn alone() -> Self {
        Self { rendezvous: Rendezvous::new(1), rank: 0, size: 1, timeout: Duration::ZERO }
    }

    /// Names a new group.
    pub fn create() -> GroupId {
        static CREATED: AtomicUsize = AtomicUsize::new(0);
        let number = CREATED.fetch_add(1, Ordering::Relaxed).to_ne_bytes();
        let bytes = [&id_prefix()[..], &number].concat();
        let mut id: GroupId = [0; _];
        id[..bytes.len()].copy_from_slice(&bytes);
        id
    }

    /// Takes a place in a group, without waiting for the others.
    pub fn join(&Membership { id, rank, size, timeout }: &Membership) -> Result<Self> {
        if !id.starts_with(&id_prefix()) {
            let reason = "these devices exchange data only within one process; list them all there";
            return Err(Error::Unsupported(reason.to_owned()));
        }
        let mut groups = GROUPS.lock();
        groups.retain(|(_, rendezvous)| rendezvous.strong_count() > 0);
        let known = groups
            .iter()
            .find(|(known, _)| *known == id)
            .and_then(|(_, rendezvous)| rendezvous.upgrade());
        let rendezvous = known.unwrap_or_else(|| {
            let rendezvous = Rendezvous::new(size);
            groups.push((id, Arc::downgrade(&rendezvous)));
            rendezvous
        });
        drop(groups);
        let mut state = rendezvous.state.lock();
        if state.statuses.len() != size || state.statuses.get(rank) != Some(&Status::NotJoined) {
            return Err(Error::Failed(format!(
                "the group of {} has no free place for replica {rank} of {size}; give each \
                 replica its own rank, and all the same size",
                state.statuses.len()
            )));
        }
        state.statuses[rank] = Status::Idle;
        drop(state);
        Ok(Self { rendezvous, rank, size, timeout })
    }

    /// The number of replicas.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Fails once any collective of the group has.
    pub fn check(&self) -> Result<()> {
        self.rendezvous.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Wakes the replicas that wait, and fails every later collective.
    pub fn abort(&self) {
        let _state = self.rendezvous.state.lock();
        self.fail(Error::Failed("the group of replicas was aborted".to_owned()));
    }

    /// Records the first failure and wakes the replicas. The caller holds the lock on the state, so
    /// no replica is between checking for a failure and waiting.
    fn fail(&self, error: Error) -> Error {
        let failure = self.rendezvous.failure.get_or_init(|| error).clone();
        self.rendezvous.changed.notify_all();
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
        let own = Status::Waiting(op.pattern, op.x.dtype, op.count());
        let mut state = self.rendezvous.state.lock();
        self.check()?;
        state.statuses[self.rank] = own;
        state.operands[self.rank] =
            Operands { x: arguments[op.x.index], out: arguments[op.out.index] };

        let is_other = |status: &Status| matches!(status, Status::Waiting(..)) && *status != own;
        if let Some(other) = state.statuses.iter().position(is_other) {
            return Err(self.fail(Error::Failed(format!(
                "replicas {} and {other} came to different collectives; launch the same ones on \
                 all, in the same order",
                self.rank
            ))));
        }
        if state.statuses.iter().all(|status| *status == own) {
            Error::catch(|| {
                // SAFETY: each replica has made the caller's promise for this very op, and waits.
                unsafe { exchange(op, &state.operands, reduce) };
                Ok(())
            })
            .map_err(|panic| self.fail(panic))?;
            state.statuses.fill(Status::Idle);
            state.round += 1;
            self.rendezvous.changed.notify_all();
            return Ok(());
        }

        let round = state.round;
        let start = Instant::now();
        while state.round == round {
            self.check()?;
            if let Some(gone) = state.statuses.iter().position(|status| *status == Status::Left) {
                return Err(self.fail(Error::Failed(format!(
                    "replica {gone} has left the group; execute every replica equally often"
                ))));
            }
            let Some(left) = self.timeout.checked_sub(start.elapsed()) else {
                let late = state.statuses.iter().position(|status| *status != own).unwrap_or(0);
                return Err(self.fail(Error::Timeout(format!(
                    "replica {late} did not come to a collective within {:?}",
                    self.timeout
                ))));
            };
            self.rendezvous.changed.wait_for(&mut state, left);
        }
        Ok(())
    }
}

/// # Safety
/// `all` are the operands of `op` on each replica, and nothing else uses them.
unsafe fn exchange(op: &Collective, all: &[Operands], reduce: impl FnOnce(Combine, &[Operands])) {
    let bytes = op.count() * op.x.dtype.size();
    // SAFETY: each `x` holds `bytes`, each `out` holds every share, and no replica is using them.
    // Operands overlap only where they are the very same.
    let send = |from: &Operands, offset: usize| unsafe {
        for to in all {
            to.out.add(offset).copy_from(from.x, bytes);
        }
    };
    match op.pattern {
        Pattern::AllReduce(combine) | Pattern::ReduceScatter(combine) => reduce(combine, all),
        Pattern::AllGather => {
            for (rank, from) in all.iter().enumerate() {
                send(from, rank * bytes);
            }
        }
        Pattern::Broadcast { root } => send(&all[root], 0),
    }
}

impl Drop for HostGroup {
    fn drop(&mut self) {
        self.rendezvous.state.lock().statuses[self.rank] = Status::Left;
        self.rendezvous.changed.notify_all();
    }
}

impl std::fmt::Debug for HostGroup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "HostGroup({} of {})", self.rank, self.size)
    }
}
