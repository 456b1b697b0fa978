//! A plan on a GPU: vendor calls and portable kernels in a row, with scratch tensors between them.

use std::ptr;

use stream_executor_sdk::{ALIGNMENT, DType, Layout, NativeStream, Operand, Packing, Plan, Result};

use crate::ffi::Handle;

/// The most pointers that one call takes, its workspace among them.
pub(crate) const MAX_POINTERS: usize = 24;

/// Work that has been prepared on one GPU, and only has to be enqueued.
pub trait Call: Send + Sync {
    /// The scratch memory that the call needs.
    fn workspace_bytes(&self) -> usize {
        0
    }

    /// Whether the same inputs give the same bits at every launch.
    fn is_reproducible(&self) -> bool {
        true
    }

    /// As [`Plan::spreads_values`].
    fn spreads_values(&self) -> bool {
        false
    }

    /// Whether a graph replays the call faithfully.
    fn is_capturable(&self) -> bool {
        true
    }

    /// Enqueues the call. `pointers` are in the order that the call's description gives, with null
    /// for an absent operand.
    ///
    /// # Safety
    /// The call's GPU is current, and the stream and the pointers are on it and fit the description.
    unsafe fn enqueue(&self, stream: Handle, pointers: &[Handle], workspace: Handle) -> Result<()>;
}

/// The memory that a tensor lies in.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Base {
    /// The operand with this index.
    Operand(usize),
    /// This many bytes into the workspace.
    Scratch(usize),
}

/// A view of an operand or of scratch memory. It dereferences to its layout.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    base: Base,
    base_alignment: usize,
    /// Whether it holds the same values at every launch.
    pub is_constant: bool,
    pub layout: Layout,
}

impl Tensor {
    /// Another view of the same memory.
    pub fn view(&self, layout: Layout) -> Self {
        Self { layout, ..*self }
    }

    pub fn is_scratch(&self) -> bool {
        matches!(self.base, Base::Scratch(_))
    }

    pub fn as_real(&self) -> Self {
        self.view(self.layout.as_real())
    }

    /// The tensor repeated to fill `shape`, which the op's validation has shown to be possible.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        self.view(self.layout.broadcast(shape).unwrap_or_else(|| self.layout.clone()))
    }

    /// The alignment in bytes of its first element.
    pub fn alignment(&self) -> usize {
        1 << (self.base_alignment | self.byte_range().start).trailing_zeros()
    }
}

impl From<&Operand> for Tensor {
    fn from(operand: &Operand) -> Self {
        Self {
            base: Base::Operand(operand.index),
            base_alignment: operand.alignment,
            is_constant: operand.constant,
            layout: operand.layout.clone(),
        }
    }
}

impl std::ops::Deref for Tensor {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        &self.layout
    }
}

/// Where a tensor's first element is.
#[derive(Clone, Copy)]
struct Location {
    base: Base,
    offset_bytes: usize,
}

/// A call with its arguments.
struct BoundCall {
    call: Box<dyn Call>,
    /// `None` for a tensor that is absent or empty.
    locations: Vec<Option<Location>>,
}

/// How a constant operand is rearranged ahead of the launches.
struct Packer {
    packing: Packing,
    /// Reads the operand. Its only scratch tensor is the packed form.
    pipeline: Pipeline,
}

#[derive(Default)]
pub(crate) struct Pipeline {
    calls: Vec<BoundCall>,
    scratch_bytes: usize,
    packers: Vec<Packer>,
    /// Whether the result depends on a race in one of the portable kernels, as in a scatter with
    /// equal indices.
    pub has_race: bool,
}

