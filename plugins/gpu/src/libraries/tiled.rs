//! The algorithms of the tiled portable kernels, which are rivals to a vendor's calls.

use stream_executor_sdk::ops::Op;
use stream_executor_sdk::{Algorithm, Error, Result};

use crate::Gpu;
use crate::kernels::Planner;

/// Part of a library's version. It changes with the list of algorithms, so that a choice that was
/// made without some of them is made again.
pub(super) const REVISION: &str = "algorithms 2";

/// Those that can compute `op` on `gpu`, the most promising first.
pub(super) fn algorithms(_gpu: &Gpu, _op: &Op) -> Vec<Algorithm> {
    Vec::new()
}

pub(super) fn is_named_by(algorithm: &str) -> bool {
    ["portable-mma", "portable-mfma", "portable-wmma", "portable-fma"]
        .iter()
        .any(|name| algorithm.starts_with(name))
}

pub(super) fn plan(_planner: &mut Planner<'_>, _op: &Op, algorithm: &str) -> Result<()> {
    Err(Error::Unsupported(format!("there is no {algorithm}")))
}
