//! The host's own logic, tested with no hardware.

use stream_executor::{DeviceInfo, Error, Registry, Result};
use stream_executor_mock::{CallKind, Fault, MockPlatform};

use crate::classifier::{Classifier, LARGEST_BATCH};
use crate::session::Sample;

const SAMPLE: Sample = [1.0, 2.0, 3.0, 4.0];

/// A mock computes nothing, so this one is told to give `score` for everything.
fn scoring(score: f32) -> MockPlatform {
    let mock = MockPlatform::new();
    mock.on_launch("softmax", move |launch| {
        let len = launch.descriptor().operand("out").unwrap().len();
        launch.write("out", &vec![score; len]);
    });
    mock
}

/// A machine with two GPUs, whose scores tell them apart.
fn two_gpus() -> Result<(Registry, MockPlatform, MockPlatform)> {
    let (rocm, cuda) = (scoring(0.25).posing_as("rocm", 300), scoring(0.5).posing_as("cuda", 200));
    let mut registry = Registry::with(&rocm)?;
    registry.register(&cuda)?;
    Ok((registry, rocm, cuda))
}

#[test]
fn the_backend_is_chosen_by_name() -> Result<()> {
    let (registry, ..) = two_gpus()?;
    for (backend, score) in [("auto", 0.25), ("rocm:0", 0.25), ("cuda", 0.5)] {
        assert_eq!(Classifier::new(&registry, backend, &[])?.classify(&[SAMPLE])?, [[score; 2]]);
    }
    assert!(matches!(Classifier::new(&registry, "tpu", &[]), Err(Error::UnknownPlatform { .. })));
    Ok(())
}

#[test]
fn classifying_neither_plans_nor_allocates() -> Result<()> {
    let mock = scoring(0.5);
    let registry = Registry::with(&mock)?;
    let mut classifier = Classifier::new(&registry, "mock", &[])?;
    mock.take_calls();

    classifier.classify(&vec![SAMPLE; LARGEST_BATCH + 1])?;

    // Two batches, each a product and a softmax.
    let counts = [CallKind::Launch, CallKind::Plan, CallKind::Allocate].map(|it| mock.count(it));
    assert_eq!(counts, [4, 0, 0]);
    Ok(())
}

#[test]
fn a_small_device_gets_smaller_batches() -> Result<()> {
    let mock = scoring(0.5).with_devices([DeviceInfo::new("Small", "mock", 32 << 10)]);
    let registry = Registry::with(&mock)?;
    let mut classifier = Classifier::new(&registry, "mock", &[])?;
    mock.take_calls();

    let scores = classifier.classify(&vec![SAMPLE; LARGEST_BATCH])?;

    assert_eq!(scores, vec![[0.5; 2]; LARGEST_BATCH]);
    assert!(mock.count(CallKind::Launch) > 2);
    Ok(())
}

#[test]
fn a_full_device_is_an_error_and_leaks_nothing() -> Result<()> {
    let mock = MockPlatform::new();
    mock.on_call(|call| match call.kind {
        CallKind::Allocate => Err(Fault::OutOfMemory("another process holds it all".to_owned())),
        _ => Ok(()),
    });
    let registry = Registry::with(&mock)?;

    assert!(matches!(Classifier::new(&registry, "mock", &[]), Err(Error::OutOfMemory { .. })));
    assert_eq!(mock.live_objects(), 0);
    Ok(())
}

#[test]
fn a_spare_takes_over_from_a_lost_device_until_there_is_none() -> Result<()> {
    let (registry, rocm, cuda) = two_gpus()?;
    let mut classifier = Classifier::new(&registry, "rocm", &["cuda"])?;
    assert_eq!(classifier.classify(&[SAMPLE])?, [[0.25; 2]]);

    rocm.lose_devices();
    assert_eq!(classifier.classify(&[SAMPLE])?, [[0.5; 2]]);
    assert_eq!((classifier.device().name(), rocm.live_objects()), ("cuda:0", 0));

    cuda.lose_devices();
    assert_eq!(classifier.classify(&[SAMPLE]).unwrap_err().code(), "device-failure");
    Ok(())
}
