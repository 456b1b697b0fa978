//! The `map` that a product applies to its results, while they are still in a cache.

use stream_executor_sdk::{NativeStream, Plan, Result};

use crate::memory::Address;

/// What is done to the results of one launch. They are dense.
#[derive(Clone, Copy)]
pub(crate) struct MapEpilogue<'a> {
    /// The least and the greatest value, if all that the map does is to keep results between them.
    pub bounds: Option<[f64; 2]>,
    /// Applies the map to a run of results: from an address on, of a length, and as a worker.
    pub apply: &'a (dyn Fn(Address, usize, usize) + Sync),
}

/// The plan of a product.
pub(crate) trait ProductPlan: Plan {
    /// Like [`Plan::execute`]. Gives true if it has applied `map` to every result, and false if to none.
    ///
    /// # Safety
    /// As for [`Plan::execute`].
    unsafe fn execute_with(
        &self,
        stream: NativeStream,
        arguments: &[*mut u8],
        _map: Option<MapEpilogue<'_>>,
    ) -> Result<bool> {
        // SAFETY: `arguments` are those of a launch of this plan.
        unsafe { self.execute(stream, arguments) }.map(|()| false)
    }
}
