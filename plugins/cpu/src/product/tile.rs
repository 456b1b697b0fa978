//! The innermost loops of every product: a few rows times a few vectors, summed in registers.

use std::ops::Range;

use super::epilogue::{RegisterEpilogue, Targets};
use super::vector::{Stored, Vector, prefetch_run};
use crate::number::Number;

/// The most rows of a tile. Six rows of the widest tile use nearly every register.
pub(crate) const ROWS: usize = 6;
/// The most columns of a tile, with any instruction set.
pub(crate) const MAX_WIDTH: usize = 64;
/// The panels that a tile of one row goes through at once.
pub(crate) const STREAMS: usize = 4;
/// The steps of `k` in one turn of the innermost loop.
const UNROLL: usize = 4;

/// Cuts `rows` into equal tiles, since one of a single row would take nearly as long as a full one.
#[inline(always)]
pub(crate) fn tiles(rows: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    tiles_of_height(rows, ROWS)
}

/// Cuts `rows` into equal tiles of at most `height` rows.
#[inline(always)]
pub(crate) fn tiles_of_height(
    rows: usize,
    height: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> {
    let count = rows.div_ceil(height);
    let short = rows / count.max(1);
    let longer = rows % count.max(1);
    let start = move |index: usize| index * short + index.min(longer);
    (0..count).map(move |index| start(index)..start(index + 1))
}

/// Equally wide panels of the right matrix, side by side.
#[derive(Clone, Copy)]
pub(crate) struct Panels<T> {
    /// For a kernel that reads a 16-bit type, the elements are of that type.
    pub start: *const T,
    pub count: usize,
    /// The columns of each panel. A row has room for as many, rounded up to whole vectors.
    pub columns: usize,
    pub row_stride: usize,
    pub panel_stride: usize,
}

/// What a tile fetches while it computes. It may name any address.
#[derive(Clone, Copy, Default)]
pub(crate) struct Prefetch {
    /// The bytes from the start of each panel to the first fetch.
    distance: usize,
    /// The bytes by which the fetch moves on with each `k`.
    pace: usize,
}

impl Prefetch {
    /// The share of each of `count` tiles in fetching `depth` rows of `row_bytes`, which lie
    /// `distance` bytes on. An even pace keeps memory busy, and the tiles from waiting for it.
    #[inline(always)]
    pub fn shares(
        distance: Option<usize>,
        [depth, row_bytes]: [usize; 2],
        count: usize,
    ) -> impl Iterator<Item = Self> {
        let pace = row_bytes.div_ceil(count.max(1));
        let share = depth * row_bytes / count.max(1);
        (0..count).map(move |index| match distance {
            Some(distance) => Self { distance: distance + index * share, pace },
            None => Self::default(),
        })
    }
}

/// `sums[i][j] (+)= Σ a[i][k] · b[k][j]`. The rows of `a` are read where they lie.
pub(crate) struct Tile<'a, T> {
    pub a: &'a [*const T],
    /// The offsets from each row's pointer that `k` runs through.
    pub runs: &'a [Range<usize>],
    pub b: Panels<T>,
    pub sums: *mut T,
    pub sums_stride: usize,
    pub accumulate: bool,
    pub prefetch: Prefetch,
    /// If set, each row is finished into its targets, and `sums` is not written.
    pub finish: Option<(&'a RegisterEpilogue<T>, &'a [Targets])>,
}

/// A tile of `M` rows, over panels of `N` vectors whose elements are `B`.
///
/// # Safety
/// The pointers hold all that the tile names, and the processor has `V`.
pub(super) unsafe fn kernel<V: Vector, B: Stored<V::Real>, const M: usize, const N: usize>(
    tile: &Tile<'_, V::Real>,
) {
    // A kernel wider than `PER_TILE` is never called, so it needs no code.
    if const { N <= V::PER_TILE } {
        // SAFETY: the processor has `V`, and the tile's pointers hold each of its panels.
        unsafe {
            V::enable(
                #[inline(always)]
                || {
                    // A tile of one row is limited by memory, which is faster when several panels
                    // are read at once.
                    let together = if M == 1 { tile.b.count / STREAMS * STREAMS } else { 0 };
                    for panel in (0..together).step_by(STREAMS) {
                        multiply::<V, B, 1, N, STREAMS>(tile, panel);
                    }
                    for panel in together..tile.b.count {
                        multiply::<V, B, M, N, 1>(tile, panel);
                    }
                },
            );
        }
    }
}

