//! Holds every signature, constant and struct that the plugin declares against AMD's headers.

use std::mem::offset_of;
use std::process::{Command, Stdio};

use stream_executor_gpu::ffi::headers::{compile, signature, values};
use stream_executor_gpu::{CompilerApi, LtApi, Nccl, RuntimeApi};

use crate::hip::{self, Properties};
use crate::hipblaslt::{self, Choice};
use crate::miopen::api::{self as miopen, Solution};
use crate::{handles, hiprtc, install, rocblas, rocfft};

const HEADERS: &[&str] = &[
    "hip/hip_runtime_api.h",
    "hip/hiprtc.h",
    "rocblas/rocblas.h",
    "hipblaslt/hipblaslt.h",
    "miopen/miopen.h",
    "rocfft/rocfft.h",
    "rccl/rccl.h",
];

fn assertions() -> String {
    let layouts = [
        ("sizeof(hipDeviceProp_tR0600)", size_of::<Properties>()),
        ("offsetof(hipDeviceProp_tR0600, name)", offset_of!(Properties, name)),
        ("offsetof(hipDeviceProp_tR0600, totalGlobalMem)", offset_of!(Properties, memory_bytes)),
        ("offsetof(hipDeviceProp_tR0600, warpSize)", offset_of!(Properties, wave)),
        (
            "offsetof(hipDeviceProp_tR0600, multiProcessorCount)",
            offset_of!(Properties, compute_units),
        ),
        ("offsetof(hipDeviceProp_tR0600, integrated)", offset_of!(Properties, integrated)),
        ("offsetof(hipDeviceProp_tR0600, gcnArchName)", offset_of!(Properties, target)),
        ("sizeof(miopenConvSolution_t)", size_of::<Solution>()),
        ("offsetof(miopenConvSolution_t, solution_id)", offset_of!(Solution, id)),
        ("offsetof(miopenConvSolution_t, algorithm)", offset_of!(Solution, algorithm)),
        ("sizeof(hipblasLtMatmulHeuristicResult_t)", size_of::<Choice>()),
        ("offsetof(hipblasLtMatmulHeuristicResult_t, algo)", 0),
        (
            "offsetof(hipblasLtMatmulHeuristicResult_t, workspaceSize)",
            offset_of!(Choice, workspace_bytes),
        ),
        ("offsetof(hipblasLtMatmulHeuristicResult_t, state)", offset_of!(Choice, status)),
    ];
    [
        RuntimeApi::assertions(hip::RUNTIME_NAMES),
        CompilerApi::assertions(hiprtc::NAMES),
        hip::HipApi::assertions(&[]),
        install::HipVersionApi::assertions(&[]),
        rocblas::RocblasApi::assertions(&[]),
        handles::ProbeApi::assertions(&[]),
        hipblaslt::HipblasLtApi::assertions(&[]),
        LtApi::assertions(hipblaslt::NAMES),
        values(hipblaslt::CONSTANTS),
        values(handles::CONSTANTS),
        miopen::MiopenApi::assertions(&[]),
        rocfft::RocfftApi::assertions(&[]),
        Nccl::assertions(),
        values(
            &[hip::CONSTANTS, rocblas::CONSTANTS, miopen::CONSTANTS, rocfft::CONSTANTS].concat(),
        ),
        values(&layouts.map(|(c, rust)| (c, rust as i64))),
        values(&[
            ("hipStreamNonBlocking", RuntimeApi::NON_BLOCKING.into()),
            ("hipEventDisableTiming", RuntimeApi::UNTIMED.into()),
            ("hipHostMallocPortable", RuntimeApi::PORTABLE.into()),
            ("hipHostMallocMapped", RuntimeApi::MAPPED.into()),
            ("hipStreamCaptureModeThreadLocal", RuntimeApi::THREAD_LOCAL.into()),
            ("hipErrorNotReady", RuntimeApi::NOT_READY),
        ]),
    ]
    .concat()
}

fn check(release: &str) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/rocm/headers");
    let fetched = Command::new(script).arg(release).stderr(Stdio::inherit()).output().unwrap();
    assert!(fetched.status.success(), "the headers of ROCm {release} cannot be had");
    let include = format!("-I{}", String::from_utf8(fetched.stdout).unwrap().trim());
    // Without HIP's C++ overloads, each name is one function.
    let flags = [
        include,
        "-D__HIP_PLATFORM_AMD__".into(),
        "-D__HIP_DISABLE_CPP_FUNCTIONS__".into(),
        "-DROCBLAS_BETA_FEATURES_API".into(),
    ];

    compile(&flags, HEADERS, &assertions()).unwrap_or_else(|log| panic!("{log}"));
    let narrow_size =
        signature("hipMalloc", &["Word<4>", "PointerTo<8>", "Word<4>"].map(String::from));
    assert!(
        compile(&flags, HEADERS, &narrow_size).unwrap_err().contains("static assertion failed")
    );
}

#[test]
#[ignore = "downloads AMD's headers"]
fn real_rocm_6_headers_agree() {
    check("6");
}

#[test]
#[ignore = "downloads AMD's headers"]
fn real_rocm_7_headers_agree() {
    check("7");
}
