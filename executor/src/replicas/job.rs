//! This process's place among several, and how they agree on a communicator.

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, fmt, io};

use stream_executor_sdk::{GroupId, quoted};

use super::file;
use super::phase::GRACE;
use crate::base::parallel::detach;
use crate::{Error, Result};

type Exchange = dyn Fn(&mut [u8], Duration) -> io::Result<()> + Send + Sync;

/// The variables in which a launcher gives a process its place.
struct Launcher {
    rank: &'static str,
    size: &'static str,
    /// The first of these variables that is set has the rank on this host.
    local_rank: &'static [&'static str],
    /// Whether Slurm also sets the variables for a batch script, which is a single process.
    is_set_in_batch_scripts: bool,
}

/// The first launcher whose variables are set is used. One launcher may start another, as `srun`
/// starts `torchrun`, so the inner one is listed first.
const LAUNCHERS: &[Launcher] = &[
    Launcher {
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: &["LOCAL_RANK"],
        is_set_in_batch_scripts: false,
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: &["OMPI_COMM_WORLD_LOCAL_RANK"],
        is_set_in_batch_scripts: false,
    },
    // MPICH, Cray's launchers and `srun --mpi=pmi2` all set these, each with its own local rank.
    Launcher {
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_rank: &["MPI_LOCALRANKID", "PMI_LOCAL_RANK", "PALS_LOCAL_RANKID", "SLURM_LOCALID"],
        is_set_in_batch_scripts: false,
    },
    Launcher {
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_rank: &["SLURM_LOCALID"],
        is_set_in_batch_scripts: false,
    },
    Launcher {
        rank: "SLURM_PROCID",
        size: "SLURM_NTASKS",
        local_rank: &["SLURM_LOCALID"],
        is_set_in_batch_scripts: true,
    },
];

impl Launcher {
    fn started_this_process(&self) -> bool {
        let is_in_step = ["SLURM_STEP_ID", "SLURM_STEPID"].into_iter().any(is_set);
        let is_batch_script = is_set("SLURM_JOB_ID") && !is_in_step;
        if is_batch_script && self.is_set_in_batch_scripts {
            return false;
        }
        is_set(self.rank) && is_set(self.size)
    }
}

fn is_set(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|value| !value.is_empty())
}

/// The whole number in a variable, or `None` if the variable is unset or empty.
fn read_number(variable: &str) -> Result<Option<usize>> {
    let text = env::var_os(variable).unwrap_or_default();
    let text = text.to_string_lossy();
    if text.is_empty() {
        return Ok(None);
    }
    match text.trim().parse() {
        Ok(number) => Ok(Some(number)),
        Err(_) => {
            Err(Error::argument(variable, format!("is {}, not a whole number", quoted(&text))))
        }
    }
}

/// One process of a job. It needs a way to reach the others before it can form a group.
#[derive(Clone)]
pub struct Job {
    rank: usize,
    size: usize,
    local_rank: Option<usize>,
    exchange: Option<Arc<Exchange>>,
}

impl Job {
    /// The most processes that a job may have.
    pub(crate) const MAX_SIZE: usize = 1 << 20;

    /// Process `rank` of `size`.
    pub fn new(rank: usize, size: usize) -> Result<Self> {
        if rank >= size || size > Self::MAX_SIZE {
            let reason =
                format!("needs a rank below the size, and a size up to {}", Self::MAX_SIZE);
            return Err(Error::argument(format!("process {rank} of {size}"), reason));
        }
        Ok(Self { rank, size, local_rank: None, exchange: None })
    }

    /// The place that `torchrun`, `mpirun` or `srun` gave this process, if one of them started it.
    pub fn from_environment() -> Result<Option<Self>> {
        let Some(launcher) = LAUNCHERS.iter().find(|it| it.started_this_process()) else {
            return Ok(None);
        };
        let rank = read_number(launcher.rank)?.unwrap_or(0);
        let size = read_number(launcher.size)?.unwrap_or(1);
        let local_rank = launcher.local_rank.iter().copied().find(|name| is_set(name));
        let local_rank = local_rank.map_or(Ok(None), read_number)?;
        Ok(Some(Self { local_rank, ..Self::new(rank, size)? }))
    }

    /// Reaches the others through the host's own channel. Like `MPI_Bcast`, `exchange` gives every
    /// process the bytes that it is called with in process 0. It is called once for each group, on
    /// another thread, and should give up after the time that it is told.
    #[must_use]
    pub fn through(
        self,
        exchange: impl Fn(&mut [u8], Duration) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { exchange: Some(Arc::new(exchange)), ..self }
    }

    /// Reaches the others through a file that all of them see, and others beside it whose names
    /// start with its own. What an earlier job left there does no harm, but jobs that run at the
    /// same time need a path each.
    #[must_use]
    pub fn through_file(self, path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        let Self { rank, size, .. } = self;
        self.through(move |id, timeout| file::exchange(&path, rank, size, id, timeout))
    }

    /// This process's number.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of processes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Its number among the processes on this host, if the launcher told it.
    pub fn local_rank(&self) -> Option<usize> {
        self.local_rank
    }

    /// Exchanges the group's id with the other processes, and gives the one that process 0 passed.
    pub(super) fn share(&self, mut id: GroupId, timeout: Duration) -> Result<GroupId> {
        let subject = format!("process {} of {}", self.rank, self.size);
        let Some(exchange) = self.exchange.clone() else {
            let reason = "has no way to reach the others; give it a file on shared storage \
                          (`--rendezvous`, or `Job::through_file`)";
            return Err(Error::argument(subject, reason));
        };
        let (sender, receiver) = mpsc::channel();
        detach("se-exchange", move || {
            let outcome = exchange(&mut id, timeout);
            _ = sender.send(outcome.map(|()| id));
        })?;
        let shared = receiver.recv_timeout(timeout + GRACE).unwrap_or_else(|error| match error {
            mpsc::RecvTimeoutError::Timeout => {
                let reason = format!("the exchange of the id still ran after {timeout:?}");
                Err(io::Error::new(io::ErrorKind::TimedOut, reason))
            }
            mpsc::RecvTimeoutError::Disconnected => Err(io::Error::other("the exchange panicked")),
        });
        shared.map_err(|cause| match cause.kind() {
            io::ErrorKind::TimedOut => Error::Timeout { subject, reason: cause.to_string() },
            _ => Error::Exchange { cause: Arc::new(cause) },
        })
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job({} of {})", self.rank, self.size)
    }
}
