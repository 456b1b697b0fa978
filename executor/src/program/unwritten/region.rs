//! Sets of addresses in a buffer, and how one is subtracted from another.
//!
//! An address counts real numbers from the start of the buffer, so a complex element has two.

use std::cmp::Reverse;
use std::ops::Range;

use crate::Layout;

#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    stride: usize,
}

/// The addresses that a view names, in no particular order. It is never empty.
#[derive(Clone)]
pub(super) struct Region {
    /// The lowest address.
    pub start: usize,
    /// By falling stride. Each is longer than 1, and has a stride above 0.
    axes: Vec<Axis>,
}

impl Region {
    /// The addresses of `view`, unless it is empty.
    pub fn of(view: &Layout) -> Option<Self> {
        if view.is_empty() {
            return None;
        }
        let view = view.as_real();
        let axes = view.axes().map(|(size, stride)| Axis { size, stride });
        Some(Self::new(view.offset, axes.collect()))
    }

    /// Brings `axes` into order, and merges those that together step evenly.
    fn new(start: usize, mut axes: Vec<Axis>) -> Self {
        axes.retain(|axis| axis.size > 1 && axis.stride > 0);
        axes.sort_by_key(|axis| Reverse(axis.stride));
        let mut merged: Vec<Axis> = Vec::new();
        for axis in axes {
            if let Some(outer) = merged.last_mut()
                && outer.stride == axis.size * axis.stride
            {
                *outer = Axis { size: outer.size * axis.size, stride: axis.stride };
            } else {
                merged.push(axis);
            }
        }
        Self { start, axes: merged }
    }

    /// The addresses as one range, if they have no gaps.
    pub fn as_range(&self) -> Option<Range<usize>> {
        match self.axes[..] {
            [] => Some(self.start..self.start + 1),
            [Axis { size, stride: 1 }] => Some(self.start..self.start + size),
            _ => None,
        }
    }

    /// One region for both, if they are ranges that touch or overlap.
    pub fn joined(&self, other: &Self) -> Option<Self> {
        let a = self.as_range()?;
        let b = other.as_range()?;
        if a.end < b.start || b.end < a.start {
            return None;
        }
        let start = a.start.min(b.start);
        let size = a.end.max(b.end) - start;
        Some(Self::new(start, vec![Axis { size, stride: 1 }]))
    }

    /// The address with this number, counting from 0, or `None` past the last.
    pub fn address(&self, mut number: usize) -> Option<usize> {
        let mut address = self.start;
        for axis in self.axes.iter().rev() {
            address += number % axis.size * axis.stride;
            number /= axis.size;
        }
        (number == 0).then_some(address)
    }

    /// Whether this region, which is that of a written view, has `address`.
    pub fn contains(&self, address: usize) -> bool {
        address >= self.start && self.index_at(address - self.start).is_some()
    }

    /// The index along each axis of the address that lies `distance` past the start. Dividing finds
    /// it because each axis of a written view steps past all those of smaller stride.
    fn index_at(&self, mut distance: usize) -> Option<Vec<usize>> {
        let mut index = Vec::new();
        for axis in &self.axes {
            let steps = distance / axis.stride;
            if steps >= axis.size {
                return None;
            }
            index.push(steps);
            distance %= axis.stride;
        }
        (distance == 0).then_some(index)
    }

    /// If `written` has this region's start: what is left after taking away a block that begins
    /// there and lies within `written`. What is left may still overlap `written`.
    pub fn subtract(&self, written: &Self) -> Option<Vec<Self>> {
        // The index in `written` of the block's last address, as the block grows.
        let mut last = written.index_at(self.start.checked_sub(written.start)?)?;
        let region = self.split_at_strides_of(written);
        let mut block = vec![1; region.axes.len()];
        for (number, axis) in region.axes.iter().enumerate().rev() {
            // How far one step along this axis moves along each axis of `written`.
            let Some(moves) = written.index_at(axis.stride) else { continue };
            let mut steps = axis.size - 1;
            for (along, bound) in written.axes.iter().enumerate() {
                let room = bound.size - 1 - last[along];
                if let Some(fitting) = room.checked_div(moves[along]) {
                    steps = steps.min(fitting);
                }
            }
            for (index, moved) in last.iter_mut().zip(moves) {
                *index += steps * moved;
            }
            block[number] = steps + 1;
        }
        Some(region.without_block(&block))
    }

    /// The same addresses, with axes split so that they step as those of `other` do. A flat range
    /// becomes rows, and one block can then take a whole column.
    fn split_at_strides_of(&self, other: &Self) -> Self {
        let mut axes = Vec::new();
        for mut axis in self.axes.iter().copied() {
            for &Axis { stride, .. } in &other.axes {
                let inner_size = stride / axis.stride;
                let splits_evenly =
                    stride.is_multiple_of(axis.stride) && axis.size.is_multiple_of(inner_size);
                if splits_evenly && 1 < inner_size && inner_size < axis.size {
                    axes.push(Axis { size: axis.size / inner_size, stride });
                    axis.size = inner_size;
                }
            }
            axes.push(axis);
        }
        Self { start: self.start, axes }
    }

    /// What is left without the block that begins at the start, and has these sizes.
    fn without_block(&self, sizes: &[usize]) -> Vec<Self> {
        let mut pieces = Vec::new();
        let mut axes = self.axes.clone();
        for (number, &size) in sizes.iter().enumerate() {
            if size < axes[number].size {
                let mut beyond = axes.clone();
                beyond[number].size -= size;
                pieces.push(Self::new(self.start + size * axes[number].stride, beyond));
            }
            axes[number].size = size;
        }
        pieces
    }

    /// What is left without the start, in pieces that begin all over the region.
    pub fn without_start(&self) -> Vec<Self> {
        let mut pieces = Vec::new();
        for mut piece in self.without_block(&vec![1; self.axes.len()]) {
            if let Some(outer) = piece.axes.first().copied() {
                let half = outer.size / 2;
                let mut upper = piece.axes.clone();
                upper[0].size -= half;
                pieces.push(Self::new(piece.start + half * outer.stride, upper));
                piece.axes[0].size = half;
            }
            pieces.push(Self::new(piece.start, piece.axes));
        }
        pieces
    }
}
