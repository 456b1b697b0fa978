#include "double/rocblas/gemm.h"

#include <cmath>
#include <vector>

#include "double/library.h"
#include "double/numbers.h"

namespace standin {
namespace {

template <class T>
constexpr bool is_complex = false;
template <class T>
constexpr bool is_complex<std::complex<T>> = true;

template <class T>
T narrow(std::complex<double> value) {
    if constexpr (is_complex<T>) {
        return T(value);
    } else {
        return value.real();
    }
}

// The matrices, each `rows` by `columns` once its operation is applied.
template <class Stored>
struct View : Matrices {
    int64_t rows, columns;

    bool transposed() const { return operation != rocblas_operation_none; }

    Stored& at(int64_t index, int64_t row, int64_t column) const {
        const int64_t offset = transposed() ? row * leading + column : column * leading + row;
        return static_cast<Stored*>(const_cast<void*>(data))[index * stride + offset];
    }

    Extent extent(const char* name, int64_t batch) const {
        if (!rows || !columns) return {name, data, 0};
        const Stored* first = &at(stride < 0 ? batch - 1 : 0, 0, 0);
        const Stored* last = &at(stride < 0 ? 0 : batch - 1, rows - 1, columns - 1);
        return {name, first, (last + 1 - first) * sizeof(Stored)};
    }

    template <class Sum>
    void pack(int64_t index, std::vector<Sum>& packed) const {
        packed.resize(rows * columns);
        for (int64_t column = 0; column < columns; ++column) {
            for (int64_t row = 0; row < rows; ++row) {
                Sum value = Sum(at(index, row, column));
                if constexpr (is_complex<Sum>) {
                    if (operation == rocblas_operation_conjugate_transpose) value = conj(value);
                }
                packed[column * rows + row] = value;
            }
        }
    }
};

// A GPU's maximum drops NaN.
float activate(Activation activation, float x) {
    if (activation == Activation::relu) return std::fmax(x, 0.0f);
    if (activation == Activation::none) return x;
    return 0.5f * x * (1 + std::tanh(0.7978845608f * x * (1 + 0.044715f * x * x)));
}

template <class In, class Out, class Sum>
void run(const Gemm& gemm, int device) {
    const Sum alpha = narrow<Sum>(gemm.alpha), beta = narrow<Sum>(gemm.beta);
    // An operand whose factor is zero is not read.
    const int64_t m = gemm.m, n = gemm.n, k = alpha == Sum(0) ? 0 : gemm.k;
    const bool reads_c = beta != Sum(0);
    const View<In> a{gemm.a, m, k}, b{gemm.b, k, n};
    const View<Out> c{gemm.c, m, reads_c ? n : 0}, d{gemm.d, m, n};

    const Extent written = d.extent("D", gemm.batch);
    written.check(device);
    const auto check_input = [&](const Extent& input, bool may_be_d) {
        input.check(device);
        if (!may_be_d) written.check_apart_from(input);
    };
    check_input(a.extent("A", gemm.batch), false);
    check_input(b.extent("B", gemm.batch), false);
    check_input(c.extent("C", gemm.batch),
                c.data == d.data && (gemm.batch == 1 || c.stride == d.stride));
    const auto bias = static_cast<const Out*>(gemm.bias);
    check_input({"the bias", bias, bias ? m * sizeof(Out) : 0}, false);
    if (gemm.batch > 1 && std::abs(d.stride) < m) throw Fault{"the matrices of D overlap"};

    std::vector<Sum> left, right, product;
    for (int64_t index = 0; index < gemm.batch; ++index) {
        a.pack(index, left);
        b.pack(index, right);
        if constexpr (std::is_same_v<In, float>) {
            if (gemm.rounds_inputs) {
                std::transform(left.begin(), left.end(), left.begin(), to_tf32);
                std::transform(right.begin(), right.end(), right.begin(), to_tf32);
            }
        }
        product.assign(m * n, 0);
        // Column-major A * B is row-major B * A.
        multiply_add(n, m, k, right.data(), left.data(), product.data());
        for (int64_t column = 0; column < n; ++column) {
            for (int64_t row = 0; row < m; ++row) {
                Sum value = alpha * product[column * m + row];
                if (reads_c) value += beta * Sum(c.at(index, row, column));
                if (bias) value += Sum(bias[row]);
                if constexpr (std::is_same_v<Sum, float>) value = activate(gemm.activation, value);
                d.at(index, row, column) = Out(value);
            }
        }
    }
}

using C64 = std::complex<float>;
using C128 = std::complex<double>;

constexpr struct {
    rocblas_datatype in, out, compute;
    GemmKernel kernel;
} kernels[] = {
    {rocblas_datatype_f16_r, rocblas_datatype_f16_r, rocblas_datatype_f32_r,
     run<Half, Half, float>},
    {rocblas_datatype_f16_r, rocblas_datatype_f32_r, rocblas_datatype_f32_r,
     run<Half, float, float>},
    {rocblas_datatype_bf16_r, rocblas_datatype_bf16_r, rocblas_datatype_f32_r,
     run<BFloat16, BFloat16, float>},
    {rocblas_datatype_bf16_r, rocblas_datatype_f32_r, rocblas_datatype_f32_r,
     run<BFloat16, float, float>},
    {rocblas_datatype_f32_r, rocblas_datatype_f32_r, rocblas_datatype_f32_r,
     run<float, float, float>},
    {rocblas_datatype_f64_r, rocblas_datatype_f64_r, rocblas_datatype_f64_r,
     run<double, double, double>},
    {rocblas_datatype_f32_c, rocblas_datatype_f32_c, rocblas_datatype_f32_c, run<C64, C64, C64>},
    {rocblas_datatype_f64_c, rocblas_datatype_f64_c, rocblas_datatype_f64_c, run<C128, C128, C128>},
};

}  // namespace

GemmKernel find_gemm_kernel(const Gemm& gemm, rocblas_datatype compute_type) {
    for (const auto& [in, out, compute, kernel] : kernels) {
        if (gemm.a.type == in && gemm.b.type == in && gemm.c.type == out && gemm.d.type == out &&
            compute_type == compute)
            return kernel;
    }
    return nullptr;
}

}  // namespace standin
