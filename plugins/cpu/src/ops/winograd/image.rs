//! The two ends of a convolution in tiles: patches on their way in, and sums on their way out.

use std::marker::PhantomData;
use std::ops::Range;

use stream_executor_sdk::Layout;
use stream_executor_sdk::ops::{Conv, Window};

use super::matrices::Matrices;
use super::transforms::{Transforms, both_axes};
use crate::machine::Isa;
use crate::number::Number;
use crate::ops::conv::epilogue;
use crate::product::{Epilogue, RegisterEpilogue, Targets, Vector};

/// The output cut into squares of `N - 2` pixels a side, each of which reads a patch of `N`.
pub(super) struct Tiling<V: Vector, F, const N: usize> {
    windows: [Window; 2],
    /// The tiles of the batch, down an image and across it.
    grid: [usize; 3],
    channels: usize,
    /// The strides of the batch, the rows and the pixels, in each of the input, `out` and the
    /// residual.
    strides: [[usize; 3]; 3],
    pub epilogue: Epilogue,
    fused: Option<RegisterEpilogue<V::Real>>,
    transforms: PhantomData<F>,
}

impl<V: Vector, F: Transforms<N>, const N: usize> Tiling<V, F, N> {
    /// `x` is the input as it is read, with no gaps between its channels.
    pub fn new(op: &Conv, x: &Layout) -> Self {
        let windows = [op.windows[0], op.windows[1]];
        let epilogue = epilogue(op);
        let [down, across] = windows.map(|window| window.output().div_ceil(N - 2));
        let images: [&Layout; 3] = [x, &op.y, op.residual.as_ref().unwrap_or(&op.y)];
        Self {
            windows,
            grid: [x.shape[0], down, across],
            channels: op.group_channels(),
            strides: images.map(|image| [0, 1, 2].map(|axis| image.strides[axis])),
            fused: epilogue.fused(),
            epilogue,
            transforms: PhantomData,
        }
    }

    pub fn count(&self) -> usize {
        self.grid.iter().product()
    }

    /// The image of a tile, and the row and column of its first output.
    #[inline(always)]
    fn corner(&self, tile: usize) -> [usize; 3] {
        let [_, down, across] = self.grid;
        [tile / across / down, tile / across % down * (N - 2), tile % across * (N - 2)]
    }

    /// Transforms the patches of `tiles` into the first rows of `to`.
    ///
    /// # Safety
    /// The input lies at `x`, `to` has those rows, and the processor has `V`.
    #[inline(always)]
    pub unsafe fn read(&self, x: *const V::Real, tiles: Range<usize>, to: Matrices<V::Real>) {
        let [down, across] = self.windows;
        let strides = self.strides[0];
        let inside = |window: Window, at: usize| {
            at.checked_sub(window.before).filter(|&at| at < window.input)
        };
        for (row, tile) in tiles.enumerate() {
            let [image, top, left] = self.corner(tile);
            // A pixel on the padding is a null pointer, so that no padded copy is needed.
            let mut pixels = [[std::ptr::null(); N]; N];
            for (i, pixels) in pixels.iter_mut().enumerate() {
                for (j, pixel) in pixels.iter_mut().enumerate() {
                    if let (Some(i), Some(j)) = (inside(down, top + i), inside(across, left + j)) {
                        *pixel =
                            x.wrapping_add(image * strides[0] + i * strides[1] + j * strides[2]);
                    }
                }
            }
            let whole = self.channels / V::LANES * V::LANES;
            // SAFETY: each pixel that is not null lies in the input, `to` has this row, and the
            // processor has `V`. No vector reaches past the last channel.
            unsafe {
                for channel in (0..whole).step_by(V::LANES) {
                    Self::read_patch::<V>(&pixels, channel, to, row);
                }
                for channel in whole..self.channels {
                    Self::read_patch::<[V::Real; 1]>(&pixels, channel, to, row);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn read_patch<W: Vector<Real = V::Real>>(
        pixels: &[[*const V::Real; N]; N],
        channel: usize,
        to: Matrices<V::Real>,
        row: usize,
    ) {
        // SAFETY: the processor has `W`. Each pixel that is not null has a whole `W` at `channel`,
        // and so has this row of `to`.
        unsafe {
            both_axes(
                [N, N],
                #[inline(always)]
                |i, j| {
                    if pixels[i][j].is_null() {
                        W::splat(V::Real::ZERO)
                    } else {
                        W::load(pixels[i][j].add(channel))
                    }
                },
                #[inline(always)]
                |line| F::input(line),
                #[inline(always)]
                |i, line| to.store(i, line, row, channel),
            );
        }
    }

    /// Turns the first rows of `sums` into `columns` results of each of `tiles`, and writes them.
    ///
    /// # Safety
    /// The targets have those columns. `sums` and `spare` have as many, rounded up to whole vectors,
    /// and are this thread's own. The processor has `V`.
    #[inline(always)]
    pub unsafe fn write(
        &self,
        isa: Isa,
        sums: Matrices<V::Real>,
        spare: &mut [V::Real],
        tiles: Range<usize>,
        origin: Targets,
        columns: usize,
    ) {
        let fused = if columns.is_multiple_of(V::LANES) { self.fused } else { None };
        for (row, tile) in tiles.enumerate() {
            let [image, top, left] = self.corner(tile);
            let height = (N - 2).min(self.windows[0].output() - top);
            let width = (N - 2).min(self.windows[1].output() - left);
            let mut targets = [[origin; N]; N];
            for (i, targets) in targets[..height].iter_mut().enumerate() {
                for (j, targets) in targets[..width].iter_mut().enumerate() {
                    let offset =
                        |s: [usize; 3]| image * s[0] + (top + i) * s[1] + (left + j) * s[2];
                    *targets = self.epilogue.advance(
                        origin,
                        [offset(self.strides[1]), offset(self.strides[2]), 0],
                        0,
                    );
                }
            }
            // SAFETY: the processor has `V`, and `sums` is this thread's own and padded to whole
            // vectors. Only pixels inside the output are written.
            unsafe {
                for column in (0..columns).step_by(V::LANES) {
                    both_axes(
                        [N, height],
                        #[inline(always)]
                        |i, j| V::load(sums.at(i * N + j, row, column)),
                        #[inline(always)]
                        |line| F::output(line),
                        #[inline(always)]
                        |i, line: [V; N]| {
                            for j in (0..N - 2).filter(|&j| j < width) {
                                match fused {
                                    Some(fused) => {
                                        fused.finish([[line[j]]], &targets[i][j..], column)
                                    }
                                    // All of this column has been read by now.
                                    None => line[j].store(sums.at(i * N + j, row, column)),
                                }
                            }
                        },
                    );
                }
                for (i, targets) in targets[..height].iter().enumerate() {
                    if let Some(fused) = fused {
                        fused.activate(isa, &targets[..width], columns);
                        continue;
                    }
                    for (j, &targets) in targets[..width].iter().enumerate() {
                        let sums =
                            std::slice::from_raw_parts_mut(sums.at(i * N + j, row, 0), columns);
                        self.epilogue.finish(isa, targets, sums, spare);
                    }
                }
            }
        }
    }
}
