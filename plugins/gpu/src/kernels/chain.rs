//! Makes one launch of several small kernels.

use stream_executor_sdk::{DType, Error, Result};

use super::source::THREADS;
use super::{Planner, Source};

/// One block can do the work of this many in less time than a launch takes.
const MAX_BLOCKS_IN_ORDER: usize = 2;
/// With more blocks than this for each compute unit, a kernel's launch is a small part of its time.
const MAX_BLOCKS_OF_UNIT: usize = 2;
/// NVIDIA lets a kernel declare 48 KiB. The rest is left for small arrays, which are not counted.
const MAX_SHARED_BYTES: usize = 32 << 10;

impl Planner<'_> {
    /// Launches `kernels` as one. Each block does its share of each in turn. If they have to run
    /// `in_order`, there is only one block, which waits for all its threads between two of them.
    pub fn chain(&mut self, kernels: Vec<Source>, in_order: bool) -> Result<()> {
        let max_blocks = if in_order {
            MAX_BLOCKS_IN_ORDER
        } else {
            MAX_BLOCKS_OF_UNIT * self.gpu().compute_units
        };
        let mut chain = Source::new("chain", "KERNEL { STEPS }", DType::F32);
        let mut steps = Vec::new();
        for (place, kernel) in kernels.into_iter().enumerate() {
            if kernel.blocks > max_blocks || kernel.threads != THREADS {
                return Err(Error::Unsupported("a kernel is too large for a chain".to_owned()));
            }
            if !in_order {
                chain.blocks = chain.blocks.max(kernel.blocks);
            }
            steps.push(format!("step{place}.run();"));
            chain.include(&format!("step{place}"), kernel);
        }
        if chain.declared_shared_bytes > MAX_SHARED_BYTES {
            return Err(Error::Unsupported("a chain would take too much shared memory".to_owned()));
        }
        chain.define("STEPS", steps.join(if in_order { " __syncthreads(); " } else { " " }));
        self.launch(chain)
    }
}
