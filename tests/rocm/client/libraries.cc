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

// Runs `enqueue`, which also loads its kernels, then captures it. Each replay, on another stream,
// must fill `out` as that run did.
template <class Enqueue>
hipGraphExec_t check_replay(hipStream_t stream, float* out, size_t count, Enqueue enqueue) {
    enqueue();
    const Floats expected = download(out, count, stream);
    const hipGraphExec_t graph = capture(stream, enqueue);
    const hipStream_t other = new_stream();
    for (int i = 0; i < 2; ++i) {
        OK(hipMemsetAsync(out, 0xff, count * 4, other));
        OK(hipGraphLaunch(graph, other));
        const Floats seen = download(out, count, other);
        EXPECT(!computes() || seen == expected);
    }
    return graph;
}

void expect_fault(hipGraphExec_t graph) {
    const hipStream_t stream = new_stream();
    OK(hipGraphLaunch(graph, stream));
    EXPECT(!computes() || hipStreamSynchronize(stream) == hipErrorIllegalAddress);
}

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

CASE(gemms_replay) {
    const Gemm it;
    const float *a = upload(it.a, it.stream), *b = upload(it.b, it.stream);
    rocblas_handle handle;
    OK(rocblas_create_handle(&handle));
    OK(rocblas_set_stream(handle, it.stream));
    float alpha, beta = 0;
    const auto gemm = [&](rocblas_operation op_b, int ldb) {
        const auto f32 = rocblas_datatype_f32_r;
        return rocblas_gemm_strided_batched_ex(handle, rocblas_operation_none, op_b, it.m, it.n,
                                               it.k, &alpha, a, f32, it.m, 0, b, f32, ldb, 0, &beta,
                                               it.d, f32, it.m, 0, it.d, f32, it.m, 0, 1, f32,
                                               rocblas_gemm_algo_standard, 0, 0);
    };
    const hipGraphExec_t graph = check_replay(it.stream, it.d, it.m * it.n, [&] {
        alpha = 2;
        OK(gemm(rocblas_operation_none, it.k));
        alpha = 5;
    });
    if (!computes()) return;

    // This one has yet to load its kernels.
    hipGraph_t none;
    OK(hipStreamBeginCapture(it.stream, hipStreamCaptureModeThreadLocal));
    EXPECT(gemm(rocblas_operation_transpose, it.n) == rocblas_status_internal_error);
    EXPECT(hipStreamEndCapture(it.stream, &none) == hipErrorStreamCaptureInvalidated);
    OK(rocblas_destroy_handle(handle));
    expect_fault(graph);
}

CASE(ffts_replay) {
    const hipStream_t stream = new_stream();
    const size_t lengths[] = {6, 4};
    float *x = upload(pattern(24, 1), stream), *input = device_floats(24),
          *output = device_floats(32);
    void* work = device_floats(1024);
    rocfft_plan plan;
    OK(rocfft_setup());
    OK(rocfft_plan_create(&plan, rocfft_placement_notinplace, rocfft_transform_type_real_forward,
                          rocfft_precision_single, 2, lengths, 1, nullptr));
    const hipGraphExec_t graph = check_replay(stream, output, 32, [&] {
        rocfft_execution_info info;
        OK(rocfft_execution_info_create(&info));
        OK(rocfft_execution_info_set_stream(info, stream));
        OK(rocfft_execution_info_set_work_buffer(info, work, 4096));
        OK(hipMemcpyAsync(input, x, 24 * 4, hipMemcpyDeviceToDevice, stream));
        void *in = input, *out = output;
        OK(rocfft_execute(plan, &in, &out, info));
        OK(rocfft_execution_info_destroy(info));
    });
    OK(rocfft_plan_destroy(plan));
    expect_fault(graph);
}

CASE(convolutions_replay) {
    const Conv it;
    miopenConvSolution_t best;
    size_t count;
    OK(miopenConvolutionForwardGetSolution(it.handle, it.w, it.x, it.conv, it.y, 1, &count, &best));
    OK(miopenConvolutionForwardCompileSolution(it.handle, it.w, it.x, it.conv, it.y,
                                               best.solution_id));
    const hipGraphExec_t graph = check_replay(it.stream, it.out, 180, [&] {
        const miopenTensorDescriptor_t x = nhwc({2, 4, 5, 6});
        OK(miopenConvolutionForwardImmediate(it.handle, it.w, it.w_in, x, it.x_in, it.conv, it.y,
                                             it.out, it.workspace, 1 << 20, best.solution_id));
        OK(miopenDestroyTensorDescriptor(x));
    });
    OK(miopenDestroy(it.handle));
    expect_fault(graph);
}
