//! The command on the worst file of each kind, with its memory capped.

use std::fs;
use std::process::Command;

use serde_json::Value;
use stream_executor::Program;

const CAP_MIB: usize = 4096;
const FILE_BYTES: usize = Program::MAX_FILE_BYTES;
const BUFFERS: &str = r#""x":{"dtype":"f32","shape":[1,1,1],"role":"state"},
    "y":{"dtype":"f32","shape":[1,1,1],"role":"state"}"#;
const TINY_THUNK: &str = r#"{"op":"map","out":"x","expr":"1"}"#;

/// Runs `program` in `cap` MiB of address space. Gives the code and the message of its error.
fn run_with(cap: usize, program: &[u8], data: &[u8]) -> Option<(String, String)> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("program"), program).unwrap();
    fs::write(folder.path().join("data"), data).unwrap();
    // Most thunks here overwrite the result of the one before, and would never get a plan.
    let arguments = "run program --data data --out out --device cpu --json --skip-pass dead-code";
    let line = format!(r#"ulimit -v {} && exec "$0" {arguments}"#, cap << 10);
    let output = (Command::new("sh").args(["-c", &line, env!("CARGO_BIN_EXE_stream-executor")]))
        // Each thread takes address space, and their number should not depend on the machine.
        .env("STREAM_EXECUTOR_CPU_THREADS", "2")
        // glibc reserves up to 128 MiB for each, which does not scale down with a smaller cap.
        .envs((cap < CAP_MIB).then_some(("MALLOC_ARENA_MAX", "1")))
        .current_dir(&folder)
        .output()
        .unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{}: {log:.400}", output.status);
    assert_eq!(folder.path().join("out").exists(), output.status.success());
    let error = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["error"];
    let (code, message) = (error["code"].as_str()?, error["message"].as_str()?);
    assert!(message.len() < 400 && !message.contains(char::is_control), "{message:.400}");
    Some((code.to_owned(), message.to_owned()))
}

fn safetensors(header: &str) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()
}

fn run(program: impl AsRef<[u8]>) -> Option<(String, String)> {
    run_with(CAP_MIB, program.as_ref(), &safetensors("{}"))
}

#[track_caller]
fn assert_fails(outcome: Option<(String, String)>, expected: &str, words: &str) {
    let (code, message) = outcome.expect("it ran");
    assert!(code == expected && message.contains(words), "{code}: {message}");
}

#[track_caller]
fn assert_refused(program: impl AsRef<[u8]>, words: &str) {
    assert_fails(run(program), "invalid-program", words);
}

