//! Any safetensors file is refused in one short line, or has tensors that can be read, converted
//! and saved.
//!
//! An input is a header, a line break and the data, because few changes to a header keep its
//! length. One with no line break is the file itself.

#![no_main]

use std::fs;

use stream_executor::{DType, Error, Tensors};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    let bytes = match input.iter().position(|&byte| byte == b'\n') {
        Some(end) => [&(end as u64).to_le_bytes(), &input[..end], &input[end + 1..]].concat(),
        None => input.to_vec(),
    };
    fs::write(&file, bytes).unwrap();
    let tensors = match Tensors::open(&file) {
        Ok(tensors) => tensors,
        Err(error) => return check(&error),
    };
    for name in tensors.names() {
        let Ok(tensor) = tensors.get(name).inspect_err(check) else { continue };
        assert_eq!(tensor.bytes().unwrap().len(), tensor.len() * tensor.dtype().size());
        for &dtype in DType::ALL {
            _ = tensors.get_as(name, dtype, &[2]).inspect_err(check);
            if let Ok(converted) = tensor.convert(dtype).inspect_err(check) {
                assert_eq!(converted.bytes().unwrap().len(), tensor.len() * dtype.size());
            }
        }
    }
    if tensors.save(&file).inspect_err(check).is_ok() {
        let saved = Tensors::open(&file).unwrap();
        for name in tensors.names() {
            let [before, after] = [&tensors, &saved].map(|all| all.get(name).unwrap().bytes());
            assert_eq!(before.unwrap(), after.unwrap());
        }
    }
});

fn check(error: &Error) {
    let message = error.to_string();
    assert!(matches!(error, Error::InvalidData { .. }), "{message}");
    assert!(message.chars().count() < 1000 && !message.contains(char::is_control), "{message}");
}
