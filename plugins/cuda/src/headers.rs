//! Holds every signature, constant and struct that the plugin declares against NVIDIA's headers.

use std::mem::offset_of;

use stream_executor_gpu::ffi::headers::{compile, values};
use stream_executor_gpu::{CompilerApi, LtApi, Nccl, RuntimeApi};

use crate::cublaslt::{self, Choice};
use crate::cudnn::api as cudnn;
use crate::{cufft, driver, nvrtc};

#[test]
#[ignore = "needs the headers of CUDA, cuDNN and NCCL on CPATH"]
fn nvidia_headers_agree() {
    let assertions = [
        // The newer name of this function is missing from older drivers.
        "#undef cuEventElapsedTime\nextern \"C\" decltype(cuEventElapsedTime_v2) cuEventElapsedTime;\n".to_owned(),
        RuntimeApi::assertions(driver::RUNTIME_NAMES),
        CompilerApi::assertions(nvrtc::NATIVE_NAMES),
        CompilerApi::assertions(nvrtc::PTX_NAMES),
        nvrtc::TargetsApi::assertions(&[]),
        driver::DriverApi::assertions(&[]),
        cublaslt::CublasLtApi::assertions(&[]),
        LtApi::assertions(cublaslt::NAMES),
        cudnn::CudnnApi::assertions(&[]),
        cufft::CufftApi::assertions(&[]),
        Nccl::assertions(),
        values(&[driver::CONSTANTS, cublaslt::CONSTANTS, cudnn::CONSTANTS, cufft::CONSTANTS].concat()),
        values(&[
            ("sizeof(cublasLtMatmulHeuristicResult_t)", size_of::<Choice>() as i64),
            ("offsetof(cublasLtMatmulHeuristicResult_t, workspaceSize)", offset_of!(Choice, workspace_bytes) as i64),
            ("offsetof(CUlaunchConfig, hStream)", offset_of!(driver::LaunchConfig, stream) as i64),
            ("offsetof(CUlaunchConfig, numAttrs)", offset_of!(driver::LaunchConfig, attribute_count) as i64),
            ("sizeof(CUlaunchAttribute)", size_of::<driver::LaunchAttribute>() as i64),
            ("offsetof(CUlaunchAttribute, value)", offset_of!(driver::LaunchAttribute, value) as i64),
            ("CU_STREAM_NON_BLOCKING", RuntimeApi::NON_BLOCKING.into()),
            ("CU_EVENT_DISABLE_TIMING", RuntimeApi::UNTIMED.into()),
            ("CU_MEMHOSTALLOC_PORTABLE", RuntimeApi::PORTABLE.into()),
            ("CU_MEMHOSTALLOC_DEVICEMAP", RuntimeApi::MAPPED.into()),
            ("CU_STREAM_CAPTURE_MODE_THREAD_LOCAL", RuntimeApi::THREAD_LOCAL.into()),
            ("CUDA_ERROR_NOT_READY", RuntimeApi::NOT_READY),
        ]),
    ];
    let headers = ["cuda.h", "nvrtc.h", "cublasLt.h", "cudnn.h", "cufftXt.h", "nccl.h"];
    compile(&[], &headers, &assertions.concat()).unwrap_or_else(|log| panic!("{log}"));
}
