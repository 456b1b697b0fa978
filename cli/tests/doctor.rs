//! `doctor` on made-up machines. Each code is triggered, and then narrowly missed.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

const NODES: &str = "sys/class/kfd/kfd/topology/nodes";
const KERNELS: &str = "opt/rocm/lib/rocblas/library";
const OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";
const GFX90A: u32 = 90010;
const GFX1031: u32 = 100301;
const GFX1036: u32 = 100306;
const GFX1100: u32 = 110000;
const GFX1151: u32 = 110501;
const GFX1201: u32 = 120001;
const PACKAGES: &str = "env/lib/python3.12/site-packages";

struct Machine {
    root: TempDir,
    variables: Vec<(String, String)>,
}

impl Machine {
    fn bare() -> Self {
        Self { root: tempfile::tempdir().unwrap(), variables: Vec::new() }.mode("", 0o755)
    }

    /// A healthy ROCm 6.4, with a GPU for each `gfx_target_version`.
    fn amd(targets: &[u32]) -> Self {
        let mut machine = Self::bare()
            .file(&format!("{NODES}/0/properties"), "cpu_cores_count 8\nsimd_count 0")
            .node("dev/kfd");
        for (node, target) in (1..).zip(targets) {
            let (minor, location) = (127 + node, node << 8);
            let properties = format!(
                "simd_count 4\ngfx_target_version {target}\ndrm_render_minor {minor}\nlocation_id {location}\ndomain 0\nunique_id 987654321{node}"
            );
            machine = machine
                .file(&format!("{NODES}/{node}/properties"), &properties)
                .node(&format!("dev/dri/renderD{minor}"))
                .card(node, "0x1002");
        }
        for name in [
            "libamdhip64.so.6",
            "libhiprtc.so.6",
            "librocblas.so.4",
            "libMIOpen.so.1",
            "librocfft.so.0",
        ] {
            machine = machine.file(&format!("opt/rocm/lib/{name}"), "");
        }
        for target in ["gfx90a", "gfx1030", "gfx1100", "gfx1201"] {
            machine = machine.file(&format!("{KERNELS}/TensileLibrary_lazy_{target}.dat"), "");
        }
        machine.file("opt/rocm/.info/version", "6.4.1-83")
    }

    /// A healthy CUDA 13 with one GPU, given the versions of its kernel module and of `libcuda`.
    fn nvidia(module: &str, library: &str) -> Self {
        let mut machine = Self::bare()
            .card(1, "0x10de")
            .file("sys/module/nvidia/version", module)
            .node("dev/nvidiactl")
            .node("dev/nvidia0");
        for name in [
            "libnvrtc.so.13",
            "libcublasLt.so.13",
            "libcudnn.so.9",
            "libcufft.so.12",
            &format!("libcuda.so.{library}"),
        ] {
            machine = machine.file(&format!("usr/lib/{name}"), "");
        }
        symlink(format!("libcuda.so.{library}"), machine.path("usr/lib/libcuda.so.1")).unwrap();
        machine
    }

    /// The same machine with HIP 7, in this release of ROCm.
    fn with_hip_7(self, release: &str) -> Self {
        self.moved("opt/rocm/lib/libamdhip64.so.6", "opt/rocm/lib/libamdhip64.so.7")
            .moved("opt/rocm/lib/libhiprtc.so.6", "opt/rocm/lib/libhiprtc.so.7")
            .moved("opt/rocm/lib/librocblas.so.4", "opt/rocm/lib/librocblas.so.5")
            .file("opt/rocm/.info/version", release)
    }

    fn with_kernels(self, target: &str) -> Self {
        self.file(&format!("{KERNELS}/TensileLibrary_lazy_{target}.dat"), "")
    }

