// HIP's kernel language for the host's compiler; put in front of every source that hiprtc gets.
// Like the real one, it has `size_t` but not `uint32_t`, `INFINITY` or anything from `std`.
#include "abi.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// A block runs on one host thread. This also gathers the shared memory where it can be poisoned.
#define __shared__ thread_local

using size_t = decltype(sizeof 0);

extern "C" {
[[gnu::visibility("protected")]] standin::Machine standin_machine;

// Thread-local storage is made on first use.
[[gnu::visibility("default")]] void standin_touch_shared_memory() {
    static thread_local volatile char byte;
    byte = 0;
}
}

static const standin::Index& threadIdx = standin_machine.thread;
static const standin::Index& blockIdx = standin_machine.block;
static const standin::Index& blockDim = standin_machine.block_size;
static const standin::Index& gridDim = standin_machine.grid_size;
// No constant expression, as in ROCm 7.
static const int& warpSize = standin_machine.wave_size;

namespace standin {

template <class To, class From>
__forceinline__ To bits_as(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}

template <class T>
__forceinline__ T shuffle(T value, int lane) {
    return bits_as<T>(standin_machine.shuffle(bits_as<unsigned long long>(value), lane));
}

// The first lane of this thread's group of `width` lanes.
__forceinline__ int group_start(int width) {
    return standin_machine.lane & -width;
}

__forceinline__ int unless_past_group(int lane, int width) {
    return lane < group_start(width) + width ? lane : standin_machine.lane;
}

template <class T>
constexpr bool is_pointer = false;
template <class T>
constexpr bool is_pointer<T*> = true;

// Turns `Count` into the indices 0 to Count - 1, and calls the kernel with those arguments.
template <auto kernel, unsigned Count, unsigned... Indices>
struct Caller : Caller<kernel, Count - 1, Count - 1, Indices...> {};

template <auto kernel, unsigned... Indices>
struct Caller<kernel, 0, Indices...> {
    template <class... Parameters>
    static void run(void* const* arguments) {
        kernel(*static_cast<Parameters*>(arguments[Indices])...);
    }
};

// One longer than need be, since an array cannot be empty.
template <class... Parameters>
constexpr Parameter parameter_list[] = {{sizeof(Parameters), is_pointer<Parameters>}..., {}};

template <auto kernel, class... Parameters>
constexpr KernelInfo describe(void (*)(Parameters...), unsigned max_threads = 1024, unsigned = 0) {
    constexpr unsigned count = sizeof...(Parameters);
    return {Caller<kernel, count>::template run<Parameters...>, parameter_list<Parameters...>,
            count, max_threads};
}

}  // namespace standin

__forceinline__ void __syncthreads() {
    standin_machine.barrier();
}

__forceinline__ void __builtin_amdgcn_sched_barrier(int) {}

// The matrix builtins. As with the real compiler, a target has only those of its own family.
namespace standin {

template <class T, int N>
struct VectorOf {
    typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N>
using Vector = typename VectorOf<T, N>::Type;

__forceinline__ float widen(_Float16 x) {
#ifdef __gfx90a__
    // Its matrix instructions take a subnormal number for 0.
    if (__builtin_fabsf(x) < 0x1p-14f) return 0;
#endif
    return x;
}
__forceinline__ float widen(float x) {
    return x;
}
// The builtins take bf16 as short.
__forceinline__ float widen(short x) {
    return bits_as<float>(unsigned(x) << 16);
}

template <int count, class Factor, class Sums>
__noinline__ Sums multiply(MatrixFamily family, const Factor& a, const Factor& b, const Sums& c) {
    MatrixOperands operands;
    operands.family = family;
    operands.factor_count = count;
    for (int e = 0; e < count; ++e) {
        operands.a[e] = widen(a[e]);
        operands.b[e] = widen(b[e]);
    }
    __builtin_memcpy(operands.c, &c, sizeof c);
    standin_machine.multiply(&operands);
    Sums d;
    __builtin_memcpy(&d, operands.c, sizeof d);
    return d;
}

}  // namespace standin

#define STANDIN_MATRIX(name, family, T, count, sums, ...)                                    \
    __forceinline__ standin::Vector<float, sums> __builtin_amdgcn_##name(                    \
        standin::Vector<T, count> a, standin::Vector<T, count> b,                            \
        standin::Vector<float, sums> c, ##__VA_ARGS__) {                                     \
        return standin::multiply<count>(standin::MatrixFamily::family, a, b, c);             \
    }

