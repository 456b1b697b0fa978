//! Cuts a batch of products into tasks: as large as the caches allow, yet enough to share evenly.

use std::ops::Range;

use super::tile::{ROWS, STREAMS};

/// Fewer multiplications than this are not worth a task.
const MIN_WORK: usize = 1 << 18;
/// Each thread gets enough tasks that the last one leaves no other idle for long.
const TASKS_PER_THREAD: usize = 8;

/// The sizes of a batch of products.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub batch: usize,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

/// The results that one task computes.
pub(crate) struct Block {
    pub product: usize,
    pub rows: Range<usize>,
    /// Whole panels, or else the narrower one that ends the matrix.
    pub columns: Range<usize>,
}

pub(crate) struct Blocking {
    extent: Extent,
    /// The columns of a panel.
    pub width: usize,
    block_rows: usize,
    block_panels: usize,
}

impl Blocking {
    /// Blocks of no more than about `max_block` rows and panels, for `threads` to share.
    pub fn new(threads: usize, extent: Extent, width: usize, max_block: [usize; 2]) -> Self {
        let Extent { batch, rows, depth, columns } = extent;
        // A product with fewer rows than a tile takes as long as a whole tile, because it waits for
        // the right matrix.
        let work =
            [batch, rows.max(ROWS), depth, columns].into_iter().fold(1, usize::saturating_mul);
        let wanted =
            if threads == 1 { 1 } else { (TASKS_PER_THREAD * threads).min(work / MIN_WORK) };
        // The size of the fewest equal parts of `total` that are no larger than `max`.
        let even = |total: usize, max: usize| total.div_ceil(total.div_ceil(max).max(1)).max(1);
        let has_streams = rows == 1 && columns / width >= 2 * STREAMS * threads;
        let min_panels = if has_streams { STREAMS } else { 1 };
        let sized = |[max_rows, max_panels]: [usize; 2]| Self {
            extent,
            width,
            block_rows: even(rows, max_rows).next_multiple_of(ROWS).min(rows),
            block_panels: even(columns / width, max_panels).next_multiple_of(min_panels),
        };
        let mut blocking = sized(max_block);
        while blocking.count() < wanted {
            // The squarest block reads the least for its work.
            let Self { block_rows: rows, block_panels: panels, .. } = blocking;
            blocking = match (rows > 4 * ROWS, panels > min_panels) {
                (true, true) if rows > 2 * panels * width => sized([rows / 2, panels]),
                (_, true) => sized([rows, panels / 2]),
                (true, false) => sized([rows / 2, panels]),
                (false, false) => break,
            };
        }
        blocking
    }

    /// How many blocks are together worth a task. It is more than one for small products.
    pub fn blocks_in_task(&self) -> usize {
        let work = self.extent.depth.saturating_mul(self.block_rows.max(ROWS) * self.max_columns());
        (MIN_WORK / 8 / work.max(1)).max(1)
    }

    pub fn max_rows(&self) -> usize {
        self.block_rows
    }

    pub fn max_columns(&self) -> usize {
        self.block_panels * self.width
    }

    /// The panels of the whole matrix.
    pub fn panels(&self) -> usize {
        self.extent.columns.div_ceil(self.width)
    }

    pub fn columns_of(&self, panels: Range<usize>) -> Range<usize> {
        panels.start * self.width..self.extent.columns.min(panels.end * self.width)
    }

    /// How many blocks there are down one product, and how many across.
    pub fn grid(&self) -> [usize; 2] {
        let whole = self.extent.columns / self.width;
        [
            self.extent.rows.div_ceil(self.block_rows),
            whole.div_ceil(self.block_panels) + self.panels() - whole,
        ]
    }

    pub fn count(&self) -> usize {
        let [down, across] = self.grid();
        self.extent.batch.saturating_mul(down).saturating_mul(across)
    }

    /// The block of a task. Blocks go across first, so that the next one has the same rows and the
    /// panels that follow.
    pub fn block(&self, index: usize) -> Block {
        let Extent { rows, columns, .. } = self.extent;
        // This saves the divisions, which would take as long as a small product.
        if self.block_rows == rows && columns <= self.width {
            return Block { product: index, rows: 0..rows, columns: 0..columns };
        }
        let [down, across] = self.grid();
        let row = index / across % down * self.block_rows;
        let panel = index % across * self.block_panels;
        let whole = self.extent.columns / self.width;
        let panels = if panel < whole {
            panel..whole.min(panel + self.block_panels)
        } else {
            whole..whole + 1
        };
        Block {
            product: index / across / down,
            rows: row..self.extent.rows.min(row + self.block_rows),
            columns: self.columns_of(panels),
        }
    }
}
