//! A run that ends in the middle of writing its output.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};

use stream_executor::Tensors;
use tempfile::TempDir;

const PROGRAM: &str = r#"{"version": 1, "thunks": [],
    "buffers": {"s": {"dtype": "u8", "shape": [1000000], "role": "state"}}}"#;
/// A write past `ulimit -f` raises it, which kills at a known byte and with no clean-up.
const SIGXFSZ: i32 = 25;

fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("program"), PROGRAM).unwrap();
    fs::write(folder.path().join("out"), "earlier").unwrap();
    folder
}

fn run_after(setup: &str, folder: &TempDir) -> Output {
    let line = format!(r#"ulimit -c 0; {setup}; exec "$0" run program --out out --device cpu"#);
    let binary = env!("CARGO_BIN_EXE_stream-executor");
    Command::new("sh").args(["-c", &line, binary]).current_dir(folder).output().unwrap()
}

#[test]
fn a_run_that_is_killed_while_it_writes_leaves_an_earlier_output_and_nothing_else() {
    let folder = folder();
    let out = folder.path().join("out");
    for blocks in [0, 1, 900] {
        let output = run_after(&format!("ulimit -f {blocks}"), &folder);
        assert_eq!(output.status.signal(), Some(SIGXFSZ));
        assert_eq!(fs::read(&out).unwrap(), b"earlier");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }
    assert!(run_after(":", &folder).status.success());
    assert_eq!(Tensors::open(out).unwrap().get("s").unwrap().len(), 1_000_000);
}

#[test]
fn a_write_that_fails_half_way_leaves_an_earlier_output_and_nothing_else() {
    let folder = folder();
    let output = run_after("trap '' XFSZ; ulimit -f 900", &folder);
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && log.contains("cannot write"), "{log}");
    assert_eq!(fs::read(folder.path().join("out")).unwrap(), b"earlier");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
}