    /// The path of the library of this name that would be loaded.
    fn library(&self, name: &str) -> String {
        let report = self.doctor(self.root.path(), &[]);
        let mut libraries = report["libraries"].as_array().unwrap().iter();
        libraries.find(|it| it["name"] == name).unwrap()["path"].as_str().unwrap().to_owned()
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    fn file(self, path: &str, text: &str) -> Self {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
        self
    }

    fn mode(self, path: &str, mode: u32) -> Self {
        fs::set_permissions(self.path(path), fs::Permissions::from_mode(mode)).unwrap();
        self
    }

    fn node(self, path: &str) -> Self {
        self.file(path, "").mode(path, 0o666)
    }

    fn card(self, bus: u32, vendor: &str) -> Self {
        let folder = format!("sys/bus/pci/devices/0000:{bus:02x}:00.0");
        self.file(&format!("{folder}/vendor"), vendor)
            .file(&format!("{folder}/class"), "0x030000")
            .file(&format!("{folder}/numa_node"), "-1")
    }

    fn without(self, path: &str) -> Self {
        fs::remove_file(self.path(path)).or_else(|_| fs::remove_dir_all(self.path(path))).unwrap();
        self
    }

    fn moved(self, from: &str, to: &str) -> Self {
        fs::create_dir_all(self.path(to).parent().unwrap()).unwrap();
        fs::rename(self.path(from), self.path(to)).unwrap();
        self
    }

    fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    fn doctor(&self, root: &Path, arguments: &[&str]) -> Value {
        // Through its descriptor, a user who cannot reach the build folder can still run it.
        let program = fs::File::open(env!("CARGO_BIN_EXE_stream-executor")).unwrap();
        let mut command = Command::new("/proc/self/fd/0");
        command
            .stdin(program)
            .args(["doctor", "--json", "--root"])
            .arg(root)
            .args(arguments)
            .env_clear()
            .envs(self.variables.clone());
        // No permission ever stops root.
        if self.root.path().metadata().unwrap().uid() == 0 {
            command.uid(65534).gid(65534);
        }
        let output = command.output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let has_error = report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .any(|finding| finding["severity"] == "error");
        assert_eq!(output.status.code(), Some(has_error.into()));
        report
    }

    /// Checks which GPUs are usable (`+` or `-` for each), the findings, and some of their words.
    #[track_caller]
    fn gives(&self, usable: &str, findings: &str, words: &[&str]) -> String {
        let report = self.doctor(self.root.path(), &[]);
        let all = |list: &str, show: fn(&Value) -> String| {
            report[list].as_array().unwrap().iter().map(show).collect::<Vec<_>>()
        };
        let marks =
            all("gpus", |gpu| if gpu["usable"] == true { "+" } else { "-" }.to_owned()).concat();
        let codes = all("findings", |f| {
            format!("{} {}", f["severity"].as_str().unwrap(), f["code"].as_str().unwrap())
        })
        .join(", ");
        assert_eq!((marks.as_str(), codes.as_str()), (usable, findings), "{report:#}");
        let text = report["findings"].to_string();
        assert!(words.iter().all(|word| text.contains(word)), "{text}");
        text
    }
}

#[test]
fn no_gpu_and_wsl() {
    Machine::bare().card(1, "0x8086").gives("", "info no-gpu", &[]);
    Machine::bare().card(1, "0x1002").node("dev/dxg").gives("", "info wsl", &["Windows"]);
    Machine::amd(&[GFX90A, GFX1100]).gives("++", "", &[]);
    Machine::nvidia("580.1", "580.1").gives("+", "", &[]);
}

#[test]
fn a_card_without_its_driver_or_its_node() {
    Machine::amd(&[GFX90A]).without("sys/class").gives(
        "",
        "error driver-not-loaded",
        &["0000:01:00.0", "modprobe amdgpu"],
    );
    Machine::bare().card(1, "0x10de").gives("", "error driver-not-loaded", &["modprobe nvidia"]);
    Machine::amd(&[GFX90A]).card(7, "0x1002").gives(
        "+",
        "error gpu-not-in-topology",
        &["0000:07:00.0"],
    );

    // An audio function, a card that a virtual machine has, and one that a container cannot read.
    let other = "sys/bus/pci/devices/0000:07:00.0";
    Machine::amd(&[GFX90A]).card(7, "0x1002").file(&format!("{other}/class"), "0x040300").gives(
        "+",
        "",
        &[],
    );
    let passed = Machine::amd(&[GFX90A]).card(7, "0x1002");
    symlink("../drivers/vfio-pci", passed.path(&format!("{other}/driver"))).unwrap();
    passed.gives("+", "", &[]);
    Machine::amd(&[GFX90A, GFX90A]).mode(&format!("{NODES}/2/properties"), 0).gives("+", "", &[]);
}

#[test]
fn device_nodes() {
    let two = || Machine::amd(&[GFX90A, GFX90A]);
    two().without("dev/kfd").gives("--", "error device-node-missing", &["--device /dev/kfd"]);
    two().without("dev/dri").gives("--", "error device-node-missing", &["renderD128"]);
    two().without("dev/dri/renderD128").gives("-+", "info device-node-missing", &[]);
    Machine::nvidia("580.1", "580.1").without("dev/nvidiactl").gives(
        "-",
        "error device-node-missing",
        &["--gpus all"],
    );

    let denied = two().mode("dev/dri/renderD129", 0o444).env("ROCR_VISIBLE_DEVICES", "0");
    let group = format!("--group-add {}", denied.path("dev/kfd").metadata().unwrap().gid());
    denied.gives("--", "error device-node-permission", &["renderD129", &group]);
    two().node("dev/dri/renderD140").mode("dev/dri/renderD140", 0).gives("++", "", &[]);
}

#[test]
fn missing_libraries() {
    let without = |name: &str| Machine::amd(&[GFX90A]).without(&format!("opt/rocm/lib/{name}"));
    without("libamdhip64.so.6").gives(
        "-",
        "error library-missing",
        &["libamdhip64.so.6", "/opt/rocm/lib"],
    );
    without("librocblas.so.4").gives("-", "error library-missing", &["rocBLAS"]);
    without("libMIOpen.so.1").gives("+", "warning library-missing", &["only `dnn` is lost"]);
    Machine::nvidia("580.1", "580.1").without("usr/lib/libcudnn.so.9").gives(
        "+",
        "warning library-missing",
        &["only `dnn` is lost"],
    );
}

#[test]
fn a_library_off_the_loaders_path_is_simply_used() {
    for (folder, variable, value) in [
        ("opt/rocm-6.4.1/lib", "UNUSED", ""),
        ("opt/rocm/core-7.9/lib", "UNUSED", ""),
        ("usr/lib64", "UNUSED", ""),
        ("srv/amd/lib", "ROCM_PATH", "/srv/amd"),
        ("srv/lib", "LD_LIBRARY_PATH", "/none:/srv/lib"),
        ("env/lib", "CONDA_PREFIX", "/env"),
        ("env/lib/python3.12/site-packages/_rocm_sdk_core/lib", "VIRTUAL_ENV", "/env"),
        ("usr/local/lib/python3.12/dist-packages/_rocm_sdk_core/lib", "UNUSED", ""),
        ("home/me/.local/lib/python3.12/site-packages/_rocm_sdk_core/lib", "HOME", "/home/me"),
    ] {
        Machine::amd(&[GFX90A]).moved("opt/rocm/lib", folder).env(variable, value).gives(
            "+",
            "",
            &[],
        );
    }
}

#[test]
fn versions() {
    let renamed = |from: &str, to: &str| {
        Machine::amd(&[GFX90A])
            .moved(&format!("opt/rocm/lib/{from}"), &format!("opt/rocm/lib/{to}"))
    };
    renamed("librocblas.so.4", "librocblas.so.5").gives(
        "-",
        "error mixed-versions",
        &["librocblas.so.5", "librocblas.so.4"],
    );
    Machine::amd(&[GFX90A]).file("opt/rocm-5.7.0/lib/librocblas.so.3", "").gives("+", "", &[]);

    renamed("libamdhip64.so.6", "libamdhip64.so.5").gives(
        "-",
        "error runtime-too-old",
        &["ROCm 5", "6 or 7"],
    );
    let newer_gpu = |release| Machine::amd(&[120001]).file("opt/rocm/.info/version", release);
    newer_gpu("6.1.2").gives("-", "error runtime-too-old", &["gfx1201", "6.2"]);
    newer_gpu("6.2.0").gives("+", "", &[]);

    Machine::nvidia("580.1", "580.2").gives("-", "error driver-mismatch", &["580.1", "580.2"]);
    Machine::nvidia("570.1", "570.1").gives(
        "-",
        "error driver-mismatch, error driver-mismatch, warning driver-mismatch",
        &["580"],
    );
}

#[test]
fn kernels_for_the_target() {
    Machine::amd(&[GFX1031]).gives(
        "-",
        "error no-kernels-for-target",
        &["gfx1030, gfx1100", "VERSION=10.3.0"],
    );
    Machine::amd(&[GFX1100, GFX1031]).gives(
        "+-",
        "error no-kernels-for-target",
        &["VERSION_2=10.3.0"],
    );
    assert!(
        !Machine::amd(&[100100])
            .gives("-", "error no-kernels-for-target", &["gfx1010"])
            .contains(OVERRIDE)
    );
    let redirected = |folder| Machine::amd(&[GFX90A]).env("ROCBLAS_TENSILE_LIBPATH", folder);
    redirected("/elsewhere").gives(
        "-",
        "error no-kernels-for-target",
        &["ROCBLAS_TENSILE_LIBPATH"],
    );
    redirected("/opt/rocm/lib/rocblas/library").gives("+", "", &[]);
}

#[test]
fn overrides() {
    for value in ["gfx1030", "10.3", "\"10.3.0\"", "10.3.0x", "", "10.9.9"] {
        Machine::amd(&[GFX1031]).env(OVERRIDE, value).gives(
            "-",
            "error override-malformed",
            &["VERSION=10.3.0"],
        );
    }
    Machine::amd(&[GFX1031]).env(OVERRIDE, "10.3.0").gives("+", "", &[]);
    Machine::amd(&[100100]).env(OVERRIDE, "10.3.0").gives(
        "-",
        "error override-cross-family",
        &["gfx1010", "gfx1030"],
    );
    let mixed = || Machine::amd(&[GFX1100, GFX1031]);
    mixed().env(OVERRIDE, "10.3.0").gives(
        "-+",
        "error override-cross-family",
        &["export HSA_OVERRIDE_GFX_VERSION_2=10.3.0"],
    );
    mixed()
        .env("HSA_OVERRIDE_GFX_VERSION_2", "10.3.0")
        .env("HSA_OVERRIDE_GFX_VERSION_0", "junk")
        .gives("++", "", &[]);
    // A GPU that is out of reach takes no number.
    mixed().without("dev/dri/renderD128").env("HSA_OVERRIDE_GFX_VERSION_1", "10.3.0").gives(
        "-+",
        "info device-node-missing",
        &[],
    );
}

#[test]
fn visibility() {
    let two = |name, value| Machine::amd(&[GFX90A, GFX90A]).env(name, value);
    two("CUDA_VISIBLE_DEVICES", "").gives(
        "--",
        "error devices-hidden",
        &["unset CUDA_VISIBLE_DEVICES"],
    );
    two("ROCR_VISIBLE_DEVICES", "1").env("HIP_VISIBLE_DEVICES", "1").gives(
        "--",
        "error devices-hidden",
        &["unset HIP_VISIBLE_DEVICES"],
    );
    two("ROCR_VISIBLE_DEVICES", "1")
        .env("HIP_VISIBLE_DEVICES", "0")
        .env("CUDA_VISIBLE_DEVICES", "")
        .gives("-+", "", &[]);
    two("GPU_DEVICE_ORDINAL", "9").gives("++", "warning variable-ignored", &[]);
    Machine::nvidia("580.1", "580.1").env("CUDA_VISIBLE_DEVICES", "1").gives(
        "-",
        "error devices-hidden",
        &[],
    );
    Machine::nvidia("580.1", "580.1").env("CUDA_VISIBLE_DEVICES", "0").gives("+", "", &[]);
}

#[test]
fn an_integrated_gpu() {
    Machine::amd(&[GFX1036, GFX1100]).gives("-+", "warning integrated-gpu", &["gfx1036"]);
    Machine::amd(&[GFX1036, GFX1100]).env("HIP_VISIBLE_DEVICES", "1").gives("-+", "", &[]);
    Machine::amd(&[GFX1036]).gives("-", "error no-kernels-for-target", &[]);
}

#[test]
fn caches() {
    let with_cache = |mode| {
        Machine::amd(&[GFX90A])
            .file("home/file", "")
            .mode("home", mode)
            .env("MIOPEN_USER_DB_PATH", "/home/new/db")
    };
    with_cache(0o555).gives(
        "+",
        "warning cache-not-writable",
        &["/home/new/db", "export MIOPEN_USER_DB_PATH"],
    );
    with_cache(0o777).env("HOME", "/proc").gives("+", "", &[]);
}

#[test]
fn odd_files_make_no_noise() {
    Machine::amd(&[GFX90A; 11])
        .file(
            &format!("{NODES}/0/properties"),
            "cpu_cores_count 8\nsimd_count -1\n\nnew key 7\nhive_id 99999999999999999999999\n\0",
        )
        .file(&format!("{NODES}/notes"), "")
        .file("sys/bus/pci/devices/odd/vendor", "unknown")
        .file("opt/rocm/.info/version", "")
        .without("dev/dri/renderD137")
        .gives("+++++++++-+", "info device-node-missing", &[]);
}

#[test]
fn a_capture_gives_the_same_findings_and_names_nobody() {
    let machine = Machine::amd(&[GFX1100, GFX1031])
        .without("opt/rocm/lib/libMIOpen.so.1")
        .moved("opt/rocm", "home/someone/rocm")
        .env("ROCM_PATH", "/home/someone/rocm");
    let outside = Machine::bare().mode("", 0o777);
    let copy = outside.path("copy");
    let original = machine.doctor(machine.root.path(), &["--capture", copy.to_str().unwrap()]);
    let again = outside.doctor(&copy, &[]);
    let codes = |report: &Value| {
        report["findings"].as_array().unwrap().iter().map(|f| f["code"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(
        (&again["gpus"], codes(&again)),
        (&original["gpus"], vec!["no-kernels-for-target".into(), "library-missing".into()])
    );
    assert_eq!(codes(&again), codes(&original));

    let search = Command::new("sh")
        .args(["-c", "find . && grep -r ''"])
        .current_dir(&copy)
        .output()
        .unwrap();
    let everything = String::from_utf8(search.stdout).unwrap();
    assert!(
        everything.contains("gfx_target_version 100301")
            && !everything.contains("someone")
            && !everything.contains("987654321")
    );
}

/// Checks that a capture of `machine` has the same GPUs and the same codes.
#[track_caller]
fn assert_capture_agrees(machine: &Machine) {
    let outside = Machine::bare().mode("", 0o777);
    let copy = outside.path("copy");
    let original = machine.doctor(machine.root.path(), &["--capture", copy.to_str().unwrap()]);
    let again = outside.doctor(&copy, &[]);
    let codes = |report: &Value| -> Vec<_> {
        report["findings"].as_array().unwrap().iter().map(|it| it["code"].clone()).collect()
    };
    assert_eq!((&again["gpus"], codes(&again)), (&original["gpus"], codes(&original)));
}

#[test]
fn pytorchs_wheel_has_no_versions_in_its_names() {
    let torch = format!("{PACKAGES}/torch");
    let mut machine =
        Machine::amd(&[GFX1201]).moved("opt/rocm/lib", &format!("{torch}/lib")).without("opt");
    for entry in fs::read_dir(machine.path(&format!("{torch}/lib"))).unwrap() {
        let path = entry.unwrap().path();
        fs::rename(&path, path.with_extension("")).unwrap();
    }
    machine = machine.env("VIRTUAL_ENV", "/env");
    machine.gives("+", "", &[]);
    assert_capture_agrees(&machine);

    let version = "cuda: Optional[str] = None\nhip: Optional[str] = '6.1.40091-a8dbc0c19'";
    machine.file(&format!("{torch}/version.py"), version).gives("-", "error runtime-too-old", &[]);
}

#[test]
fn amds_development_wheel_is_passed_over_for_the_rocblas_that_has_kernels() {
    let wheel = |name: &str| format!("{PACKAGES}/_rocm_sdk_{name}/lib");
    let machine = || {
        Machine::amd(&[GFX90A])
            .moved("opt/rocm/lib", &wheel("libraries"))
            .moved(
                &format!("{}/libamdhip64.so.6", wheel("libraries")),
                &format!("{}/libamdhip64.so.6", wheel("core")),
            )
            .file(&format!("{}/libamdhip64.so.6", wheel("devel")), "")
            .file(&format!("{}/librocblas.so.4", wheel("devel")), "")
    };
    machine().env("VIRTUAL_ENV", "/env").gives("+", "", &[]);
    machine().env("ROCM_PATH", &format!("/{PACKAGES}/_rocm_sdk_devel")).gives("+", "", &[]);
}

#[test]
fn rocm_10_has_hip_7_and_comes_before_7_14() {
    let machine = Machine::amd(&[GFX90A])
        .with_hip_7("10.0.0")
        .moved("opt/rocm", "opt/new")
        .moved("opt/new", "opt/rocm/core-10.0")
        .file("opt/rocm/core-7.14/lib/libamdhip64.so.7", "")
        .file("opt/rocm/core-7.14/.info/version", "7.14.0");
    machine.gives("+", "", &[]);
    assert_eq!(machine.library("HIP"), "/opt/rocm/core-10.0/lib/libamdhip64.so.7");
    machine
        .moved("opt/rocm/core-10.0/lib/librocfft.so.0", "opt/rocm/core-7.14/lib/librocfft.so.0")
        .gives("+", "warning mixed-versions", &["core-7.14", "amdrocm"]);
}

#[test]
fn a_newer_hip_is_named() {
    Machine::amd(&[GFX90A])
        .moved("opt/rocm/lib/libamdhip64.so.6", "opt/rocm/lib/libamdhip64.so.8")
        .gives("-", "error runtime-too-new", &["libamdhip64.so.8", "HIP 8"]);
}

#[test]
fn missing_kernels_name_the_package_for_the_target() {
    Machine::amd(&[90402]).gives("-", "error no-kernels-for-target", &["amdrocm-gfx942"]);
}

#[test]
fn hip_7_2_is_told_of_no_graphs() {
    let machine = |release| Machine::amd(&[GFX90A]).with_hip_7(release);
    machine("7.2.4").gives("+", "info graph-replay", &["--no-graphs"]);
    machine("7.1.1").gives("+", "", &[]);
    machine("7.14.0").gives("+", "", &[]);
}

#[test]
fn strix_halo_needs_its_runtime_its_kernel_and_its_firmware() {
    let old_kernel = |release| Machine::amd(&[GFX1151]).with_hip_7(release).with_kernels("gfx1151");
    let new_kernel = |release| {
        let machine = old_kernel(release);
        let properties = format!("{NODES}/1/properties");
        let text = fs::read_to_string(machine.path(&properties)).unwrap();
        machine.file(&properties, &format!("{text}\ncwsr_size 19185664"))
    };
    new_kernel("7.11.0").gives("+", "", &[]);
    new_kernel("7.2.0").gives("+", "info graph-replay", &[]);
    new_kernel("7.1.1").gives("+", "warning known-crash", &["ROCm 7.1"]);
    new_kernel("7.10.0").gives("+", "warning known-crash", &["ROCm 7.10"]);
    old_kernel("7.11.0").gives("+", "warning known-crash", &["cwsr_size"]);

    let with_firmware = |release, version| {
        let file = "sys/bus/pci/devices/0000:01:00.0/fw_version/mes_fw_version";
        new_kernel(release).file(file, version)
    };
    with_firmware("7.11.0", "0x00000083").gives("+", "warning bad-firmware", &["0x83"]);
    with_firmware("7.11.0", "0x00000080").gives("+", "", &[]);
    assert_capture_agrees(&with_firmware("7.1.1", "0x00000083"));
}

#[test]
fn an_override_is_advised_only_for_the_gpu_that_needs_one() {
    let machine = || Machine::amd(&[GFX1151, GFX1201]).env(OVERRIDE, "12.0.1");
    let findings = "warning override-cross-family";
    let advice = machine().with_kernels("gfx1151").gives("-+", findings, &["unset"]);
    assert!(!advice.contains("11.0.0"), "{advice}");
    machine().gives("-+", findings, &["export HSA_OVERRIDE_GFX_VERSION_1=11.0.0"]);
}

#[test]
fn an_override_may_name_the_newest_families() {
    Machine::amd(&[110701]).with_kernels("gfx1170").env(OVERRIDE, "11.7.0").gives("+", "", &[]);
    Machine::amd(&[120500]).with_kernels("gfx1250").env(OVERRIDE, "12.5.0").gives("+", "", &[]);
}

#[test]
fn a_node_that_its_driver_refuses_points_to_the_kernels_log() {
    // Opening a folder to write fails, and not for want of permission.
    let machine = Machine::amd(&[GFX90A]).without("dev/kfd").file("dev/kfd/entry", "");
    let advice = machine.gives("-", "error device-node-permission", &["dmesg"]);
    assert!(!advice.contains("usermod"), "{advice}");
}

#[test]
fn a_libcuda_ahead_of_the_drivers_own() {
    let ahead = |folder: &str, full: &str| {
        let machine = Machine::nvidia("590.1", "590.1").file(&format!("{folder}/{full}"), "");
        symlink(full, machine.path(&format!("{folder}/libcuda.so.1"))).unwrap();
        machine.env("LD_LIBRARY_PATH", &format!("/{folder}"))
    };
    ahead("cuda/compat", "libcuda.so.580.1").gives("-", "error driver-mismatch", &["older"]);
    ahead("cuda/compat", "libcuda.so.595.1").gives("+", "", &[]);
    ahead("cuda/lib64/stubs", "libcuda.so").gives("-", "error stub-driver", &["lib64/stubs"]);
}

#[test]
fn nixos_keeps_the_driver_in_a_folder_of_its_own() {
    Machine::nvidia("580.1", "580.1")
        .without("usr/lib/libcuda.so.1")
        .file("run/opengl-driver/lib/libcuda.so.1", "")
        .gives("+", "", &[]);
}

#[test]
fn hipblaslt_is_listed_where_it_is_installed() {
    let machine = Machine::amd(&[GFX90A]).file("opt/rocm/lib/libhipblaslt.so.0", "");
    assert_eq!(machine.library("hipBLASLt"), "/opt/rocm/lib/libhipblaslt.so.0");
}

#[test]
fn a_stray_wheel_does_not_come_before_the_cuda_toolkit() {
    let nvrtc = "nvidia/cuda_nvrtc/lib/libnvrtc.so.12";
    for packages in
        ["home/me/.local/lib/python3.10/site-packages", "usr/local/lib/python3.10/dist-packages"]
    {
        let machine = Machine::nvidia("580.65.06", "580.65.06")
            .moved("usr/lib/libnvrtc.so.13", "usr/local/cuda-13.0/lib64/libnvrtc.so.13")
            .file(&format!("{packages}/{nvrtc}"), "")
            .env("HOME", "/home/me");
        assert_eq!(machine.library("NVRTC"), "/usr/local/cuda-13.0/lib64/libnvrtc.so.13");
        let machine = machine.without("usr/local/cuda-13.0");
        assert_eq!(machine.library("NVRTC"), format!("/{packages}/{nvrtc}"));
    }
}

#[test]
fn a_stray_wheel_does_not_come_before_amds_wheel_in_an_active_environment() {
    let wheel = "conda/lib/python3.12/site-packages/_rocm_sdk_core/lib";
    for stray in [
        "env/lib64/python3.12/site-packages/_rocm_sdk_core/lib",
        "env/lib/python3.12/site-packages/torch/lib",
    ] {
        let machine = Machine::amd(&[GFX90A])
            .moved("opt/rocm/lib", wheel)
            .file(&format!("{stray}/libamdhip64.so.6"), "")
            .env("VIRTUAL_ENV", "/env")
            .env("CONDA_PREFIX", "/conda");
        assert_eq!(machine.library("HIP"), format!("/{wheel}/libamdhip64.so.6"));
    }
}