impl Pipeline {
    /// A dense tensor in the workspace. A size that overflows saturates, and the host refuses it.
    pub fn scratch(&mut self, dtype: DType, shape: impl Into<Vec<usize>>) -> Tensor {
        let layout = Layout::dense(dtype, shape);
        let start = self.scratch_bytes;
        let aligned_bytes =
            layout.byte_range().end.saturating_add(ALIGNMENT - 1) & !(ALIGNMENT - 1);
        self.scratch_bytes = start.saturating_add(aligned_bytes);
        Tensor { base: Base::Scratch(start), base_alignment: ALIGNMENT, is_constant: false, layout }
    }

    /// Has the host replace `constant` with `form`, which is the only scratch tensor of `packer`.
    /// Gives the tensor that launches then read.
    pub fn packed(&mut self, constant: &Operand, packer: Self, form: &Tensor) -> Tensor {
        let packing = Packing::new(constant.index, packer.scratch_bytes, form.layout.to_string());
        self.packers.push(Packer { packing, pipeline: packer });
        Tensor { base: Base::Operand(constant.index), is_constant: true, ..form.clone() }
    }

    pub fn push<'a>(
        &mut self,
        call: Box<dyn Call>,
        tensors: impl IntoIterator<Item = impl Into<Option<&'a Tensor>>>,
    ) {
        let mut locations = Vec::new();
        for tensor in tensors {
            locations.push(match tensor.into() {
                Some(tensor) if !tensor.is_empty() => {
                    Some(Location { base: tensor.base, offset_bytes: tensor.byte_range().start })
                }
                _ => None,
            });
        }
        self.calls.push(BoundCall { call, locations });
    }
}

impl Plan for Pipeline {
    /// The calls run one after another, so they share what lies past the scratch tensors.
    fn workspace_bytes(&self) -> usize {
        let of_calls = self.calls.iter().map(|bound| bound.call.workspace_bytes());
        self.scratch_bytes.saturating_add(of_calls.max().unwrap_or(0))
    }

    /// Both vendors load and compile lazily, whatever they were asked to prepare.
    fn needs_warm_up(&self) -> bool {
        true
    }

    fn is_capturable(&self) -> bool {
        self.calls.iter().all(|bound| bound.call.is_capturable())
    }

    fn is_reproducible(&self) -> bool {
        !self.has_race && self.calls.iter().all(|bound| bound.call.is_reproducible())
    }

    fn spreads_values(&self) -> bool {
        self.calls.iter().any(|bound| bound.call.spreads_values())
    }

    fn packings(&self) -> Vec<Packing> {
        self.packers.iter().map(|packer| packer.packing.clone()).collect()
    }

    unsafe fn pack(
        &self,
        stream: NativeStream,
        operand: usize,
        from: *const u8,
        to: *mut u8,
    ) -> Result<()> {
        let mut arguments = [from.cast_mut(); MAX_POINTERS];
        arguments[MAX_POINTERS - 1] = to;
        for packer in self.packers.iter().filter(|packer| packer.packing.operand == operand) {
            // SAFETY: a packer reads only its operand, which is `from`, and writes only its scratch
            // tensor, for which `to` has room.
            unsafe { packer.pipeline.execute(stream, &arguments) }?;
        }
        Ok(())
    }

    unsafe fn execute(&self, stream: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let workspace = arguments[arguments.len() - 1];
        let resolve = |Location { base, offset_bytes }| match base {
            Base::Operand(index) => arguments[index].wrapping_add(offset_bytes).cast(),
            Base::Scratch(start) => workspace.wrapping_add(start + offset_bytes).cast(),
        };
        let call_workspace = workspace.wrapping_add(self.scratch_bytes).cast();
        for BoundCall { call, locations } in &self.calls {
            let mut pointers = [ptr::null_mut(); MAX_POINTERS];
            for (pointer, location) in pointers.iter_mut().zip(locations) {
                *pointer = location.map_or(ptr::null_mut(), resolve);
            }
            // SAFETY: the arguments fit the plan's descriptor, and each call was described from
            // these very tensors.
            unsafe { call.enqueue(stream, &pointers[..locations.len()], call_workspace) }?;
        }
        Ok(())
    }
}
