// D = activation(alpha * op(A) * op(B) + beta * C + bias), on batches of column-major matrices.
#pragma once

#include <complex>

#include "api/rocblas.h"

namespace standin {

struct Matrices {
    const void* data;
    rocblas_datatype type;
    int64_t leading, stride;
    rocblas_operation operation = rocblas_operation_none;
};

enum class Activation { none, relu, gelu_tanh };

struct Gemm {
    int64_t m, n, k, batch;
    Matrices a, b, c, d;
    std::complex<double> alpha = 0, beta = 0;
    bool rounds_inputs = false;  // To TF32.
    const void* bias = nullptr;  // One for each row, of D's type.
    Activation activation = Activation::none;
};

// Checks the operands' memory, which rocBLAS does not, and computes.
using GemmKernel = void (*)(const Gemm&, int device);

// Null if the types do not go together.
GemmKernel find_gemm_kernel(const Gemm& gemm, rocblas_datatype compute_type);

}  // namespace standin
