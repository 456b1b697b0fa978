//! An open device: its memory, its streams and its libraries.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::mem::{ManuallyDrop, take};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use stream_executor_sdk as sdk;

use crate::base::parallel;
use crate::plugin::{RawDevice, RawFactory, RawLibrary, RawStream, is_forked};
use crate::runtime::allocator::{Heap, MemoryStats};
use crate::runtime::dlpack;
use crate::runtime::order::{Claim, Member, Queue, Resource, Retired, in_callback, refuse_misuse};
use crate::{DeviceInfo, Error, Kind, Options, PassedOver, Result};

/// A handle to an open device. Clones are cheap, and any thread may use one.
#[derive(Clone)]
pub struct Device {
    pub(crate) open: Arc<OpenDevice>,
    choices: Arc<Choices>,
}

/// Where a device finds the factories of its libraries. The registry that opened it provides this.
pub(crate) trait Factories: Send + Sync {
    /// The factory of the provider asked for, else the platform's own, else the only one.
    fn find(&self, platform: &str, kind: &Kind, asked: Option<&str>) -> Result<Arc<RawFactory>>;
}

/// What belongs to one handle, not to the device.
#[derive(Clone)]
struct Choices {
    passed_over: Vec<PassedOver>,
    providers: HashMap<Kind, String>,
    options: Options,
    /// Its place among replicas: the resource of a [`Member`].
    communicator: Option<Arc<Resource>>,
}

/// Holds a library once it is open. Locking it waits for whoever is opening that library.
type LibrarySlot = Arc<Mutex<Option<Arc<RawLibrary>>>>;

pub(crate) struct OpenDevice {
    /// Idle streams for the executor's own blocking work, such as transfers and warm-ups.
    helpers: Mutex<Vec<Queue>>,
    libraries: Mutex<HashMap<(Kind, String), LibrarySlot>>,
    pub retired: Arc<Retired>,
    /// Held during a warm-up, so that plans built at once do not each need memory for one.
    pub warming_up: Mutex<()>,
    /// The algorithms that tuning has chosen, by a hash of each op's family and then by its work.
    pub tuned: Mutex<HashMap<u128, BTreeMap<usize, String>>>,
    /// The number of streams that the host has.
    pub streams: AtomicUsize,
    pub(super) heap: Arc<Heap>,
    pub raw: Arc<RawDevice>,
    ordinal: usize,
    info: DeviceInfo,
    factories: Arc<dyn Factories>,
    /// Tells the thread that closes it for a callback when all the other fields are gone.
    dropped: Option<mpsc::Sender<()>>,
}

impl OpenDevice {
    pub fn new(
        raw: Arc<RawDevice>,
        ordinal: usize,
        info: DeviceInfo,
        factories: Arc<dyn Factories>,
    ) -> Result<Arc<Self>> {
        let device = Self {
            helpers: Mutex::default(),
            libraries: Mutex::default(),
            retired: Arc::new(Retired::new(!dlpack::has_host_memory(&info))),
            warming_up: Mutex::default(),
            tuned: Mutex::default(),
            streams: AtomicUsize::new(0),
            heap: Heap::new(&raw, info.memory_bytes),
            raw,
            ordinal,
            info,
            factories,
            dropped: None,
        };
        // Some broken set-ups only show when the first stream is made, and `auto` must see that.
        device.helpers.lock().push(device.queue()?);
        Ok(Arc::new(device))
    }

    pub fn name(&self) -> &str {
        &self.raw.name
    }

    /// What the plugin reported about this device.
    pub fn error(&self, error: sdk::Error) -> Error {
        match error {
            sdk::Error::OutOfMemory(reason) => {
                let MemoryStats { in_use, limit, .. } = self.heap.stats();
                Error::OutOfMemory { subject: self.name().to_owned(), reason, in_use, limit }
            }
            other => Error::from_plugin(self.name(), other),
        }
    }

    pub fn queue(&self) -> Result<Queue> {
        refuse_misuse()?;
        let queue = self.raw.create_stream().and_then(|stream| Queue::new(stream, &self.retired));
        queue.map_err(|error| self.error(error))
    }

    /// Runs work on an idle stream, and returns when the stream has let go of all that it was
    /// given, whether or not the work succeeded.
    pub fn run_now(
        &self,
        claims: &mut [Claim],
        enqueue: impl FnOnce(&RawStream) -> sdk::Result<()>,
    ) -> Result<()> {
        refuse_misuse()?;
        let idle = self.helpers.lock().pop();
        let queue = idle.map_or_else(|| self.queue(), Ok)?;
        let submitted = queue.submit(claims, enqueue);
        let synchronized = queue.synchronize();
        if !queue.has_failed() {
            self.helpers.lock().push(queue);
        }
        submitted.and(synchronized)
    }

    fn library(&self, factory: &Arc<RawFactory>) -> Result<Arc<RawLibrary>> {
        refuse_misuse()?;
        let key = (factory.kind.clone(), factory.provider.clone());
        let slot = self.libraries.lock().entry(key).or_default().clone();
        let mut slot = slot.lock();
        if let Some(library) = &*slot {
            return Ok(library.clone());
        }
        let opened = factory.open(&self.raw, self.ordinal).map_err(|error| match error {
            sdk::Error::OutOfMemory(_) => self.error(error),
            other => factory.open_error(self.name(), other),
        });
        Ok(slot.insert(Arc::new(opened?)).clone())
    }
}

/// What a device that was dropped in a host callback leaves for another thread to drop.
struct ClosingDevice {
    retired: Arc<Retired>,
    _helpers: Vec<Queue>,
    _libraries: HashMap<(Kind, String), LibrarySlot>,
    _heap: Arc<Heap>,
}