/// `M` rows times `P` panels of `N` vectors, from panel `first` on.
///
/// # Safety
/// The pointers hold all that the tile names, and the processor has `V`.
#[inline(always)]
#[allow(
    clippy::needless_range_loop,
    reason = "constant indices are what keeps the sums in registers"
)]
unsafe fn multiply<
    V: Vector,
    B: Stored<V::Real>,
    const M: usize,
    const N: usize,
    const P: usize,
>(
    tile: &Tile<'_, V::Real>,
    first: usize,
) {
    let Panels { start, row_stride, panel_stride, .. } = tile.b;
    let column = |panel: usize| (first + panel) * N * V::LANES;
    let slot = |panel, i: usize| {
        tile.sums.wrapping_add(i * tile.sums_stride + column(panel)).cast::<[V; N]>()
    };
    // SAFETY: the processor has `V`, and the tile's pointers hold its `M` rows and these `P`
    // panels. A prefetch may name any address.
    unsafe {
        let mut sums = [[[V::splat(V::Real::ZERO); N]; M]; P];
        if let Some((fused, targets)) = tile.finish {
            for &targets in &targets[..M] {
                fused.prefetch(targets, column(0), P * N * V::LANES);
            }
        }

        let a: [_; M] = std::array::from_fn(|i| tile.a[i]);
        let mut b = start.cast::<B>().wrapping_add(first * panel_stride);
        let mut ahead = b.wrapping_byte_add(tile.prefetch.distance);
        macro_rules! step {
            ($k:expr) => {
                for panel in 0..P {
                    let mut columns = [V::splat(V::Real::ZERO); N];
                    for j in 0..N {
                        columns[j] = B::load(b.add(panel * panel_stride + j * V::LANES));
                    }
                    for i in 0..M {
                        let value = V::splat(a[i].add($k).read());
                        for j in 0..N {
                            sums[panel][i][j] = sums[panel][i][j].add_product(value, columns[j]);
                        }
                    }
                }
                b = b.wrapping_add(row_stride);
            };
        }
        for run in tile.runs {
            let mut k = run.start;
            // The portable vectors are only arrays of 16 bytes, which the compiler would not keep
            // in registers in an unrolled loop.
            while size_of::<V>() > 16 && k + UNROLL <= run.end {
                // This prefetches enough that two tiles fetch all of the next panel between them.
                if P == 1 {
                    prefetch_run(ahead, UNROLL / 2 * N * V::LANES);
                    ahead = ahead.wrapping_byte_add(UNROLL * tile.prefetch.pace);
                }
                step!(k);
                step!(k + 1);
                step!(k + 2);
                step!(k + 3);
                k += UNROLL;
            }
            for k in k..run.end {
                step!(k);
            }
        }

        // Going on from the earlier sums would make one long sum of them, whose error grows faster.
        if tile.accumulate {
            for panel in 0..P {
                for i in 0..M {
                    let earlier = slot(panel, i).read_unaligned();
                    for j in 0..N {
                        sums[panel][i][j] = sums[panel][i][j].plus(earlier[j]);
                    }
                }
            }
        }
        for panel in 0..P {
            if let Some((fused, targets)) = tile.finish {
                fused.finish(sums[panel], &targets[..M], column(panel));
            } else {
                for i in 0..M {
                    slot(panel, i).write_unaligned(sums[panel][i]);
                }
            }
        }
    }
}
