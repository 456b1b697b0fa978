//! Optimizes a program, and lays its memory out.

pub(crate) mod arena;
pub(crate) mod fuse;
