//! A `mockall` expectation that is not met fails the test, whichever object has it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use stream_executor::DType::F32;
use stream_executor::{Descriptor, DeviceInfo, Kind, Layout, Registry};
use stream_executor_mock::mocks::{
    MockDevice, MockEvent, MockFactory, MockLibrary, MockPlan, MockPlatform, MockStream, OnePlugin,
};
use stream_executor_sdk::{Factory, Library, Packing};

use crate::support::warnings;

#[track_caller]
fn assert_fails_for(method: &str, test: impl FnOnce()) {
    let payload = catch_unwind(AssertUnwindSafe(test)).expect_err("the test passed");
    let message = payload.downcast_ref::<String>().unwrap();
    assert!(message.contains(method) && message.contains("fewer than expected"), "{message}");
}

/// Opens a device on a platform of mocks, with one unmet expectation on the mock named `unmet`.
fn open_a_device(unmet: &'static str) {
    let calls_of = move |mock: &str| usize::from(mock == unmet);
    let mut device = MockDevice::new();
    device.expect_allocate().times(calls_of("MockDevice"));
    device.expect_create_stream().returning(move || {
        let mut stream = MockStream::new();
        stream.expect_zero().times(calls_of("MockStream"));
        Ok(stream)
    });
    device.expect_create_event().returning(move |_| {
        let mut event = MockEvent::new();
        event.expect_is_done().times(calls_of("MockEvent"));
        Ok(event)
    });
    let mut platform = MockPlatform::new();
    platform.expect_devices().return_const(Ok(vec![DeviceInfo::new("Mine", "mine", 1 << 20)]));
    platform.expect_open().withf(|ordinal| *ordinal == 1).times(calls_of("MockPlatform"));
    platform.expect_open().return_once(|_| Ok(device));
    let plugin = OnePlugin::new(|to| to.platform("mine", -1, platform));
    Registry::with(&plugin).unwrap().open("mine:0").unwrap();
}

#[test]
fn an_unmet_expectation_of_a_platform_or_its_objects_fails_the_test() {
    open_a_device("none");
    for mock in ["MockPlatform", "MockDevice", "MockStream", "MockEvent"] {
        assert_fails_for(mock, || open_a_device(mock));
    }
}

fn registry_with(factory: impl Factory) -> Registry {
    let platform = stream_executor_mock::MockPlatform::new().with_kinds([]);
    let mut registry = Registry::with(&platform).unwrap();
    registry
        .register(&OnePlugin::new(|to| to.factory("mock", &Kind::BLAS, "mine", factory)))
        .unwrap();
    registry
}

fn opening(library: MockLibrary) -> MockFactory {
    let mut factory = MockFactory::new();
    factory.expect_open().return_once(|_| Ok(Box::new(library)));
    factory
}

/// Builds a product with `plan`, which expects a launch, and never launches it.
fn build_without_launching(mut plan: MockPlan) {
    plan.expect_execute().once();
    let mut library = MockLibrary::new();
    library.expect_algorithms().returning(|_| Ok(vec!["only".into()]));
    library.expect_plan().return_once(|_, _| Ok(Box::new(plan)));
    let square = || Layout::dense(F32, [2, 2]);
    let gemm =
        Descriptor::new("gemm").read("a", square()).read("b", square()).write("out", square());
    _ = registry_with(opening(library)).open("mock").unwrap().blas().unwrap().plan(&gemm);
}

#[test]
fn an_unmet_expectation_of_a_factory_a_library_or_a_plan_fails_the_test() {
    assert_fails_for("MockFactory::open", || {
        let mut factory = MockFactory::new();
        factory.expect_open().once();
        registry_with(factory);
    });
    assert_fails_for("MockLibrary::plan", || {
        let mut library = MockLibrary::new();
        library.expect_plan().once();
        registry_with(opening(library)).open("mock").unwrap().blas().unwrap();
    });
    assert_fails_for("MockPlan::execute", || build_without_launching(MockPlan::plain()));
}

/// The host releases such a plan while the plugin is still handing it over.
#[test]
fn an_unmet_expectation_of_a_plan_that_the_host_refuses_does_not_abort() {
    let mut plan = MockPlan::new();
    plan.expect_workspace_bytes().return_const(0usize);
    plan.expect_needs_warm_up().return_const(false);
    plan.expect_packings().return_const(vec![Packing::new(0, 16, "not a constant")]);
    assert_fails_for("MockPlan::execute", || build_without_launching(plan));
}

#[test]
fn a_real_plugins_panic_in_drop_is_only_logged() {
    struct Buggy;
    impl Factory for Buggy {
        fn open(&self, _: usize) -> stream_executor_sdk::Result<Box<dyn Library>> {
            unreachable!()
        }
    }
    impl Drop for Buggy {
        fn drop(&mut self) {
            panic!("a bug");
        }
    }
    drop(MockFactory::new());
    assert!(warnings(|| drop(registry_with(Buggy))).contains("a bug"));
}
