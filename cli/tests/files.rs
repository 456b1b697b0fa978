//! The files that `run` takes, and those that it writes.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::json;
use stream_executor::{Tensor, Tensors};
use tempfile::TempDir;

/// A program `p` that adds `x` times the constant `w` to its state `total`. `x` and `w` are files too.
struct Folder(TempDir);

struct Ended {
    status: i32,
    stdout: Vec<u8>,
    stderr: String,
}

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        let buffer = |role| json!({"dtype": "f32", "shape": [1], "role": role});
        let program = json!({
            "version": 1,
            "buffers": {"x": buffer("input"), "w": buffer("constant"), "total": buffer("state")},
            "thunks": [{"op": "map", "inputs": {"x": "x", "w": "w", "t": "total"}, "out": "total", "expr": "t + x * w"}],
        });
        folder.write("p", program.to_string());
        folder.save("x", "x", &[1], &[2.0]);
        folder.save("w", "w", &[1], &[3.0]);
        folder
    }

    fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.0.path().join(file)).unwrap()
    }

    fn save(&self, file: &str, name: &str, shape: &[usize], values: &[f32]) {
        self.write(file, "");
        let tensors = Tensors::from_iter([(name, Tensor::new(shape, values).unwrap())]);
        tensors.save(self.0.path().join(file)).unwrap();
    }

    fn total(&self, file: &str) -> Vec<f32> {
        Tensors::open(self.0.path().join(file)).unwrap().get("total").unwrap().to_vec().unwrap()
    }

    /// Runs a line of the shell, in which `run` is the command on the CPU unless it names a device.
    fn shell(&self, line: &str) -> Ended {
        let device = if line.contains("--device") { "" } else { "--device cpu" };
        let script = format!(r#"run() {{ "$0" run {device} "$@"; }}; {line}"#);
        let mut command = Command::new("sh");
        command.args(["-c", &script, env!("CARGO_BIN_EXE_stream-executor")]).current_dir(&self.0);
        let output = command.output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        Ended { status: output.status.code().unwrap(), stdout: output.stdout, stderr }
    }

    #[track_caller]
    fn succeeds(&self, line: &str) -> Ended {
        let ended = self.shell(line);
        assert_eq!(ended.status, 0, "{line}: {}", ended.stderr);
        ended
    }

    #[track_caller]
    fn fails(&self, line: &str, words: &[&str]) {
        let Ended { status, stderr, .. } = self.shell(line);
        assert!(
            status == 1 && words.iter().all(|word| stderr.contains(word)),
            "{line}: {status} {stderr}"
        );
    }
}

#[test]
fn one_flag_takes_several_files_before_or_after_the_program() {
    let folder = Folder::new();
    for arguments in ["p --data x w", "--data x w p", "--data x p --data w", "--data x --data w p"]
    {
        folder.succeeds(&format!("rm -f out; run {arguments} --out out"));
        assert_eq!(folder.total("out"), [6.0]);
    }
    assert_eq!(folder.shell("run --data x").status, 2);
}

#[test]
fn a_model_may_have_more_shards_than_a_process_has_open_files() {
    let folder = Folder::new();
    for index in 0..400 {
        folder.save(&format!("m/{index}.safetensors"), &index.to_string(), &[1], &[0.0]);
    }
    folder.write("m/w.safetensors", folder.read("w"));
    for data in ["m", "m/*"] {
        let ended = folder.shell(&format!("ulimit -n 256; run p --data x {data} --out o"));
        assert_eq!(ended.status, 0, "{}", ended.stderr);
        assert_eq!(folder.total("o"), [6.0]);
    }
}

#[test]
fn a_models_folder_and_its_index_are_data() {
    let folder = Folder::new();
    folder.save("m/a-1.safetensors", "x", &[1], &[2.0]);
    folder.save("m/a-2.safetensors", "w", &[1], &[3.0]);
    folder.write("m/._a-1.safetensors", "left by a copy");
    let gives_6 = |data| {
        folder.succeeds(&format!("rm -f out; run p --data {data} --out out"));
        assert_eq!(folder.total("out"), [6.0]);
    };
    gives_6("m");
    folder.save("m/a.fp16.safetensors", "w", &[1], &[9.0]);
    folder.fails("run p --data m", &["`w`", "name the files"]);

    let index = |shard| json!({"weight_map": {"x": "a-1.safetensors", "w": shard}}).to_string();
    folder.write("m/a.safetensors.index.json", format!("\u{feff}{}\r\n", index("a-2.safetensors")));
    gives_6("m/");
    gives_6("m/a.safetensors.index.json");
    for (shard, words) in [("gone", "download"), ("../w", "outside"), ("a-1.safetensors", "lacks")]
    {
        folder.write("m/a.safetensors.index.json", index(shard));
        folder.fails("run p --data m", &[shard, words]);
    }
    folder.write("old/pytorch_model.bin", "");
    folder.fails("run p --data old", &["pytorch_model.bin", "convert"]);
    folder.fails("run p --data p", &["no index of shards"]);
}

#[test]
fn a_file_of_another_format_is_named_as_that() {
    let folder = Folder::new();
    let formats: [(&[u8], &str); 5] = [
        (b"version https://example.invalid/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j", "pickle"),
        (b"PK\x03\x04\0\0\x08\x08\0\0", "zip archive"),
        (b"\x93NUMPY\x01\0v\0{'descr'", ".npy"),
        (b"GGUF\x03\0\0\0\x01\0\0\0", "GGUF"),
    ];
    for (start, name) in formats {
        folder.write("other", start);
        folder.write("other.onnx", start);
        for line in [
            "run p --data other",
            "cat other | run p --data /dev/stdin",
            "run other",
            "run other.onnx",
        ] {
            folder.fails(line, &[name]);
        }
    }
    folder.fails("run x", &["safetensors file", "no graph"]);
}

