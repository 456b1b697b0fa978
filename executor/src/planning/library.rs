//! A math library that is open on a device, and what it accepts.

use std::fmt;
use std::sync::Arc;

use stream_executor_abi::MAX_ARGUMENTS;
use stream_executor_sdk::ops::{Invalid, Op, SOURCE_KERNEL, Schema};
use stream_executor_sdk::{ALIGNMENT, quoted};

use crate::planning::autotune::{self, Request};
use crate::planning::lowered::Recipe;
use crate::planning::warm_up::Rehearsal;
use crate::plugin::RawLibrary;
use crate::{Buffer, Descriptor, Device, Error, Kind, Plan, Result};

/// Makes plans for one kind of op on one device.
#[derive(Clone)]
pub struct Library {
    pub(crate) raw: Arc<RawLibrary>,
    pub(crate) device: Device,
}

/// A GPU kernel of the host's own, in the C++ that both hiprtc and NVRTC accept.
///
/// It is compiled after the prelude of the portable kernels, so it includes no header.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelSource<'a> {
    /// The source text.
    pub source: &'a str,
    /// The name of an `extern "C" __global__` function that takes one pointer for each operand.
    pub entry: &'a str,
    /// The number of blocks.
    pub grid: [usize; 3],
    /// The threads in each.
    pub block: [usize; 3],
}

impl<'a> KernelSource<'a> {
    /// A kernel that is launched as `grid` blocks of `block` threads.
    pub fn new(source: &'a str, entry: &'a str, grid: [usize; 3], block: [usize; 3]) -> Self {
        Self { source, entry, grid, block }
    }
}

impl Library {
    /// What it provides.
    pub fn kind(&self) -> &Kind {
        &self.raw.factory.kind
    }

    /// The provider's name.
    pub fn provider(&self) -> &str {
        &self.raw.factory.provider
    }

    /// Builds a plan. All compiling, loading, allocating and warming up happens here.
    ///
    /// Every op takes every legal view: where the library cannot, the plan stages a copy.
    ///
    /// Warming a collective up runs it, so connected replicas all plan theirs in the same order,
    /// each on a thread of its own.
    pub fn plan(&self, descriptor: &Descriptor) -> Result<Plan> {
        self.plan_with_constants(descriptor, &[])
    }

    /// Builds a plan that keeps its own copy of some read operands, in the layout that it likes
    /// best. A launch then leaves them out.
    pub fn plan_with_constants(
        &self,
        descriptor: &Descriptor,
        constants: &[(&str, &Buffer)],
    ) -> Result<Plan> {
        let mut descriptor = checked(descriptor)?;
        for (name, _) in constants {
            let operand = (descriptor.operands.iter_mut()).find(|operand| {
                operand.name == *name && !operand.is_written() && operand.same_as.is_none()
            });
            let wrong = || Error::argument(quoted(name), "is no operand that the plan only reads");
            operand.ok_or_else(wrong)?.constant = true;
        }
        let request = Request { library: self, descriptor: as_planned(&descriptor), uses: 1 };
        let recipes = autotune::plan_all(&self.device, std::slice::from_ref(&request));
        let recipe = recipes.map_err(|(_, error)| error)?.remove(0);
        Rehearsal::new(&self.device, [&recipe])?.run()?;
        Plan::new(self, recipe, descriptor, constants)
    }
}

