// The part of hipBLASLt's interface that the double implements.
#pragma once

#include "api/hip.h"

enum hipblasStatus_t : unsigned {
    HIPBLAS_STATUS_SUCCESS = 0,
    HIPBLAS_STATUS_NOT_INITIALIZED = 1,
    HIPBLAS_STATUS_ALLOC_FAILED = 2,
    HIPBLAS_STATUS_INVALID_VALUE = 3,
    HIPBLAS_STATUS_INTERNAL_ERROR = 6,
};

enum hipDataType : unsigned {
    HIP_R_32F = 0,
    HIP_R_64F = 1,
    HIP_R_16F = 2,
    HIP_R_16BF = 14,
};

enum hipblasComputeType_t : unsigned {
    HIPBLAS_COMPUTE_32F = 2,
    HIPBLAS_COMPUTE_32F_FAST_TF32 = 6,
    HIPBLAS_COMPUTE_64F = 7,
};

enum hipblasOperation_t : unsigned {
    HIPBLAS_OP_N = 111,
    HIPBLAS_OP_T = 112,
};

enum hipblasLtEpilogue_t : unsigned {
    HIPBLASLT_EPILOGUE_DEFAULT = 1,
    HIPBLASLT_EPILOGUE_RELU = 2,
    HIPBLASLT_EPILOGUE_BIAS = 4,
    HIPBLASLT_EPILOGUE_GELU = 32,
};

enum hipblasLtMatrixLayoutAttribute_t : unsigned {
    HIPBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 0,
    HIPBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 1,
};

enum hipblasLtMatmulDescAttributes_t : unsigned {
    HIPBLASLT_MATMUL_DESC_TRANSA = 0,
    HIPBLASLT_MATMUL_DESC_TRANSB = 1,
    HIPBLASLT_MATMUL_DESC_EPILOGUE = 2,
    HIPBLASLT_MATMUL_DESC_BIAS_POINTER = 3,
    HIPBLASLT_MATMUL_DESC_BIAS_DATA_TYPE = 4,
};

enum hipblasLtMatmulPreferenceAttributes_t : unsigned {
    HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1,
};

struct _hipblasLtMatmulAlgo_t {
    uint8_t data[16];
    size_t max_workspace_bytes;
};

struct _hipblasLtMatmulHeuristicResult_t {
    _hipblasLtMatmulAlgo_t algo;
    size_t workspaceSize;
    hipblasStatus_t state;
    int unused[5];
};

using hipblasLtMatmulAlgo_t = _hipblasLtMatmulAlgo_t;
using hipblasLtMatmulHeuristicResult_t = _hipblasLtMatmulHeuristicResult_t;
using hipblasLtHandle_t = void*;
using hipblasLtMatmulDesc_t = struct hipblasLtMatmulDescOpaque_t*;
using hipblasLtMatrixLayout_t = struct hipblasLtMatrixLayoutOpaque_t*;
using hipblasLtMatmulPreference_t = struct hipblasLtMatmulPreferenceOpaque_t*;

extern "C" {
hipblasStatus_t hipblasLtCreate(hipblasLtHandle_t* handle);
hipblasStatus_t hipblasLtDestroy(hipblasLtHandle_t handle);
hipblasStatus_t hipblasLtMatrixLayoutCreate(hipblasLtMatrixLayout_t* layout, hipDataType type,
                                            uint64_t rows, uint64_t columns, int64_t leading);
hipblasStatus_t hipblasLtMatrixLayoutDestroy(hipblasLtMatrixLayout_t layout);
hipblasStatus_t hipblasLtMatrixLayoutSetAttribute(hipblasLtMatrixLayout_t layout,
                                                  hipblasLtMatrixLayoutAttribute_t attribute,
                                                  const void* value, size_t bytes);
hipblasStatus_t hipblasLtMatmulDescCreate(hipblasLtMatmulDesc_t* product,
                                          hipblasComputeType_t compute_type,
                                          hipDataType scale_type);
hipblasStatus_t hipblasLtMatmulDescDestroy(hipblasLtMatmulDesc_t product);
hipblasStatus_t hipblasLtMatmulDescSetAttribute(hipblasLtMatmulDesc_t product,
                                                hipblasLtMatmulDescAttributes_t attribute,
                                                const void* value, size_t bytes);
hipblasStatus_t hipblasLtMatmulPreferenceCreate(hipblasLtMatmulPreference_t* preference);
hipblasStatus_t hipblasLtMatmulPreferenceDestroy(hipblasLtMatmulPreference_t preference);
hipblasStatus_t hipblasLtMatmulPreferenceSetAttribute(
    hipblasLtMatmulPreference_t preference, hipblasLtMatmulPreferenceAttributes_t attribute,
    const void* value, size_t bytes);
hipblasStatus_t hipblasLtMatmulAlgoGetHeuristic(
    hipblasLtHandle_t handle, hipblasLtMatmulDesc_t product, hipblasLtMatrixLayout_t a,
    hipblasLtMatrixLayout_t b, hipblasLtMatrixLayout_t c, hipblasLtMatrixLayout_t d,
    hipblasLtMatmulPreference_t preference, int wanted, hipblasLtMatmulHeuristicResult_t* results,
    int* count);
hipblasStatus_t hipblasLtMatmul(hipblasLtHandle_t handle, hipblasLtMatmulDesc_t product,
                                const void* alpha, const void* a, hipblasLtMatrixLayout_t a_layout,
                                const void* b, hipblasLtMatrixLayout_t b_layout, const void* beta,
                                const void* c, hipblasLtMatrixLayout_t c_layout, void* d,
                                hipblasLtMatrixLayout_t d_layout,
                                const hipblasLtMatmulAlgo_t* algorithm, void* workspace,
                                size_t workspace_bytes, hipStream_t stream);
}
