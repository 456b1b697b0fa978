//! Turns a descriptor into a plan: lists a library's algorithms, stages views, warms up and tunes.

mod autotune;
pub(crate) mod bump;
mod candidates;
pub(crate) mod descriptor;
pub(crate) mod host_op;
pub(crate) mod library;
pub(crate) mod lowered;
pub(crate) mod plan;
pub(crate) mod planner;
mod source_kernel;
pub(crate) mod warm_up;

pub use source_kernel::KernelSource;
