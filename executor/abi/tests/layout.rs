//! Holds the Rust layouts against the C header.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};

use stream_executor_abi::{self as abi, Growable};

fn compiles(assertions: &str) -> Result<(), String> {
    let mut compiler = Command::new("cc")
        .args(["-std=c11", "-Wall", "-Werror", "-fsyntax-only", "-xc", "-", "-include"])
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/include/stream_executor.h"))
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(assertions.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr).unwrap()) }
}

#[test]
fn the_header_agrees_on_every_field_and_constant() {
    let mut source = String::new();
    let mut same = |c: String, rust: usize| {
        writeln!(source, "_Static_assert({c} == {rust}, \"{c}\");").unwrap();
    };
    for abi::StructLayout { c_name, size, fields } in abi::LAYOUTS {
        same(format!("sizeof({c_name})"), *size);
        for (field, offset, size) in *fields {
            let field = if *field == "this" { "self" } else { field.trim_start_matches("r#") };
            same(format!("offsetof({c_name}, {field})"), *offset);
            same(format!("SE_SIZE({c_name}, {field})"), offset + size);
        }
    }
    for (name, value) in abi::CONSTANTS {
        same(format!("SE_{name}"), *value as usize);
    }
    same("SE_ABI_MAJOR".into(), abi::ABI_MAJOR as usize);
    same("SE_ABI_MINOR".into(), abi::ABI_MINOR as usize);
    same("SE_ALIGNMENT".into(), abi::ALIGNMENT);
    same("SE_MAX_ARGUMENTS".into(), abi::MAX_ARGUMENTS);
    same("SE_GROUP_ID_BYTES".into(), abi::GROUP_ID_BYTES);

    compiles(&source).unwrap_or_else(|log| panic!("{log}"));
    assert!(compiles("_Static_assert(sizeof(se_sink) == 1, \"\");").is_err());
}

#[test]
fn fields_past_an_older_struct_read_as_zero() {
    let older = abi::DeviceInfo {
        struct_size: std::mem::offset_of!(abi::DeviceInfo, integrated),
        name: c"name".as_ptr(),
        target: std::ptr::null(),
        problem: std::ptr::null(),
        memory_bytes: 7,
        integrated: 1,
        dlpack_type: 1,
    };
    // SAFETY: `older` is longer than it says.
    let read = unsafe { abi::DeviceInfo::read(&older) };
    assert_eq!((read.memory_bytes, read.integrated), (7, 0));
}
