//! Runs one case: its time, its algorithms, and whether its answer is right.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use stream_executor::program::ThunkInfo;
use stream_executor::{Device, Program, Result};
use stream_executor_models::Harness;

use super::answer::{Answers, Reference};
use super::cases::Case;
use super::execute::execute_once;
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
    /// The algorithms of the main ops, with the most used first.
    pub algorithms: Vec<AlgorithmUse>,
    pub initialize: Duration,
    /// The median time of one execution.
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
    let answers = reference.answers(case)?;
    let program = case.workload.program(case.dtype, case.workload.items())?;
    measure_program(&program, device, answers)
}

fn measure_program(program: &Program, device: &Device, answers: Answers) -> Result<Measurement> {
    let mut data = answers.constants;
    for name in answers.first.inputs.names() {
        data.insert(name, answers.first.inputs.get(name)?.clone());
    }
    let start = Instant::now();
    let mut harness = Harness::new(program, device, &data)?;
    let initialize = start.elapsed();

    let first = time_round(&mut harness, 1)?;
    let at_first = answers.first.difference(&harness.outputs()?.get(OUTPUT)?.to_vec()?);
    let time = median_time(&mut harness, first)?;
    // On the same inputs, what earlier executions left in the arena would pass for right.
    let last_output = harness.with_buffers(|executable, _, _, _| {
        execute_once(program, executable, &answers.last.inputs)
    })?;
    let at_last = answers.last.difference(&last_output);
    let at_last = at_last.map(|difference| format!("when run again, {difference}"));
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

#[cfg(test)]
mod tests {
    use stream_executor::DType::F32;
    use stream_executor::program::{InitializedThunk, Role, Thunk};
    use stream_executor::{Buffer, Descriptor, ProgramBuilder, Registry, Stream, Tensor, Tensors};

    use super::*;
    use crate::bench::answer::Answer;

    /// Copies its input in this many more executions, and then writes nothing.
    #[derive(Clone)]
    struct CopiesLeft(usize);

    impl Thunk for CopiesLeft {
        type Initialized = Self;

        fn initialize(&self, _: &Device, _: &Descriptor) -> Result<Self> {
            Ok(self.clone())
        }
    }

    impl InitializedThunk for CopiesLeft {
        fn execute(
            &mut self,
            stream: &Stream,
            reads: &[(&str, &Buffer)],
            writes: &mut [(&str, &mut Buffer)],
        ) -> Result<()> {
            let Some(left) = self.0.checked_sub(1) else { return Ok(()) };
            self.0 = left;
            stream.copy(writes[0].1, reads[0].1)
        }
    }

    /// What is found wrong with a program that copies its input through a temporary.
    fn difference(into_temporary: CopiesLeft, into_output: CopiesLeft) -> Option<String> {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [1]);
        let temporary = p.temp(F32, [1]);
        let y = p.buffer(OUTPUT, Role::Output, F32, [1]);
        p.thunk("first", into_temporary, &[("x", x)], &[("out", temporary)]);
        p.thunk("second", into_output, &[("x", temporary)], &[("out", y)]);

        let answer = |value: f32| Answer {
            inputs: Tensors::from_iter([("x", Tensor::new([1], &[value]).unwrap())]),
            expected: vec![value],
            tolerance: 0.0,
        };
        let answers = Answers { constants: Tensors::new(), first: answer(1.0), last: answer(0.0) };
        let mut registry = Registry::new();
        registry.register_linked().unwrap();
        let device = registry.open("cpu").unwrap();
        measure_program(&p.build().unwrap(), &device, answers).unwrap().difference
    }

    #[test]
    fn a_later_execution_that_writes_nothing_is_wrong() {
        const ALWAYS: CopiesLeft = CopiesLeft(usize::MAX);
        assert_eq!(difference(ALWAYS, ALWAYS), None);
        assert!(difference(CopiesLeft(1), ALWAYS).unwrap().starts_with("when run again"));
        assert!(difference(ALWAYS, CopiesLeft(1)).unwrap().starts_with("when run again"));
    }
}
