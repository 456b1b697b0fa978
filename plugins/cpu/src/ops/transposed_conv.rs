//! A strided `conv_grad_input`. One product gives what each pixel of `dy` adds under each tap, and
//! each row of the result then sums the terms that land on it. Nothing is multiplied by a zero.

use std::ops::Range;
use std::slice;

use stream_executor_sdk::ops::{Conv, ConvPass, Window};
use stream_executor_sdk::{Layout, NativeStream, Packing, Plan, Result};

use super::conv::{epilogue, last_stride};
use super::window::{in_three_axes, input_under, outputs_inside};
use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::each_with;
use crate::product::{Columns, Epilogue, Left, Problem, Product, ProductPlan, Right, Tiled};
use crate::view::{View, Walk};

/// The terms are held whole, and may be this many times as large as the result.
const MAX_OVERLAP: usize = 16;

pub(super) fn is_better(op: &Conv) -> bool {
    let is_strided = op.windows.iter().any(|window| window.stride > 1);
    let applies = op.pass == ConvPass::GradInput && is_strided && !op.y.is_empty();
    applies && term_count(op) / MAX_OVERLAP <= op.x.len()
}

/// The weights of one filter: one for each channel of its group under each tap.
fn filter_len(op: &Conv) -> usize {
    op.w.len() / op.w.shape[0]
}

/// A term for each channel under each tap of each pixel of `dy`.
fn term_count(op: &Conv) -> usize {
    (op.y.len() / op.group_filters()).saturating_mul(filter_len(op))
}

struct TransposedConv<T: 'static> {
    machine: &'static Machine,
    op: Conv,
    windows: [Window; 3],
    product: Product<T>,
    /// `[pixel of dy][group][tap][channel]`.
    terms: Region<T>,
    /// Each worker's sums for a row of the result.
    row: Region<T>,
    out: View,
}

pub(super) fn plan<T: Tiled>(machine: &'static Machine, op: &Conv) -> Result<Box<dyn ProductPlan>> {
    let Conv { x, w, .. } = op;
    w.require(w.is_dense())?;
    let filters = op.group_filters();
    let columns = filter_len(op);
    let pixel_axes = x.rank() - 1;
    let mut workspace = Workspace::default();
    let terms = workspace.shared(term_count(op));
    let row = workspace.per_worker(machine, x.shape[pixel_axes - 1] * x.shape[pixel_axes]);
    let (left, dy) = Left::with_dense_rows(&mut workspace, &op.y);
    let in_terms =
        Layout::dense(T::DTYPE, [&dy.shape[..pixel_axes], &[op.groups * columns]].concat());
    let rows = (0..pixel_axes)
        .map(|axis| (dy.shape[axis], [dy.strides[axis], in_terms.strides[axis], 0]))
        .collect();
    let problem = Problem {
        batch: vec![(op.groups, [filters * last_stride(&dy), filters * columns, columns, 0, 0])],
        rows,
        depth: vec![(filters, [1])],
        columns,
        left,
        right: Right::new(w, Walk::new(&[filters], [&[columns]]), 1),
        right_is_constant: w.constant,
        epilogue: Epilogue {
            dtype: T::DTYPE,
            out: Columns { operand: x.index, step: 1 },
            ..epilogue(op)
        },
        workspace,
    };
    Ok(Box::new(TransposedConv {
        machine,
        op: op.clone(),
        windows: in_three_axes(&op.windows),
        product: Product::<T>::new(machine, problem),
        terms,
        row,
        out: View::new(x),
    }))
}

/// One tap of one output of a window, along one axis.
#[derive(Clone, Copy)]
struct WindowTap {
    output: usize,
    tap: usize,
}

/// The taps that lie on position `input` of the image.
fn taps_on(window: Window, input: usize) -> impl Iterator<Item = WindowTap> + Clone {
    let padded = input + window.before;
    let first = (padded + 1).saturating_sub(window.reach()).div_ceil(window.stride);
    (first..window.output().min(padded / window.stride + 1)).filter_map(move |output| {
        let distance = padded - output * window.stride;
        distance
            .is_multiple_of(window.dilation)
            .then_some(WindowTap { output, tap: distance / window.dilation })
    })
}