#[test]
fn a_target_is_checked_before_the_work() {
    let folder = Folder::new();
    // The work would fail too, for want of data.
    for flag in ["--out", "--trace"] {
        for target in ["missing/out", ".", "new/", "x/out"] {
            folder.fails(&format!("run p {flag} {target}"), &[&format!("cannot write {target}")]);
        }
        folder.fails(&format!("run p {flag} ./p"), &["is the program"]);
    }
    folder.fails("run p --out new --trace ./new", &["`--out`"]);
    folder.fails("run p --data x w --trace w", &["among the data"]);
    folder.succeeds("run p --data x w --out /dev/null --trace /dev/null");
    assert_eq!(fs::read_dir(&folder.0).unwrap().count(), 3);
}

#[test]
fn a_stream_keeps_what_it_holds_and_gets_nothing_but_the_results() {
    let folder = Folder::new();
    folder.succeeds("run p --data x w --out out");
    let results = folder.read("out");
    assert_eq!(folder.succeeds("run p --data x w --out /dev/stdout --json").stdout, results);
    assert_eq!(folder.succeeds("run p --data x w --out /dev/stdout -vv 2>&1").stdout, results);
    for target in ["/dev/stdout >>log", "/dev/stderr 2>>log", "/dev/fd/5 5>>log", "log >>log"] {
        folder.succeeds(&format!("echo earlier >log; run p --data x w --out {target}"));
        assert_eq!(folder.read("log"), [b"earlier\n", &*results].concat(), "{target}");
    }
    folder
        .succeeds("mkfifo pipe; cat pipe >piped & run p --data x w --out pipe; wait; test -p pipe");
    assert_eq!(folder.read("piped"), results);
}

#[test]
fn a_link_to_a_file_that_is_not_there_yet_is_kept() {
    let folder = Folder::new();
    symlink("real", folder.0.path().join("link")).unwrap();
    folder.succeeds("run p --data x w --out link && test -L link");
    assert_eq!(folder.total("real"), [6.0]);
}

#[test]
fn a_log_that_cannot_be_written_costs_only_the_log() {
    let folder = Folder::new();
    folder.succeeds("run p --data x w --out out -vvv --dump-passes 2>/dev/full");
    assert_eq!(folder.total("out"), [6.0]);
}

#[test]
fn a_run_resumes_from_its_own_output_and_keeps_the_rest_of_that_file() {
    let folder = Folder::new();
    folder.succeeds("run p --data x w --out w && run p --data x w --out w");
    assert_eq!(folder.total("w"), [12.0]);

    folder.save("w", "w", &[1], &[3.0]);
    folder.save("x", "x", &[2, 1], &[1.0, 10.0]);
    folder.succeeds("run p --device cpu:0,cpu:1 --data x w --out out");
    folder.succeeds("run p --device cpu:0,cpu:1 --data x w out --out out");
    assert_eq!(folder.total("out"), [6.0, 60.0]);
}

#[test]
fn results_never_take_the_place_of_what_was_read() {
    let folder = Folder::new();
    folder.save("m/shard", "w", &[1], &[3.0]);
    folder.write("m/model.safetensors.index.json", r#"{"weight_map": {"w": "shard"}}"#);
    let file = |header: &str, data: &[u8]| {
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
    };
    folder.write(
        "fp8",
        file(r#"{"w":{"dtype":"F8_E4M3","shape":[1],"data_offsets":[0,1]}}"#, &[0x44]),
    );
    symlink("new", folder.0.path().join("link")).unwrap();
    let contents =
        || ["x", "w", "fp8", "m/model.safetensors.index.json"].map(|name| folder.read(name));
    let before = contents();
    for (arguments, words) in [
        ("m --out m/model.safetensors.index.json", "index"),
        ("m --trace m/model.safetensors.index.json", "among the data"),
        ("m --out m/model.safetensors", "hide"),
        ("m --trace m/model.safetensors", "hide"),
        ("m/model.safetensors.index.json --out m/diffusion_pytorch_model.safetensors", "hide"),
        ("w --out /dev/fd/5 5>>w", "among the data"),
        ("fp8 --out fp8", "F8_E4M3"),
        ("w --out /dev/stdin <x", "only for reading"),
        ("w --out /dev/stdout >>w", "among the data"),
        ("w --out link --trace new", "`--out`"),
    ] {
        folder.fails(&format!("run p --data x {arguments}"), &[words]);
    }
    assert_eq!(contents(), before);

    let noted =
        r#"{"__metadata__":{"format":"pt"},"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}"#;
    folder.write("noted", file(noted, &3f32.to_le_bytes()));
    folder.succeeds("run p --data x noted --out noted && grep -q '\"format\":\"pt\"' noted");
}

#[test]
fn a_check_in_which_the_provider_computes_nothing_fails() {
    let mock = std::env::current_exe().unwrap().with_file_name("libstream_executor_mock.so");
    let check = r#""$0" check --device mock --filter gemm/ --plugin"#;
    let line = format!("STREAM_EXECUTOR_MOCK_KINDS=fft {check} '{}'", mock.display());
    let Ended { status, stdout, .. } = Folder::new().shell(&line);
    assert!(status == 1 && String::from_utf8(stdout).unwrap().contains("proves nothing"));
}
