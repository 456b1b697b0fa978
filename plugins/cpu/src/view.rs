//! Reads and writes strided memory of any type as dense runs of the type that a kernel computes in.

use std::slice;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use stream_executor_sdk::{DType, Layout, coalesce};

use crate::machine::{Isa, Machine};
use crate::memory::Address;
use crate::number::Number;
use crate::product::Strided;
use crate::transpose::{SIDE, transpose};

/// The number of elements that kernels hold at once, small enough for several runs to stay in L1.
pub(crate) const BLOCK: usize = 512;

/// Maps a position in row-major order to an offset in each of `N` views.
#[derive(Clone, Debug)]
pub(crate) struct Walk<const N: usize> {
    /// The size and the strides of each loop, the innermost first. There is at least one.
    loops: Vec<(usize, [usize; N])>,
    pub len: usize,
}

impl<const N: usize> Walk<N> {
    pub fn new(shape: &[usize], strides: [&[usize]; N]) -> Self {
        let loops = coalesce(shape, &strides).into_iter().rev();
        let loops = loops.map(|axis| (axis.size, std::array::from_fn(|view| axis.strides[view])));
        Self { loops: loops.collect(), len: shape.iter().product() }
    }

    #[inline(always)]
    pub fn offsets(&self, mut position: usize) -> [usize; N] {
        let mut offsets = [0; N];
        for (depth, (size, strides)) in self.loops.iter().enumerate() {
            let is_outermost = depth + 1 == self.loops.len();
            let (outer, index) = if is_outermost {
                (0, position)
            } else {
                (position / size.max(&1), position % size.max(&1))
            };
            for view in 0..N {
                offsets[view] += index * strides[view];
            }
            position = outer;
        }
        offsets
    }

    /// The offsets of `position` and of those after it, with a division only where a line ends.
    #[inline(always)]
    pub fn offsets_from(&self, mut position: usize) -> impl Iterator<Item = [usize; N]> {
        let (size, steps) = self.inner();
        let mut left = 0;
        let mut offsets = [0; N];
        std::iter::repeat_with(
            #[inline(always)]
            move || {
                if left == 0 {
                    offsets = self.offsets(position);
                    left = size - position % size;
                } else {
                    offsets = std::array::from_fn(|view| offsets[view] + steps[view]);
                }
                position += 1;
                left -= 1;
                offsets
            },
        )
    }

    /// Calls `visit(offsets, len)` for each part of `positions` that lies in one innermost loop.
    #[inline(always)]
    pub fn for_each_run(
        &self,
        positions: std::ops::Range<usize>,
        mut visit: impl FnMut([usize; N], usize),
    ) {
        let (size, _) = self.inner();
        let mut position = positions.start;
        while position < positions.end {
            let len = (size - position % size).min(positions.end - position);
            visit(self.offsets(position), len);
            position += len;
        }
    }

    /// The size and the strides of the innermost loop.
    pub fn inner(&self) -> (usize, [usize; N]) {
        self.loops[0]
    }

    /// The walk over the starts of the innermost loop.
    pub fn without_inner(&self) -> Self {
        let mut loops = self.loops[1..].to_vec();
        if loops.is_empty() {
            loops.push((1, [0; N]));
        }
        Self { loops, len: self.len / self.inner().0.max(1) }
    }
}

/// A run of elements that are `step` apart.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Line {
    pub start: Address,
    pub dtype: DType,
    pub step: usize,
}

/// For each unsafe method: the line has as many valid elements as the slice, and does not overlap
/// it.
impl Line {
    /// The elements where they are if they can be used there, else a converted copy in `buffer`.
    #[inline(always)]
    pub unsafe fn borrow<T: Number>(self, isa: Isa, buffer: &mut [T]) -> &[T] {
        // SAFETY: the line has as many valid elements as the slice. It is borrowed only if it is a
        // dense run of `T`.
        unsafe {
            if self.dtype == T::DTYPE && self.step == 1 {
                return slice::from_raw_parts(self.start.get(), buffer.len());
            }
            self.read(isa, buffer);
        }
        buffer
    }

