//! Captures launches as one graph, and times work on the device.

use std::sync::Arc;
use std::time::Duration;

use stream_executor_sdk as sdk;

use crate::Result;
use crate::device::OpenDevice;
use crate::order::Claim;
use crate::plugin::{RawEvent, RawPlan, RawStream};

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

/// The least time that the device takes for each of `count` pieces of work, in several rounds. They
/// take turns, so a clock that drifts favours none. `prepare` is enqueued ahead of each, untimed.
pub(crate) fn race(
    device: &OpenDevice,
    claims: &mut [Claim],
    count: usize,
    rounds: usize,
    prepare: impl Fn(&RawStream) -> sdk::Result<()>,
    work: impl Fn(&RawStream, usize) -> sdk::Result<()>,
) -> Result<Vec<Duration>> {
    let event = || device.raw.create_event(true).map_err(|error| device.error(error));
    let spans = (0..count).map(|_| Ok((event()?, event()?))).collect::<Result<Vec<_>>>()?;
    let mut least = vec![Duration::MAX; count];
    for _ in 0..rounds {
        device.run_now(claims, |stream| {
            spans.iter().enumerate().try_for_each(|(index, (start, end))| {
                prepare(stream)?;
                stream.record(start)?;
                work(stream, index)?;
                stream.record(end)
            })
        })?;
        for (least, (start, end)) in least.iter_mut().zip(&spans) {
            *least = end.elapsed_since(start).map_err(|error| device.error(error))?.min(*least);
        }
    }
    Ok(least)
}

/// The index of the fastest. An earlier one keeps its place against a gain that may be noise.
pub(crate) fn winner(times: &[Duration]) -> usize {
    let least = times.iter().min().copied().unwrap_or_default().as_secs_f64();
    times.iter().position(|time| time.as_secs_f64() <= 1.01 * least).unwrap_or(0)
}
