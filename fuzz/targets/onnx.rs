//! Any bytes are refused with a typed error, or are a model that imports and initializes without a
//! panic.

#![no_main]

use stream_executor::{DeviceInfo, Error, Layout, Registry, Result, Tensor};
use stream_executor_mock::MockPlatform;
use stream_executor_onnx::{Dimension, ImportOptions, Model, Precision, Signature, limits};

/// The mock's memory is real, so a larger model has to be refused.
const MEMORY_BYTES: u64 = 1 << 20;
/// The length of each axis that a model leaves open.
const OPEN_LENGTH: usize = 2;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Err(error) = initialize(bytes) {
        let message = error.to_string();
        assert!(!matches!(error, Error::PluginPanicked { .. }), "{message}");
        assert!(!message.contains(|it: char| it.is_control() && it != '\n'), "{message}");
    }
});

fn initialize(bytes: &[u8]) -> Result<()> {
    let model = Model::from_bytes(bytes)?;
    let precision = if bytes.len().is_multiple_of(4) { Precision::F16 } else { Precision::Model };
    let options = ImportOptions::default().precision(precision);
    let imported = model.import(&signature(&model)?, &options)?;

    let info = DeviceInfo::new("Mock device", "mock", MEMORY_BYTES);
    let mock = MockPlatform::new().with_devices([info]);
    let device = Registry::with(&mock).unwrap().open("mock").unwrap();
    let outcome = imported.program.initialize(&device, &imported.constants).map(drop);
    drop(device);
    assert_eq!(mock.live_objects(), 0);
    outcome
}

/// The model's own shapes, with ones for each input whose value decides a shape.
fn signature(model: &Model) -> Result<Signature> {
    let length = |dimension: &Dimension| match dimension {
        Dimension::Fixed(length) => *length,
        _ => OPEN_LENGTH,
    };
    let mut signature = Signature::new();
    for port in model.inputs().iter().filter(|port| !port.has_default) {
        let Ok(dtype) = port.dtype else { continue };
        let shape: Vec<_> = port.shape.iter().flatten().map(length).collect();
        let count = Layout::dense(dtype, shape.clone()).len();
        signature = if port.is_static && count <= limits::MAX_STATIC_INPUT {
            let ones = 1_u128.to_le_bytes()[..dtype.size()].repeat(count);
            signature.value(&port.name, Tensor::from_bytes(dtype, shape, ones)?)
        } else {
            signature.shape(&port.name, shape)
        };
    }
    Ok(signature)
}
