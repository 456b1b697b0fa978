//! What the command lines have in common.

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use stream_executor::DType;

/// Reads the value of a `--dtype` option.
pub fn float_type(name: &str) -> Result<DType, &'static str> {
    let known = [DType::F32, DType::F16, DType::Bf16];
    known.into_iter().find(|dtype| dtype.name() == name).ok_or("expected f32, f16 or bf16")
}

/// Prints a failure as one line with its causes. A reader that left early, as `head` does, is none.
pub fn exit_code(outcome: anyhow::Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // Only the outermost error counts: a broken pipe under a failed download is a failure.
    let outermost = error.chain().next().and_then(|error| error.downcast_ref::<io::Error>());
    if outermost.is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
