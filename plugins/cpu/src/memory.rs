//! The pointers that a plan is given, and how it divides its workspace.

use std::marker::PhantomData;

use stream_executor_sdk::{DType, Operand};

use crate::machine::Machine;
use crate::product::Strided;

/// A pointer that the workers of one launch share. They write to different elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address(*mut u8);

// SAFETY: an `Address` is only a number, and every access through it is unsafe.
unsafe impl Send for Address {}
// SAFETY: sharing the address reads no memory.
unsafe impl Sync for Address {}

impl Address {
    pub fn new(pointer: *mut u8) -> Self {
        Self(pointer)
    }

    /// Where `operand` is in a launch.
    pub fn of(operand: &Operand, arguments: &[*mut u8]) -> Self {
        Self(arguments[operand.index])
    }

    pub fn workspace(arguments: &[*mut u8]) -> Self {
        Self(arguments[arguments.len() - 1])
    }

    #[inline(always)]
    pub fn get<T>(self) -> *mut T {
        self.0.cast()
    }

    /// The address that is `elements` of `dtype` further on.
    #[inline(always)]
    pub fn add(self, elements: usize, dtype: DType) -> Self {
        self.add_bytes(elements * dtype.size())
    }

    /// Finding a type's size takes a jump, so a loop over short rows does that once and calls this.
    #[inline(always)]
    pub fn add_bytes(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

/// Adds up the regions of a workspace. Sizes saturate, so the host refuses one that is too large.
#[derive(Default)]
pub(crate) struct Workspace {
    pub bytes: usize,
}

impl Workspace {
    /// A region that all workers share. Each reaches it as worker 0.
    pub fn shared<T>(&mut self, len: usize) -> Region<T> {
        self.take(len, 1)
    }

    pub fn per_worker<T>(&mut self, machine: &Machine, len: usize) -> Region<T> {
        self.take(len, machine.threads.count())
    }

    /// A region for each of the first `copies` workers.
    pub fn take<T>(&mut self, len: usize, copies: usize) -> Region<T> {
        // Whole cache lines keep vectors aligned, and workers apart.
        let stride = len.saturating_mul(size_of::<T>()).saturating_add(63) & !63;
        let offset = self.bytes;
        self.bytes = offset.saturating_add(stride.saturating_mul(copies));
        Region { offset, stride, len, element: PhantomData }
    }
}

/// `len` elements of a workspace, for each worker. `T` is valid for any bits.
#[derive(Clone, Copy)]
pub(crate) struct Region<T> {
    offset: usize,
    stride: usize,
    pub len: usize,
    element: PhantomData<T>,
}

impl<T> Region<T> {
    #[inline(always)]
    pub fn address(&self, workspace: Address, worker: usize) -> Address {
        workspace.add(self.offset + worker * self.stride, DType::U8)
    }

    /// One row of a shared region whose rows are `len` long.
    ///
    /// # Safety
    /// `workspace` is the one that this region is part of. It has that row, and nothing else uses it.
    #[inline(always)]
    pub unsafe fn row<'a>(&self, workspace: Address, row: usize, len: usize) -> &'a mut [T] {
        let start = self.address(workspace, 0).get::<T>().wrapping_add(row * len);
        // SAFETY: the row lies inside the region, and only the caller uses it.
        unsafe { std::slice::from_raw_parts_mut(start, len) }
    }

    /// The rows from `first` on, of a shared region whose rows are `stride` long.
    #[inline(always)]
    pub fn rows_from(&self, workspace: Address, first: usize, stride: usize) -> Strided<*const T> {
        Strided { data: self.address(workspace, 0).get::<T>().wrapping_add(first * stride), stride }
    }

    /// # Safety
    /// `workspace` is the one that this region is part of, and nothing else uses this worker's part.
    #[inline(always)]
    pub unsafe fn slice<'a>(&self, workspace: Address, worker: usize) -> &'a mut [T] {
        // SAFETY: the region lies inside `workspace`, and only this worker uses this part of it.
        // The platform's memory is always initialized.
        unsafe { std::slice::from_raw_parts_mut(self.address(workspace, worker).get(), self.len) }
    }
}