    /// The line without its first `count` elements.
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        Self { start: self.start.add(count * self.step, self.dtype), ..self }
    }

    pub unsafe fn read<T: Number>(self, isa: Isa, to: &mut [T]) {
        // SAFETY: the line has as many valid elements as the slice, and each arm reads them as
        // their own type.
        isa.vectorize(
            #[inline(always)]
            || unsafe {
                match self.dtype {
                    DType::F16 if self.step == 1 && T::DTYPE == DType::F32 => {
                        let to = slice::from_raw_parts_mut(to.as_mut_ptr().cast(), to.len());
                        slice::from_raw_parts(self.start.get::<f16>(), to.len())
                            .convert_to_f32_slice(to);
                    }
                    DType::F16 => self.read_as(to, |x: f16| T::from_f32(x.to_f32())),
                    DType::Bf16 => {
                        self.read_as(to, |x: u16| T::from_f32(f32::from_bits(u32::from(x) << 16)))
                    }
                    DType::F32 => self.read_as(to, T::from_f32),
                    DType::F64 => self.read_as(to, T::from_f64),
                    DType::I32 => self.read_as(to, |x: i32| T::from_i64(x.into())),
                    DType::I64 => self.read_as(to, T::from_i64),
                    DType::I16 => self.read_as(to, |x: i16| T::from_i64(x.into())),
                    DType::I8 => self.read_as(to, |x: i8| T::from_i64(x.into())),
                    DType::U32 => self.read_as(to, |x: u32| T::from_i64(x.into())),
                    DType::U16 => self.read_as(to, |x: u16| T::from_i64(x.into())),
                    DType::U8 => self.read_as(to, |x: u8| T::from_i64(x.into())),
                    DType::U64 => self.read_as(to, T::from_u64),
                    DType::Bool => self.read_as(to, |x: u8| if x == 0 { T::ZERO } else { T::ONE }),
                    other => refused_at_planning(other),
                }
            },
        );
    }

    pub unsafe fn write<T: Number>(self, isa: Isa, from: &[T]) {
        // SAFETY: the line has as many valid elements as the slice, and each arm writes them as
        // their own type.
        isa.vectorize(
            #[inline(always)]
            || unsafe {
                match self.dtype {
                    DType::F16 if self.step == 1 && T::DTYPE == DType::F32 => {
                        let from = slice::from_raw_parts(from.as_ptr().cast(), from.len());
                        slice::from_raw_parts_mut(self.start.get::<f16>(), from.len())
                            .convert_from_f32_slice(from);
                    }
                    DType::F16 => self.write_as(from, |x| f16::from_f32(x.to_f32())),
                    DType::Bf16 => self.write_as(from, |x| bf16::from_f32(x.to_f32())),
                    DType::F32 => self.write_as(from, T::to_f32),
                    DType::F64 => self.write_as(from, T::to_f64),
                    DType::I32 => self.write_as(from, T::to_i32),
                    DType::I64 => self.write_as(from, T::to_i64),
                    DType::I16 => self.write_as(from, T::to_i16),
                    DType::I8 => self.write_as(from, T::to_i8),
                    DType::U64 => self.write_as(from, T::to_u64),
                    DType::U32 => self.write_as(from, T::to_u32),
                    DType::U16 => self.write_as(from, T::to_u16),
                    DType::U8 => self.write_as(from, T::to_u8),
                    DType::Bool => self.write_as(from, |x| u8::from(x != T::ZERO)),
                    other => refused_at_planning(other),
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn read_as<S: Copy, T: Copy>(self, to: &mut [T], convert: impl Fn(S) -> T) {
        let start = self.start.get::<S>();
        // SAFETY: the line is made of `S`, and each offset below is that of one of its elements.
        let element = |offset| convert(unsafe { start.add(offset).read() });
        // A constant step is what lets the loop vectorize.
        match self.step {
            1 => to.iter_mut().enumerate().for_each(|(i, to)| *to = element(i)),
            0 if !to.is_empty() => to.fill(element(0)),
            step => to.iter_mut().enumerate().for_each(|(i, to)| *to = element(i * step)),
        }
    }

    #[inline(always)]
    unsafe fn write_as<T: Copy, S>(self, from: &[T], convert: impl Fn(T) -> S) {
        let start = self.start.get::<S>();
        // SAFETY: the line is made of `S`, and each offset below is that of one of its elements.
        let store = |offset, &value| unsafe { start.add(offset).write(convert(value)) };
        match self.step {
            1 => from.iter().enumerate().for_each(|(i, value)| store(i, value)),
            step => from.iter().enumerate().for_each(|(i, value)| store(i * step, value)),
        }
    }
}

/// A plan is made only for the types that [`Arithmetic::of`](crate::number::Arithmetic::of)
/// accepts.
#[cold]
pub(crate) fn refused_at_planning(dtype: DType) -> ! {
    unreachable!("a plan was made for {dtype}, which `Line` cannot read or write")
}

/// A real layout, seen as its elements in row-major order.
#[derive(Clone, Debug)]
pub(crate) struct View {
    pub dtype: DType,
    pub walk: Walk<1>,
    line_starts: Walk<1>,
}

/// For each unsafe method: the view lies at `base`, and has the positions from `first` on.
impl View {
    pub fn new(layout: &Layout) -> Self {
        Self::of_axes(layout, 0..layout.rank())
    }

    /// Some of the axes of `layout`.
    pub fn of_axes(layout: &Layout, axes: std::ops::Range<usize>) -> Self {
        let walk = Walk::new(&layout.shape[axes.clone()], [&layout.strides[axes]]);
        Self { dtype: layout.dtype, line_starts: walk.without_inner(), walk }
    }

    /// The address of the element at `position`.
    #[inline(always)]
    pub fn at(&self, base: Address, position: usize) -> Address {
        base.add(self.walk.offsets(position)[0], self.dtype)
    }

    /// The elements where they are if they can be used there, else a converted copy in `buffer`.
    #[inline(always)]
    pub unsafe fn borrow<'a, T: Number>(
        &self,
        isa: Isa,
        base: Address,
        first: usize,
        buffer: &'a mut [T],
    ) -> &'a [T] {
        let (size, [step]) = self.walk.inner();
        // SAFETY: the view has these positions, and the line is used only if it has all of them.
        unsafe {
            if first % size.max(1) + buffer.len() <= size {
                return Line { start: self.at(base, first), dtype: self.dtype, step }
                    .borrow(isa, buffer);
            }
            self.read(isa, base, first, buffer);
        }
        buffer
    }

    pub unsafe fn read<T: Number>(&self, isa: Isa, base: Address, first: usize, to: &mut [T]) {
        // SAFETY: the view lies at `base` and has these positions, and each line is as long as its
        // part. Lines may be short, so those that need no converting are copied without a call.
        unsafe {
            if self.dtype != T::DTYPE {
                return self
                    .lines(base, first, to.len(), |line, part| line.read(isa, &mut to[part]));
            }
            if self.is_transposed_in(first, to.len()) {
                return self.read_transposed(isa, base, first, to);
            }
            isa.vectorize(
                #[inline(always)]
                || {
                    self.lines(
                        base,
                        first,
                        to.len(),
                        #[inline(always)]
                        |line, part| line.read_as(&mut to[part], |value: T| value),
                    );
                },
            );
        }
    }

    /// Whether `count` positions from `first` on are many whole lines that start at neighbouring elements,
    /// as the pixels of an image do whose channels come first in memory.
    #[inline(always)]
    fn is_transposed_in(&self, first: usize, count: usize) -> bool {
        let (size, _) = self.walk.inner();
        let (neighbours, [distance]) = self.line_starts.inner();
        let has_many = distance == 1 && neighbours >= SIDE && count > SIDE * size;
        has_many && first.is_multiple_of(size) && count.is_multiple_of(size)
    }

    /// [`Self::read`] for a view of `T` that [is transposed](Self::is_transposed_in) in these positions.
    unsafe fn read_transposed<T: Number>(
        &self,
        isa: Isa,
        base: Address,
        first: usize,
        to: &mut [T],
    ) {
        let (size, [step]) = self.walk.inner();
        let lines = first / size..(first + to.len()) / size;
        let mut next = to.as_mut_ptr();
        isa.vectorize(
            #[inline(always)]
            || {
                self.line_starts.for_each_run(
                    lines,
                    #[inline(always)]
                    |[offset], count| {
                        let data = base.get::<T>().wrapping_add(offset).cast_const();
                        let from = Strided { data, stride: step };
                        let to = Strided { data: next, stride: size };
                        // SAFETY: the view has these lines, and the slice has room for them from `next` on.
                        unsafe { transpose(isa, [size, count], from, to) };
                        next = next.wrapping_add(count * size);
                    },
                );
            },
        );
    }

    pub unsafe fn write<T: Number>(&self, isa: Isa, base: Address, first: usize, from: &[T]) {
        // SAFETY: the view lies at `base` and has these positions, and each line is as long as its
        // part.
        self.lines(base, first, from.len(), |line, part| unsafe { line.write(isa, &from[part]) });
    }

    /// Visits the lines that hold `count` positions from `first` on, each with its part of them.
    #[inline(always)]
    fn lines(
        &self,
        base: Address,
        first: usize,
        count: usize,
        mut visit: impl FnMut(Line, std::ops::Range<usize>),
    ) {
        if count == 0 {
            return;
        }
        let (size, [step]) = self.walk.inner();
        let mut skipped = first % size;
        let mut done = 0;
        for [offset] in self.line_starts.offsets_from(first / size) {
            let end = count.min(done + size - skipped);
            visit(
                Line {
                    start: base.add(offset + skipped * step, self.dtype),
                    dtype: self.dtype,
                    step,
                },
                done..end,
            );
            if end == count {
                return;
            }
            done = end;
            skipped = 0;
        }
    }
}

/// A copy between two views of one shape, through `T`.
pub(crate) struct Transfer {
    pub from: View,
    pub to: View,
}

impl Transfer {
    /// Copies every element, on all cores.
    ///
    /// # Safety
    /// The views lie at `from` and `to`, and do not overlap.
    pub unsafe fn run<T: Number>(&self, machine: &Machine, from: Address, to: Address) {
        machine.threads.split(self.to.walk.len, 1, &|part, _| {
            // SAFETY: the views lie there, and each task has its own part.
            unsafe { self.run_part::<T>(machine.isa, from, to, part) }
        });
    }

    /// # Safety
    /// The views lie at `from` and `to`, and do not overlap.
    pub unsafe fn run_part<T: Number>(
        &self,
        isa: Isa,
        from: Address,
        to: Address,
        part: std::ops::Range<usize>,
    ) {
        let mut buffer = [T::default(); BLOCK];
        for first in part.clone().step_by(BLOCK) {
            let buffer = &mut buffer[..BLOCK.min(part.end - first)];
            // SAFETY: both views have the positions in `part`, and do not overlap.
            unsafe {
                self.from.read(isa, from, first, buffer);
                self.to.write(isa, to, first, buffer);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_part_of_an_image_with_its_channels_first_is_read_in_order() {
        for channels in [3, 8, 19] {
            // Two images of 5 rows of 21 pixels, with a gap after each row.
            let strides = [channels * 5 * 23, 23, 1, 5 * 23];
            let view = View::new(&Layout::strided(DType::F32, [2, 5, 21, channels], strides));
            let mut offsets: Vec<_> = (0..2 * strides[0]).map(|offset| offset as f32).collect();
            let base = Address::new(offsets.as_mut_ptr().cast());
            let whole = 0..view.walk.len;
            for part in [whole, 17 * channels..150 * channels, 1..40 * channels + 1] {
                let expected: Vec<_> =
                    part.clone().map(|it| view.walk.offsets(it)[0] as f32).collect();
                for isa in Isa::available() {
                    let mut found = vec![f32::NAN; part.len()];
                    // SAFETY: the view fits, and has these positions.
                    unsafe { view.read(isa, base, part.start, &mut found) };
                    assert_eq!(found, expected, "{channels} channels, {part:?}, {isa:?}");
                }
            }
        }
    }
}
