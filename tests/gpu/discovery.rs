//! Which of a machine's copies of ROCm the plugin loads, and what it keeps of their work.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use stream_executor::DType::F32;
use stream_executor::Tensors;

use crate::programs::{Sketch, every_kind};
use crate::support::{Machine, assert_matches_cpu, compute, double, is_inside, open};

/// Copies the double into `$TORCH` with no version in any name, as PyTorch's wheel has ROCm.
const MAKE_WHEEL: &str = r#"
    export TORCH=$0/lib/python3.12/site-packages/torch/lib
    mkdir -p "$TORCH"
    cp -a "$ROCM_STANDIN_LIBRARIES"/. "$TORCH"
    for file in "$TORCH"/*.so.*; do mv "$file" "${file%.*}"; done"#;

/// The folders from which this process has loaded any of AMD's libraries.
fn loaded_folders() -> BTreeSet<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let names = ["/libamdhip64.", "/libhiprtc.", "/librocblas.", "/libMIOpen.", "/librocfft."];
    let amds = paths.filter(|path| names.iter().any(|name| path.contains(name)));
    amds.map(|path| Path::new(path).parent().unwrap().to_owned()).collect()
}

/// Runs `script` in an empty folder, `$0`, and then a program on ROCm. All of AMD's libraries have
/// to come from the folder that the variable `expected` names.
fn assert_loads_only(machine: Machine, script: &str, expected: &str) {
    let folder = tempfile::tempdir().unwrap();
    let script = format!("set -e\n{script}\nexec \"$@\"");
    machine.through(&["sh", "-c", &script, folder.path().to_str().unwrap()]).run(|| {
        assert_matches_cpu(&every_kind(), &compute(&every_kind(), &open("rocm").unwrap()).unwrap());
        let expected = fs::canonicalize(env::var_os(expected).unwrap()).unwrap();
        assert_eq!(loaded_folders(), BTreeSet::from([expected]));
    });
}

#[test]
fn pytorchs_wheel_alone_is_enough() {
    let script = format!("{MAKE_WHEEL}\nunset LD_LIBRARY_PATH; export VIRTUAL_ENV=$0");
    assert_loads_only(double("gfx90a"), &script, "TORCH");
}

#[test]
fn a_runtime_that_pytorch_has_loaded_is_used_with_its_own_libraries() {
    // ROCm 6 is loaded, from no folder that is searched, and a whole copy is on the loader's path.
    let script = format!("{MAKE_WHEEL}\nexport LD_PRELOAD=$TORCH/libamdhip64.so");
    let script = format!("{script}\nexport ROCM_PATH=$0/rocm; mkdir $0/rocm");
    let script = format!("{script}\nln -s \"$ROCM_STANDIN_LIBRARIES\" $0/rocm/lib");
    assert_loads_only(Machine::new(&["double", "--rocm", "6"]), &script, "TORCH");
}

#[test]
fn a_loaded_runtime_comes_before_rocm_path() {
    let script = r#"
        cp -a "$ROCM_STANDIN_LIBRARIES" "$0/lib"
        export ROCM_PATH=$0 LD_PRELOAD=$ROCM_STANDIN_LIBRARIES/libamdhip64.so.7"#;
    assert_loads_only(double("gfx90a"), script, "ROCM_STANDIN_LIBRARIES");
}

#[test]
fn another_runtime_never_gets_the_libraries_of_pytorchs_wheel() {
    let folder = tempfile::tempdir().unwrap();
    let script = format!(
        r#"{MAKE_WHEEL}
        cp -a "$ROCM_STANDIN_LIBRARIES" "$0/system" && rm "$0"/system/libMIOpen*
        VIRTUAL_ENV=$0 LD_LIBRARY_PATH=$0/system exec "$@""#
    );
    double("gfx90a").through(&["sh", "-c", &script, folder.path().to_str().unwrap()]).run(|| {
        assert_eq!(open("rocm").unwrap().dnn().unwrap_err().code(), "provider-unavailable");
    });
}

/// Whether rocFFT compiles in each of two processes in a row, which share a cache in `cache`.
fn rocfft_compiles(machine: impl Fn() -> Machine, cache: &str) -> Option<[bool; 2]> {
    let start = || {
        let run = machine().env("STREAM_EXECUTOR_CACHE", cache).run(|| {
            let program = Sketch::program(|s| s.0.output("y", s.input(F32, &[2, 34]).rfft(1)));
            program.initialize(&open("rocm").unwrap(), &Tensors::new()).unwrap();
        });
        Some(run?.calls.contains("hiprtcCompileProgram by=rocfft_plan_create"))
    };
    Some([start()?, start()?])
}

#[test]
fn rocffts_kernels_are_kept_unless_the_cache_is_off_or_the_user_keeps_them() {
    let folder = tempfile::tempdir().unwrap();
    let cache = folder.path().to_str().unwrap();
    let usual = || double("gfx90a");
    let with_own_file = || usual().env("ROCFFT_RTC_CACHE_PATH", "/nowhere/kernels.db");
    let kept = rocfft_compiles(usual, cache);
    if is_inside() {
        return;
    }
    assert_eq!(kept, Some([true, false]));
    assert_eq!(rocfft_compiles(usual, "off"), Some([true, true]));
    // The double keeps no file of its own, so it compiles whatever is not handed to it.
    assert_eq!(rocfft_compiles(with_own_file, cache), Some([true, true]));
}
