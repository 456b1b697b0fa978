//! Transcendental functions of whole slices, written so that ordinary arguments run in vectors.

pub(crate) mod double;
mod lanes;
mod log;
pub(crate) mod single;

#[cfg(test)]
mod tests;
