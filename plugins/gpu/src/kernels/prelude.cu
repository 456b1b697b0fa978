// What every kernel starts with. It includes no header, since machines that only run programs have
// none, and takes the size of a wave from SE_WAVE, since AMD has both 32 and 64.

#define SE_DEVICE __device__ __forceinline__

namespace se {

struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
typedef float f32;
typedef double f64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
// Unlike a `bool`, it may hold any byte.
struct boolean { u8 byte; };

template <class T> constexpr bool is_integer = (T)0.5 == 0;

SE_DEVICE f32 infinity() { return __uint_as_float(0x7f800000); }
template <class T> SE_DEVICE T highest() {
  if constexpr (is_integer<T>) return (T)(~0ull >> (64 - 8 * sizeof(T) + ((T)-1 < (T)1)));
  else return infinity();
}
template <class T> SE_DEVICE T lowest() {
  if constexpr (is_integer<T>) return (T)~highest<T>();
  else return -infinity();
}

// To an integer type, a float is truncated and saturated, with NaN as 0, and an integer wraps.
template <class To, class From> SE_DEVICE To convert(From x) {
  if constexpr (is_integer<From> || !is_integer<To>) return (To)x;
  else return x != x ? 0 : x <= (From)lowest<To>() ? lowest<To>() : x >= (From)highest<To>() ? highest<To>() : (To)x;
}

// `load` widens an element to f32, f64, i64 or u64, and `store` narrows one of those.

#if defined(__HIP__) || defined(__HIPCC_RTC__)
SE_DEVICE f32 load(f16 x) { return (f32)__builtin_bit_cast(_Float16, x.bits); }
SE_DEVICE void store(f16& to, f32 x) { to.bits = __builtin_bit_cast(unsigned short, (_Float16)x); }
template <class T> SE_DEVICE T exchange(T x, int lane_mask) { return __shfl_xor(x, lane_mask); }
#else
SE_DEVICE f32 load(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
SE_DEVICE void store(f16& to, f32 x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x)); }
template <class T> SE_DEVICE T exchange(T x, int lane_mask) {
  return __shfl_xor_sync(0xffffffff, x, lane_mask);
}
#endif

SE_DEVICE f32 load(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }
SE_DEVICE f32 load(f32 x) { return x; }
SE_DEVICE f64 load(f64 x) { return x; }
SE_DEVICE i64 load(i32 x) { return x; }
SE_DEVICE i64 load(i64 x) { return x; }
SE_DEVICE i64 load(i8 x) { return x; }
SE_DEVICE i64 load(i16 x) { return x; }
SE_DEVICE i64 load(u8 x) { return x; }
SE_DEVICE i64 load(u16 x) { return x; }
SE_DEVICE i64 load(u32 x) { return x; }
SE_DEVICE u64 load(u64 x) { return x; }
SE_DEVICE i64 load(boolean x) { return x.byte != 0; }

SE_DEVICE void store(bf16& to, f32 x) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
#else
  const unsigned bits = __float_as_uint(x);
  // Rounds to nearest, and to even on a tie. That could carry a NaN into an infinity.
  to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
#define SE_STORE(To) \
  template <class T> SE_DEVICE void store(To& to, T x) { to = convert<To>(x); }
SE_STORE(f32) SE_STORE(f64)
SE_STORE(i8) SE_STORE(i16) SE_STORE(i32) SE_STORE(i64)
SE_STORE(u8) SE_STORE(u16) SE_STORE(u32) SE_STORE(u64)
template <class T> SE_DEVICE void store(boolean& to, T x) { to.byte = x != 0; }

// The same bits as another type of the same size.
template <class To, class From> SE_DEVICE To reinterpret(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
#if defined(__HIP__) || defined(__HIPCC_RTC__)
  return __builtin_bit_cast(To, from);
#else
  return *(const To*)&from;
#endif
}

template <class T, int N> struct Values { T at[N]; };
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Packed { T at[N]; };

template <class Real, class T, int N> SE_DEVICE Values<Real, N> widened(const Packed<T, N>& raw) {
  Values<Real, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values.at[i] = (Real)load(raw.at[i]);
  return values;
}

// N elements that are STEP apart. PACKED says that they can be moved as one aligned vector.
template <int N, i64 STEP, bool PACKED> struct Run {
  template <class T> static SE_DEVICE Packed<T, N> fetch(const T* from) {
    Packed<T, N> raw;
    if constexpr (PACKED) {
      raw = *(const Packed<T, N>*)from;
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) raw.at[i] = from[i * STEP];
    }
    return raw;
  }

  template <class Real, class T> static SE_DEVICE Values<Real, N> read(const T* from) {
    return widened<Real>(fetch(from));
  }

  // Gives zeros, and touches no memory, unless `is_read`.
  template <class T> static SE_DEVICE Packed<T, N> fetch_if(bool is_read, const T* from) {
    if constexpr (PACKED && sizeof(T) < 4 && sizeof(T) * N >= 4) {
      // As whole words, the choice takes fewer instructions.
      typedef Packed<u32, sizeof(T) * N / 4> Words;
      Words words = {};
      if (is_read) words = *(const Words*)from;
      return reinterpret<Packed<T, N>>(words);
    } else {
      return is_read ? fetch(from) : Packed<T, N>{};
    }
  }

  template <class Real, class T> static SE_DEVICE Values<Real, N> read_if(bool is_read, const T* from) {
    return widened<Real>(fetch_if(is_read, from));
  }

  template <class Real, class T> static SE_DEVICE void write(T* to, const Values<Real, N>& values) {
    Packed<T, N> raw;
#pragma unroll
    for (int i = 0; i < N; ++i) store(raw.at[i], values.at[i]);
    if constexpr (PACKED) {
      *(Packed<T, N>*)to = raw;
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) to[i * STEP] = raw.at[i];
    }
  }
};

