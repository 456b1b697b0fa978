//! Times work on the device's clock.

use std::time::Duration;

use stream_executor_sdk as sdk;

use super::device::OpenDevice;
use super::order::Claim;
use crate::Result;
use crate::plugin::RawStream;

/// The least time that the device takes for each of `count` pieces of work, in several rounds. They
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
pub(crate) fn fastest(times: &[Duration]) -> usize {
    let least = times.iter().min().copied().unwrap_or_default().as_secs_f64();
    times.iter().position(|time| time.as_secs_f64() <= 1.01 * least).unwrap_or(0)
}
