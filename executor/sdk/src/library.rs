//! The traits of a math library: a factory opens it, and it turns descriptors into plans.

use std::borrow::Cow;
use std::ffi::c_void;
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use stream_executor_abi as abi;

use crate::{Descriptor, Error, Result};

/// A family of ops that one library serves. The set is open: a plugin may add its own.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Kind(Cow<'static, str>);

impl Kind {
    /// Matrix products.
    pub const BLAS: Self = Self(Cow::Borrowed("blas"));
    /// Convolution, pooling, normalization and attention.
    pub const DNN: Self = Self(Cow::Borrowed("dnn"));
    /// Fourier transforms.
    pub const FFT: Self = Self(Cow::Borrowed("fft"));
    /// Element-wise expressions, reductions and indexing.
    pub const KERNELS: Self = Self(Cow::Borrowed("kernels"));
    /// Exchanges between the replicas of a program.
    pub const COLLECTIVES: Self = Self(Cow::Borrowed("collectives"));
    /// The kinds that together run every op of the program format that needs only one device.
    pub const STANDARD: &[Self] = &[Self::BLAS, Self::DNN, Self::FFT, Self::KERNELS];
    /// The kinds without which a device can run next to nothing, and so counts as unusable.
    #[doc(hidden)]
    pub const VITAL: &[Self] = &[Self::BLAS, Self::KERNELS];

    /// The kind of this name.
    pub fn new(name: impl Into<String>) -> Self {
        Self(Cow::Owned(name.into()))
    }

    /// The kind's name.
    pub fn name(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Opens a library on a device. The host calls it once for each device that needs the library.
pub trait Factory: Send + Sync + 'static {
    /// Says, without opening a device, whether what the library needs is installed.
    fn probe(&self) -> Result<()> {
        Ok(())
    }

    /// Opens the library on the platform's device `ordinal`.
    fn open(&self, ordinal: usize) -> Result<Box<dyn Library>>;
}

/// One way to compute an operation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Algorithm {
    /// What [`Library::plan`] is given.
    pub name: String,
    /// Whether the algorithm is only for when no other works, and so not worth timing.
    pub is_last_resort: bool,
}

impl Algorithm {
    /// An algorithm that is only for when no other works.
    pub fn last_resort(name: impl Into<String>) -> Self {
        Self { name: name.into(), is_last_resort: true }
    }
}

impl<Name: Into<String>> From<Name> for Algorithm {
    fn from(name: Name) -> Self {
        Self { name: name.into(), is_last_resort: false }
    }
}

/// Makes plans for one device.
pub trait Library: Send + Sync {
    /// The ways to compute `descriptor`, the most promising first. The host moves on to the next
    /// when one cannot be built or fails its warm-up, and may time them.
    fn algorithms(&self, _descriptor: &Descriptor) -> Result<Vec<Algorithm>> {
        Ok(vec!["default".into()])
    }

    /// Changes whenever the best algorithm may, as with the driver or a vendor's library. Without
    /// it, no choice is kept on disk.
    fn version(&self) -> Option<String> {
        None
    }

    /// Whether it takes a product that is [`Fused`](crate::ops::Fused) with the `map` after it.
    fn takes_epilogues(&self) -> bool {
        false
    }

    /// Whether it may be offered a [`Bundle`](crate::ops::Bundle) that starts with one of its ops.
    /// [`Self::algorithms`] then lists none unless one plan beats the members' own.
    fn takes_bundles(&self) -> bool {
        false
    }

    /// Does everything that can compile, load, allocate or search.
    ///
    /// The host never asks for an operation that writes no element.
    fn plan(&self, descriptor: &Descriptor, algorithm: &str) -> Result<Box<dyn Plan>>;

    /// Names a new group of replicas. This and the methods below are for collectives, whose library
    /// is a group of one as it is opened.
    fn create_group(&self) -> Result<GroupId> {
        Err(no_groups())
    }

    /// A library whose plans work with those of the group's other replicas. The launches of all its
    /// plans never overlap on the device.
    ///
    /// This does not wait for the others, so that the library can be aborted. Making a plan may.
    fn join(&self, _membership: &Membership) -> Result<Box<dyn Library>> {
        Err(no_groups())
    }

    /// Fails once a collective may have ended without its result. It does not block.
    fn check_group(&self) -> Result<()> {
        Ok(())
    }

