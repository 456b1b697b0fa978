// The part of rocBLAS's interface that the double implements.
#pragma once

#include "api/hip.h"

enum rocblas_status_ : unsigned {
    rocblas_status_success = 0,
    rocblas_status_invalid_handle = 1,
    rocblas_status_not_implemented = 2,
    rocblas_status_invalid_pointer = 3,
    rocblas_status_invalid_size = 4,
    rocblas_status_memory_error = 5,
    rocblas_status_internal_error = 6,
    rocblas_status_invalid_value = 11,
};

enum rocblas_datatype_ : unsigned {
    rocblas_datatype_f16_r = 150,
    rocblas_datatype_f32_r = 151,
    rocblas_datatype_f64_r = 152,
    rocblas_datatype_f32_c = 154,
    rocblas_datatype_f64_c = 155,
    rocblas_datatype_bf16_r = 168,
};

enum rocblas_operation_ : unsigned {
    rocblas_operation_none = 111,
    rocblas_operation_transpose = 112,
    rocblas_operation_conjugate_transpose = 113,
};

enum rocblas_gemm_algo_ : unsigned {
    rocblas_gemm_algo_standard = 0,
    rocblas_gemm_algo_solution_index = 1,
};

enum rocblas_math_mode_ : unsigned {
    rocblas_default_math = 0,
    rocblas_xf32_xdl_math_op = 1,
};

enum rocblas_atomics_mode_ : unsigned {
    rocblas_atomics_not_allowed = 0,
    rocblas_atomics_allowed = 1,
};

using rocblas_atomics_mode = rocblas_atomics_mode_;
using rocblas_math_mode = rocblas_math_mode_;
using rocblas_status = rocblas_status_;
using rocblas_datatype = rocblas_datatype_;
using rocblas_operation = rocblas_operation_;
using rocblas_gemm_algo = rocblas_gemm_algo_;
using rocblas_handle = struct _rocblas_handle*;

extern "C" {
void rocblas_initialize();
rocblas_status rocblas_create_handle(rocblas_handle* handle);
rocblas_status rocblas_destroy_handle(rocblas_handle handle);
rocblas_status rocblas_set_atomics_mode(rocblas_handle handle, rocblas_atomics_mode mode);
rocblas_status rocblas_get_version_string(char* text, size_t bytes);
rocblas_status rocblas_set_math_mode(rocblas_handle handle, rocblas_math_mode mode);
rocblas_status rocblas_set_stream(rocblas_handle handle, hipStream_t stream);
rocblas_status rocblas_set_workspace(rocblas_handle handle, void* workspace, size_t bytes);
const char* rocblas_status_to_string(rocblas_status status);
rocblas_status rocblas_gemm_strided_batched_ex(
    rocblas_handle handle, rocblas_operation op_a, rocblas_operation op_b, int32_t m, int32_t n,
    int32_t k, const void* alpha, const void* a, rocblas_datatype a_type, int32_t lda,
    int64_t stride_a, const void* b, rocblas_datatype b_type, int32_t ldb, int64_t stride_b,
    const void* beta, const void* c, rocblas_datatype c_type, int32_t ldc, int64_t stride_c,
    void* d, rocblas_datatype d_type, int32_t ldd, int64_t stride_d, int32_t batch,
    rocblas_datatype compute_type, rocblas_gemm_algo algorithm, int32_t solution, uint32_t flags);
rocblas_status rocblas_gemm_strided_batched_ex_get_solutions(
    rocblas_handle handle, rocblas_operation op_a, rocblas_operation op_b, int32_t m, int32_t n,
    int32_t k, const void* alpha, const void* a, rocblas_datatype a_type, int32_t lda,
    int64_t stride_a, const void* b, rocblas_datatype b_type, int32_t ldb, int64_t stride_b,
    const void* beta, const void* c, rocblas_datatype c_type, int32_t ldc, int64_t stride_c,
    void* d, rocblas_datatype d_type, int32_t ldd, int64_t stride_d, int32_t batch,
    rocblas_datatype compute_type, rocblas_gemm_algo algorithm, uint32_t flags, int32_t* solutions,
    int32_t* count);
}
