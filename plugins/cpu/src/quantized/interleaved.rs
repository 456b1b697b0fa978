//! An operand as panels, in which neighbouring columns take turns. A constant is interleaved at
//! initialize, and any other operand into the workspace at each launch.

use std::ops::Range;
use std::slice;

use stream_executor_sdk::{DType, Operand, Packing};

use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::product::{Distinct, MAX_WIDTH, PIECE_SPAN_BYTES};

/// What an operand holds, and so how its panels are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// Scales or zero points: `[column][block]`. The columns take turns element by element.
    PerBlock,
    /// Packed numbers: `[column][byte]`. The columns take turns word by word.
    Packed,
    /// A batch of `[depth][column]` bytes. Each is stored as its distance from the least of its
    /// column, and a panel ends with a [`ColumnSummary`] of each column.
    Integers,
}

/// What is known of a column of [`Source::Integers`].
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ColumnSummary {
    /// The sum of the stored numbers.
    pub sum: i32,
    /// The value that a stored 0 stands for.
    pub least: i16,
    /// The greatest stored number.
    pub spread: u16,
}

pub(crate) struct Interleaved {
    operand: Operand,
    source: Source,
    matrices: Distinct,
    columns: Axis,
    depth: Axis,
    /// The neighbouring elements of a column that stay together.
    group: usize,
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
            Source::PerBlock | Source::Packed => (axis(rank), axis(rank + 1)),
            Source::Integers => (axis(rank + 1), axis(rank)),
        };
        let group = if source == Source::PerBlock { 1 } else { 4 };
        let summary_groups =
            if source == Source::Integers { size_of::<ColumnSummary>() / group } else { 0 };
        let groups = depth.size.div_ceil(group) + summary_groups;
        let batch = operand.axes().take(rank).map(|(size, stride)| (size, [stride]));
        let mut interleaved = Self {
            operand: operand.clone(),
            source,
            matrices: Distinct::new(&batch.collect::<Vec<_>>()),
            columns,
            depth,
            group,
            width,
            panel_bytes: groups.saturating_mul(group * width * operand.dtype.size()),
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

    /// The depth of a piece of the operand, which is as wide as a panel.
    fn piece_depth(&self) -> usize {
        let Axis { size, stride } = self.depth;
        let rows_are_apart = stride > self.columns.stride;
        let max_depth =
            if rows_are_apart { PIECE_SPAN_BYTES / self.dtype().size() / stride } else { size };
        size.min(max_depth).max(1)
    }

    pub fn packing(&self) -> Option<Packing> {
        let key = format!("{:?} in panels of {}", self.source, self.width);
        let across = self.columns.stride.saturating_mul(self.width - 1);
        let down = self.depth.stride * (self.piece_depth() - 1);
        let reach = across.saturating_add(down + 1).saturating_mul(self.dtype().size());
        let packing = Packing::new(self.operand.index, self.bytes(), key).in_pieces(reach);
        self.staging.is_none().then_some(packing)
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
        unsafe { self.fill(machine, given, 0..usize::MAX, panels) };
        panels
    }

    /// The panel that starts at `column`, for one product of the batch.
    #[inline(always)]
    pub fn panel(&self, panels: Address, product: usize, column: usize) -> Address {
        let index = self.matrices.of(product) * self.panels_in_matrix() + column / self.width;
        panels.add(index * self.panel_bytes, DType::U8)
    }

    /// Packs the pieces that start within the bytes `starts`, if `operand` is the index of this one.
    ///
    /// # Safety
    /// `from` is then the operand, and `to` has room for its packing.
    pub unsafe fn pack(
        &self,
        machine: &Machine,
        operand: usize,
        from: *const u8,
        starts: Range<usize>,
        to: *mut u8,
    ) {
        if operand == self.operand.index {
            // SAFETY: `from` is this operand, and `to` has room for its panels.
            unsafe { self.fill(machine, Address::new(from.cast_mut()), starts, Address::new(to)) }
        }
    }

    /// # Safety
    /// `from` is the operand, of which the pieces that start within the bytes `starts` are in memory.
    /// `to` has room for all its panels.
    unsafe fn fill(&self, machine: &Machine, from: Address, starts: Range<usize>, to: Address) {
        let in_matrix = self.panels_in_matrix();
        machine.threads.split(
            self.matrices.sources.len * in_matrix,
            self.panel_bytes,
            &|panels, _| {
                for index in panels {
                    let first = index % in_matrix * self.width;
                    let [matrix] = self.matrices.sources.offsets(index / in_matrix);
                    let offset = matrix + first * self.columns.stride;
                    let source = from.add(offset, self.dtype());
                    let target = to.add(index * self.panel_bytes, DType::U8);
                    let columns = self.width.min(self.columns.size - first);
                    for start in (0..self.depth.size.max(1)).step_by(self.piece_depth()) {
                        if !starts
                            .contains(&((offset + start * self.depth.stride) * self.dtype().size()))
                        {
                            continue;
                        }
                        let depth = start..self.depth.size.min(start + self.piece_depth());
                        let is_last = depth.end == self.depth.size;
                        // SAFETY: the operand has this piece, and each task has its own panels. The
                        // pieces of a panel come in order.
                        unsafe {
                            if start == 0 {
                                target.get::<u8>().write_bytes(0, self.panel_bytes);
                            }
                            match self.dtype().size() {
                                1 => self.interleave::<u8>(source, depth, columns, target),
                                2 => self.interleave::<u16>(source, depth, columns, target),
                                _ => self.interleave::<u32>(source, depth, columns, target),
                            }
                            if is_last && self.source == Source::Integers {
                                self.summarize(target);
                            }
                        }
                    }
                }
            },
        );
    }

    /// # Safety
    /// `from` has this depth of `columns` columns of `E`, and `to` is a panel.
    unsafe fn interleave<E: Copy>(
        &self,
        from: Address,
        depth: Range<usize>,
        columns: usize,
        to: Address,
    ) {
        for k in depth {
            let source = from.get::<E>().wrapping_add(k * self.depth.stride);
            let target = to
                .get::<E>()
                .wrapping_add(k / self.group * self.group * self.width + k % self.group);
            for column in 0..columns {
                // SAFETY: both have element `k` of this column.
                unsafe {
                    *target.add(column * self.group) = *source.add(column * self.columns.stride)
                };
            }
        }
    }

    /// The summaries of the columns of a panel of integers.
    pub fn summaries(&self, panel: Address) -> *mut ColumnSummary {
        panel.add(self.panel_bytes - self.width * size_of::<ColumnSummary>(), DType::U8).get()
    }

    /// Whether no stored number of any panel of integers is above `limit`.
    ///
    /// # Safety
    /// The panels lie at `panels`.
    pub unsafe fn is_within(&self, panels: Address, limit: u16) -> bool {
        (0..self.bytes()).step_by(self.panel_bytes).all(|offset| {
            // SAFETY: each panel ends with a summary of each of its columns.
            let summaries = unsafe {
                slice::from_raw_parts(self.summaries(panels.add(offset, DType::U8)), self.width)
            };
            summaries.iter().all(|summary| summary.spread <= limit)
        })
    }

    /// Moves each column of a panel of integers down to 0, and writes its summary.
    ///
    /// # Safety
    /// `panel` holds the columns as they were given, and no other thread uses it.
    unsafe fn summarize(&self, panel: Address) {
        let depth = self.depth.size;
        // SAFETY: the panel has this many words ahead of its summaries.
        let words: &mut [[u8; 4]] =
            unsafe { slice::from_raw_parts_mut(panel.get(), depth.div_ceil(4) * self.width) };
        // Adding this makes a number unsigned.
        let offset = if self.dtype() == DType::I8 { 128 } else { 0 };
        let mut least = [u8::MAX; MAX_WIDTH];
        let mut greatest = [0; MAX_WIDTH];
        let mut sums = [0_i32; MAX_WIDTH];
        // The bytes that pad the last word are left out, and stay 0.
        let used = |index: usize| (depth - 4 * index).min(4);
        for (index, words) in words.chunks(self.width).enumerate() {
            for (column, word) in words.iter().enumerate() {
                for byte in &word[..used(index)] {
                    least[column] = least[column].min(byte.wrapping_add(offset));
                    greatest[column] = greatest[column].max(byte.wrapping_add(offset));
                }
            }
        }
        for (index, words) in words.chunks_mut(self.width).enumerate() {
            for (column, word) in words.iter_mut().enumerate() {
                for byte in &mut word[..used(index)] {
                    *byte = byte.wrapping_add(offset) - least[column];
                    sums[column] = sums[column].wrapping_add((*byte).into());
                }
            }
        }
        for column in 0..self.width {
            let summary = ColumnSummary {
                sum: sums[column],
                least: i16::from(least[column]) - i16::from(offset),
                spread: greatest[column].saturating_sub(least[column]).into(),
            };
            // SAFETY: the panel ends with room for a summary of each column.
            unsafe { self.summaries(panel).add(column).write(summary) };
        }
    }
}
