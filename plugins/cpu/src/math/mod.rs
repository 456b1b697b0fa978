//! Transcendental functions of whole slices, written so that ordinary arguments run in vectors.

pub(crate) mod double;
mod lanes;
pub(crate) mod single;

#[cfg(test)]
mod tests;
