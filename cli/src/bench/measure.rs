//! Runs one case: its time, its algorithms, and whether its answer is right.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use stream_executor::program::ThunkInfo;
use stream_executor::{Device, Result};
use stream_executor_models::Harness;

use super::answer::Reference;
use super::cases::Case;
use super::workload::OUTPUT;

/// A round enqueues executions for about this long, so that waiting for them costs little.
const ROUND_TIME: Duration = Duration::from_millis(30);
const MAX_EXECUTIONS_IN_ROUND: u32 = 200;
const MAX_ROUNDS: usize = 7;
/// After this long, a case starts no more rounds.
const MAX_TIME: Duration = Duration::from_secs(1);

/// The ops that take most of a model's time, and have a choice of algorithm.
const MAIN_OPS: [&str; 3] = ["gemm", "conv", "attention"];

pub struct Measurement {
    /// The most used first.
    pub algorithms: Vec<AlgorithmUse>,
    pub initialize: Duration,
    /// Of one execution.
    pub time: Duration,
    /// How the answer is wrong, if it is.
    pub difference: Option<String>,
}

pub struct AlgorithmUse {
    pub op: String,
    pub algorithm: String,
    pub thunks: usize,
}

pub fn measure(case: &Case, device: &Device, reference: &Reference) -> Result<Measurement> {
    let answer = reference.answer(case)?;
    let program = case.workload.program(case.dtype, case.workload.items())?;
    let start = Instant::now();
    let mut harness = Harness::new(&program, device, &answer.data)?;
    let initialize = start.elapsed();

    let check = |harness: &Harness| -> Result<_> {
        Ok(answer.difference(&harness.outputs()?.get(OUTPUT)?.to_vec()?))
    };
    let first = time_round(&mut harness, 1)?;
    let at_first = check(&harness)?;
    let time = median_time(&mut harness, first)?;
    let at_last = check(&harness)?.map(|difference| format!("when run again, {difference}"));
    let algorithms = algorithms(harness.executable().thunks());
    Ok(Measurement { algorithms, initialize, time, difference: at_first.or(at_last) })
}

/// `first` is the time of the first execution. Each round is sized by the one before it.
fn median_time(harness: &mut Harness, first: Duration) -> Result<Duration> {
    let start = Instant::now();
    let mut times = Vec::new();
    let mut latest = first;
    while times.is_empty() || (times.len() < MAX_ROUNDS && start.elapsed() < MAX_TIME) {
        let executions = ROUND_TIME.div_duration_f64(latest) as u32;
        latest = time_round(harness, executions.clamp(1, MAX_EXECUTIONS_IN_ROUND))?;
        times.push(latest);
    }
    times.sort_unstable();
    Ok(times[(times.len() - 1) / 2])
}

/// The mean time of executions that are enqueued back to back.
fn time_round(harness: &mut Harness, executions: u32) -> Result<Duration> {
    harness.with_buffers(|executable, stream, inputs, outputs| {
        let start = Instant::now();
        for _ in 0..executions {
            executable.execute(stream, inputs, outputs)?;
        }
        stream.synchronize()?;
        Ok(start.elapsed() / executions)
    })
}

fn algorithms(thunks: &[ThunkInfo]) -> Vec<AlgorithmUse> {
    let mut uses = Vec::<AlgorithmUse>::new();
    for ThunkInfo { op, algorithm, .. } in thunks.iter().filter(|it| MAIN_OPS.contains(&&*it.op)) {
        match uses.iter_mut().find(|known| known.op == *op && known.algorithm == *algorithm) {
            Some(known) => known.thunks += 1,
            None => {
                uses.push(AlgorithmUse { op: op.clone(), algorithm: algorithm.clone(), thunks: 1 });
            }
        }
    }
    uses.sort_by_key(|known| Reverse(known.thunks));
    uses
}
