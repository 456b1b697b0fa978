//! Cuts a batch of products into tasks: as large as the caches allow, yet enough to share evenly.

use std::ops::Range;

use super::tile::{ROWS, STREAMS};

/// Fewer multiplications than this are not worth a task.
const LEAST_WORK: usize = 1 << 18;
/// Enough that the last one leaves no thread idle for long.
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
    /// The rows and the panels of a block.
    size: [usize; 2],
}

impl Blocking {
    /// Blocks of no more than about `most` rows and panels, for `threads` to share.
    pub fn new(threads: usize, extent: Extent, width: usize, most: [usize; 2]) -> Self {
        let Extent { batch, rows, depth, columns } = extent;
        // Fewer rows than a tile's take as long, waiting for the right matrix.
        let work =
            [batch, rows.max(ROWS), depth, columns].into_iter().fold(1, usize::saturating_mul);
        let wanted =
            if threads == 1 { 1 } else { (TASKS_PER_THREAD * threads).min(work / LEAST_WORK) };
        let even = |total: usize, most: usize| total.div_ceil(total.div_ceil(most).max(1)).max(1);
        let has_streams = rows == 1 && columns / width >= 2 * STREAMS * threads;
        let least_panels = if has_streams { STREAMS } else { 1 };
        let sized = |[most_rows, most_panels]: [usize; 2]| Self {
            extent,
            width,
            size: [
                even(rows, most_rows).next_multiple_of(ROWS).min(rows),
                even(columns / width, most_panels).next_multiple_of(least_panels),
            ],
        };
        let mut blocking = sized(most);
        while blocking.count() < wanted {
            // The squarest block reads the least for its work.
            let [rows, panels] = blocking.size;
            blocking = match (rows > 4 * ROWS, panels > least_panels) {
                (true, true) if rows > 2 * panels * width => sized([rows / 2, panels]),
                (_, true) => sized([rows, panels / 2]),
                (true, false) => sized([rows / 2, panels]),
                (false, false) => break,
            };
        }
        blocking
    }

    pub fn most_rows(&self) -> usize {
        self.size[0]
    }

    pub fn most_columns(&self) -> usize {
        self.size[1] * self.width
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
            self.extent.rows.div_ceil(self.size[0]),
            whole.div_ceil(self.size[1]) + self.panels() - whole,
        ]
    }

    pub fn count(&self) -> usize {
        let [down, across] = self.grid();
        self.extent.batch.saturating_mul(down).saturating_mul(across)
    }

    /// Blocks go across first, so that the next has the same rows and the panels that follow.
    pub fn block(&self, index: usize) -> Block {
        let ([down, across], [rows, panels]) = (self.grid(), self.size);
        let (row, panel) = (index / across % down * rows, index % across * panels);
        let whole = self.extent.columns / self.width;
        Block {
            product: index / across / down,
            rows: row..self.extent.rows.min(row + rows),
            columns: self.columns_of(if panel < whole {
                panel..whole.min(panel + panels)
            } else {
                whole..whole + 1
            }),
        }
    }
}
