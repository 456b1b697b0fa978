//! An operand as panels, in which neighbouring columns take turns. A constant is interleaved at
//! initialize, and any other operand into the workspace at each launch.

use std::slice;

use stream_executor_sdk::{DType, Operand, Packing};

use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::product::Distinct;

/// What an operand holds, and so how its panels are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// Scales or zero points: `[column][block]`. The columns take turns element by element.
    OfBlocks,
    /// Packed numbers: `[column][byte]`. The columns take turns word by word.
    Packed,
    /// A batch of `[depth][column]` bytes. They are made unsigned by adding 128 if need be, and
    /// each column is followed by one more word, its sum.
    Integers,
}

pub(crate) struct Interleaved {
    operand: Operand,
    source: Source,
    matrices: Distinct,
    columns: Axis,
    depth: Axis,
    /// The elements that a column has in each turn.
    turn: usize,
    width: usize,
    panel_bytes: usize,
    /// Where the panels are made at each launch, unless the operand is a constant.
    staging: Option<Region<u8>>,
}

#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    stride: usize,
}

impl Interleaved {
    pub fn new(operand: &Operand, source: Source, width: usize, workspace: &mut Workspace) -> Self {
        let rank = operand.rank() - 2;
        let axis = |axis| Axis { size: operand.shape[axis], stride: operand.strides[axis] };
        let (columns, depth) = match source {
            Source::OfBlocks | Source::Packed => (axis(rank), axis(rank + 1)),
            Source::Integers => (axis(rank + 1), axis(rank)),
        };
        let turn = if source == Source::OfBlocks { 1 } else { 4 };
        let turns = depth.size.div_ceil(turn) + usize::from(source == Source::Integers);
        let batch = operand.axes().take(rank).map(|(size, stride)| (size, [stride]));
        let mut interleaved = Self {
            operand: operand.clone(),
            source,
            matrices: Distinct::new(&batch.collect::<Vec<_>>()),
            columns,
            depth,
            turn,
            width,
            panel_bytes: turns.saturating_mul(turn * width * operand.dtype.size()),
            staging: None,
        };
        if !operand.constant || operand.is_empty() {
            interleaved.staging = Some(workspace.shared(interleaved.bytes()));
        }
        interleaved
    }

    pub fn dtype(&self) -> DType {
        self.operand.dtype
    }

    fn panels_in_matrix(&self) -> usize {
        self.columns.size.div_ceil(self.width)
    }

    fn bytes(&self) -> usize {
        let panels = self.matrices.sources.len.saturating_mul(self.panels_in_matrix());
        panels.saturating_mul(self.panel_bytes)
    }

    pub fn packing(&self) -> Option<Packing> {
        let key = format!("{:?} in panels of {}", self.source, self.width);
        self.staging.is_none().then(|| Packing::new(self.operand.index, self.bytes(), key))
    }

    /// Where the panels of a launch start. They are made now, unless that was done at initialize.
    ///
    /// # Safety
    /// `arguments` are those of a launch of the plan that this is part of.
    pub unsafe fn prepare(&self, machine: &Machine, arguments: &[*mut u8]) -> Address {
        let given = Address::of(&self.operand, arguments);
        let Some(region) = self.staging else { return given };
        let panels = region.address(Address::workspace(arguments), 0);
        // SAFETY: the arguments hold the operand, and a workspace that has this region.
        unsafe { self.fill(machine, given, panels) };
        panels
    }

    /// The panel that starts at `column`, for one product of the batch.
    #[inline(always)]
    pub fn panel(&self, panels: Address, product: usize, column: usize) -> Address {
        let index = self.matrices.of(product) * self.panels_in_matrix() + column / self.width;
        panels.add(index * self.panel_bytes, DType::U8)
    }

    /// Makes the panels, if `operand` is the index of this one.
    ///
    /// # Safety
    /// `from` is then the operand, and `to` has room for its packing.
    pub unsafe fn pack(&self, machine: &Machine, operand: usize, from: *const u8, to: *mut u8) {
        if operand == self.operand.index {
            // SAFETY: the caller vouches for the same.
            unsafe { self.fill(machine, Address::new(from.cast_mut()), Address::new(to)) }
        }
    }

    /// # Safety
    /// `from` is the operand, and `to` has room for all its panels.
    unsafe fn fill(&self, machine: &Machine, from: Address, to: Address) {
        let in_matrix = self.panels_in_matrix();
        machine.threads.split(
            self.matrices.sources.len * in_matrix,
            self.panel_bytes,
            &|panels, _| {
                for index in panels {
                    let first = index % in_matrix * self.width;
                    let [matrix] = self.matrices.sources.offsets(index / in_matrix);
                    let source = from.add(matrix + first * self.columns.stride, self.dtype());
                    let target = to.add(index * self.panel_bytes, DType::U8);
                    let columns = self.width.min(self.columns.size - first);
                    // SAFETY: the operand has these columns, and each task has its own panels.
                    unsafe {
                        target.get::<u8>().write_bytes(0, self.panel_bytes);
                        match self.dtype().size() {
                            1 => self.interleave::<u8>(source, columns, target),
                            2 => self.interleave::<u16>(source, columns, target),
                            _ => self.interleave::<u32>(source, columns, target),
                        }
                        if self.source == Source::Integers {
                            self.add_sums(slice::from_raw_parts_mut(
                                target.get(),
                                self.panel_bytes / 4,
                            ));
                        }
                    }
                }
            },
        );
    }

    /// # Safety
    /// `from` has `columns` columns of `E`, and `to` is a panel.
    unsafe fn interleave<E: Copy>(&self, from: Address, columns: usize, to: Address) {
        for k in 0..self.depth.size {
            let source = from.get::<E>().wrapping_add(k * self.depth.stride);
            let target =
                to.get::<E>().wrapping_add(k / self.turn * self.turn * self.width + k % self.turn);
            for column in 0..columns {
                // SAFETY: both have element `k` of this column.
                unsafe {
                    *target.add(column * self.turn) = *source.add(column * self.columns.stride)
                };
            }
        }
    }

    /// Makes the bytes of a panel unsigned, and fills its last words with their sums.
    fn add_sums(&self, panel: &mut [u32]) {
        let (words, sums) = panel.split_at_mut(panel.len() - self.width);
        let offset = if self.dtype() == DType::I8 { 0x8080_8080_u32 } else { 0 };
        for (index, words) in words.chunks_mut(self.width).enumerate() {
            // The bytes that pad the last word stay 0.
            let padding = (4 * index + 4).saturating_sub(self.depth.size);
            for (word, sum) in words.iter_mut().zip(&mut *sums) {
                *word ^= offset >> (8 * padding);
                *sum = sum.wrapping_add(word.to_le_bytes().into_iter().map(u32::from).sum());
            }
        }
    }
}