// NaN wins both.
template <class T> SE_DEVICE T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> SE_DEVICE T smaller(T a, T b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
SE_DEVICE f32 larger(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

#define SE_MATH(name, single, wide)               \
  SE_DEVICE f32 name(f32 x) { return single(x); } \
  SE_DEVICE f64 name(f64 x) { return wide(x); }
SE_MATH(op_abs, fabsf, fabs)
SE_MATH(op_sqrt, sqrtf, sqrt)
SE_MATH(op_rsqrt, rsqrtf, rsqrt)
SE_MATH(op_exp, expf, exp)
SE_MATH(op_log, logf, log)
SE_MATH(op_sin, sinf, sin)
SE_MATH(op_cos, cosf, cos)
SE_MATH(op_tanh, tanhf, tanh)
SE_MATH(op_erf, erff, erf)
SE_MATH(op_floor, floorf, floor)
SE_MATH(op_ceil, ceilf, ceil)
SE_MATH(op_trunc, truncf, trunc)
SE_MATH(op_round, rintf, rint)
SE_MATH(op_log1p, log1pf, log1p)
SE_MATH(op_expm1, expm1f, expm1)
SE_MATH(op_tan, tanf, tan)
SE_MATH(op_asin, asinf, asin)
SE_MATH(op_acos, acosf, acos)
SE_MATH(op_atan, atanf, atan)
SE_MATH(op_sinh, sinhf, sinh)
SE_MATH(op_cosh, coshf, cosh)
SE_MATH(op_asinh, asinhf, asinh)
SE_MATH(op_acosh, acoshf, acosh)
SE_MATH(op_atanh, atanhf, atanh)
SE_DEVICE f32 op_pow(f32 a, f32 b) { return powf(a, b); }
SE_DEVICE f64 op_pow(f64 a, f64 b) { return pow(a, b); }
SE_DEVICE f32 op_rem(f32 a, f32 b) { return fmodf(a, b); }
SE_DEVICE f64 op_rem(f64 a, f64 b) { return fmod(a, b); }

// Integer arithmetic wraps, so it is done unsigned. In C++, signed overflow is undefined.
template <class T> SE_DEVICE T plus(T a, T b) {
  if constexpr (is_integer<T>) return (T)((u64)a + (u64)b);
  else return a + b;
}
template <class T> SE_DEVICE T times(T a, T b) {
  if constexpr (is_integer<T>) return (T)((u64)a * (u64)b);
  else return a * b;
}
SE_DEVICE i64 op_abs(i64 x) { return x < 0 ? times(x, (i64)-1) : x; }
SE_DEVICE u64 op_abs(u64 x) { return x; }
SE_DEVICE i64 op_rem(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b; }
SE_DEVICE u64 op_rem(u64 a, u64 b) { return b == 0 ? 0 : a % b; }
template <class T> SE_DEVICE T op_sign(T x) { return x > 0 ? 1 : x == 0 ? 0 : x != x ? x : (T)-1; }
template <class T> SE_DEVICE T op_div(T a, T b) {
  if constexpr (is_integer<T>) {
    if (b == 0) return a == 0 ? 0 : a > 0 ? highest<T>() : lowest<T>();
    return b == (T)-1 && !(b > 0) ? times(a, b) : a / b;
  } else {
    return op_trunc(a / b);
  }
}
// The remainder that has the sign of `b`.
template <class T> SE_DEVICE T op_mod(T a, T b) {
  const T rest = op_rem(a, b);
  if (rest == 0) return b > 0 ? (T)0 : -(T)0;
  return (rest > 0) != (b > 0) ? rest + b : rest;
}
template <class T> SE_DEVICE T op_pow(T base, T exponent) {
  // A negative power is a fraction, which is truncated, unless the base is 0, 1 or -1.
  if (exponent != 0 && !(exponent > 0)) return base == (T)-1 && exponent % 2 == 0 ? 1 : op_div((T)1, base);
  T result = 1;
  for (; exponent > 0; exponent /= 2, base = times(base, base)) {
    if (exponent % 2 != 0) result = times(result, base);
  }
  return result;
}
template <class T> SE_DEVICE T op_bit_not(T x) { return ~x; }
template <class T> SE_DEVICE T op_bit_and(T a, T b) { return a & b; }
template <class T> SE_DEVICE T op_bit_or(T a, T b) { return a | b; }
template <class T> SE_DEVICE T op_bit_xor(T a, T b) { return a ^ b; }
template <class T> SE_DEVICE T op_shift_left(T a, T b) { return (u64)b < 64 ? (T)((u64)a << b) : 0; }
template <class T> SE_DEVICE T op_shift_right(T a, T b) { return (u64)b < 64 ? a >> b : a >> 63 >> 1; }

// Output number `counter` of the SplitMix64 generator that starts from `state`.
SE_DEVICE u64 split_mix(u64 state, u64 counter) {
  u64 z = state + (counter + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}
template <class T> SE_DEVICE T op_random_bits(T seed, T counter) { return (T)split_mix(split_mix(0, seed), counter); }

template <class Narrow, class T> SE_DEVICE T rounded(T x) {
  Narrow narrow;
  store(narrow, x);
  return load(narrow);
}
template <class T> SE_DEVICE T op_round_f16(T x) { return rounded<f16>(x); }
template <class T> SE_DEVICE T op_round_bf16(T x) { return rounded<bf16>(x); }

template <class T> SE_DEVICE T op_round_f32(T x) { return (f32)x; }
template <class T> SE_DEVICE T op_is_nan(T x) { return x != x; }
template <class T> SE_DEVICE T op_is_inf(T x) { return op_abs(x) == infinity(); }
template <class T> SE_DEVICE T op_softplus(T x) { return larger(x, (T)0) + op_log1p(op_exp(-op_abs(x))); }
template <class T> SE_DEVICE T op_relu(T x) { return x < 0 ? (T)0 : x; }
template <class T> SE_DEVICE T op_sigmoid(T x) { return 1 / (1 + op_exp(-x)); }
template <class T> SE_DEVICE T op_silu(T x) { return x / (1 + op_exp(-x)); }
template <class T> SE_DEVICE T op_gelu(T x) {
  return (T)0.5 * x * (1 + op_erf(x * (T)0.70710678118654752440));
}
// (1 + tanh(u)) / 2 is the sigmoid of 2u.
template <class T> SE_DEVICE T op_gelu_tanh(T x) {
  return x * op_sigmoid((T)1.59576912160573071176 * (x + (T)0.044715 * x * x * x));
}

// Combines a value over each GROUP neighbouring threads, a power of two, and gives it to them all.
// Every thread of the block makes the call.
template <int GROUP, int THREADS, class T, class Combine>
SE_DEVICE T across_group(T value, Combine combine) {
#pragma unroll
  for (int mask = 1; mask < GROUP && mask < SE_WAVE; mask *= 2) {
    value = combine(value, exchange(value, mask));
  }
  if constexpr (GROUP > SE_WAVE) {
    __shared__ T of_wave[THREADS / SE_WAVE];
    // The last call's values may still be being read.
    __syncthreads();
    if (threadIdx.x % SE_WAVE == 0) of_wave[threadIdx.x / SE_WAVE] = value;
    __syncthreads();
    const T* own = of_wave + threadIdx.x / GROUP * (GROUP / SE_WAVE);
    value = own[0];
#pragma unroll
    for (int wave = 1; wave < GROUP / SE_WAVE; ++wave) value = combine(value, own[wave]);
  }
  return value;
}

struct Sum {
  template <class T> SE_DEVICE T operator()(T a, T b) const { return plus(a, b); }
};
struct Largest {
  template <class T> SE_DEVICE T operator()(T a, T b) const { return larger(a, b); }
};

// How a window moves along one axis.
template <i64 INPUT_, i64 SIZE_, i64 STRIDE_, i64 DILATION_, i64 BEFORE_, i64 OUTPUT_> struct Window {
  static constexpr i64 INPUT = INPUT_, SIZE = SIZE_, OUTPUT = OUTPUT_;
  static constexpr i64 STRIDE = STRIDE_, DILATION = DILATION_, BEFORE = BEFORE_;

  // The input position under a tap, or -1 on the padding.
  static SE_DEVICE i64 source(i64 output, i64 tap) {
    const i64 position = output * STRIDE + tap * DILATION - BEFORE;
    return position >= 0 && position < INPUT ? position : -1;
  }

  // The output position whose tap lies on an input, or -1 if there is none.
  static SE_DEVICE i64 reader(i64 input, i64 tap) {
    const i64 start = input + BEFORE - tap * DILATION;
    return start >= 0 && start % STRIDE == 0 && start / STRIDE < OUTPUT ? start / STRIDE : -1;
  }
};

// Takes the last digit, in base `size`, off a row-major position.
template <class Index> SE_DEVICE Index split(Index& position, i64 size) {
  const Index base = size > 0 ? (Index)size : 1, digit = position % base;
  position /= base;
  return digit;
}

}  // namespace se

// The grid is capped, so a thread or a block may have several items.
#define SE_EACH_THREAD(i, count) \
  for (Index i = (Index)blockIdx.x * THREADS + threadIdx.x; i < (count); i += (Index)gridDim.x * THREADS)
#define SE_EACH_BLOCK(i, count) for (Index i = blockIdx.x; i < (count); i += gridDim.x)
