//! Transcendental functions of whole slices, without branches or calls, so that they run in vectors.

pub(crate) mod double;
mod lanes;
pub(crate) mod single;

#[cfg(test)]
mod tests;
