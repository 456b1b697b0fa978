//! Asks a child process one question, and survives its abort or hang.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

/// Holds the question: a platform, to list its devices, or a device and a kind, to run a small op.
pub(super) const QUESTION_VARIABLE: &str = "STREAM_EXECUTOR_PROBE";
/// Names the file that takes the answer, since vendors' libraries write to both standard streams.
pub(super) const ANSWER_VARIABLE: &str = "STREAM_EXECUTOR_PROBE_ANSWER";

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How long a killed child is waited for. One that is stuck inside a driver cannot die.
const KILL_TIMEOUT: Duration = Duration::from_secs(1);
/// How much of the end of a failed child's output goes into the finding.
const MAX_OUTPUT_BYTES: u64 = 400;

pub(super) enum ProbeFailure {
    /// The child answered with an error, which has this [code](crate::Error::code).
    Error { code: String, message: String },
    /// The child could not start, died or hung. The text says which.
    NoAnswer(String),
}

impl From<io::Error> for ProbeFailure {
    fn from(error: io::Error) -> Self {
        Self::NoAnswer(format!("no child could be run: {error}"))
    }
}

/// Runs `program` with the question in its environment, and reads its answer.
pub(super) fn ask(
    program: &Path,
    arguments: &[OsString],
    timeout: Duration,
    question: &str,
) -> Result<Value, ProbeFailure> {
    // The child's home is a temporary folder, so that the vendors' caches leave nothing behind.
    let home = tempfile::tempdir()?;
    let output = tempfile::tempfile()?;
    let answer_file = home.path().join("answer");
    let mut child = Command::new(program)
        .args(arguments)
        .env(QUESTION_VARIABLE, question)
        .env(ANSWER_VARIABLE, &answer_file)
        .env("HOME", home.path())
        .env("XDG_CACHE_HOME", home.path())
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?)
        .spawn()?;

    let mut reason = match wait(&mut child, timeout)? {
        Some(status) => {
            if status.success()
                && let Ok(text) = fs::read(&answer_file)
                && let Ok(answer) = serde_json::from_slice(&text)
            {
                return unpack(answer);
            }
            format!("the child ended with {status}")
        }
        None => {
            child.kill()?;
            _ = wait(&mut child, KILL_TIMEOUT);
            format!("the child did not finish in {timeout:?}")
        }
    };
    let last_output = end_of(output)?;
    if !last_output.is_empty() {
        reason += &format!(", after writing: {last_output}");
    }
    Err(ProbeFailure::NoAnswer(reason))
}

/// The child's exit status, or `None` if it still runs after `timeout`.
fn wait(child: &mut Child, timeout: Duration) -> io::Result<Option<ExitStatus>> {
    let start = Instant::now();
    loop {
        let status = child.try_wait()?;
        if status.is_some() || start.elapsed() > timeout {
            return Ok(status);
        }
        thread::sleep(POLL_INTERVAL);
    }
}

/// An answer is either `{"ok": value}` or `{"code", "message"}`.
fn unpack(mut answer: Value) -> Result<Value, ProbeFailure> {
    if let Some(code) = answer["code"].as_str()
        && let Some(message) = answer["message"].as_str()
    {
        return Err(ProbeFailure::Error { code: code.to_owned(), message: message.to_owned() });
    }
    Ok(answer["ok"].take())
}

/// The last bytes of a child's output, as one line.
fn end_of(mut output: File) -> io::Result<String> {
    let start = output.metadata()?.len().saturating_sub(MAX_OUTPUT_BYTES);
    output.seek(io::SeekFrom::Start(start))?;
    let mut bytes = Vec::new();
    output.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).replace(char::is_control, " ").trim().to_owned())
}