fn program(buffers: &str, thunks: &str) -> String {
    format!(r#"{{"version":1,"buffers":{{{buffers}}},"thunks":[{thunks}]}}"#)
}

fn with_shape(dtype: &str, shape: &str) -> String {
    program(&format!(r#""x":{{"dtype":"{dtype}","shape":{shape},"role":"state"}}"#), "")
}

fn repeated(item: &str, count: usize) -> String {
    format!("{item},").repeat(count - 1) + item
}

/// As many items as fit in `bytes`, with commas between them.
fn filled(bytes: usize, item: impl Fn(usize) -> String) -> String {
    let (mut text, items) = (item(0), (1..).map(item));
    for item in items {
        if text.len() + item.len() >= bytes {
            break;
        }
        text.extend([",", &item]);
    }
    text
}

fn map(inputs: usize, expr: &str) -> String {
    let inputs: Vec<_> = ('a'..='z').take(inputs).map(|name| format!(r#""{name}":"x""#)).collect();
    format!(r#"{{"op":"map","inputs":{{{}}},"out":"y","expr":"{expr}"}}"#, inputs.join(","))
}

#[test]
fn a_file_may_be_64_mib_and_no_more() {
    // Spaces at the end are the quickest to read.
    let mut json = program(BUFFERS, TINY_THUNK);
    json += &" ".repeat(FILE_BYTES - json.len());
    assert_eq!(run(&json), None);
    assert_refused(json + " ", "64 MiB");
}

#[test]
fn one_thunk_too_many_is_refused() {
    assert_refused(program("", &repeated("0", Program::MAX_THUNKS + 1)), "limit of 1000000");
}

#[test]
fn each_small_limit_is_reached_and_one_more_is_refused() {
    let thunk = |thunk: String| program(BUFFERS, &thunk);
    let nested = |open: &str, close: &str, levels| {
        thunk(map(1, &format!("{}a{}", open.repeat(levels), close.repeat(levels))))
    };
    let conv =
        |fields: String| thunk(format!(r#"{{"op":"conv","x":"x","w":"x","out":"y",{fields}}}"#));
    let pool = |size: usize| {
        let fields = format!(r#""window":[{size}],"padding":[[0,{}]]"#, size - 1);
        thunk(format!(r#"{{"op":"pool","mode":"max","x":"x","out":"y",{fields}}}"#))
    };
    let groups = |count| {
        let empty = format!(r#"{{"buffer":"x","shape":[0,1,{count}]}}"#);
        let [w, out] = ["x", "y"].map(|name| format!(r#"{{"buffer":"{name}","shape":[0,1,1]}}"#));
        let out = out.replace("1]", "0]");
        thunk(format!(r#"{{"op":"conv","x":{empty},"w":{w},"out":{out},"groups":{count}}}"#))
    };
    const LARGEST: usize = i32::MAX as usize;
    let cases: [(usize, &dyn Fn(usize) -> String); 10] = [
        (8, &|axes| with_shape("u8", &format!("[{}]", repeated("1", axes)))),
        (LARGEST, &|step| conv(format!(r#""stride":[{step}]"#))),
        (LARGEST, &|step| conv(format!(r#""dilation":[{step}]"#))),
        (LARGEST, &pool),
        (LARGEST, &groups),
        (4096, &|bytes| thunk(map(1, &format!("{:bytes$}", "a+".repeat(2047) + "a")))),
        (16, &|inputs| thunk(map(inputs, "a"))),
        (64, &|levels| nested("(", ")", levels)),
        (64, &|levels| nested("max(a,", ")", levels)),
        (64, &|levels| nested("-", "", levels)),
    ];
    for (limit, program) in cases {
        assert_eq!(run(program(limit)), None, "{:.400}", program(limit));
        assert_refused(program(limit + 1), &limit.to_string());
    }

    // A platform may make a padded copy, which the cap has no room for.
    let padded = |after: usize| {
        let json = conv(format!(r#""padding":[[0,{after}]],"stride":[{LARGEST}]"#));
        json.replace(r#""y":{"dtype":"f32","shape":[1,1"#, r#""y":{"dtype":"f32","shape":[1,2"#)
    };
    assert!(run(padded(LARGEST)).is_none_or(|(code, _)| code == "out-of-memory"));
    assert_refused(padded(LARGEST + 1), &LARGEST.to_string());
}

#[test]
fn a_size_that_overflows_is_invalid_and_one_that_does_not_fit_is_out_of_memory() {
    for shape in ["[4294967296,4294967296]", "[0,9223372036854775807]", "[144115188075855872]"] {
        assert_refused(with_shape("c128", shape), "overflows");
    }
    for shape in ["[18446744073709551616]", "[1e300]", "[-1]"] {
        assert_refused(with_shape("u8", shape), "`shape`");
    }
    for field in [r#""offset":9223372036854775807"#, r#""strides":[1,1,9223372036854775807]"#] {
        let thunk = TINY_THUNK.replace(r#""x""#, &format!(r#"{{"buffer":"x",{field}}}"#));
        assert_refused(program(BUFFERS, &thunk), "overflows");
    }
    // The largest valid size, and one that only the cap refuses.
    for (dtype, shape) in [("c128", "[144115188075855871]"), ("u8", "[4294967296]")] {
        assert_fails(run(with_shape(dtype, shape)), "out-of-memory", "bytes");
    }
}

/// Programs that spend `bytes` on one thing, and are wrong.
fn refuse_the_worst_programs(bytes: usize) {
    let (word, zeros) = ("a".repeat(bytes), repeated("0", bytes / 2));
    let bushy = (0..4).fold("0".to_owned(), |inner, _| format!("[{}]", repeated(&inner, 16)));
    let last_is_wrong = |items: String| format!("{items},{}", map(0, "?"));
    let eight_axes = BUFFERS.replace("1,1,1", &repeated("1", 8));
    let buffers = filled(bytes, |index| format!(r#""{index:x}":{{"dtype":"u8","shape":[]}}"#));
    let most_thunks = (bytes / (TINY_THUNK.len() + 1)).min(Program::MAX_THUNKS - 1);

    assert_refused(program(BUFFERS, &last_is_wrong(repeated(TINY_THUNK, most_thunks))), "`expr`");
    assert_refused(program(&eight_axes, &last_is_wrong(filled(bytes, |_| map(16, "a")))), "`expr`");
    assert_refused(program(&buffers, TINY_THUNK), "not in `buffers`");
    assert_refused(program(&repeated(r#""":0"#, bytes / 5), ""), "must be an object");
    assert_refused(format!("{{{}}}", repeated(r#""":0"#, bytes / 5)), "given twice");
    assert_refused("[".repeat(bytes), "not JSON");
    assert_refused(with_shape("u8", &("[".repeat(bytes / 2) + &"]".repeat(bytes / 2))), "`shape`");
    assert_refused(with_shape("u8", &format!("[{zeros}]")), "`shape`");
    assert_refused(with_shape("u8", &format!("[{}]", "9".repeat(bytes))), "out of range");
    assert_refused(with_shape("u8", &bushy), "`shape`");
    assert_refused(with_shape(&word, "[]"), "`dtype`");
    assert_refused(program(&format!(r#""{word}":0"#), ""), "must be an object");
    assert_refused(program(BUFFERS, &map(1, &word)), "4096");
    for thunk in [
        r#"{"op":"@"}"#,
        r#"{"op":"map","name":"@"}"#,
        r#"{"op":"map","out":"@"}"#,
        r#"{"op":"map","out":"x","expr":"1","@":0}"#,
    ] {
        assert_refused(program(BUFFERS, &thunk.replace('@', &word)), "aaa...");
    }
}

/// Programs that spend `bytes` on one thing, and are valid. Gives the kinds that ran out of memory.
fn run_the_largest_programs(bytes: usize) -> Vec<&'static str> {
    let most_thunks = (bytes / (TINY_THUNK.len() + 1)).min(Program::MAX_THUNKS);
    let state = |name: &str| format!(r#""{name}":{{"dtype":"u8","shape":[],"role":"state"}}"#);
    let eight_axes = BUFFERS.replace("1,1,1", &repeated("1", 8));
    let sum = "a+".repeat(2000);
    let programs: [(&str, &dyn Fn() -> String); 8] = [
        ("tiny thunks", &|| program(BUFFERS, &repeated(TINY_THUNK, most_thunks))),
        ("thunks that share no plan", &|| {
            let thunks = (0..most_thunks * 5 / 6).map(|n| TINY_THUNK.replace('1', &n.to_string()));
            program(BUFFERS, &thunks.collect::<Vec<_>>().join(","))
        }),
        ("a chain of maps", &|| {
            let buffers = format!(r#"{BUFFERS},"t":{{"dtype":"f32","shape":[1,1,1]}}"#);
            let step = |n| format!(r#"{{"op":"map","inputs":{{"a":"t"}},"out":"t","expr":"{n}"}}"#);
            let first = TINY_THUNK.replace(r#""x""#, r#""t""#);
            let steps: Vec<_> = (0..most_thunks.min(bytes / 64) - 1).map(step).collect();
            program(&buffers, &format!("{first},{}", steps.join(",")))
        }),
        ("operands", &|| program(&eight_axes, &filled(bytes, |_| map(16, "a")))),
        ("operands that share no plan", &|| {
            program(&eight_axes, &filled(bytes, |index| map(16, &index.to_string())))
        }),
        ("expressions", &|| program(BUFFERS, &filled(bytes, |n| map(1, &format!("{sum}{n}"))))),
        ("buffers", &|| program(&filled(bytes, |index| state(&format!("{index:x}"))), "")),
        ("one name", &|| program(&state(&"a".repeat(bytes)), "")),
    ];
    let failed = programs.into_iter().filter_map(|(kind, program)| {
        println!("{kind}");
        assert_fails(Some(run(program())?), "out-of-memory", "bytes");
        Some(kind)
    });
    failed.collect()
}

/// Data whose header spends `bytes` on one thing.
fn refuse_the_worst_data(bytes: usize) {
    let needs_x = with_shape("u8", "[]").replace("state", "input");
    let refused = |header: &str, words| {
        assert_fails(
            run_with(CAP_MIB, needs_x.as_bytes(), &safetensors(header)),
            "invalid-data",
            words,
        );
    };
    let entry = |name: &str, dtype: &str, shape: &str| {
        format!(r#""{name}":{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[0,0]}}"#)
    };
    let word = "a".repeat(bytes);
    refused(&format!("{{{}}}", entry("x", "U8", &repeated("0", bytes / 2))), "axes");
    refused(&format!("{{{}}}", entry("x", "U8", &repeated("[0]", bytes / 4))), "safetensors");
    refused(&format!("{{{}}}", entry("x", &word, "0")), "aaa");
    refused(&format!("{{{}}}", entry("x", r"\n\u001b", "0")), "unknown variant");
    refused(&format!("{{{}}}", entry(&word, "U8", "0")), "is missing");
    refused(&format!("{{{}}}", filled(bytes, |n| entry(&n.to_string(), "U8", "0"))), "is missing");
    refused(&format!(r#"{{"x":{}"#, "[".repeat(bytes)), "safetensors");
}

const SMALL_BYTES: usize = 1 << 18;
/// It leaves room for the rest of each file.
const FULL_BYTES: usize = FILE_BYTES - 1000;

#[test]
fn a_wrong_program_of_any_kind_is_refused_in_few_words() {
    refuse_the_worst_programs(SMALL_BYTES);
}

#[test]
fn a_valid_program_of_any_kind_runs() {
    assert_eq!(run_the_largest_programs(SMALL_BYTES), [""; 0]);
}

#[test]
fn plans_that_the_host_has_no_memory_for_are_an_error() {
    let eight_axes = BUFFERS.replace("1,1,1", &repeated("1", 8));
    let json = program(&eight_axes, &filled(3 << 20, |index| map(16, &index.to_string())));
    assert_fails(run_with(256, json.as_bytes(), &safetensors("{}")), "out-of-memory", "bytes");
}

#[test]
fn thunks_on_a_wrong_buffer_are_not_read() {
    let many_axes = BUFFERS.replace("1,1,1", &repeated("1", 32));
    let json = program(&many_axes, &filled(4 << 20, |_| map(26, "a")));
    assert_fails(run_with(256, json.as_bytes(), &safetensors("{}")), "invalid-program", "32 axes");
}

#[test]
fn the_header_of_data_is_not_copied_into_a_tree() {
    let header = format!(r#"{{"x":{{"shape":[{}]}}}}"#, repeated("[0]", 2 << 20));
    let outcome = run_with(256, program("", "").as_bytes(), &safetensors(&header));
    assert_fails(outcome, "invalid-data", "safetensors");
}

#[test]
fn wrong_data_of_any_kind_is_refused_in_few_words() {
    refuse_the_worst_data(SMALL_BYTES);
}

#[test]
#[ignore = "needs a release build to be quick"]
fn full_size_wrong_programs_are_refused() {
    refuse_the_worst_programs(FULL_BYTES);
}

#[test]
#[ignore = "needs a release build to be quick"]
fn full_size_valid_programs_run_or_are_out_of_memory() {
    let failed = run_the_largest_programs(FULL_BYTES);
    assert!(
        failed.iter().all(|it| it.contains("operands") || it.contains("no plan")),
        "{failed:?}"
    );
}

#[test]
#[ignore = "needs a release build to be quick"]
fn full_size_wrong_data_is_refused() {
    refuse_the_worst_data(100_000_000 - 1000);
}
