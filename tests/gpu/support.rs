use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use stream_executor::program::Role;
use stream_executor::{Device, Executable, Options, Pass, Program, Registry, Result, Tensors};
use stream_executor_examples::{Harness, weights};

pub use crate::logs::warnings;

/// A machine with stand-in GPUs.
pub struct Machine {
    command: Command,
}

/// What a test left behind on such a machine.
pub struct Run {
    /// Standard error, where AMD's libraries log.
    pub messages: String,
    /// The stand-ins' record of calls.
    pub calls: String,
}

pub fn double(gpus: &str) -> Machine {
    Machine::new(&["double", "--gpus", gpus])
}

pub fn is_inside() -> bool {
    env::var_os("ROCM_STANDIN_MODE").is_some()
}

impl Machine {
    pub fn new(options: &[&str]) -> Self {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/rocm/with"));
        command.args(options).arg("--");
        Self { command }
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    /// Has the test started by `wrapper`.
    pub fn through(mut self, wrapper: &[&str]) -> Self {
        self.command.args(wrapper);
        self
    }

    /// Starts the current test again on this machine, where this calls `body` and gives `None`.
    pub fn run(mut self, body: impl FnOnce()) -> Option<Run> {
        if is_inside() {
            body();
            return None;
        }
        let (log, test) =
            (tempfile::NamedTempFile::new().unwrap(), thread::current().name().unwrap().to_owned());
        self.command.arg(env::current_exe().unwrap()).args([
            &test,
            "--exact",
            "--include-ignored",
            "--nocapture",
        ]);
        let output = self.command.env("ROCM_STANDIN_LOG", log.path()).output().unwrap();
        let [printed, messages] =
            [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
        assert!(
            output.status.success() && printed.contains("1 passed"),
            "{:?}\n{printed}\n{messages}",
            self.command
        );
        let calls = fs::read_to_string(log).unwrap();
        let faults: Vec<_> = calls
            .lines()
            .filter(|line| line.starts_with("LEAK") || line.starts_with("FAULT"))
            .collect();
        let injected = calls.lines().find(|line| line.contains("INJECTED"));
        assert!(
            faults.iter().all(|line| line.contains("INJECTED")),
            "{faults:#?} after {injected:?}"
        );
        Some(Run { messages, calls })
    }
}

/// Options under which no thunk is removed. These tests want the backend to get each thunk of a
/// program, even one whose result nothing reads.
pub fn as_written() -> Options {
    let removing = Pass::ALL.iter().copied().filter(|&pass| pass != Pass::Fusion);
    removing.fold(Options::default(), Options::skip_pass)
}

/// A device that runs programs [`as_written`].
pub fn open(name: &str) -> Result<Device> {
    Ok(Registry::discover()?.open(name)?.with_options(as_written()))
}

/// The same device, which takes the first algorithm that works.
pub fn untuned(device: &Device) -> Device {
    device.with_options(as_written().tuning_budget(Duration::ZERO))
}

/// The algorithm that each thunk gets.
pub fn algorithms(program: &Program, device: &Device) -> Vec<String> {
    let constants = weights::random(program, &mut fastrand::Rng::with_seed(1)).unwrap();
    let executable = program.initialize(device, &constants).unwrap();
    executable.thunks().iter().map(|thunk| thunk.algorithm.clone()).collect()
}

/// Seeded values for a program's constants and inputs.
pub fn data(program: &Program) -> Tensors {
    let mut random = fastrand::Rng::with_seed(1);
    let mut data = weights::random(program, &mut random).unwrap();
    for input in program.buffers().iter().filter(|buffer| buffer.role == Role::Input) {
        let layout = stream_executor::Layout::dense(input.dtype, input.shape.clone()).as_real();
        let values: Vec<_> = (0..layout.len()).map(|_| random.f32() - 0.5).collect();
        data.insert(&input.name, stream_executor::Tensor::new(layout.shape, &values).unwrap());
    }
    data
}

/// The output `y` of one execution.
pub fn compute(program: &Program, device: &Device) -> anyhow::Result<Vec<f32>> {
    let mut harness = Harness::new(program, device, &data(program))?;
    harness.run()?;
    Ok(harness.outputs()?.get("y")?.to_vec()?)
}

#[track_caller]
pub fn assert_matches_cpu(program: &Program, found: &[f32]) {
    assert_matches_cpu_within(program, found, 5e-5);
}

/// `tolerance` is a share of the largest result.
#[track_caller]
pub fn assert_matches_cpu_within(program: &Program, found: &[f32], tolerance: f32) {
    let expected = compute(program, &open("cpu").unwrap()).unwrap();
    let largest = expected.iter().fold(0.0f32, |largest, value| largest.max(value.abs()));
    assert!(largest > 0.0 && found.len() == expected.len());
    assert!(
        found
            .iter()
            .zip(&expected)
            .all(|(found, expected)| (found - expected).abs() <= tolerance * largest)
    );
}

/// The calls that only put work on a stream, or that touch no device at all.
const ENQUEUES: &[&str] = &[
    "hipModuleLaunchKernel",
    "hipExtModuleLaunchKernel",
    "hipLaunchKernel",
    "hipGraphLaunch",
    "hipMemcpyAsync",
    "hipMemsetAsync",
    "hipEventRecord",
    "hipModuleGetFunction",
    "hipGetDevice",
    "hipSetDevice",
    "hipGetLastError",
    "hipPeekAtLastError",
    "hipExtGetLastError",
    "hipStreamIsCapturing",
    "hipStreamQuery",
    "hipGetDevicePropertiesR0600",
    "hipDeviceGetAttribute",
    "hipGetDeviceCount",
    "rocblas_set_stream",
    "rocblas_set_workspace",
    "rocblas_set_math_mode",
    "rocblas_gemm_strided_batched_ex",
    "hipblasLtMatmulDescSetAttribute",
    "hipblasLtMatmul",
    "miopenSetStream",
    "convolution",
    "miopenConvolutionForwardImmediate",
    "miopenConvolutionBackwardDataImmediate",
    "miopenConvolutionBackwardWeightsImmediate",
    "rocfft_execution_info_set_stream",
    "rocfft_execution_info_set_work_buffer",
    "rocfft_execute",
];

/// Initializes a program, and checks that its first two executions, on a stream that the libraries
/// have not seen, do not compile, load, allocate or wait.
pub fn assert_only_enqueues(program: &Program, device: &Device) -> Executable {
    // Where no kernel runs, tuning would compile every candidate and learn nothing.
    let options = device.options().clone().tuning_budget(Duration::ZERO);
    let one_by_one =
        assert_only_enqueues_on(program, &device.with_options(options.clone().graphs(false)));
    assert!(one_by_one.thunks().iter().all(|thunk| !thunk.is_in_graph));
    assert_only_enqueues_on(program, &device.with_options(options))
}

fn assert_only_enqueues_on(program: &Program, device: &Device) -> Executable {
    let mut executable = program
        .initialize(device, &weights::random(program, &mut fastrand::Rng::with_seed(1)).unwrap())
        .unwrap();
    let buffers = |role| -> Vec<_> {
        let specs = program.buffers().iter().filter(|buffer| buffer.role == role);
        specs
            .map(|spec| (spec.name.as_str(), device.zeros(spec.dtype, spec.elements()).unwrap()))
            .collect()
    };
    let (inputs, mut outputs, stream) =
        (buffers(Role::Input), buffers(Role::Output), device.stream().unwrap());
    let reads: Vec<_> = inputs.iter().map(|(name, buffer)| (*name, buffer)).collect();
    let mut writes: Vec<_> = outputs.iter_mut().map(|(name, buffer)| (*name, buffer)).collect();

    let log = || fs::read_to_string(env::var("ROCM_STANDIN_LOG").unwrap()).unwrap();
    let before = log().len();
    (0..2).for_each(|_| executable.execute(&stream, &reads, &mut writes).unwrap());
    let calls = log().split_off(before);
    let others: Vec<_> =
        calls.lines().filter(|line| !ENQUEUES.contains(&line.split(' ').next().unwrap())).collect();
    assert!(others.is_empty() && !calls.contains("pageable"), "{others:#?}\n{calls}");
    let launches = calls.lines().filter(|line| {
        ["Launch", "gemm", "Matmul ", "Immediate", "execute"].iter().any(|part| line.contains(part))
    });
    let thunks = executable.thunks().iter().filter(|thunk| thunk.is_launched());
    let (replayed, alone): (Vec<_>, Vec<_>) = thunks.partition(|thunk| thunk.is_in_graph);
    assert!(launches.count() >= 2 * alone.len());
    assert_eq!(calls.contains("hipGraphLaunch"), !replayed.is_empty());
    stream.synchronize().unwrap();
    executable
}
