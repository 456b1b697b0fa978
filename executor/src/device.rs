//! An open device: its memory, its streams and its libraries.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::Mutex;
use stream_executor_sdk::{self as sdk, Space};

use crate::order::{Claim, Member, Queue, Resource, Retired, refuse_in_callback};
use crate::plugin::{RawDevice, RawFactory, RawLibrary, RawMemory, RawStream};
use crate::registry::Catalog;
use crate::{DeviceInfo, Error, Kind, Library, Options, PassedOver, Result};

/// A handle to an open device. Clones are cheap, and any thread may use one.
#[derive(Clone)]
pub struct Device {
    pub(crate) open: Arc<OpenDevice>,
    choices: Arc<Choices>,
}

/// What belongs to one handle, not to the device.
#[derive(Clone)]
struct Choices {
    passed_over: Vec<PassedOver>,
    providers: HashMap<Kind, String>,
    options: Options,
    /// Its place among replicas: the resource of a [`Member`].
    seat: Option<Arc<Resource>>,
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
    /// The number of streams that the host has.
    pub streams: AtomicUsize,
    in_use: Arc<AtomicU64>,
    pub raw: Arc<RawDevice>,
    ordinal: usize,
    info: DeviceInfo,
    catalog: Arc<Catalog>,
}

/// Memory that counts against the device until it is dropped.
struct Allocation {
    _memory: RawMemory,
    _charge: Charge,
}

struct Charge(Arc<AtomicU64>, u64);

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

/// An allocation, and what tracks its use.
#[derive(Clone)]
pub(crate) struct Block {
    pub resource: Arc<Resource>,
    pub address: usize,
}

impl OpenDevice {
    pub fn new(
        raw: Arc<RawDevice>,
        ordinal: usize,
        info: DeviceInfo,
        catalog: Arc<Catalog>,
    ) -> Result<Arc<Self>> {
        let device = Self {
            helpers: Mutex::default(),
            libraries: Mutex::default(),
            retired: Arc::default(),
            warming_up: Mutex::default(),
            streams: AtomicUsize::new(0),
            in_use: Arc::default(),
            raw,
            ordinal,
            info,
            catalog,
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
            sdk::Error::OutOfMemory(reason) => Error::OutOfMemory {
                subject: self.name().to_owned(),
                reason,
                in_use: self.in_use.load(Relaxed),
                total: self.info.memory_bytes,
            },
            other => Error::from_plugin(self.name(), other),
        }
    }

    pub fn queue(&self) -> Result<Queue> {
        refuse_in_callback()?;
        Queue::new(&self.raw).map_err(|error| self.error(error))
    }

    /// Refuses at once what could never be allocated.
    pub fn check_fits(&self, bytes: usize) -> Result<()> {
        if bytes as u64 <= self.info.memory_bytes {
            return Ok(());
        }
        Err(self.error(sdk::Error::OutOfMemory(format!("{bytes} bytes are needed"))))
    }

    /// Memory with unspecified contents. No bytes take no allocation.
    pub fn allocate(&self, space: Space, bytes: usize) -> Result<Block> {
        refuse_in_callback()?;
        if bytes == 0 {
            // Like a dangling Rust pointer, it is aligned and not null.
            return Ok(Block {
                resource: Resource::new((), &self.retired),
                address: sdk::ALIGNMENT,
            });
        }
        self.retired.poll();
        let freed = self.retired.freed();
        let mut outcome = self.try_allocate(space, bytes);
        if matches!(outcome, Err(sdk::Error::OutOfMemory(_))) {
            self.retired.drain();
            if self.retired.freed() != freed {
                outcome = self.try_allocate(space, bytes);
            }
        }
        outcome.map_err(|error| self.error(error))
    }

    fn try_allocate(&self, space: Space, bytes: usize) -> sdk::Result<Block> {
        let refused = |why: &str| sdk::Error::OutOfMemory(format!("{bytes} bytes are needed{why}"));
        // A system that overcommits would grant too much, and kill the process later.
        let counted = if space == Space::Device { bytes as u64 } else { 0 };
        let grow =
            |used: u64| used.checked_add(counted).filter(|&sum| sum <= self.info.memory_bytes);
        self.in_use.fetch_update(Relaxed, Relaxed, grow).map_err(|_| refused(""))?;
        let _charge = Charge(self.in_use.clone(), counted);
        let memory = self.raw.allocate(space, bytes).map_err(|error| match error {
            sdk::Error::OutOfMemory(reason) => refused(&format!(", but {reason}")),
            other => other,
        })?;
        let address = memory.address();
        let resource = Resource::new(Allocation { _memory: memory, _charge }, &self.retired);
        Ok(Block { resource, address })
    }

