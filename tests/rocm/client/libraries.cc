// Cases for rocBLAS, rocFFT and MIOpen, each against its definition written out.
#include <complex>

#include "api/miopen.h"
#include "api/rocblas.h"
#include "api/rocfft.h"
#include "client/client.h"

namespace {

// D = 2 * A' * B + 3 * C, twice.
struct Gemm {
    static constexpr int m = 5, n = 3, k = 70;
    hipStream_t stream = new_stream();
    Floats a = pattern(2 * m * k, 1), b = pattern(k * n, 2), c = pattern(2 * m * n, 3);
    float* d = device_floats(2 * m * n);

    rocblas_status run(int lda = k, int batch = 2) const {
        rocblas_handle handle;
        OK(rocblas_create_handle(&handle));
        OK(rocblas_set_stream(handle, stream));
        const float alpha = 2, beta = 3;
        const auto f32 = rocblas_datatype_f32_r;
        return rocblas_gemm_strided_batched_ex(
            handle, rocblas_operation_transpose, rocblas_operation_none, m, n, k, &alpha,
            upload(a, stream), f32, lda, m * k, upload(b, stream), f32, k, 0, &beta,
            upload(c, stream), f32, m, m * n, d, f32, m, m * n, batch, f32,
            rocblas_gemm_algo_standard, 0, 0);
    }
};

// Rows of 6 reals, 4 of them, and their 4 by 4 spectrum. Returns the input's memory.
float* fft(rocfft_transform_type type, const Floats& input, float* output, hipStream_t stream) {
    const size_t lengths[] = {6, 4};
    rocfft_plan plan;
    rocfft_execution_info info;
    OK(rocfft_setup());
    OK(rocfft_plan_create(&plan, rocfft_placement_notinplace, type, rocfft_precision_single, 2,
                          lengths, 1, nullptr));
    OK(rocfft_execution_info_create(&info));
    OK(rocfft_execution_info_set_stream(info, stream));
    void *in = upload(input, stream), *out = output;
    OK(rocfft_execute(plan, &in, &out, info));
    if (computes()) {
        OK(rocfft_execution_info_set_work_buffer(info, device_floats(1), 4));
        EXPECT(rocfft_execute(plan, &in, &out, info) == rocfft_status_invalid_work_buffer);
    }
    return static_cast<float*>(in);
}

miopenTensorDescriptor_t nhwc(std::vector<int> lengths, miopenDataType_t type = miopenFloat) {
    miopenTensorDescriptor_t tensor;
    OK(miopenCreateTensorDescriptor(&tensor));
    OK(miopenSetNdTensorDescriptorWithLayout(tensor, type, miopenTensorNHWC, lengths.data(), 4));
    return tensor;
}

// Two groups, a padded height and a strided width.
struct Conv {
    hipStream_t stream = new_stream();
    miopenHandle_t handle;
    miopenConvolutionDescriptor_t conv;
    miopenTensorDescriptor_t x = nhwc({2, 4, 5, 6}), w = nhwc({6, 2, 3, 2}), y = nhwc({2, 6, 5, 3});
    Floats xs = pattern(240, 1), ws = pattern(72, 2), ys = pattern(180, 3);
    float *x_in = upload(xs, stream), *w_in = upload(ws, stream), *y_in = upload(ys, stream);
    float *out = device_floats(240), *workspace = device_floats(1 << 18);

    Conv() {
        const int padding[] = {1, 0}, stride[] = {1, 2}, dilation[] = {1, 1};
        OK(miopenCreateWithStream(&handle, stream));
        OK(miopenCreateConvolutionDescriptor(&conv));
        OK(miopenInitConvolutionNdDescriptor(conv, 2, padding, stride, dilation,
                                             miopenConvolution));
        OK(miopenSetConvolutionGroupCount(conv, 2));
    }
};

}  // namespace

CASE(gemm_is_column_major) {
    const Gemm it;
    EXPECT(it.run(it.k - 1) == rocblas_status_invalid_size);
    OK(it.run());
    if (!computes()) return;
    const Floats d = download(it.d, it.c.size(), it.stream);
    for (size_t at = 0; at < d.size(); ++at) {
        const int row = at / (it.m * it.n) * it.m + at % it.m, column = at / it.m % it.n;
        float sum = 0;
        for (int p = 0; p < it.k; ++p) sum += it.a[row * it.k + p] * it.b[column * it.k + p];
        EXPECT(d[at] == 2 * sum + 3 * it.c[at]);
    }
}

CASE(gemm_past_its_buffer_fails_the_stream) {
    const Gemm it;
    OK(it.run(it.k, 3));
    EXPECT(hipStreamSynchronize(it.stream) == hipErrorIllegalAddress);
}

