//! A replica's place in a group, and the failure that the group's replicas in one process share.

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use stream_executor_sdk::Membership;

use crate::plugin::RawLibrary;
use crate::{Error, Result};

/// The part of a group that is in this process.
#[derive(Default)]
pub(crate) struct Group {
    failure: OnceLock<Error>,
    libraries: Mutex<Vec<Weak<RawLibrary>>>,
}

impl Group {
    /// Ends every member's collectives, and gives the first failure.
    pub fn abort(&self, failure: Error) -> Error {
        let first = self.failure.get_or_init(|| failure).clone();
        let libraries = std::mem::take(&mut *self.libraries.lock());
        for library in libraries.iter().filter_map(Weak::upgrade) {
            library.abort_group();
        }
        first
    }
}

pub(crate) struct Member {
    pub library: Arc<RawLibrary>,
    pub rank: usize,
    pub size: usize,
    group: Arc<Group>,
}

impl Member {
    /// `joined` is the library that the plugin gave when this replica joined at `place`.
    pub fn new(group: &Arc<Group>, joined: RawLibrary, place: &Membership) -> Result<Arc<Self>> {
        let library = Arc::new(joined);
        group.libraries.lock().push(Arc::downgrade(&library));
        if let Some(failure) = group.failure.get() {
            return Err(group.abort(failure.clone()));
        }
        Ok(Arc::new(Self { library, rank: place.rank, size: place.size, group: group.clone() }))
    }

    /// Fails once a collective may have ended without its result.
    pub fn check(&self) -> Result<()> {
        if let Some(failure) = self.group.failure.get() {
            return Err(failure.clone());
        }
        let checked = self.library.check_group();
        checked.map_err(|error| self.abort(Error::from_plugin(&self.library.device.name, error)))
    }

    /// Fails the group because of `cause`, unless that only follows from an earlier failure. Gives
    /// whichever came first.
    pub fn abort(&self, cause: Error) -> Error {
        self.group.abort(cause.of_replica(self.rank))
    }
}

impl Error {
    /// Names the replica that a failure came from. A timeout names none, since the replica that
    /// waited is not the one at fault.
    pub(crate) fn of_replica(self, rank: usize) -> Self {
        match self {
            Self::Timeout { .. } | Self::ReplicaFailed { .. } | Self::ReplicaMismatch { .. } => {
                self
            }
            cause => Self::ReplicaFailed { rank, cause: Arc::new(cause) },
        }
    }
}
