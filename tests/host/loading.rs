use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use stream_executor::{Error, Kind, LoadFailure, Registry};
use stream_executor_mock::MockPlatform;
use stream_executor_mock::mocks::{MockFactory, OnePlugin};
use stream_executor_sdk::{Plugin, Registrar};

use crate::support::{every_kind, library, warnings};

fn load(registry: &mut Registry, path: impl AsRef<Path>) -> Result<(), Error> {
    // SAFETY: every library here is this workspace's own.
    unsafe { registry.load(path) }
}

fn compile(folder: &Path, name: &str, source: &str) -> PathBuf {
    let (file, library) = (folder.join(format!("{name}.c")), folder.join(format!("{name}.so")));
    fs::write(&file, format!("#include <stream_executor.h>\n{source}")).unwrap();
    let include = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/../executor/abi/include");
    let status = Command::new("cc")
        .args(["-shared", "-fPIC", include, "-o"])
        .args([&library, &file])
        .status();
    assert!(status.unwrap().success());
    library
}

fn c_plugin(major: &str, body: &str) -> String {
    format!(
        "static se_status entries(void *self, const se_host *host, se_sink errors) {{ {body} }}
         static const se_plugin plugin = {{SE_SIZE(se_plugin, register_entries), {major}, 0, \"c\", 0, entries}};
         const se_plugin *stream_executor_plugin(size_t index) {{ return index ? 0 : &plugin; }}"
    )
}

/// The error of an attempt, after checking that it left a registry as it was.
fn refusal(attempt: impl FnOnce(&mut Registry) -> Result<(), Error>) -> Error {
    let mut registry = Registry::with(&MockPlatform::new().with_kinds([Kind::BLAS])).unwrap();
    let error = attempt(&mut registry).unwrap_err();
    assert_eq!(registry.platforms(), ["mock"]);
    assert_eq!(registry.providers("mock").len(), 1);
    registry.open("mock").unwrap().blas().unwrap();
    error
}

fn cause(error: Error) -> LoadFailure {
    let Error::PluginLoad { cause, .. } = error else { panic!("{error}") };
    cause
}

#[test]
fn a_file_that_is_missing_or_no_plugin_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let cause_of = |path: &Path| cause(refusal(|registry| load(registry, path)));
    assert!(matches!(cause_of(&folder.path().join("absent.so")), LoadFailure::Unreadable { .. }));

    let whole = fs::read(library("mock")).unwrap();
    for contents in [&b""[..], b"not a library", &whole[..whole.len() / 20]] {
        fs::write(folder.path().join("file.so"), contents).unwrap();
        assert!(matches!(
            cause_of(&folder.path().join("file.so")),
            LoadFailure::NotALibrary { .. }
        ));
    }
    assert!(matches!(cause_of(folder.path()), LoadFailure::NotALibrary { .. }));
    let unresolved = compile(
        folder.path(),
        "unresolved",
        &c_plugin("SE_ABI_MAJOR", "int absent(void); return absent();"),
    );
    assert!(
        matches!(cause_of(&unresolved), LoadFailure::NotALibrary { reason, .. } if reason.contains("absent"))
    );
    assert_eq!(
        cause_of(&compile(folder.path(), "other", "int unrelated;")),
        LoadFailure::NotAPlugin
    );
}

#[test]
fn another_major_version_is_refused_before_any_of_its_code_is_called() {
    let folder = tempfile::tempdir().unwrap();
    let newer = compile(folder.path(), "newer", &c_plugin("SE_ABI_MAJOR + 1", "__builtin_trap();"));
    assert!(matches!(
        refusal(|registry| load(registry, newer)),
        Error::AbiMismatch { found: 2, expected: 1, .. }
    ));
}

#[test]
fn a_plugin_in_c_can_log_and_refuse() {
    let folder = tempfile::tempdir().unwrap();
    let body =
        r#"host->log(SE_LOG_WARN, "giving up"); return se_fail(errors, SE_FAILED, "no licence");"#;
    let plugin = compile(folder.path(), "refuses", &c_plugin("SE_ABI_MAJOR", body));
    let log = warnings(|| {
        assert!(matches!(
            cause(refusal(|registry| load(registry, plugin))), LoadFailure::Refused { reason, .. } if reason == "no licence"));
    });
    assert!(log.contains("giving up"), "{log}");
}

#[test]
fn a_duplicate_registers_none_of_its_entries() {
    let loaded = refusal(|registry| load(registry, library("mock")));
    assert!(loaded.to_string().ends_with("load only one of the two"), "{loaded}");
    assert!(matches!(cause(loaded), LoadFailure::Duplicate { owner, .. } if owner == "mock"));

    let last_is_taken = OnePlugin::new(|to| {
        to.factory("mock", &Kind::FFT, "new", MockFactory::new());
        to.factory("mock", &Kind::BLAS, "mock", MockFactory::new());
    });
    assert!(matches!(
        cause(refusal(|registry| registry.register(&last_is_taken))),
        LoadFailure::Duplicate { .. }
    ));
}

#[test]
fn loading_a_plugin_that_is_built_in_says_so_and_how_to_replace_it() {
    let mut registry = Registry::new();
    registry.register_linked().unwrap();
    let error = load(&mut registry, library("cpu")).unwrap_err();
    let message = error.to_string();
    assert!(message.contains("is built in, so it needs no loading"), "{message}");
    assert!(message.contains("before calling `register_linked`"), "{message}");
    assert_eq!(error.code(), "plugin-load");
    assert!(matches!(cause(error), LoadFailure::Duplicate { owner, .. } if owner == "cpu"));
}

#[test]
fn a_clash_with_a_built_in_plugin_of_another_name_says_how_to_leave_that_one_out() {
    let rival = MockPlatform::new().posing_as("cpu", 0);
    let rival_first = Registry::with(&rival).unwrap().register_linked().unwrap_err();
    let mut registry = Registry::new();
    registry.register_linked().unwrap();
    let rival_last = registry.register(&rival).unwrap_err();
    for message in [rival_first.to_string(), rival_last.to_string()] {
        assert!(message.contains("one of the two is built in"), "{message}");
        assert!(message.contains("`Registry::new()`"), "{message}");
    }
}

#[test]
fn an_empty_registry_points_to_the_built_in_plugins_and_not_to_features() {
    let message = Registry::new().open("cpu").unwrap_err().to_string();
    assert!(message.contains("`Registry::discover()`"), "{message}");
    assert!(!message.contains("feature"), "{message}");
}

#[test]
fn a_plugin_that_panics_registers_none_of_its_entries() {
    struct Panics;
    impl Plugin for Panics {
        const NAME: &'static std::ffi::CStr = c"panics";

        fn register(&self, registrar: &mut Registrar<'_>) -> stream_executor_sdk::Result<()> {
            MockPlatform::new().posing_as("half-done", 1).register(registrar)?;
            panic!("a bug")
        }
    }
    assert!(matches!(
        cause(refusal(|registry| registry.register(&Panics))), LoadFailure::Panicked { message, .. } if message == "a bug"));
}

#[test]
fn a_loaded_plugin_takes_the_place_of_the_linked_one_and_computes() {
    let mut registry = Registry::new();
    load(&mut registry, library("cpu")).unwrap();
    assert_eq!(registry.platforms(), ["cpu"]);
    registry.register_linked().unwrap();

    let (device, (program, constants)) = (registry.open("cpu:3").unwrap(), every_kind());
    let (x, mut y) = (
        device.upload(&[1.0f32; 32]).unwrap(),
        device.zeros(stream_executor::DType::F32, 8).unwrap(),
    );
    let mut model = program.initialize(&device, &constants).unwrap();
    model.execute(&device.stream().unwrap(), &[("x", &x)], &mut [("y", &mut y)]).unwrap();
    // Fourteen windows sum to 0.6, and the two on the padding to 0.4.
    assert!(y.to_vec::<f32>().unwrap().iter().all(|y| (y - 0.92f32.tanh()).abs() < 1e-6));
}

#[test]
fn the_rocm_library_registers_with_or_without_rocm() {
    let mut registry = Registry::new();
    load(&mut registry, library("rocm")).unwrap();
    assert!(Kind::STANDARD.iter().all(|kind| registry.has("rocm", kind)));
    if !Path::new("/dev/kfd").exists() {
        let error = registry.open("rocm").unwrap_err();
        assert!(
            matches!(&error, Error::PlatformUnavailable { reason, .. } if reason.contains("/dev/kfd")),
            "{error}"
        );
    }
}