CASE(real_ffts) {
    const hipStream_t stream = new_stream();
    const Floats x = pattern(24, 1);
    float* out = device_floats(32);
    const float* in = fft(rocfft_transform_type_real_forward, x, out, stream);
    if (!computes()) return;
    EXPECT(std::isnan(download(in, 1, stream)[0]));
    Floats spectrum = download(out, 32, stream);
    for (int f = 0; f < 16; ++f) {
        std::complex<double> error(spectrum[2 * f], spectrum[2 * f + 1]);
        for (int t = 0; t < 24; ++t) {
            const double turns = f % 4 * (t % 6) / 6.0 + f / 4 * (t / 6) / 4.0;
            error -= double(x[t]) * std::polar(1.0, -2 * M_PI * turns);
        }
        EXPECT(abs(error) < 1e-4);
    }
    fft(rocfft_transform_type_real_inverse, spectrum, out, stream);
    const Floats back = download(out, 24, stream);
    for (int t = 0; t < 24; ++t) EXPECT(std::abs(back[t] - 24 * x[t]) < 1e-3);
    spectrum[1] = 1;
    fft(rocfft_transform_type_real_inverse, spectrum, out, stream);
    EXPECT(std::isnan(download(out, 1, stream)[0]));
}

CASE(convolutions) {
    const Conv it;
    const auto& [stream, handle, conv, x, w, y, xs, ws, ys, x_in, w_in, y_in, out, workspace] = it;
    Floats forward(180), dx(240), dw(72);
    for (int o = 0; o < 180; ++o) {
        const int k = o % 6, column = o / 6 % 3, row = o / 18 % 5, image = o / 90;
        for (int tap = 0; tap < 12; ++tap) {
            const int h = row - 1 + tap / 4, f = k * 12 + tap;
            const int i =
                ((image * 5 + h) * 6 + column * 2 + tap / 2 % 2) * 4 + k / 3 * 2 + tap % 2;
            if (h < 0 || h >= 5) continue;
            forward[o] += xs[i] * ws[f];
            dx[i] += ys[o] * ws[f];
            dw[f] += ys[o] * xs[i];
        }
    }

#define CHECK_DIRECTION(Direction, a, b, result, expected)                                     \
    {                                                                                          \
        miopenConvSolution_t found[8];                                                         \
        size_t count;                                                                          \
        OK(miopenConvolution##Direction##GetSolution(handle, a, b, conv, result, 8, &count,    \
                                                     found));                                  \
        EXPECT(count > 0);                                                                     \
        const uint64_t id = found[0].solution_id;                                              \
        std::printf(#Direction ": %zu solutions, first %lu\n", count, id);                     \
        OK(miopenConvolution##Direction##CompileSolution(handle, a, b, conv, result, id));     \
        OK(miopenConvolution##Direction##Immediate(handle, a, a##_in, b, b##_in, conv, result, \
                                                   out, workspace, 1 << 20, id));              \
        EXPECT(!computes() || download(out, expected.size(), stream) == expected);             \
    }
    CHECK_DIRECTION(Forward, w, x, y, forward)
    CHECK_DIRECTION(BackwardData, y, w, x, dx)
    CHECK_DIRECTION(BackwardWeights, y, x, w, dw)
}

CASE(miopen_refuses) {
    const Conv it, other;
    miopenConvSolution_t best;
    size_t count;
    const auto list = [&](auto w, auto x, auto y) {
        return miopenConvolutionForwardGetSolution(it.handle, w, x, it.conv, y, 1, &count, &best);
    };
    const auto run = [&](miopenHandle_t handle, size_t bytes) {
        return miopenConvolutionForwardImmediate(handle, it.w, it.w_in, it.x, it.x_in, it.conv,
                                                 it.y, it.out, it.workspace, bytes,
                                                 best.solution_id);
    };
    OK(list(it.w, it.x, it.y));
    OK(miopenConvolutionForwardCompileSolution(it.handle, it.w, it.x, it.conv, it.y,
                                               best.solution_id));
    OK(run(it.handle, best.workspace_size));
    EXPECT(run(it.handle, best.workspace_size - 1) == miopenStatusUnknownError);
    EXPECT(run(other.handle, best.workspace_size) == miopenStatusUnknownError);

    EXPECT(list(it.w, it.x, nhwc({2, 6, 4, 3})) == miopenStatusBadParm);
    const auto f64 = miopenDouble;
    OK(list(nhwc({6, 2, 3, 2}, f64), nhwc({2, 4, 5, 6}, f64), nhwc({2, 6, 5, 3}, f64)));
    EXPECT(count == 0);
    const int empty[] = {1, 1, 0, 1};
    EXPECT(miopenSetTensorDescriptor(it.x, miopenFloat, 4, empty, nullptr) == miopenStatusBadParm);
    EXPECT(miopenInitConvolutionNdDescriptor(it.conv, 1, empty, empty, empty, miopenConvolution) ==
           miopenStatusBadParm);
}
