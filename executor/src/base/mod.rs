//! What every layer uses: errors, options, element types, tensors on the host, and threads.

pub(crate) mod element;
pub(crate) mod error;
pub(crate) mod formats;
pub(crate) mod headroom;
pub(crate) mod options;
pub(crate) mod parallel;
pub(crate) mod pass;
pub(crate) mod ranges;
pub(crate) mod replace;
pub(crate) mod tensors;