    /// Makes this replica's collectives end soon, and fail from then on. It does not block.
    fn abort_group(&self) {}
}

fn no_groups() -> Error {
    Error::Unsupported("this library forms no groups of replicas".to_owned())
}

/// What names a group of replicas.
pub type GroupId = [u8; abi::GROUP_ID_BYTES];

/// One replica's place in a group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Membership {
    /// As [`Library::create_group`] gave it to one of the replicas.
    pub id: GroupId,
    /// This replica's number, below `size`.
    pub rank: usize,
    /// The number of replicas.
    pub size: usize,
    /// The longest that joining, or a collective, waits for the others.
    pub timeout: Duration,
}

impl Membership {
    /// The place `rank` of `size` in the group `id`.
    pub fn new(id: GroupId, rank: usize, size: usize, timeout: Duration) -> Self {
        Self { id, rank, size, timeout }
    }
}

/// The platform's own handle of a stream, such as a `hipStream_t`. It is null on the CPU.
pub type NativeStream = *mut c_void;

/// A constant operand that a plan wants rearranged once, ahead of its launches.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Packing {
    /// The operand's index.
    pub operand: usize,
    /// The size of the packed form.
    pub bytes: usize,
    /// Names the packed form. Plans of one provider share a packed view when their keys are equal.
    pub key: String,
    /// If [`Plan::pack_part`] works, the most bytes of the operand that one piece spans.
    pub reach: Option<usize>,
}

impl Packing {
    /// A packing of the operand with this index.
    pub fn new(operand: usize, bytes: usize, key: impl Into<String>) -> Self {
        Self { operand, bytes, key: key.into(), reach: None }
    }

    /// Says that [`Plan::pack_part`] works, with pieces that span at most `reach` bytes.
    #[must_use]
    pub fn in_pieces(self, reach: usize) -> Self {
        Self { reach: Some(reach), ..self }
    }
}

/// An operation that is ready to run on one device.
pub trait Plan: Send + Sync {
    /// The scratch memory that a launch needs.
    fn workspace_bytes(&self) -> usize {
        0
    }

    /// Whether the host should launch it once on zeros, because a vendor defers work until then.
    fn needs_warm_up(&self) -> bool {
        false
    }

    /// Whether [`Self::execute`] only enqueues work that a graph can replay.
    fn is_capturable(&self) -> bool {
        false
    }

    /// Whether the same inputs give the same bits at every launch.
    fn is_reproducible(&self) -> bool {
        true
    }

    /// Whether an input that is NaN, infinite or huge can spoil results that do not depend on it, as
    /// in a convolution by Winograd's method. A host may refuse such a plan.
    fn spreads_values(&self) -> bool {
        false
    }

    /// The constant operands that [`Self::execute`] takes in packed form.
    fn packings(&self) -> Vec<Packing> {
        Vec::new()
    }

    /// Packs one of [`Self::packings`]. By default it is one call of [`Self::pack_part`].
    ///
    /// # Safety
    /// `from` is the operand, and `to` the packing's bytes. Otherwise as [`Self::execute`].
    unsafe fn pack(
        &self,
        stream: NativeStream,
        operand: usize,
        from: *const u8,
        to: *mut u8,
    ) -> Result<()> {
        // SAFETY: every piece of the operand is in memory.
        unsafe { self.pack_part(stream, operand, from, 0..usize::MAX, to) }
    }

    /// Packs the pieces of an operand that start within the bytes `starts` of it. The host can then
    /// load a large constant a part at a time, in ascending order. See [`Packing::in_pieces`].
    ///
    /// # Safety
    /// As [`Self::pack`], except that only those pieces are in memory. So `from` itself may dangle.
    unsafe fn pack_part(
        &self,
        _stream: NativeStream,
        operand: usize,
        _from: *const u8,
        _starts: Range<usize>,
        _to: *mut u8,
    ) -> Result<()> {
        Err(Error::Unsupported(format!("this plan does not pack operand {operand}")))
    }

    /// Enqueues the work on a GPU, or does it on the CPU. It never compiles, loads, allocates or
    /// waits.
    ///
    /// # Safety
    /// `arguments` points to the first element of each operand and then to the workspace, all on
    /// the plan's device. They stay valid until the work is done, and nothing else meanwhile
    /// writes them or reads what it writes.
    unsafe fn execute(&self, stream: NativeStream, arguments: &[*mut u8]) -> Result<()>;
}