impl Drop for OpenDevice {
    fn drop(&mut self) {
        if is_forked() {
            return std::mem::forget(self.retired.clone());
        }
        if in_callback() {
            // Vendors forbid all calls here. Without a thread, the device is leaked.
            let closing = ManuallyDrop::new(ClosingDevice {
                retired: self.retired.clone(),
                _helpers: take(self.helpers.get_mut()),
                _libraries: take(self.libraries.get_mut()),
                _heap: self.heap.clone(),
            });
            let (sender, dropped) = mpsc::channel();
            self.dropped = Some(sender);
            _ = parallel::detach("se-close", move || {
                _ = dropped.recv();
                ManuallyDrop::into_inner(closing).retired.sweep();
            });
            return;
        }
        // Every stream holds its device, so no work is left.
        self.retired.sweep();
    }
}

impl Device {
    pub(crate) fn new(open: Arc<OpenDevice>, passed_over: Vec<PassedOver>) -> Self {
        let choices = Choices {
            passed_over,
            providers: HashMap::new(),
            options: Options::default(),
            communicator: None,
        };
        Self { open, choices: Arc::new(choices) }
    }

    /// A handle to the same device whose collectives are those of `member`.
    pub(crate) fn in_group(&self, member: Arc<Member>) -> Self {
        let mut device = self.clone();
        Arc::make_mut(&mut device.choices).communicator =
            Some(Resource::of_member(member, &self.open.retired));
        device
    }

    /// A handle to the same device that is in no group.
    pub(crate) fn without_group(mut self) -> Self {
        Arc::make_mut(&mut self.choices).communicator = None;
        self
    }

    pub(crate) fn member(&self) -> Option<&Arc<Member>> {
        self.choices.communicator.as_ref()?.member.as_ref()
    }

    /// What a submission with collectives claims.
    pub(crate) fn claim_communicator(&self) -> Option<Claim> {
        self.choices.communicator.as_ref().map(Claim::write)
    }

    /// Its number among the [connected](crate::Replicas::connect) replicas. Otherwise it is 0.
    pub fn rank(&self) -> usize {
        self.member().map_or(0, |member| member.rank)
    }

    /// The number of replicas that its collectives span, in all processes.
    pub fn replica_count(&self) -> usize {
        self.member().map_or(1, |member| member.size)
    }

    /// As in `rocm:0`.
    pub fn name(&self) -> &str {
        self.open.name()
    }

    /// As in `rocm`.
    pub fn platform(&self) -> &str {
        &self.open.raw.platform.name
    }

    /// As the vendor's runtime counts it.
    pub fn ordinal(&self) -> usize {
        self.open.ordinal
    }

    /// What the platform says of it.
    pub fn info(&self) -> &DeviceInfo {
        &self.open.info
    }

    /// What `auto` tried before it took this device.
    pub fn passed_over(&self) -> &[PassedOver] {
        &self.choices.passed_over
    }

    /// How its memory is used, by all handles together.
    pub fn memory_stats(&self) -> MemoryStats {
        self.open.heap.stats()
    }

    /// Refuses from now on any allocation that would take more than `bytes` in all. What the vendor's
    /// libraries allocate for themselves does not count.
    pub fn set_memory_limit(&self, bytes: u64) -> Result<()> {
        refuse_misuse()?;
        self.open.heap.set_limit(bytes.min(self.info().memory_bytes));
        Ok(())
    }

    /// Gives the platform back the pool, and what was dropped and is no longer in use.
    pub fn trim_memory(&self) -> Result<()> {
        refuse_misuse()?;
        self.open.retired.poll();
        self.open.retired.sweep_all();
        self.open.heap.trim();
        Ok(())
    }

    /// A handle to the same device on which `kind` is served by `provider`.
    pub fn with_provider(&self, kind: &Kind, provider: &str) -> Result<Self> {
        self.open.factories.find(self.platform(), kind, Some(provider))?;
        let mut device = self.clone();
        Arc::make_mut(&mut device.choices).providers.insert(kind.clone(), provider.to_owned());
        Ok(device)
    }

    /// A handle to the same device that builds its plans and programs with `options`.
    #[must_use]
    pub fn with_options(&self, options: Options) -> Self {
        let mut device = self.clone();
        Arc::make_mut(&mut device.choices).options = options;
        device
    }

    /// What this handle builds plans and programs with.
    pub fn options(&self) -> &Options {
        &self.choices.options
    }

    /// The plugin's library of a kind, from the provider that this handle uses.
    pub(crate) fn raw_library(&self, kind: &Kind) -> Result<Arc<RawLibrary>> {
        if *kind == Kind::COLLECTIVES
            && let Some(member) = self.member()
        {
            return Ok(member.library.clone());
        }
        refuse_misuse()?;
        let asked = self.choices.providers.get(kind).map(String::as_str);
        let factory = self.open.factories.find(self.platform(), kind, asked)?;
        self.open.library(&factory)
    }

    /// Refuses `what` unless its device, `owner`, is this one.
    pub(crate) fn check_owns(&self, owner: &Self, what: impl FnOnce() -> String) -> Result<()> {
        if self == owner {
            return Ok(());
        }
        let own = self.name();
        let other = owner.name();
        let registry = if own == other { " of another registry" } else { "" };
        Err(Error::argument(what(), format!("belongs to {other}{registry}; make it on {own}")))
    }
}

/// Handles are equal when they are to the same device of the same registry.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.open, &other.open)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, {})", self.name(), self.info().name, self.info().target)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
