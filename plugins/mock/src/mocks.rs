//! `mockall` mocks of the SDK's traits, and a plugin that hands them to a registry.
//!
//! An expectation that was not met panics where the host drops its last handle to the mock.
//!
//! ```
//! use stream_executor::{Error, Kind, Registry};
//! use stream_executor_mock::mocks::{MockFactory, OnePlugin};
//! use stream_executor_mock::{Fault, MockPlatform};
//!
//! let mut factory = MockFactory::new();
//! factory.expect_open().once().returning(|_| Err(Fault::Unavailable("no MIOpen".into())));
//!
//! let mut registry = Registry::with(&MockPlatform::new().with_kinds([]))?;
//! registry.register(&OnePlugin::new(|to| to.factory("mock", &Kind::DNN, "mine", factory)))?;
//! let dnn = registry.open("mock")?.dnn();
//! assert!(matches!(dnn, Err(Error::ProviderUnavailable { .. })));
//! # Ok::<(), Error>(())
//! ```

// The mocks' methods are generated, and mean what the SDK's do.
#![allow(missing_docs)]

use std::time::Duration;

use mockall::mock;
use parking_lot::Mutex;
use stream_executor_sdk::{
    self as sdk, Descriptor, DeviceInfo, Direction, Error, HostCall, Launch, Memory, NativeStream,
    Packing, Registrar, Result, Space,
};

mock! {
    pub Platform {}
    impl sdk::Platform for Platform {
        type Device = MockDevice;
        fn devices(&self) -> Result<Vec<DeviceInfo>>;
        fn open(&self, ordinal: usize) -> Result<MockDevice>;
    }
}

mock! {
    pub Device {}
    impl sdk::Device for Device {
        type Stream = MockStream;
        fn allocate(&self, space: Space, bytes: usize) -> Result<Memory>;
        fn create_stream(&self) -> Result<MockStream>;
        fn create_event(&self, timed: bool) -> Result<MockEvent>;
    }
}

mock! {
    pub Stream {}
    impl sdk::Stream for Stream {
        type Event = MockEvent;
        unsafe fn copy(&self, direction: Direction, to: *mut u8, from: *const u8, bytes: usize) -> Result<()>;
        unsafe fn zero(&self, to: *mut u8, bytes: usize) -> Result<()>;
        unsafe fn launch(&self, launch: &Launch) -> Result<()>;
        unsafe fn call_host(&self, call: HostCall) -> Result<()>;
        fn record(&self, event: &MockEvent) -> Result<()>;
        fn wait(&self, event: &MockEvent) -> Result<()>;
        fn synchronize(&self) -> Result<()>;
    }
}

mock! {
    pub Event {}
    impl sdk::Event for Event {
        fn is_done(&self) -> Result<bool>;
        fn synchronize(&self) -> Result<()>;
        fn elapsed_since(&self, start: &Self) -> Result<Duration>;
    }
}

mock! {
    pub Factory {}
    impl sdk::Factory for Factory {
        fn probe(&self) -> Result<()>;
        fn open(&self, ordinal: usize) -> Result<Box<dyn sdk::Library>>;
    }
}

mock! {
    pub Library {}
    impl sdk::Library for Library {
        fn algorithms(&self, descriptor: &Descriptor) -> Result<Vec<sdk::Algorithm>>;
        fn plan(&self, descriptor: &Descriptor, algorithm: &str) -> Result<Box<dyn sdk::Plan>>;
    }
}

mock! {
    pub Plan {}
    impl sdk::Plan for Plan {
        fn workspace_bytes(&self) -> usize;
        fn needs_warm_up(&self) -> bool;
        fn packings(&self) -> Vec<Packing>;
        unsafe fn pack(&self, stream: NativeStream, operand: usize, from: *const u8, to: *mut u8) -> Result<()>;
        unsafe fn execute(&self, stream: NativeStream, arguments: &[*mut u8]) -> Result<()>;
    }
}

/// Lets the panic of an unmet expectation, which comes when a mock's fields are dropped, reach the test.
macro_rules! report_unmet_expectations {
    ($($mock:ty),*) => {$(
        impl Drop for $mock {
            fn drop(&mut self) {
                sdk::export::expectations::note_dropped_mock();
            }
        }
    )*};
}

report_unmet_expectations!(MockPlatform, MockDevice, MockStream, MockEvent);
report_unmet_expectations!(MockFactory, MockLibrary, MockPlan);

impl MockPlan {
    /// A plan that needs no workspace, warm-up or packing. Only `execute` is left to expect.
    pub fn plain() -> Self {
        let mut plan = Self::new();
        plan.expect_workspace_bytes().return_const(0usize);
        plan.expect_needs_warm_up().return_const(false);
        plan.expect_packings().return_const(Vec::new());
        plan
    }
}

/// A plugin whose registration is a closure. It can be registered once, so it can give mocks away.
pub struct OnePlugin<F>(Mutex<Option<F>>);

impl<F: FnOnce(&mut Registrar<'_>) + Send> OnePlugin<F> {
    pub fn new(register: F) -> Self {
        Self(Mutex::new(Some(register)))
    }
}

impl<F: FnOnce(&mut Registrar<'_>) + Send> sdk::Plugin for OnePlugin<F> {
    const NAME: &'static std::ffi::CStr = c"test";

    fn register(&self, registrar: &mut Registrar<'_>) -> Result<()> {
        let Some(register) = self.0.lock().take() else {
            return Err(Error::Failed("it has been registered before".to_owned()));
        };
        register(registrar);
        Ok(())
    }
}
