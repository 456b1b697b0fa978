//! A stream, with the plans that make strided arrays dense on it.

use std::collections::HashMap;

use parking_lot::Mutex;
use stream_executor::{Buffer, Descriptor, Layout, Plan, Result, Stream};
use stream_executor_sdk::ops::Map;

/// The most layouts that a queue keeps a plan for. It then starts again.
const MAX_PLANS: usize = 64;

pub struct Queue {
    pub stream: Stream,
    /// A plan takes far longer to build than to launch, and a caller's layouts repeat.
    plans: Mutex<HashMap<Layout, Plan>>,
}

impl Queue {
    pub fn new(stream: Stream) -> Self {
        Self { stream, plans: Mutex::default() }
    }

    /// Enqueues a copy of the view `layout` of `source` into a dense buffer.
    pub fn gather(&self, source: &Buffer, layout: &Layout) -> Result<Buffer> {
        let input = format!("{}x", Map::INPUT_PREFIX);
        let mut plans = self.plans.lock();
        if !plans.contains_key(layout) {
            let descriptor = Descriptor::new("map")
                .read(&input, layout.clone())
                .write("out", Layout::dense(layout.dtype, &*layout.shape))
                .set("expr", "x")
                .aligned_to(layout.dtype.size());
            let plan = self.stream.device().kernels()?.plan(&descriptor)?;
            if plans.len() == MAX_PLANS {
                plans.clear();
            }
            plans.insert(layout.clone(), plan);
        }
        let mut dense = self.stream.allocate(layout.dtype, layout.len())?;
        self.stream.launch(&plans[layout], &[(&input, source)], &mut [("out", &mut dense)])?;
        Ok(dense)
    }
}
