//! The left matrix of a product, which tiles read where it lies if they can.

use std::ops::Range;
use std::slice;

use stream_executor_sdk::{Layout, Operand};

use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::Real;
use crate::view::{BLOCK, View, Walk};

/// Where the tiles find the left matrix: in an operand, or in a copy of it in the workspace.
pub(crate) struct Left<T> {
    operand: usize,
    copy: Option<Staging<T>>,
    /// The elements ahead of the matrix.
    skipped: usize,
}

struct Staging<T> {
    region: Region<T>,
    from: View,
    /// The offset in the copy of each element, in rising order.
    to: Walk<1>,
    /// Where in the region the copy starts.
    offset: usize,
}

impl<T: Real> Left<T> {
    /// An operand that is already of type `T`.
    pub fn direct(operand: usize) -> Self {
        Self { operand, copy: None, skipped: 0 }
    }

    /// The view `from` of an operand, converted into the row-major view `to` of `len` zeros.
    pub fn staged(
        workspace: &mut Workspace,
        operand: usize,
        from: &Layout,
        to: &Layout,
        len: usize,
    ) -> Self {
        let from = View::new(from);
        let offset = to.offset;
        let to = View::new(to).walk;
        Self {
            operand,
            copy: Some(Staging { region: workspace.shared(len), from, to, offset }),
            skipped: 0,
        }
    }

    /// A dense copy of the view `from` of an operand.
    pub fn dense_copy(workspace: &mut Workspace, operand: usize, from: &Layout) -> Self {
        let dense = Layout::dense(T::DTYPE, from.shape.clone());
        Self::staged(workspace, operand, from, &dense, dense.len())
    }

    /// An operand and its layout, copied unless it is made of `T` and its last axis is dense.
    pub fn with_dense_rows(workspace: &mut Workspace, operand: &Operand) -> (Self, Layout) {
        if operand.dtype == T::DTYPE && operand.strides[operand.rank() - 1] == 1 {
            return (Self::direct(operand.index), operand.layout.clone());
        }
        let copy = Self::dense_copy(workspace, operand.index, operand);
        (copy, Layout::dense(T::DTYPE, operand.shape.clone()))
    }

    /// The matrix that starts `skipped` elements further on.
    pub fn skipping(self, skipped: usize) -> Self {
        Self { skipped, ..self }
    }

    /// Makes the copy, if there is one, and gives the matrix.
    ///
    /// # Safety
    /// `arguments` are those of a launch of the plan that this is part of.
    pub unsafe fn prepare(&self, machine: &Machine, arguments: &[*mut u8]) -> Address {
        let operand = Address::new(arguments[self.operand]);
        let Some(staging) = &self.copy else { return operand.add(self.skipped, T::DTYPE) };
        let copy = staging.region.address(Address::workspace(arguments), 0);
        // SAFETY: the arguments hold the operand, and a workspace that has this region.
        unsafe { staging.fill(machine, operand, copy) };
        copy.add(self.skipped, T::DTYPE)
    }
}

impl<T: Real> Staging<T> {
    /// Writes each element of the copy once: a run of the operand, or a zero between two runs.
    ///
    /// # Safety
    /// The operand and the region lie at these addresses.
    unsafe fn fill(&self, machine: &Machine, operand: Address, copy: Address) {
        let (size, [step]) = self.to.inner();
        let run = if step == 1 { size } else { 1 };
        let place = |position: usize| self.offset + self.to.offsets(position)[0];
        let end_of = |count: usize| count.checked_sub(1).map_or(0, |last| place(last) + 1);
        // SAFETY: the region holds the view `to`, and no two tasks ask for the same part of it.
        let part = |part: Range<usize>| unsafe {
            slice::from_raw_parts_mut(copy.get::<T>().add(part.start), part.len())
        };
        // A task takes whole lines of the operand if they are short, so that it can transpose them.
        let (line, _) = self.from.walk.inner();
        let unit = if (1..=BLOCK).contains(&line) { line } else { 1 };
        machine.threads.split(self.to.len / unit, unit, &|units, _| {
            let mut start = units.start * unit;
            let end = units.end * unit;
            let mut filled = end_of(start);
            while start < end {
                let first = place(start);
                let len = (run - start % run).min(end - start);
                part(filled..first).fill(T::ZERO);
                // SAFETY: the operand has these positions, since `from` has the shape of `to`.
                unsafe { self.from.read(machine.isa, operand, start, part(first..first + len)) };
                start += len;
                filled = first + len;
            }
        });
        part(end_of(self.to.len)..self.region.len).fill(T::ZERO);
    }
}
