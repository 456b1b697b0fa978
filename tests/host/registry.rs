use std::thread;

use stream_executor::{DeviceInfo, Error, Kind, Registry};
use stream_executor_mock::mocks::{MockFactory, MockLibrary, OnePlugin};
use stream_executor_mock::{CallKind, Fault, MockPlatform};

use crate::support::{logged, mock, warnings};

#[test]
fn the_four_ways_to_lack_dnn_are_four_errors_and_none_is_logged() {
    let log = logged(tracing::Level::TRACE, || {
        let empty = Registry::new();
        assert!(!empty.has("rocm", &Kind::DNN));
        assert!(matches!(empty.default_provider("rocm", &Kind::DNN), Err(Error::EmptyRegistry)));
        assert!(matches!(empty.open("auto"), Err(Error::EmptyRegistry)));

        let mock = MockPlatform::new().with_kinds([Kind::BLAS, Kind::FFT]);
        let registry = Registry::with(&mock).unwrap();
        let error = registry.open("rocm").unwrap_err();
        assert!(
            matches!(&error, Error::UnknownPlatform { registered, .. } if registered == &["mock"]),
            "{error}"
        );

        let device = registry.open("mock").unwrap();
        let error = device.dnn().unwrap_err();
        assert!(
            matches!(&error, Error::KindNotRegistered { registered, .. } if registered == &[Kind::BLAS, Kind::FFT]),
            "{error}"
        );

        mock.fail_next(
            CallKind::OpenLibrary,
            Fault::Unavailable("librocfft.so.0 is missing".into()),
        );
        let error = device.fft().unwrap_err();
        assert!(
            matches!(&error, Error::ProviderUnavailable { reason, .. } if reason.contains("librocfft")),
            "{error}"
        );
        device.blas().unwrap();
    });
    assert_eq!(log, "");
}

fn add_provider(registry: &mut Registry, kind: &Kind, name: &str) {
    let mut factory = MockFactory::new();
    factory.expect_open().returning(|_| Ok(Box::new(MockLibrary::new())));
    registry.register(&OnePlugin::new(|to| to.factory("mock", kind, name, factory))).unwrap();
}

#[test]
fn a_provider_is_the_one_asked_for_else_the_platforms_own_else_the_only_one() {
    let mut registry = Registry::with(&MockPlatform::new().with_kinds([Kind::BLAS])).unwrap();
    let (device, sparse) = (registry.open("mock").unwrap(), Kind::new("sparse"));
    add_provider(&mut registry, &Kind::BLAS, "other");
    assert_eq!(device.blas().unwrap().provider(), "mock");
    assert_eq!(
        device.with_provider(&Kind::BLAS, "other").unwrap().blas().unwrap().provider(),
        "other"
    );
    assert!(matches!(
        device.with_provider(&Kind::BLAS, "absent"),
        Err(Error::UnknownProvider { .. })
    ));

    add_provider(&mut registry, &sparse, "first");
    assert_eq!(device.library(&sparse).unwrap().provider(), "first");
    add_provider(&mut registry, &sparse, "second");
    assert!(
        matches!(device.library(&sparse), Err(Error::AmbiguousProvider { registered, .. }) if registered.len() == 2)
    );
}

#[test]
fn a_device_and_each_of_its_libraries_are_opened_once_from_many_threads() {
    let mock = MockPlatform::new();
    let registry = Registry::with(&mock).unwrap();
    let libraries: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> =
            (0..8).map(|_| scope.spawn(|| registry.open("mock").unwrap().dnn().unwrap())).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!([CallKind::OpenDevice, CallKind::OpenLibrary].map(|kind| mock.count(kind)), [1, 1]);
    drop(libraries);
    assert_eq!(mock.live_objects(), 0);
}

fn gpu(integrated: bool, problem: Option<&str>) -> DeviceInfo {
    let mut info = DeviceInfo::new("GPU", "target", 1 << 20);
    (info.integrated, info.problem) = (integrated, problem.map(str::to_owned));
    info
}

fn machine(rocm: &MockPlatform, cuda: &MockPlatform) -> Registry {
    let mut registry = Registry::with(&MockPlatform::new().posing_as("cpu", 0)).unwrap();
    registry.register(&cuda.clone().posing_as("cuda", 200)).unwrap();
    registry.register(&rocm.clone().posing_as("rocm", 300)).unwrap();
    registry
}

#[test]
fn auto_prefers_rocm_then_cuda_and_a_discrete_gpu_to_an_integrated_one() {
    let with = |gpus: &[DeviceInfo]| MockPlatform::new().with_devices(gpus.to_vec());
    let (discrete, integrated) = (gpu(false, None), gpu(true, None));
    for (rocm, cuda, expected) in [
        (vec![discrete.clone()], vec![discrete.clone()], "rocm:0"),
        (vec![integrated.clone(), discrete.clone()], vec![], "rocm:1"),
        (vec![integrated.clone()], vec![discrete], "cuda:0"),
        (vec![integrated], vec![], "rocm:0"),
        (vec![], vec![], "cpu:0"),
    ] {
        let registry = machine(&with(&rocm), &with(&cuda));
        assert_eq!(warnings(|| assert_eq!(registry.open("auto").unwrap().name(), expected)), "");
    }
}

#[test]
fn auto_warns_of_a_gpu_that_it_passes_over_and_a_named_device_never_falls_back() {
    let (rocm, cuda) =
        (MockPlatform::new().with_devices([gpu(false, Some("no kernels"))]), MockPlatform::new());
    let registry = machine(&rocm, &cuda);
    let broken = || {
        cuda.fail_next(CallKind::ListDevices, Fault::Unavailable("the driver is too old".into()))
    };

    broken();
    let log = warnings(|| {
        let device = registry.open("auto").unwrap();
        let passed: Vec<_> = device.passed_over().iter().map(ToString::to_string).collect();
        assert_eq!(
            (device.name(), passed.join("; ").as_str()),
            ("cpu:0", "rocm:0: no kernels; cuda: the driver is too old")
        );
    });
    assert!(log.contains("no kernels") && log.contains("too old"), "{log}");

    broken();
    assert!(matches!(registry.open("cuda"), Err(Error::PlatformUnavailable { .. })));
    for name in ["cuda:1", "cuda:-1", "cuda:first"] {
        assert!(
            matches!(registry.open(name), Err(Error::NoSuchDevice { available, .. }) if available == ["cuda:0"])
        );
    }
}

#[test]
fn auto_passes_over_a_platform_only_for_the_kinds_that_are_needed() {
    let registry = machine(&MockPlatform::new().with_kinds([Kind::BLAS]), &MockPlatform::new());
    assert_eq!(registry.open_for("auto", &[Kind::BLAS]).unwrap().name(), "rocm:0");
    assert_eq!(registry.open_for("auto", &[Kind::DNN]).unwrap().name(), "cuda:0");
}

#[test]
fn auto_never_takes_the_mock() {
    let registry = Registry::with(&mock().0).unwrap();
    assert!(matches!(registry.open("auto"), Err(Error::NoUsableDevice { .. })));
}
