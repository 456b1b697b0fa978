//! A plan on a GPU: vendor calls and portable kernels in a row, with scratch tensors between them.

use std::ptr;

use stream_executor_sdk::{ALIGNMENT, DType, Layout, NativeStream, Operand, Packing, Plan, Result};

use crate::ffi::Handle;

/// The most pointers that one call takes, its workspace among them.
pub(crate) const MOST_POINTERS: usize = 24;

/// Work that has been prepared on one GPU, and only has to be enqueued.
pub trait Call: Send + Sync {
    /// The scratch memory that it needs.
    fn workspace_bytes(&self) -> usize {
        0
    }

    /// Whether the same inputs give the same bits at every launch.
    fn is_reproducible(&self) -> bool {
        true
    }

    /// Whether a graph replays it faithfully.
    fn is_capturable(&self) -> bool {
        true
    }

    /// Enqueues it. `pointers` are in the order that the call's description gives; one for an
    /// absent operand is null.
    ///
    /// # Safety
    /// The call's GPU is current, and the stream and the pointers are on it and fit the description.
    unsafe fn enqueue(&self, stream: Handle, pointers: &[Handle], workspace: Handle) -> Result<()>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Base {
    Operand(usize),
    /// This many bytes into the workspace.
    Scratch(usize),
}

/// A view of an operand or of scratch memory. It dereferences to its layout.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    base: Base,
    base_alignment: usize,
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

    /// Repeated to fill `shape`, which the op's validation has shown to be possible.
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

struct Step {
    call: Box<dyn Call>,
    /// Each with an offset in bytes.
    pointers: Vec<Option<(Base, usize)>>,
}

#[derive(Default)]
pub(crate) struct Pipeline {
    steps: Vec<Step>,
    scratch_bytes: usize,
    /// Each with what makes it: a pipeline whose only scratch tensor is the packed form.
    packings: Vec<(Packing, Self)>,
    /// Whether one of its portable kernels has a race whose winner shows.
    pub has_race: bool,
}

impl Pipeline {
    /// A dense tensor in the workspace. A size that overflows saturates, and the host refuses it.
    pub fn scratch(&mut self, dtype: DType, shape: impl Into<Vec<usize>>) -> Tensor {
        let (layout, start) = (Layout::dense(dtype, shape), self.scratch_bytes);
        self.scratch_bytes = start.saturating_add(
            layout.byte_range().end.saturating_add(ALIGNMENT - 1) & !(ALIGNMENT - 1),
        );
        Tensor { base: Base::Scratch(start), base_alignment: ALIGNMENT, layout }
    }

    /// Has a constant replaced by `form`, the only scratch tensor of `packer`, and gives that.
    pub fn packed(&mut self, constant: &Operand, packer: Self, form: &Tensor) -> Tensor {
        let (operand, bytes, key) = (constant.index, packer.scratch_bytes, form.layout.to_string());
        self.packings.push((Packing::new(operand, bytes, key), packer));
        Tensor { base: Base::Operand(operand), ..form.clone() }
    }

    pub fn push<'a>(
        &mut self,
        call: Box<dyn Call>,
        tensors: impl IntoIterator<Item = impl Into<Option<&'a Tensor>>>,
    ) {
        // An empty tensor has no memory to point to.
        let pointer = |tensor: &Tensor| {
            (!tensor.is_empty()).then(|| (tensor.base, tensor.byte_range().start))
        };
        self.steps.push(Step {
            call,
            pointers: tensors.into_iter().map(|tensor| tensor.into().and_then(pointer)).collect(),
        });
    }
}

impl Plan for Pipeline {
    /// The calls run one after another, so they share what lies past the scratch tensors.
    fn workspace_bytes(&self) -> usize {
        self.scratch_bytes.saturating_add(
            self.steps.iter().map(|step| step.call.workspace_bytes()).max().unwrap_or(0),
        )
    }

    /// Both vendors load and compile lazily, whatever they were asked to prepare.
    fn needs_warm_up(&self) -> bool {
        true
    }

    fn is_capturable(&self) -> bool {
        self.steps.iter().all(|step| step.call.is_capturable())
    }

    fn is_reproducible(&self) -> bool {
        !self.has_race && self.steps.iter().all(|step| step.call.is_reproducible())
    }

    fn packings(&self) -> Vec<Packing> {
        self.packings.iter().map(|(packing, _)| packing.clone()).collect()
    }

    unsafe fn pack(
        &self,
        stream: NativeStream,
        operand: usize,
        from: *const u8,
        to: *mut u8,
    ) -> Result<()> {
        let mut arguments = [from.cast_mut(); MOST_POINTERS];
        arguments[MOST_POINTERS - 1] = to;
        let mut packers = self.packings.iter().filter(|(packing, _)| packing.operand == operand);
        // SAFETY: the caller's promise. A packer reads only its operand, and writes only its scratch.
        packers.try_for_each(|(_, packer)| unsafe { packer.execute(stream, &arguments) })
    }

    unsafe fn execute(&self, stream: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let workspace = arguments[arguments.len() - 1];
        let resolve = |(base, offset): (Base, usize)| match base {
            Base::Operand(index) => arguments[index].wrapping_add(offset).cast(),
            Base::Scratch(start) => workspace.wrapping_add(start + offset).cast(),
        };
        self.steps.iter().try_for_each(|step| {
            let mut pointers = [ptr::null_mut(); MOST_POINTERS];
            for (resolved, pointer) in pointers.iter_mut().zip(&step.pointers) {
                *resolved = pointer.map_or(ptr::null_mut(), resolve);
            }
            let own_workspace = resolve((Base::Scratch(self.scratch_bytes), 0));
            // SAFETY: the caller's promise, and each call was described from these very tensors.
            unsafe { step.call.enqueue(stream, &pointers[..step.pointers.len()], own_workspace) }
        })
    }
}
