//! Times work on the device's clock.

use std::time::Duration;

use stream_executor_sdk as sdk;

use super::device::OpenDevice;
use super::order::Claim;
use crate::Result;
use crate::plugin::{RawEvent, RawStream};

/// The events before and after one piece of work.
struct Span {
    start: RawEvent,
    end: RawEvent,
}

/// The shortest time that the device takes for each of `count` pieces of work, in several rounds. They
/// take turns, so a clock that drifts favours none. `prepare` is enqueued ahead of each, untimed.
pub(crate) fn benchmark(
    device: &OpenDevice,
    claims: &mut [Claim],
    count: usize,
    rounds: usize,
    prepare: impl Fn(&RawStream) -> sdk::Result<()>,
    work: impl Fn(&RawStream, usize) -> sdk::Result<()>,
) -> Result<Vec<Duration>> {
    let event = || device.raw.create_event(true).map_err(|error| device.error(error));
    let mut spans = Vec::with_capacity(count);
    for _ in 0..count {
        spans.push(Span { start: event()?, end: event()? });
    }
    let mut shortest = vec![Duration::MAX; count];
    for _ in 0..rounds {
        device.run_now(claims, |stream| {
            for (index, span) in spans.iter().enumerate() {
                prepare(stream)?;
                stream.record(&span.start)?;
                work(stream, index)?;
                stream.record(&span.end)?;
            }
            Ok(())
        })?;
        for (shortest, span) in shortest.iter_mut().zip(&spans) {
            let time = span.end.elapsed_since(&span.start).map_err(|error| device.error(error))?;
            *shortest = time.min(*shortest);
        }
    }
    Ok(shortest)
}

/// The index of the fastest. An earlier one keeps its place against a gain that may be noise.
pub(crate) fn fastest(times: &[Duration]) -> usize {
    let shortest = times.iter().min().copied().unwrap_or_default().as_secs_f64();
    times.iter().position(|time| time.as_secs_f64() <= 1.01 * shortest).unwrap_or(0)
}
