//! The innermost loops of a depthwise convolution. A tile is a few pixels of a row by a few vectors of
//! channels, summed in registers.

#![allow(
    clippy::needless_range_loop,
    reason = "constant indices are what keeps the sums in registers"
)]

use stream_executor_sdk::ops::Window;

use crate::number::Number;
use crate::product::{RegisterEpilogue, Targets, Vector};

/// The most pixels of a tile, with any instruction set.
pub(super) const MAX_PIXELS: usize = 8;

/// A row of a window that is not on the padding above or below the image.
#[derive(Clone, Copy)]
pub(super) struct WindowRow {
    /// The offset of the image's row under it.
    pub input: usize,
    /// The offset of its first tap's weights.
    pub weights: usize,
}

/// All channels of some neighbouring pixels of an output row.
pub(super) struct PixelTile<'a, T> {
    pub x: *const T,
    pub pixel_stride: usize,
    /// The weights, as `[tap][channel]`.
    pub filters: *const T,
    pub channels: usize,
    /// The window along a row of the image.
    pub window: Window,
    pub rows: &'a [WindowRow],
    /// The column of the image under the first pixel's first tap. It wraps on the padding.
    pub first_column: usize,
    /// If set, each pixel is finished into its targets. The channels are then whole vectors.
    pub fused: Option<RegisterEpilogue<T>>,
    pub targets: [Targets; MAX_PIXELS],
    /// Where the sums go otherwise, as `[pixel][channel]`.
    pub sums: *mut T,
}

impl<T> PixelTile<'_, T> {
    /// Whether the image has the column that lies `distance` past [`Self::first_column`].
    #[inline(always)]
    fn has_column(&self, distance: usize) -> bool {
        self.first_column.wrapping_add(distance) < self.window.input
    }
}

/// The tile's pointers have to hold all that it names, and the processor has to have the kernel's vector.
pub(super) type PixelKernel<T> = unsafe fn(&PixelTile<'_, T>);

/// The kernels for one window.
pub(super) struct PixelKernels<T> {
    /// The pixels of a tile.
    pub pixels: usize,
    /// For a tile none of whose taps is on the padding.
    pub inside: PixelKernel<T>,
    pub at_edge: PixelKernel<T>,
}

/// A tile of several pixels has eight sums, and is as wide as a cache line if two vectors can make it so.
pub(super) fn kernels<V: Vector>(window: &Window) -> PixelKernels<V::Real> {
    // In a short row, most of a longer tile would be discarded.
    if window.output() == 1 {
        return kernels_by::<V, General, 1, 4>();
    }
    // To keep the code small, only `f32` in AVX2 and AVX-512 has kernels for particular windows.
    if const { size_of::<V::Real>() != 4 || size_of::<V>() < 32 } || window.output() <= 4 {
        return kernels_by::<V, General, 4, 2>();
    }
    if const { size_of::<V>() == 64 } {
        kernels_for_window::<V, 8, 1>(window)
    } else {
        kernels_for_window::<V, 4, 2>(window)
    }
}

fn kernels_for_window<V: Vector, const P: usize, const N: usize>(
    window: &Window,
) -> PixelKernels<V::Real> {
    match *window {
        Window { size: 3, stride: 1, dilation: 1, .. } => kernels_by::<V, Fixed<3, 1>, P, N>(),
        Window { size: 3, stride: 2, dilation: 1, .. } => kernels_by::<V, Fixed<3, 2>, P, N>(),
        Window { size: 5, stride: 1, dilation: 1, .. } => kernels_by::<V, Fixed<5, 1>, P, N>(),
        Window { size: 5, stride: 2, dilation: 1, .. } => kernels_by::<V, Fixed<5, 2>, P, N>(),
        Window { size: 7, stride: 1, dilation: 1, .. } => kernels_by::<V, Fixed<7, 1>, P, N>(),
        _ => kernels_by::<V, General, P, N>(),
    }
}

fn kernels_by<V: Vector, M: RowMethod, const P: usize, const N: usize>() -> PixelKernels<V::Real> {
    PixelKernels {
        pixels: P,
        inside: kernel::<V, M, P, N, true>,
        at_edge: kernel::<V, M, P, N, false>,
    }
}

/// A way to go along one row of the window.
trait RowMethod {
    /// Adds the row's products to the sums of `P` pixels. `input` is the address of
    /// [`PixelTile::first_column`], and `weights` that of the row's first tap. Unless the tile is `INSIDE` the
    /// image, each column is checked.
    ///
    /// # Safety
    /// The image and the weights have `N` vectors at each column and tap, and the processor has `V`.
    unsafe fn add<V: Vector, const P: usize, const N: usize, const INSIDE: bool>(
        tile: &PixelTile<'_, V::Real>,
        input: *const V::Real,
        weights: *const V::Real,
        sums: &mut [[V; N]; P],
    );
}

/// For any window: reads an input for each tap of each pixel.
struct General;

impl RowMethod for General {
    #[inline(always)]
    unsafe fn add<V: Vector, const P: usize, const N: usize, const INSIDE: bool>(
        tile: &PixelTile<'_, V::Real>,
        input: *const V::Real,
        weights: *const V::Real,
        sums: &mut [[V; N]; P],
    ) {
        let Window { size, stride, dilation, .. } = tile.window;
        // SAFETY: the image is read only at columns that it has, and the weights at their taps.
        unsafe {
            // Summing each row apart keeps the sums of a large window accurate.
            let mut of_row = [[V::splat(V::Real::ZERO); N]; P];
            for tap in 0..size {
                let factors = load::<V, N>(weights, tap, tile.channels);
                for pixel in 0..P {
                    let column = pixel * stride + tap * dilation;
                    if INSIDE || tile.has_column(column) {
                        let inputs = load(input, column, tile.pixel_stride);
                        add_products(&mut of_row[pixel], inputs, factors);
                    }
                }
            }
            for pixel in 0..P {
                for j in 0..N {
                    sums[pixel][j] = sums[pixel][j].plus(of_row[pixel][j]);
                }
            }
        }
    }
}

/// For a common window with no dilation: reads each input once, for all the pixels that have it under a tap.
struct Fixed<const SIZE: usize, const STRIDE: usize>;

impl<const SIZE: usize, const STRIDE: usize> RowMethod for Fixed<SIZE, STRIDE> {
    #[inline(always)]
    unsafe fn add<V: Vector, const P: usize, const N: usize, const INSIDE: bool>(
        tile: &PixelTile<'_, V::Real>,
        input: *const V::Real,
        weights: *const V::Real,
        sums: &mut [[V; N]; P],
    ) {
        // SAFETY: the image is read only at columns that it has, and the weights at their taps.
        unsafe {
            let mut factors = [[V::splat(V::Real::ZERO); N]; SIZE];
            for tap in 0..SIZE {
                factors[tap] = load(weights, tap, tile.channels);
            }
            // The compiler would not unroll a loop this long, and would then keep the sums in memory.
            macro_rules! for_each_column {
                ($($column:literal)*) => {
                    const { assert!((P - 1) * STRIDE + SIZE <= [$($column),*].len()) };
                    $(if $column < (P - 1) * STRIDE + SIZE && (INSIDE || tile.has_column($column)) {
                        let inputs = load(input, $column, tile.pixel_stride);
                        for pixel in 0..P {
                            let tap = usize::wrapping_sub($column, pixel * STRIDE);
                            if tap < SIZE {
                                add_products(&mut sums[pixel], inputs, factors[tap]);
                            }
                        }
                    })*
                };
            }
            for_each_column!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);
        }
    }
}

