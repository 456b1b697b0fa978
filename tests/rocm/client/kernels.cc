// Cases for hiprtc and for kernels.
#include <cmath>

#include "client/client.h"

namespace {

const char* const source = R"(
#define KERNEL(name) extern "C" __global__ void __launch_bounds__(256) name(float* x, int n)
template <class T> __device__ __forceinline__ T wave_sum(T value) {
    for (int mask = warpSize / 2; mask; mask /= 2) value += __shfl_xor(value, mask);
    return value;
}
KERNEL(block_sums) {
    __shared__ float partial[8];
    const float sum = wave_sum(fabs(float(_Float16(x[threadIdx.x]))));
    if (threadIdx.x % warpSize == 0) partial[threadIdx.x / warpSize] = sum;
    if (n) __syncthreads();
    if (threadIdx.x) return;
    float total = 0;
#pragma unroll
    for (int i = 0; i < 256 / warpSize; ++i) total += partial[i];
    x[256 + blockIdx.x] = total;
}
KERNEL(count_lanes) { x[threadIdx.x] = __shfl(wave_sum(1LL), 0) * expf(n) * erf(9.0); }
KERNEL(poke) { x[n] = 1; }
struct alignas(16) Four { float lanes[4]; };
KERNEL(load_four) { *(Four*)x = *(const Four*)(x + n); }
)";

hiprtcResult compile(const char* text, const std::string& option, std::string* code = nullptr) {
    hiprtcProgram program;
    OK(hiprtcCreateProgram(&program, text, "test.hip", 0, nullptr, nullptr));
    const char* options[] = {option.c_str(), "-O3", "-std=c++17"};
    const hiprtcResult result = hiprtcCompileProgram(program, 3, options);
    if (code) {
        size_t bytes;
        OK(result);
        OK(hiprtcGetCodeSize(program, &bytes));
        code->resize(bytes);
        OK(hiprtcGetCode(program, code->data()));
    }
    OK(hiprtcDestroyProgram(&program));
    return result;
}

hipDeviceProp_tR0600 properties() {
    hipDeviceProp_tR0600 it;
    OK(hipGetDevicePropertiesR0600(&it, 0));
    return it;
}

hipModule_t load() {
    std::string code;
    compile(source, std::string("--offload-arch=") + properties().gcnArchName, &code);
    hipModule_t module;
    OK(hipModuleLoadData(&module, code.data()));
    return module;
}

hipError_t run(const char* name, float* x, int n, hipStream_t stream, unsigned blocks = 1,
               unsigned threads = 256) {
    hipFunction_t function;
    OK(hipModuleGetFunction(&function, load(), name));
    void* arguments[] = {&x, &n};
    const hipError_t status =
        hipModuleLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, nullptr);
    return status ? status : hipStreamSynchronize(stream);
}

}  // namespace

CASE(kernels_share_and_shuffle) {
    const hipStream_t stream = new_stream();
    constexpr unsigned blocks = 7000;
    float* x = upload(Floats(256 + blocks, -2), stream);
    OK(run("block_sums", x, 1, stream, blocks));
    if (!computes()) return;
    EXPECT(download(x + 256, blocks, stream) == Floats(blocks, 512));
    OK(run("count_lanes", x, 0, stream));
    EXPECT(download(x, 256, stream) == Floats(256, properties().warpSize));
}

CASE(a_missing_barrier_reads_junk) {
    const hipStream_t stream = new_stream();
    float* x = upload(Floats(257, 1), stream);
    OK(run("block_sums", x, 0, stream));
    EXPECT(std::isnan(download(x + 256, 1, stream)[0]));
}

CASE(stray_kernels_fail_their_stream) {
    float* x = device_floats(8);
    OK(run("poke", x, 7, new_stream()));
    OK(run("load_four", x, 4, new_stream()));
    for (int n : {8, -1, 5000}) EXPECT(run("poke", x, n, new_stream()) == hipErrorIllegalAddress);
    EXPECT(run("load_four", x, 1, new_stream()) == hipErrorIllegalAddress);
    EXPECT(run("poke", x, 0, new_stream(), 1, 512) == hipErrorLaunchFailure);
    const hipStream_t first = new_stream();
    OK(hipSetDevice(1));
    EXPECT(run("poke", x, 0, new_stream()) == hipErrorIllegalAddress);
    EXPECT(run("poke", x, 0, first) == hipErrorInvalidHandle);
}

CASE(hiprtc_refuses) {
    OK(compile("int x;", "--offload-arch=gfx900:xnack-"));
    EXPECT(compile("int x;", "--offload-arch=gfx900:sramecc-:xnack-") == HIPRTC_ERROR_COMPILATION);
    // The real one falls back on the current device, if there is one.
    EXPECT(!computes() || compile("int x;", "-O3") == HIPRTC_ERROR_COMPILATION);
    for (const char* text : {"#include <hip/hip_fp16.h>", "uint32_t x;"}) {
        EXPECT(compile(text, "--offload-arch=gfx90a") == HIPRTC_ERROR_COMPILATION);
    }
}

CASE(code_is_for_one_target) {
    std::string code;
    compile("int x;", "--offload-arch=gfx906", &code);
    hipModule_t module;
    EXPECT(hipModuleLoadData(&module, code.data()) == hipErrorNoBinaryForGpu);
}

CASE(kernels_replay) {
    const hipStream_t stream = new_stream();
    const hipModule_t module = load();
    hipFunction_t poke;
    OK(hipModuleGetFunction(&poke, module, "poke"));
    float* x = device_floats(3);
    const hipGraphExec_t graph = capture(stream, [&] {
        for (int n = 0; n < 3; n += 2) {
            void* arguments[] = {&x, &n};
            OK(hipModuleLaunchKernel(poke, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr));
        }
    });
    for (int i = 0; i < 2; ++i) {
        OK(hipMemsetAsync(x, 0, 12, stream));
        OK(hipGraphLaunch(graph, stream));
        EXPECT(!computes() || download(x, 3, stream) == Floats({1, 0, 1}));
    }
    OK(hipModuleUnload(module));
    OK(hipGraphLaunch(graph, stream));
    EXPECT(hipStreamSynchronize(stream) == hipErrorIllegalAddress);
}
