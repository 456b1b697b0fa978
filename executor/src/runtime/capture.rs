//! Captures launches as one graph.

use std::sync::Arc;

use stream_executor_sdk as sdk;

use crate::plugin::{RawEvent, RawPlan, RawStream};
use crate::runtime::device::OpenDevice;

/// Streams that do nothing but capture, because HIP refuses the old events of a stream that does.
pub(crate) struct Recorder {
    pub lanes: Vec<RawStream>,
    events: Vec<RawEvent>,
}

impl Recorder {
    pub fn new(device: &OpenDevice, lanes: usize) -> sdk::Result<Self> {
        let lanes = (0..lanes).map(|_| device.raw.create_stream()).collect::<sdk::Result<_>>()?;
        Ok(Self { lanes, events: Vec::new() })
    }

    /// Makes `count` events for [`Self::capture`] to lend. In ROCm 6, a used one can still name the
    /// nodes of an earlier graph.
    pub fn renew_events(&mut self, count: usize) -> sdk::Result<()> {
        self.events.clear();
        for _ in 0..count {
            self.events.push(self.lanes[0].device.create_event(false)?);
        }
        Ok(())
    }

    /// A plan that replays what `enqueue` puts on the first lane, and on those that it forks and
    /// joins. After a failure the recorder is of no more use.
    pub fn capture(
        &self,
        enqueue: impl FnOnce(&[RawStream], &[RawEvent]) -> sdk::Result<()>,
    ) -> sdk::Result<Arc<RawPlan>> {
        self.lanes[0].begin_capture()?;
        let enqueued = enqueue(&self.lanes, &self.events);
        let graph = self.lanes[0].end_capture();
        enqueued.and(graph).map(Arc::new)
    }
}
