//! The `stream-executor` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    ExitCode::from(stream_executor_cli::main(std::env::args_os()))
}
