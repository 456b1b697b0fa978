//! The `stream-executor` command. It is a library only so that the Python package can install it too.

mod bench;
mod check;
mod devices;
mod doctor;
mod explain;
mod files;
mod inspect;
mod onnx;
mod options;
mod progress;
mod replicas;
mod run;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{ArgAction, Args, Parser, Subcommand};
use serde_json::{Value, json};
use stream_executor::doctor::Probe;
use stream_executor::{Error, Result};
use tracing::level_filters::LevelFilter;

use crate::files::{STDERR, STDOUT, Targets};

#[derive(Parser)]
#[command(
    name = "stream-executor",
    version,
    about = "Runs ONNX models and programs on ROCm, CUDA or the CPU"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Execute an ONNX model or a program, and write its outputs and state
    Run(WithCommon<run::Run>),
    /// List an ONNX model's inputs, outputs and ops, and what is unsupported
    Inspect(WithCommon<inspect::Inspect>),
    /// List platforms, devices and providers, and why any is unavailable
    Devices(Common),
    /// Run the conformance suite on a device
    Check(WithCommon<check::Check>),
    /// Time products, convolutions, attention and whole models, and check their answers
    Bench(WithCommon<bench::Bench>),
    /// Say why a GPU does not work, and how to fix it
    Doctor(WithCommon<doctor::Doctor>),
}

#[derive(Args)]
struct WithCommon<T: Args> {
    #[command(flatten)]
    own: T,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
struct Common {
    #[command(flatten)]
    plugins: options::Plugins,
    /// Print the result, or the error, as JSON
    #[arg(long)]
    json: bool,
    /// Log more on standard error; repeat for more still
    #[arg(short, long, action = ArgAction::Count)]
    verbose: u8,
}

/// What a command found, for people and for programs.
struct Report {
    text: String,
    json: Value,
    /// Whether the command did its job, and yet found a failure.
    failed: bool,
}

/// Runs the command, and gives its exit status. The first argument is the command's name. `probe`
/// starts the same command again, for `doctor`.
#[doc(hidden)]
pub fn main(
    arguments: impl IntoIterator<Item = OsString>,
    probe: impl FnOnce() -> Result<Probe>,
) -> u8 {
    let command = Cli::parse_from(arguments).command;
    let common = match &command {
        Command::Run(arguments) => &arguments.common,
        Command::Inspect(arguments) => &arguments.common,
        Command::Devices(common) => common,
        Command::Check(arguments) => &arguments.common,
        Command::Bench(arguments) => &arguments.common,
        Command::Doctor(arguments) => &arguments.common,
    };
    let targets = match &command {
        Command::Run(arguments) => arguments.own.targets(),
        _ => Ok(Targets::default()),
    };
    // Neither the log nor the report may end up inside results that go to a stream.
    let [is_stdout_taken, is_stderr_taken] =
        [STDOUT, STDERR].map(|stream| targets.as_ref().is_ok_and(|it| it.takes(stream)));
    let level = match common.verbose {
        _ if is_stderr_taken => LevelFilter::OFF,
        0 => LevelFilter::WARN,
        1 => LevelFilter::INFO,
        2 => LevelFilter::DEBUG,
        3.. => LevelFilter::TRACE,
    };
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(level)
        // A line that cannot be written is dropped. Reporting that would panic.
        .log_internal_errors(false)
        .with_target(false)
        .without_time()
        .init();

    let outcome = common.plugins.registry().and_then(|registry| match &command {
        Command::Run(arguments) => arguments.own.run(&registry, targets?),
        Command::Bench(arguments) => arguments.own.run(&registry),
        Command::Doctor(arguments) => arguments.own.run(&registry, probe),
        Command::Inspect(arguments) => arguments.own.run(),
        Command::Devices(_) => devices::list(&registry),
        Command::Check(arguments) => arguments.own.run(&registry, &common.plugins),
    });
    let report = outcome.unwrap_or_else(|error| {
        // If standard error is gone too, the exit status is all that is left.
        _ = writeln!(io::stderr(), "error: {error}");
        Report { text: String::new(), json: error_json(&error), failed: true }
    });
    let output = if common.json { format!("{}\n", report.json) } else { report.text };
    if is_stdout_taken {
        if !is_stderr_taken {
            _ = io::stderr().write_all(output.as_bytes());
        }
        return u8::from(report.failed);
    }
    match io::stdout().write_all(output.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            _ = writeln!(io::stderr(), "error: cannot write to standard output: {error}");
            1
        }
        _ => u8::from(report.failed),
    }
}

fn error_json(error: &Error) -> Value {
    json!({"error": {"code": error.code(), "message": error.to_string()}})
}
