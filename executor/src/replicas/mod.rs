//! One program on several devices, in one process or in many.
//!
//! Vendors hold up building a plan while a collective runs, and a collective waits for every
//! replica. So initializing goes in phases, and no replica starts one before all have ended the
//! last: join the group, build every plan, and only then run the first collective.

mod barrier;
mod file;
mod job;
mod phase;

use std::sync::Arc;
use std::time::Duration;

use barrier::Barrier;
pub use job::Job;
use parking_lot::Mutex;
use phase::Phase;
use stream_executor_sdk::{GroupId, Membership};

use crate::executable::{SharedConstants, Store};
use crate::runtime::dlpack;
use crate::runtime::order::{Group, Member, refuse_misuse};
use crate::{Device, Error, Executable, Kind, Program, Result, Tensors};

/// The devices of this process that run one program together.
///
/// ```
/// use stream_executor::{Combine, DType::F32, ProgramBuilder, Registry, Replicas, Tensors};
///
/// let p = ProgramBuilder::new();
/// p.output("total", p.input("x", F32, [1]).all_reduce(Combine::Sum));
/// let registry = Registry::discover()?;
/// let replicas = Replicas::new([registry.open("cpu:0")?, registry.open("cpu:1")?]);
///
/// let threads = p.build()?.initialize_replicas(&replicas, &Tensors::new())?.into_iter().map(|mut replica| {
///     std::thread::spawn(move || {
///         let device = replica.device().clone();
///         let x = device.upload(&[1.0 + device.rank() as f32])?;
///         let mut total = device.zeros(F32, 1)?;
///         replica.execute(&device.stream()?, &[("x", &x)], &mut [("total", &mut total)])?;
///         total.to_vec::<f32>()
///     })
/// });
/// for thread in threads.collect::<Vec<_>>() {
///     assert_eq!(thread.join().unwrap()?, [3.0]);
/// }
/// # Ok::<(), stream_executor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Replicas {
    devices: Vec<Device>,
    job: Option<Job>,
    timeout: Duration,
}

impl Replicas {
    /// The timeout, unless another is set.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

    /// A replica on each of `devices`, which is also the order of their ranks.
    pub fn new(devices: impl IntoIterator<Item = Device>) -> Self {
        Self {
            devices: devices.into_iter().map(Device::without_group).collect(),
            job: None,
            timeout: Self::DEFAULT_TIMEOUT,
        }
    }

    /// Adds the replicas of a job's other processes. Each process has as many devices as this one.
    #[must_use]
    pub fn in_job(self, job: Job) -> Self {
        Self { job: Some(job), ..self }
    }

