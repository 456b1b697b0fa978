//! Turns a descriptor into a plan: lists a library's algorithms, stages views, warms up and tunes.

pub(crate) mod autotune;
pub(crate) mod library;
pub(crate) mod lowered;
pub(crate) mod plan;
pub(crate) mod warm_up;