impl<T: Tiled> TransposedConv<T> {
    /// Adds to `sums` what one row of taps gives. `terms` starts at the first of those taps, for
    /// the first pixel of a row of `dy`.
    #[inline(always)]
    fn add_row(&self, terms: &[T], sums: &mut [T]) {
        let window = &self.windows[2];
        let groups = self.op.groups;
        let channels = self.op.group_channels();
        let in_group = filter_len(&self.op);
        if groups == 1 && window.dilation == 1 {
            // The taps of one pixel then land on one run of the row.
            for output in 0..window.output() {
                let start = output * window.stride;
                let first_tap = window.before.saturating_sub(start);
                let end = (window.before + window.input).saturating_sub(start).min(window.size);
                if first_tap < end {
                    let run = &terms[output * in_group..][first_tap * channels..end * channels];
                    each_with(
                        &mut sums[input_under(window, output, first_tap) * channels..],
                        run,
                        T::add,
                    );
                }
            }
            return;
        }
        for tap in 0..window.size {
            let outputs = outputs_inside(window, tap);
            for output in outputs.start..outputs.end.min(window.output()) {
                let pixel = &mut sums[input_under(window, output, tap) * groups * channels..];
                for (group, sums) in pixel.chunks_mut(channels).take(groups).enumerate() {
                    each_with(
                        sums,
                        &terms[(output * groups + group) * in_group + tap * channels..],
                        T::add,
                    );
                }
            }
        }
    }

    /// Fills `sums` with one row of the result.
    #[inline(always)]
    fn sum_row(&self, terms: &[T], row: usize, sums: &mut [T]) {
        let [outer, middle, inner] = self.windows;
        let image = row / middle.input / outer.input;
        let in_row = inner.output() * self.op.w.len() / self.op.group_filters();
        sums.fill(T::ZERO);
        for plane in taps_on(outer, row / middle.input % outer.input) {
            for line in taps_on(middle, row % middle.input) {
                let of_dy = (image * outer.output() + plane.output) * middle.output() + line.output;
                let first_tap = (plane.tap * middle.size + line.tap) * inner.size;
                self.add_row(&terms[of_dy * in_row + first_tap * self.op.group_channels()..], sums);
            }
        }
    }
}

impl<T: Tiled> Plan for TransposedConv<T> {
    fn workspace_bytes(&self) -> usize {
        self.product.workspace_bytes()
    }

    fn packings(&self) -> Vec<Packing> {
        self.product.packings()
    }

    unsafe fn pack_part(
        &self,
        stream: NativeStream,
        operand: usize,
        from: *const u8,
        starts: Range<usize>,
        to: *mut u8,
    ) -> Result<()> {
        // SAFETY: the packing is the product's.
        unsafe { self.product.pack_part(stream, operand, from, starts, to) }
    }

    unsafe fn execute(&self, stream: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Machine { isa, threads, .. } = self.machine;
        let workspace = Address::workspace(arguments);
        let terms = self.terms.address(workspace, 0);
        // The op's three operands and the workspace, with the terms in the place of the result.
        let mut of_product = [workspace.get(); 4];
        of_product[..3].copy_from_slice(&arguments[..3]);
        of_product[self.op.x.index] = terms.get();
        // SAFETY: the host passes views that fit the descriptor, and the workspace. The product
        // fills the terms, which nothing writes afterwards.
        let terms = unsafe {
            self.product.execute(stream, &of_product)?;
            slice::from_raw_parts(terms.get::<T>(), self.terms.len)
        };
        let out = Address::of(&self.op.x, arguments);
        threads.split(self.op.x.len() / self.row.len, self.row.len, &|rows, worker| {
            // SAFETY: only this worker uses its sums.
            let sums = unsafe { self.row.slice(workspace, worker) };
            for row in rows {
                isa.vectorize(
                    #[inline(always)]
                    || self.sum_row(terms, row, sums),
                );
                // SAFETY: only this task has this row of the result.
                unsafe { self.out.write(*isa, out, row * sums.len(), sums) };
            }
        });
        Ok(())
    }
}

impl<T: Tiled> ProductPlan for TransposedConv<T> {}
