//! A plugin of an older or a newer minor version works. `tables.c` says how each table differs.

use std::time::Duration;

use stream_executor::doctor::Severity;
use stream_executor::{DType::F32, Descriptor, Error, Kind, Layout, Options, Registry, Result};

use crate::compile;

/// What the host makes of the fields that only the newer plugin has.
#[derive(Debug, PartialEq)]
struct Seen {
    is_integrated: bool,
    warms_up: bool,
    is_reproducible: bool,
    elapsed: Option<Duration>,
    vendor_status: Option<i64>,
    gpu_is_usable: bool,
    library_version: String,
    severity: Severity,
    capture_is_called: bool,
}

/// Checks what both plugins can do, and gives the rest.
fn exercise(flag: &str) -> Result<Seen> {
    let folder = tempfile::tempdir().unwrap();
    let mut registry = Registry::new();
    // SAFETY: the plugin keeps the header's rules.
    unsafe { registry.load(compile("cli/tests/c_plugins/tables.c", &[flag], folder.path())) }?;
    let (device, sums) = (registry.open("skewed")?, Kind::new("sums"));

    let add = Descriptor::new("add")
        .read("x", Layout::dense(F32, [1]))
        .read("k", Layout::dense(F32, [1]))
        .write("out", Layout::dense(F32, [2]));
    let (x, k, mut out) =
        (device.upload(&[1.0f32])?, device.upload(&[2.0f32])?, device.zeros(F32, 2)?);
    let plan = device.library(&sums)?.plan_with_constants(&add, &[("k", &k)])?;
    let stream = device.stream()?;
    let start = stream.record()?;
    stream.launch(&plan, &[("x", &x)], &mut [("out", &mut out)])?;
    let end = stream.record()?;
    let out = out.to_vec::<f32>()?;
    assert_eq!((plan.algorithm(), out[0]), ("only", 21.0));

    let failure = device.library(&sums)?.plan(&Descriptor::new("subtract")).unwrap_err();
    assert!(failure.to_string().contains("no such op"), "{failure}");
    let deterministic = device.with_options(Options::default().deterministic(true));
    let report = registry.diagnose(None)?;
    let (_, found) = report.platforms().next().unwrap();
    assert_eq!((device.info().name.as_str(), found.findings[0].fix.as_str()), ("Skewed", "none"));

    Ok(Seen {
        is_integrated: device.info().integrated,
        warms_up: out[1] > 1.0,
        is_reproducible: (deterministic.library(&sums)?)
            .plan_with_constants(&add, &[("k", &k)])
            .is_ok(),
        elapsed: end.elapsed_since(&start).ok(),
        vendor_status: if let Error::Vendor { status, .. } = failure { Some(status) } else { None },
        gpu_is_usable: found.gpus[0].usable,
        library_version: found.libraries[0].version.clone(),
        severity: found.findings[0].severity,
        capture_is_called: registry
            .capture_diagnosis(None, &folder.path().join("capture"))
            .is_err(),
    })
}

#[test]
fn what_an_older_plugins_tables_lack_is_taken_as_zero() {
    let zeros = Seen {
        is_integrated: false,
        warms_up: false,
        is_reproducible: true,
        elapsed: None,
        vendor_status: None,
        gpu_is_usable: false,
        library_version: String::new(),
        severity: Severity::Error,
        capture_is_called: false,
    };
    assert_eq!(exercise("-DNEWER=0").unwrap(), zeros);
}

#[test]
fn a_newer_plugins_tables_are_read_as_far_as_the_host_knows_them() {
    let as_set = Seen {
        is_integrated: true,
        warms_up: true,
        is_reproducible: false,
        elapsed: Some(Duration::from_secs(2)),
        vendor_status: Some(7),
        gpu_is_usable: true,
        library_version: "2".to_owned(),
        severity: Severity::Warning,
        capture_is_called: true,
    };
    assert_eq!(exercise("-DNEWER=1").unwrap(), as_set);
}