    /// The longest that any replica waits for another, at initialize and in each collective.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        // The timeout is capped, so that adding it to an `Instant` cannot overflow.
        Self { timeout: timeout.min(Duration::from_secs(u32::MAX.into())), ..self }
    }

    /// The devices of this process.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// The ranks of the replicas of this process.
    pub fn ranks(&self) -> std::ops::Range<usize> {
        let first = self.job.as_ref().map_or(0, Job::rank) * self.devices.len();
        first..first + self.devices.len()
    }

    /// The number of replicas in all processes.
    pub fn size(&self) -> usize {
        self.job.as_ref().map_or(1, Job::size) * self.devices.len()
    }

    /// Forms a new group, and gives a handle to each device whose
    /// [collectives](Device::collectives) span it. Programs do this themselves.
    pub fn connect(&self) -> Result<Vec<Device>> {
        self.check()?;
        self.join(&Arc::default())
    }

    fn check(&self) -> Result<()> {
        refuse_misuse()?;
        let devices = &self.devices;
        if devices.is_empty() {
            return Err(Error::argument("the list of devices", "is empty; name at least one"));
        }
        for (index, device) in devices.iter().enumerate() {
            if devices[..index].contains(device) {
                return Err(Error::argument(device.name(), "is listed twice; list it once"));
            }
        }
        Ok(())
    }

    fn join(&self, group: &Arc<Group>) -> Result<Vec<Device>> {
        if self.size() == 1 {
            return Ok(self.devices.clone());
        }
        let open = |device: Device| device.collectives();
        let libraries = self.phase("opening its library", group).run(self.devices.clone(), open)?;
        let first = &libraries[0];
        let differs =
            |other: &&crate::Library| !Arc::ptr_eq(&other.raw.factory, &first.raw.factory);
        if let Some(other) = libraries.iter().find(differs) {
            let reason = format!(
                "has another library of collectives than {}; use devices of one platform",
                first.device.name()
            );
            return Err(Error::argument(other.device.name(), reason));
        }

        let mut id: GroupId = [0; _];
        if self.ranks().start == 0 {
            id = first.raw.create_group().map_err(|error| first.device.open.error(error))?;
        }
        if let Some(job) = self.job.as_ref().filter(|job| job.size() > 1) {
            id = job.share(id, self.timeout)?;
        }
        let shared = group.clone();
        let places = self.ranks().map(|rank| Membership::new(id, rank, self.size(), self.timeout));
        self.phase("joining the group", group).run(
            libraries.into_iter().zip(places).collect(),
            move |(library, place)| {
                let joined = library.raw.join(&place);
                let joined = joined.map_err(|error| library.device.open.error(error))?;
                let device = library.device.in_group(Member::new(&shared, joined, &place)?);
                // Building the first plan waits for the other replicas. It comes after this replica
                // has become a member, so that aborting the group ends that wait.
                Barrier::plan(&device).map(|_| device)
            },
        )
    }

    /// Whether the devices are alike, and their memory is all the host's.
    fn share_memory(&self) -> bool {
        let first = &self.devices[0];
        self.devices.iter().all(|device| {
            dlpack::has_host_memory(device.info())
                && device.info().target == first.info().target
                && Arc::ptr_eq(&device.open.raw.platform, &first.open.raw.platform)
        })
    }

    fn phase<'a>(&'a self, doing: &'a str, group: &'a Group) -> Phase<'a> {
        Phase { replicas: self, doing, group }
    }
}

impl Program {
    /// Initializes it on each device at once, and gives the executables by rank. All take their
    /// constants and their initial state from `data`. Replicas on the CPU share one copy of the
    /// constants.
    ///
    /// It returns when every replica, in any process, is ready. If one fails, is late or has another
    /// program, all get an error. A program with no collective does not involve other processes.
    pub fn initialize_replicas(
        &self,
        replicas: &Replicas,
        data: &Tensors,
    ) -> Result<Vec<Executable>> {
        replicas.check()?;
        if replicas.size() == 1 {
            return Ok(vec![self.initialize(&replicas.devices[0], data)?]);
        }
        let group = Arc::default();
        let devices = if self.kinds().contains(&Kind::COLLECTIVES) {
            replicas.join(&group)?
        } else {
            replicas.devices.clone()
        };
        let program = self.clone();
        let data = data.clone();
        let constants = replicas.share_memory().then(Arc::<Mutex<SharedConstants>>::default);
        let fingerprint = self.fingerprint();
        let built = replicas.phase("building its plans", &group).run(devices, move |device| {
            let mut store = Store::new(&device, &data);
            if let Some(constants) = &constants {
                store = store.sharing(constants.clone());
            }
            let (executable, warm_ups) = program.build(&mut store)?;
            let barrier = device.member().map(|_| Barrier::new(&device, fingerprint));
            Ok((executable, warm_ups, barrier.transpose()?))
        })?;
        let ready =
            replicas.phase("warming up its collectives", &group).run(built, |mut built| {
                if let (_, warm_ups, Some(barrier)) = &mut built {
                    // The collectives of different programs must never meet.
                    barrier.wait()?;
                    warm_ups.run()?;
                    barrier.wait()?;
                }
                // Freeing memory waits for the device, so that is left until no collective runs.
                Ok(built)
            })?;
        Ok(ready.into_iter().map(|(executable, ..)| executable).collect())
    }
}