    /// Runs work on an idle stream, and returns when the stream has let go of all that it was
    /// given, whether or not the work succeeded.
    pub fn run_now(
        &self,
        claims: &mut [Claim],
        enqueue: impl FnOnce(&RawStream) -> sdk::Result<()>,
    ) -> Result<()> {
        refuse_in_callback()?;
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
        refuse_in_callback()?;
        let key = (factory.kind.clone(), factory.provider.clone());
        let slot = self.libraries.lock().entry(key).or_default().clone();
        let mut slot = slot.lock();
        if let Some(library) = &*slot {
            return Ok(library.clone());
        }
        let opened = factory.open(&self.raw, self.ordinal).map_err(|error| match error {
            sdk::Error::OutOfMemory(_) => self.error(error),
            other => Error::from_factory(factory, self.name(), other),
        });
        Ok(slot.insert(Arc::new(opened?)).clone())
    }
}

impl Drop for OpenDevice {
    fn drop(&mut self) {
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
            seat: None,
        };
        Self { open, choices: Arc::new(choices) }
    }

    /// A handle to the same device whose collectives are those of `member`.
    pub(crate) fn seated(&self, member: Arc<Member>) -> Self {
        let mut device = self.clone();
        Arc::make_mut(&mut device.choices).seat =
            Some(Resource::of_member(member, &self.open.retired));
        device
    }

    pub(crate) fn member(&self) -> Option<&Arc<Member>> {
        self.choices.seat.as_ref()?.member.as_ref()
    }

    /// What a submission with collectives claims.
    pub(crate) fn claim_seat(&self) -> Option<Claim> {
        self.choices.seat.as_ref().map(Claim::write)
    }

    /// Its number among the [connected](crate::Replicas::connect) replicas. Otherwise it is 0.
    pub fn rank(&self) -> usize {
        self.member().map_or(0, |member| member.rank)
    }

    /// The number of replicas that its collectives span, in all processes.
    pub fn replicas(&self) -> usize {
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

    /// What the platform says of it.
    pub fn info(&self) -> &DeviceInfo {
        &self.open.info
    }

    /// What `auto` tried before it took this device.
    pub fn passed_over(&self) -> &[PassedOver] {
        &self.choices.passed_over
    }

    /// The bytes of device memory that buffers, plans and programs hold, or that queued work
    /// still keeps from being freed.
    pub fn memory_in_use(&self) -> u64 {
        self.open.in_use.load(Relaxed)
    }

    /// A handle to the same device on which `kind` is served by `provider`.
    pub fn with_provider(&self, kind: &Kind, provider: &str) -> Result<Self> {
        self.open.catalog.factory(self.platform(), kind, Some(provider))?;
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

    pub(crate) fn options(&self) -> &Options {
        &self.choices.options
    }

    /// The library of a kind. It is opened at the first call.
    pub fn library(&self, kind: &Kind) -> Result<Library> {
        if let Some(member) = self.member().filter(|_| *kind == Kind::COLLECTIVES) {
            return Ok(Library { raw: member.library.clone(), device: self.clone() });
        }
        let asked = self.choices.providers.get(kind).map(String::as_str);
        let factory = self.open.catalog.factory(self.platform(), kind, asked)?;
        Ok(Library { raw: self.open.library(&factory)?, device: self.clone() })
    }

    /// The library for `gemm`.
    pub fn blas(&self) -> Result<Library> {
        self.library(&Kind::BLAS)
    }

    /// The library for convolutions, `pool`, `norm`, `softmax` and `attention`.
    pub fn dnn(&self) -> Result<Library> {
        self.library(&Kind::DNN)
    }

    /// The library for `fft`.
    pub fn fft(&self) -> Result<Library> {
        self.library(&Kind::FFT)
    }

    /// The library for `map`, `reduce`, `gather` and `scatter`.
    pub fn kernels(&self) -> Result<Library> {
        self.library(&Kind::KERNELS)
    }

    /// The library for `all_reduce`, `all_gather`, `reduce_scatter` and `broadcast`.
    pub fn collectives(&self) -> Result<Library> {
        self.library(&Kind::COLLECTIVES)
    }

    /// Refuses `what` unless its device, `owner`, is this one.
    pub(crate) fn check_owns(&self, owner: &Self, what: impl FnOnce() -> String) -> Result<()> {
        if self == owner {
            return Ok(());
        }
        let (own, other) = (self.name(), owner.name());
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
