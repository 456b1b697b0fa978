//! The made-up values that a segment is checked on.

use std::collections::HashSet;
use std::ops::Range;

use stream_executor_sdk as sdk;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{ROUNDS, ranges};
use crate::executable::bound::BoundThunk;
use crate::executable::bound::BoundView;
use crate::plugin::RawStream;
use crate::{Access, DType};

/// The elements after which a pattern repeats. It is prime, so no two rows of a usual tensor are
/// alike.
const PERIOD: usize = 8191;

/// Ranges of memory that repeat one pattern in each round.
struct Fill {
    ranges: Vec<Range<usize>>,
    patterns: [Vec<u8>; ROUNDS],
}

/// What a segment's memory holds before a run. Later fills overwrite earlier ones.
pub(super) struct Inputs(Vec<Fill>);

impl Inputs {
    /// Results and scratch memory are filled too, so that no run profits from the one before it.
    pub fn of(thunks: &[BoundThunk<'_>]) -> Self {
        let touched = [ranges::in_arena(thunks), ranges::in_state(thunks)].concat();
        let mut fills = vec![Fill::new(touched, size_of::<u64>(), float_bits)];

        let mut written = HashSet::new();
        let mut integers = HashSet::new();
        for thunk in thunks {
            for view in &thunk.effects.views {
                let is_input =
                    view.operand.access != Access::Write && !written.contains(&view.buffer);
                if is_input && view.operand.dtype.is_integer() {
                    integers.insert((view.operand.dtype, view.range()));
                }
            }
            let outputs = thunk.effects.views.iter().filter(|view| view.operand.is_written());
            written.extend(outputs.map(|view| view.buffer));
        }
        for &dtype in DType::ALL {
            let of_type = integers.iter().filter(|(own, _)| *own == dtype);
            let ranges = of_type.map(|(_, range)| range.clone()).collect();
            fills.push(Fill::new(ranges, dtype.size(), small_integer));
        }
        Self(fills)
    }

    /// # Safety
    /// The thunks' memory is on the stream's device and claimed, and `self` outlives the work.
    pub unsafe fn enqueue(&self, stream: &RawStream, round: usize) -> sdk::Result<()> {
        for fill in &self.0 {
            for range in &fill.ranges {
                // SAFETY: the range lies in one allocation, which the caller has claimed, and the
                // pattern lives as long as `self`.
                unsafe { stream.repeat(range.start, range.len(), &fill.patterns[round]) }?;
            }
        }
        Ok(())
    }
}

impl Fill {
    /// `element` gives the bits at a position in a round, of which `size` bytes are taken.
    fn new(ranges: Vec<Range<usize>>, size: usize, element: fn(usize, usize) -> u64) -> Self {
        let longest = ranges.iter().map(Range::len).max().unwrap_or(0);
        let count = longest.div_ceil(size).min(PERIOD);
        let pattern = |round| {
            let bytes = |position| element(position, round).to_le_bytes().into_iter().take(size);
            (0..count).flat_map(bytes).collect()
        };
        Self { ranges, patterns: std::array::from_fn(pattern) }
    }
}

/// Random bits that are finite and below 2 in every float type. The first round, which may be the
/// only one, has no negative values: a root or a logarithm turns those into NaN, which hides any
/// difference.
fn float_bits(position: usize, round: usize) -> u64 {
    const SIGNS: u64 = 0x8000_8000_8000_8000;
    const EXPONENTS: u64 = 0x3e00_3e00_3e00_3e00;
    const FREE_BITS: u64 = 0x01ff_01ff_01ff_01ff;
    let random = xxh3_64_with_seed(&position.to_le_bytes(), round as u64);
    let signs = if round == 0 { 0 } else { SIGNS };
    EXPONENTS | (random & (FREE_BITS | signs))
}

/// Distinct values, which start low enough to be valid indices into a small table.
fn small_integer(position: usize, round: usize) -> u64 {
    (position + ROUNDS - round) as u64
}

/// Whether the made-up values of an integer input with one axis all differ from each other.
pub(super) fn are_distinct(view: &BoundView<'_>) -> bool {
    let is_repeated = view.operand.axes().any(|(size, stride)| size > 1 && stride == 0);
    let elements = view.range().len() / view.operand.dtype.size();
    let period = if view.operand.dtype.size() == 1 { 1 << u8::BITS } else { PERIOD };
    !is_repeated && elements <= period
}