#if defined(__gfx908__) || defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
STANDIN_MATRIX(mfma_f32_16x16x16f16, mfma, _Float16, 4, 4, int, int, int)
#ifdef __gfx908__
STANDIN_MATRIX(mfma_f32_16x16x8bf16, mfma, short, 2, 4, int, int, int)
#else
STANDIN_MATRIX(mfma_f32_16x16x16bf16_1k, mfma, short, 4, 4, int, int, int)
#endif
__forceinline__ standin::Vector<float, 4> __builtin_amdgcn_mfma_f32_16x16x4f32(
    float a, float b, standin::Vector<float, 4> c, int, int, int) {
    return standin::multiply<1>(standin::MatrixFamily::mfma, &a, &b, c);
}
#elif defined(__GFX11__)
STANDIN_MATRIX(wmma_f32_16x16x16_f16_w32, wmma_gfx11, _Float16, 16, 8)
STANDIN_MATRIX(wmma_f32_16x16x16_bf16_w32, wmma_gfx11, short, 16, 8)
#elif defined(__GFX12__)
STANDIN_MATRIX(wmma_f32_16x16x16_f16_w32_gfx12, wmma_gfx12, _Float16, 8, 8)
STANDIN_MATRIX(wmma_f32_16x16x16_bf16_w32_gfx12, wmma_gfx12, short, 8, 8)
#endif

// The products of four pairs of bytes, added to `sum`. Clamping is not modelled.
__forceinline__ int __builtin_amdgcn_sudot4(bool a_is_signed, int a, bool b_is_signed, int b,
                                            int sum, bool clamps) {
    if (clamps) __builtin_trap();
    const auto byte = [](bool is_signed, int word, int place) -> int {
        const unsigned char bits = word >> 8 * place;
        return is_signed ? (signed char)bits : bits;
    };
    for (int place = 0; place < 4; ++place) {
        sum += byte(a_is_signed, a, place) * byte(b_is_signed, b, place);
    }
    return sum;
}
__forceinline__ int __builtin_amdgcn_sdot4(int a, int b, int sum, bool clamps) {
    return __builtin_amdgcn_sudot4(true, a, true, b, sum, clamps);
}

// Overloads rather than templates, so that what is ambiguous for hiprtc is ambiguous here.
#define STANDIN_ARITHMETIC(T)                                                               \
    __forceinline__ T __shfl(T value, int lane, int width = warpSize) {                     \
        return standin::shuffle(value, standin::group_start(width) + (lane & (width - 1))); \
    }                                                                                       \
    __forceinline__ T __shfl_xor(T value, int mask, int width = warpSize) {                 \
        const int lane = standin_machine.lane ^ mask;                                       \
        return standin::shuffle(value, standin::unless_past_group(lane, width));            \
    }                                                                                       \
    __forceinline__ T __shfl_down(T value, unsigned delta, int width = warpSize) {          \
        const int lane = standin_machine.lane + delta;                                      \
        return standin::shuffle(value, standin::unless_past_group(lane, width));            \
    }                                                                                       \
    __forceinline__ T min(T a, T b) {                                                       \
        return b < a || a != a ? b : a;                                                     \
    }                                                                                       \
    __forceinline__ T max(T a, T b) {                                                       \
        return b > a || a != a ? b : a;                                                     \
    }
STANDIN_ARITHMETIC(int)
STANDIN_ARITHMETIC(unsigned)
STANDIN_ARITHMETIC(long)
STANDIN_ARITHMETIC(unsigned long)
STANDIN_ARITHMETIC(long long)
STANDIN_ARITHMETIC(unsigned long long)
STANDIN_ARITHMETIC(float)
STANDIN_ARITHMETIC(double)

