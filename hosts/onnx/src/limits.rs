//! The limits on a model. One that is past any of them is refused quickly.

/// The fields that a file may have, apart from the data of its tensors.
pub const MAX_FIELDS: usize = 4 << 20;
/// The nodes of a model, with each call of a function written out. It also limits the nodes that
/// one import visits, in which the body of a loop counts once for each iteration.
pub const MAX_NODES: usize = 250_000;
/// How deep branches, loops and calls of functions may nest.
pub const MAX_NESTING: usize = 16;
/// The length of an axis.
pub const MAX_AXIS: usize = 1 << 40;
/// A stride, a dilation, a padding, a window or a number of heads or groups.
pub const MAX_GEOMETRY: usize = 1 << 20;
/// The elements of an input whose value decides a shape or a branch.
pub const MAX_STATIC_INPUT: usize = 64;
/// The elements that one node may touch when it is computed on the host, to find a shape.
pub const MAX_FOLDED_IN_NODE: usize = 1 << 20;
/// The elements that all such nodes of one import may touch.
pub const MAX_FOLDED: usize = 1 << 24;
/// The bytes of the constants that one import makes itself, counted once for each node that reads one.
pub const MAX_DERIVED_BYTES: usize = 1 << 29;
/// The inputs and outputs of one node.
pub const MAX_NODE_VALUES: usize = 1 << 16;
