//! A made-up machine: a folder of files and a set of variables, on which `doctor` runs.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

pub const NODES: &str = "sys/class/kfd/kfd/topology/nodes";
pub const KERNELS: &str = "opt/rocm/lib/rocblas/library";
pub const OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";
pub const GFX90A: u32 = 90010;
pub const GFX1031: u32 = 100301;
pub const GFX1036: u32 = 100306;
pub const GFX1100: u32 = 110000;
pub const GFX1151: u32 = 110501;
pub const GFX1201: u32 = 120001;
pub const PACKAGES: &str = "env/lib/python3.12/site-packages";

const NOBODY: u32 = 65534;

pub struct Machine {
    pub root: TempDir,
    variables: Vec<(String, String)>,
    /// The group of the user who runs the command, if that is not the test's own.
    group: u32,
}

impl Machine {
    pub fn bare() -> Self {
        Self { root: tempfile::tempdir().unwrap(), variables: Vec::new(), group: NOBODY }
            .mode("", 0o755)
    }

    /// A healthy ROCm 6.4, with a GPU for each `gfx_target_version`.
    pub fn amd(targets: &[u32]) -> Self {
        let mut machine = Self::bare()
            .file(&format!("{NODES}/0/properties"), "cpu_cores_count 8\nsimd_count 0")
            .node("dev/kfd");
        for (node, target) in (1..).zip(targets) {
            let minor = 127 + node;
            let location = node << 8;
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
            "librccl.so.1",
        ] {
            machine = machine.file(&format!("opt/rocm/lib/{name}"), "");
        }
        for target in ["gfx90a", "gfx1030", "gfx1100", "gfx1201"] {
            machine = machine.file(&format!("{KERNELS}/TensileLibrary_lazy_{target}.dat"), "");
        }
        machine.file("opt/rocm/.info/version", "6.4.1-83")
    }

    /// A healthy CUDA 13 with one GPU, given the versions of its kernel module and of `libcuda`.
    pub fn nvidia(module: &str, library: &str) -> Self {
        let mut machine = Self::bare()
            .card(1, "0x10de")
            .file("sys/module/nvidia/version", module)
            .node("dev/nvidiactl")
            .node("dev/nvidia-uvm")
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
    pub fn with_hip_7(self, release: &str) -> Self {
        self.moved("opt/rocm/lib/libamdhip64.so.6", "opt/rocm/lib/libamdhip64.so.7")
            .moved("opt/rocm/lib/libhiprtc.so.6", "opt/rocm/lib/libhiprtc.so.7")
            .moved("opt/rocm/lib/librocblas.so.4", "opt/rocm/lib/librocblas.so.5")
            .file("opt/rocm/.info/version", release)
    }

    pub fn with_kernels(self, target: &str) -> Self {
        self.file(&format!("{KERNELS}/TensileLibrary_lazy_{target}.dat"), "")
    }

    /// The path of the library of this name that would be loaded.
    pub fn library(&self, name: &str) -> String {
        let report = self.doctor(self.root.path(), &[]);
        let mut libraries = report["libraries"].as_array().unwrap().iter();
        libraries.find(|it| it["name"] == name).unwrap()["path"].as_str().unwrap().to_owned()
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    pub fn file(self, path: &str, text: &str) -> Self {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
        self
    }

    pub fn mode(self, path: &str, mode: u32) -> Self {
        fs::set_permissions(self.path(path), fs::Permissions::from_mode(mode)).unwrap();
        self
    }

    pub fn node(self, path: &str) -> Self {
        self.file(path, "").mode(path, 0o666)
    }

    pub fn card(self, bus: u32, vendor: &str) -> Self {
        let folder = format!("sys/bus/pci/devices/0000:{bus:02x}:00.0");
        self.file(&format!("{folder}/vendor"), vendor)
            .file(&format!("{folder}/class"), "0x030000")
            .file(&format!("{folder}/numa_node"), "-1")
    }

    pub fn without(self, path: &str) -> Self {
        fs::remove_file(self.path(path)).or_else(|_| fs::remove_dir_all(self.path(path))).unwrap();
        self
    }

    pub fn moved(self, from: &str, to: &str) -> Self {
        fs::create_dir_all(self.path(to).parent().unwrap()).unwrap();
        fs::rename(self.path(from), self.path(to)).unwrap();
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn unset(mut self, name: &str) -> Self {
        self.variables.retain(|(other, _)| other != name);
        self
    }

    pub fn joining_group_of(self, path: &str) -> Self {
        Self { group: self.path(path).metadata().unwrap().gid(), ..self }
    }

    pub fn runs_as_another_user(&self) -> bool {
        self.root.path().metadata().unwrap().uid() == 0
    }

    pub fn doctor(&self, root: &Path, arguments: &[&str]) -> Value {
        // The command is run through its file descriptor, so that a user who cannot reach the build
        // folder can run it too.
        let program = fs::File::open(env!("CARGO_BIN_EXE_stream-executor")).unwrap();
        let mut command = Command::new("/proc/self/fd/0");
        command
            .stdin(program)
            .args(["doctor", "--json", "--root"])
            .arg(root)
            .args(arguments)
            .env_clear()
            .envs(self.variables.clone());
        // Root ignores permissions, so the command runs as the user `nobody` instead.
        if self.runs_as_another_user() {
            command.uid(NOBODY).gid(self.group);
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
    pub fn gives(&self, usable: &str, findings: &str, words: &[&str]) -> String {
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

/// Checks that a capture of `machine` has the same GPUs and the same codes.
#[track_caller]
pub fn assert_capture_agrees(machine: &Machine) {
    let outside = Machine::bare().mode("", 0o777);
    let copy = outside.path("copy");
    let original = machine.doctor(machine.root.path(), &["--capture", copy.to_str().unwrap()]);
    let again = outside.doctor(&copy, &[]);
    assert_eq!(again["gpus"], original["gpus"]);
    assert_eq!(codes(&again), codes(&original));
}

/// The code of each finding in a report.
pub fn codes(report: &Value) -> Vec<&str> {
    let findings = report["findings"].as_array().unwrap();
    findings.iter().map(|finding| finding["code"].as_str().unwrap()).collect()
}
