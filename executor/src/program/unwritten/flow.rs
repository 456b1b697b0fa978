//! Maps an element that a thunk reads to the elements of its result that it spoils.

use std::cmp::Reverse;
use std::ops::Range;

use stream_executor_sdk::ops::Window;

use super::budget::Budget;
use super::region::Region;
use crate::{Layout, Operand};

/// How the elements of one read operand spoil those of one written operand.
pub(super) struct Flow {
    /// The index of the read operand.
    pub input: usize,
    /// Its real parts, broadcast as the op sees them.
    pub from: Layout,
    /// The index of the written operand.
    pub output: usize,
    /// Its real parts.
    pub to: Layout,
    /// One for each axis of `to`.
    rules: Vec<Rule>,
}

/// Which positions along one axis of the result a read element spoils.
#[derive(Clone, Copy)]
pub(super) enum Rule {
    /// The element's own position along this axis of the read operand.
    Same(usize),
    All,
    At(usize),
    /// The last window that starts at or before the element along `axis`, if it has a tap there.
    Window {
        axis: usize,
        window: Window,
    },
    /// Each group of `inputs` positions along `axis` spoils one group of `outputs` positions.
    Group {
        axis: usize,
        inputs: usize,
        outputs: usize,
    },
}

/// A position along each axis of a view. `None` is every position of an axis that repeats.
type Index = Vec<Option<usize>>;

impl Flow {
    pub fn new(from: &Operand, to: &Operand, rules: Vec<Rule>) -> Self {
        Self {
            input: from.index,
            from: real_parts(from),
            output: to.index,
            to: real_parts(to),
            rules,
        }
    }

    /// Each element spoils the one at its own position.
    pub fn elementwise(from: &Operand, to: &Operand) -> Self {
        Self::new(from, to, same_axes(to.rank()))
    }

    /// Each element spoils its row, along the last axis.
    pub fn along_rows(from: &Operand, to: &Operand) -> Self {
        let mut rules = same_axes(to.rank() - 1);
        rules.push(Rule::All);
        Self::new(from, to, rules)
    }

    /// A position along the first axis of `from` spoils that position of every row, as in a bias.
    pub fn to_every_row(from: &Operand, to: &Operand) -> Self {
        let mut rules = vec![Rule::All; to.rank() - 1];
        rules.push(Rule::Same(0));
        Self::new(from, to, rules)
    }

    /// The regions of the result that the element at `address` spoils, or `None` if the budget ran
    /// out. There are several if the read view names that element more than once.
    pub fn spoiled_by(&self, address: usize, budget: &mut Budget) -> Option<Vec<Region>> {
        let indices = indices_of(&self.from, address, budget)?;
        Some(indices.iter().filter_map(|index| self.spoiled_from(index)).collect())
    }

    fn spoiled_from(&self, index: &Index) -> Option<Region> {
        let mut view = self.to.clone();
        for (axis, rule) in self.rules.iter().enumerate() {
            let positions = rule.positions(index, view.shape[axis])?;
            view.offset += positions.start * view.strides[axis];
            view.shape[axis] = positions.len();
        }
        Region::of(&view)
    }
}

impl Rule {
    /// The spoiled positions along an axis of the result that has `size`, which is not 0.
    fn positions(self, index: &Index, size: usize) -> Option<Range<usize>> {
        let only = |position: usize| position..position + 1;
        match self {
            Self::Same(axis) => Some(index[axis].map_or(0..size, only)),
            Self::All => Some(0..size),
            Self::At(position) => Some(only(position)),
            Self::Window { axis, window } => {
                let padded = index[axis].unwrap_or(0) + window.before;
                let last = (padded / window.stride).min(size - 1);
                let within = padded - last * window.stride;
                let is_tap = within < window.reach() && within.is_multiple_of(window.dilation);
                is_tap.then_some(only(last))
            }
            Self::Group { axis, inputs, outputs } => {
                let group = index[axis].unwrap_or(0) / inputs;
                Some(group * outputs..(group + 1) * outputs)
            }
        }
    }
}

fn real_parts(view: &Layout) -> Layout {
    let mut parts = view.as_real();
    parts.shape.truncate(view.rank());
    parts.strides.truncate(view.rank());
    parts
}

/// Rules that keep the positions along the first `count` axes.
pub(super) fn same_axes(count: usize) -> Vec<Rule> {
    (0..count).map(Rule::Same).collect()
}

/// Every index at which `view`, which is not empty, names `address`. `None` if the budget ran out.
fn indices_of(view: &Layout, address: usize, budget: &mut Budget) -> Option<Vec<Index>> {
    /// An index whose axes of larger stride have been chosen.
    struct Partial {
        index: Index,
        /// What the other axes have to add up to.
        distance: usize,
    }

    if !(view.offset..view.offset + view.span()).contains(&address) {
        return Some(Vec::new());
    }
    let mut axes: Vec<_> = (0..view.rank()).filter(|&axis| view.strides[axis] > 0).collect();
    axes.sort_by_key(|&axis| Reverse(view.strides[axis]));

    let mut partials =
        vec![Partial { index: vec![None; view.rank()], distance: address - view.offset }];
    // The farthest that the axes still to be chosen can reach.
    let mut reach = view.span() - 1;
    for axis in axes {
        let stride = view.strides[axis];
        let last = view.shape[axis] - 1;
        reach -= last * stride;
        let mut extended = Vec::new();
        for partial in partials {
            let lowest = partial.distance.saturating_sub(reach).div_ceil(stride);
            let highest = last.min(partial.distance / stride);
            for position in lowest..=highest {
                // Only a view that overlaps itself has more than one choice.
                if !extended.is_empty() {
                    budget.spend()?;
                }
                let mut index = partial.index.clone();
                index[axis] = Some(position);
                extended.push(Partial { index, distance: partial.distance - position * stride });
            }
        }
        partials = extended;
    }
    Some(partials.into_iter().map(|partial| partial.index).collect())
}