/// # Safety
/// There are `N` vectors at `index` steps of `stride` from `start`, which itself may be anywhere.
#[inline(always)]
unsafe fn load<V: Vector, const N: usize>(
    start: *const V::Real,
    index: usize,
    stride: usize,
) -> [V; N] {
    // SAFETY: the vectors are there, and the read needs no alignment.
    unsafe { start.wrapping_add(index.wrapping_mul(stride)).cast::<[V; N]>().read_unaligned() }
}

/// # Safety
/// The processor has `V`.
#[inline(always)]
unsafe fn add_products<V: Vector, const N: usize>(sums: &mut [V; N], a: [V; N], b: [V; N]) {
    for j in 0..N {
        // SAFETY: the processor has `V`.
        sums[j] = unsafe { sums[j].add_product(a[j], b[j]) };
    }
}

/// A tile of `P` pixels, `N` vectors at a time. There are at least as many channels as one vector has lanes.
///
/// # Safety
/// The pointers hold all that the tile names, and the processor has `V`.
unsafe fn kernel<V: Vector, M: RowMethod, const P: usize, const N: usize, const INSIDE: bool>(
    tile: &PixelTile<'_, V::Real>,
) {
    let wide = N * V::LANES;
    let in_wide_steps = if N > 1 { tile.channels / wide * wide } else { 0 };
    // SAFETY: each call names only channels that the image has. The last vector may overlap the one
    // before it, and then the epilogue is not fused, so nothing is finished twice.
    unsafe {
        V::enable(
            #[inline(always)]
            || {
                for channel in (0..in_wide_steps).step_by(wide) {
                    compute::<V, M, P, N, INSIDE>(tile, channel);
                }
                for channel in (in_wide_steps..tile.channels).step_by(V::LANES) {
                    compute::<V, M, P, 1, INSIDE>(tile, channel.min(tile.channels - V::LANES));
                }
            },
        );
    }
}

/// `N` vectors of a tile's channels, from `channel` on.
///
/// # Safety
/// The tile has those channels, its pointers hold all that it names, and the processor has `V`.
#[inline(always)]
unsafe fn compute<V: Vector, M: RowMethod, const P: usize, const N: usize, const INSIDE: bool>(
    tile: &PixelTile<'_, V::Real>,
    channel: usize,
) {
    let first = tile.first_column.wrapping_mul(tile.pixel_stride).wrapping_add(channel);
    let x = tile.x.wrapping_add(first);
    // SAFETY: the image has each of the rows, and the filters, the targets and `sums` these channels.
    unsafe {
        let mut sums = [[V::splat(V::Real::ZERO); N]; P];
        for row in tile.rows {
            let weights = tile.filters.add(row.weights + channel);
            M::add::<V, P, N, INSIDE>(tile, x.wrapping_add(row.input), weights, &mut sums);
        }
        if let Some(fused) = &tile.fused {
            return fused.finish(sums, &tile.targets, channel);
        }
        for pixel in 0..P {
            let place = tile.sums.add(pixel * tile.channels + channel);
            place.cast::<[V; N]>().write_unaligned(sums[pixel]);
        }
    }
}
