//! The `stream-executor` command.

use std::process::ExitCode;

use stream_executor::doctor::Probe;

fn main() -> ExitCode {
    ExitCode::from(stream_executor_cli::main(std::env::args_os(), Probe::this_program))
}