impl Device {
    /// The library of a kind. It is opened at the first call.
    pub fn library(&self, kind: &Kind) -> Result<Library> {
        Ok(Library { raw: self.raw_library(kind)?, device: self.clone() })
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

    /// Compiles a kernel of the host's own into a plan. The op's name in `operands` is ignored.
    ///
    /// # Safety
    /// The kernel takes one pointer for each of `operands`, in their order, touches only the
    /// elements of those views, and writes only the written ones.
    pub unsafe fn compile_kernel(
        &self,
        kernel: &KernelSource<'_>,
        operands: &Descriptor,
    ) -> Result<Plan> {
        let mut descriptor = operands.clone();
        SOURCE_KERNEL.clone_into(&mut descriptor.op);
        normalize(&mut descriptor).map_err(|invalid| invalid_descriptor(operands, invalid))?;
        keep_promised_alignment(&mut descriptor, operands);
        let descriptor = (descriptor.set("source", kernel.source).set("entry", kernel.entry))
            .set("grid", kernel.grid)
            .set("block", kernel.block);
        let library = self.kernels()?;
        Plan::new(&library, Recipe::new(&library, &descriptor)?, descriptor, &[])
    }
}

pub(crate) fn invalid_descriptor(
    descriptor: &Descriptor,
    Invalid { field, reason, .. }: Invalid,
) -> Error {
    Error::InvalidDescriptor { op: descriptor.op.clone(), field, reason }
}

/// A copy of a host's descriptor that a plugin can trust.
fn checked(given: &Descriptor) -> Result<Descriptor> {
    let mut descriptor = given.clone();
    let mut check = || {
        if descriptor.op == SOURCE_KERNEL {
            return Err(Invalid::new("op", "needs `Device::compile_kernel`"));
        }
        normalize(&mut descriptor)?;
        keep_promised_alignment(&mut descriptor, given);
        // An op that the format lacks is for its plugin to check.
        if Schema::of(&descriptor.op).is_ok() {
            Op::parse(&descriptor)?;
        }
        Ok(())
    };
    check().map_err(|invalid| invalid_descriptor(given, invalid))?;
    Ok(descriptor)
}

/// A host may promise less alignment than its offsets give, but never more.
fn keep_promised_alignment(normalized: &mut Descriptor, given: &Descriptor) {
    for (index, operand) in normalized.operands.iter_mut().enumerate() {
        let promised = given.operands[operand.same_as.unwrap_or(index)].alignment;
        let least = operand.dtype.size().min(operand.alignment);
        operand.alignment = least.max(1 << (operand.alignment | promised).trailing_zeros());
    }
}

/// All that follows reads an operand's alignment off its offset, and has no other use for that.
fn as_planned(descriptor: &Descriptor) -> Descriptor {
    let mut planned = descriptor.clone();
    for operand in &mut planned.operands {
        operand.layout.offset = operand.alignment % ALIGNMENT / operand.dtype.size();
    }
    planned
}

/// Checks what holds for the operands of any op, and derives the fields that a host could have
/// set to anything.
pub(crate) fn normalize(descriptor: &mut Descriptor) -> Result<(), Invalid> {
    let operands = &mut descriptor.operands;
    if operands.len() >= MAX_ARGUMENTS {
        let reason = format!("is past the limit of {} operands", MAX_ARGUMENTS - 1);
        return Err(Invalid::new(&operands[MAX_ARGUMENTS - 1].name, reason));
    }
    for index in 0..operands.len() {
        let operand = &operands[index];
        let wrong = |reason: String| Err(Invalid::new(&operand.name, reason));
        operand.validate().or_else(wrong)?;
        if operands[..index].iter().any(|earlier| earlier.name == operand.name) {
            return wrong("is given twice".to_owned());
        }
        if operand.is_written() && !operand.is_writable() {
            return wrong(format!("is written, but {} names an element twice", operand.layout));
        }
        if let Some(other) = operand.same_as {
            let is_twin = |other: &&_| operand.is_same_view(other as &crate::Layout);
            let twin =
                operands.get(other).filter(|o| o.is_written()).map(|o| &o.layout).filter(is_twin);
            if operand.is_written() || twin.is_none() {
                return wrong("is not the very same view as a written operand".to_owned());
            }
        }
        let operand = &mut operands[index];
        (operand.index, operand.constant) = (index, false);
        operand.set_layout(operand.layout.clone());
    }
    Ok(())
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Library({} from {} on {})", self.kind(), self.provider(), self.device.name())
    }
}
