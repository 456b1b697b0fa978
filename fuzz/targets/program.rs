//! Any bytes are refused in one short line, or are a program that survives its JSON form and
//! initializes without a panic.

#![no_main]

use stream_executor::program::Role;
use stream_executor::{DeviceInfo, Error, Program, Registry, Tensor, Tensors};
use stream_executor_mock::MockPlatform;

/// The mock's memory is real, so a larger program has to be refused.
const MEMORY_BYTES: usize = 1 << 20;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match Program::from_json(bytes) {
    Ok(program) => {
        let json = program.to_json().unwrap();
        let again = Program::from_json(&json).unwrap();
        assert_eq!((again.buffers(), again.to_json().unwrap()), (program.buffers(), json));
        initialize(&program);
    }
    Err(error) => {
        let message = error.to_string();
        assert!(matches!(error, Error::InvalidProgram { .. }), "{message}");
        assert!(message.chars().count() < 1000 && !message.contains(char::is_control), "{message}");
    }
});

fn initialize(program: &Program) {
    let info = DeviceInfo::new("Mock device", "mock", MEMORY_BYTES as u64);
    let mock = MockPlatform::new().with_devices([info]);
    let device = Registry::with(&mock).unwrap().open("mock").unwrap();
    let mut data = Tensors::new();
    for spec in program.buffers().iter().filter(|spec| spec.role == Role::Constant) {
        let bytes = spec.elements() * spec.dtype.size();
        if bytes <= MEMORY_BYTES {
            let zeros = Tensor::from_bytes(spec.dtype, &*spec.shape, vec![0; bytes]);
            data.insert(&spec.name, zeros.unwrap());
        }
    }
    // The SDK turns a panic into an error, but libFuzzer's hook has stopped the run by then.
    drop(program.initialize(&device, &data));
    drop(device);
    assert_eq!(mock.live_objects(), 0);
}