#define STANDIN_COMPARE_AND_SWAP(T)                                                            \
    __forceinline__ T atomicCAS(T* at, T expected, T wanted) {                                 \
        __atomic_compare_exchange(at, &expected, &wanted, false, __ATOMIC_RELAXED,             \
                                  __ATOMIC_RELAXED);                                           \
        return expected;                                                                       \
    }
STANDIN_COMPARE_AND_SWAP(unsigned)
STANDIN_COMPARE_AND_SWAP(unsigned long long)

#define STANDIN_ATOMIC_ADD(T)                                                                  \
    __forceinline__ T atomicAdd(T* at, T value) {                                              \
        T old, sum;                                                                            \
        __atomic_load(at, &old, __ATOMIC_RELAXED);                                             \
        do sum = old + value;                                                                  \
        while (!__atomic_compare_exchange(at, &old, &sum, false, __ATOMIC_RELAXED,             \
                                          __ATOMIC_RELAXED));                                  \
        return old;                                                                            \
    }
STANDIN_ATOMIC_ADD(unsigned)
STANDIN_ATOMIC_ADD(unsigned long long)
STANDIN_ATOMIC_ADD(float)
STANDIN_ATOMIC_ADD(double)

#define STANDIN_CAST(name, To, From)       \
    __forceinline__ To name(From from) {   \
        return standin::bits_as<To>(from); \
    }
STANDIN_CAST(__uint_as_float, float, unsigned)
STANDIN_CAST(__float_as_uint, unsigned, float)
STANDIN_CAST(__int_as_float, float, int)
STANDIN_CAST(__float_as_int, int, float)
STANDIN_CAST(__longlong_as_double, double, long long)
STANDIN_CAST(__double_as_longlong, long long, double)

#define STANDIN_MATH_1(name)              \
    extern "C" double name(double);       \
    extern "C" float name##f(float);      \
    __forceinline__ float name(float x) { \
        return name##f(x);                \
    }
#define STANDIN_MATH_2(name)                       \
    extern "C" double name(double, double);        \
    extern "C" float name##f(float, float);        \
    __forceinline__ float name(float x, float y) { \
        return name##f(x, y);                      \
    }
// clang-format off
STANDIN_MATH_1(exp)   STANDIN_MATH_1(exp2)  STANDIN_MATH_1(expm1) STANDIN_MATH_1(sqrt)
STANDIN_MATH_1(log)   STANDIN_MATH_1(log2)  STANDIN_MATH_1(log1p) STANDIN_MATH_1(fabs)
STANDIN_MATH_1(sin)   STANDIN_MATH_1(cos)   STANDIN_MATH_1(tanh)  STANDIN_MATH_1(erf)
STANDIN_MATH_1(erfc)  STANDIN_MATH_1(floor) STANDIN_MATH_1(ceil)  STANDIN_MATH_1(trunc)
STANDIN_MATH_1(rint)  STANDIN_MATH_1(round) STANDIN_MATH_1(tan)   STANDIN_MATH_1(asin)
STANDIN_MATH_1(acos)  STANDIN_MATH_1(atan)  STANDIN_MATH_1(sinh)  STANDIN_MATH_1(cosh)
STANDIN_MATH_1(asinh) STANDIN_MATH_1(acosh) STANDIN_MATH_1(atanh) STANDIN_MATH_2(fmod)
STANDIN_MATH_2(pow)   STANDIN_MATH_2(fmax)  STANDIN_MATH_2(fmin)  STANDIN_MATH_2(copysign)

extern "C" double fma(double, double, double);
// clang-format on
extern "C" float fmaf(float, float, float);
__forceinline__ float fma(float x, float y, float z) {
    return fmaf(x, y, z);
}
__forceinline__ double rsqrt(double x) {
    return 1 / sqrt(x);
}
__forceinline__ float rsqrtf(float x) {
    return 1 / sqrtf(x);
}
__forceinline__ float __expf(float x) {
    return expf(x);
}
__forceinline__ float __logf(float x) {
    return logf(x);
}
__forceinline__ bool isnan(float x) {
    return x != x;
}
__forceinline__ bool isnan(double x) {
    return x != x;
}
__forceinline__ bool isinf(float x) {
    return __builtin_isinf(x);
}
__forceinline__ bool isinf(double x) {
    return __builtin_isinf(x);
}
