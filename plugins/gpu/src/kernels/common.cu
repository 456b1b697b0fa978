// What our own kernels have after the prelude, and a host's kernels do not.

#define SE_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

namespace se {

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

// Where an element of a matrix is in its tensor. One that is not inside counts as 0.
template <class Index> struct Location {
  Index offset;
  bool is_inside;
};

// Values as they would be read back, as `To`, once they had been stored as `Stored`.
template <class Stored, class To, class From, int N> SE_DEVICE Values<To, N> as_if_stored(const Values<From, N>& from) {
  Values<To, N> to;
  SE_UNROLLED(i, N) {
    Stored stored;
    store(stored, from.at[i]);
    to.at[i] = (To)load(stored);
  }
  return to;
}

// N neighbouring elements, which are aligned to their size and are not going to be read again.
template <int N, class T> SE_DEVICE Packed<T, N> read_once(const T* from) {
#if __CUDA_ARCH__
  if constexpr (sizeof(Packed<T, N>) == 16) {
    Packed<u32, 4> words;
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
                 : "l"(from));
    return reinterpret<Packed<T, N>>(words);
  }
#endif
  return *(const Packed<T, N>*)from;
}

// A running sum of floats. One that IS_LONG carries each rounding error over to the next term, as in
// Kahan's method, so that its error does not grow with its length.
template <class T, bool IS_LONG> struct Accumulator {
  T sum = 0, lost = 0;

  SE_DEVICE void add(T term) {
    if constexpr (IS_LONG) {
      const T corrected = term + lost, next = sum + corrected, error = corrected - (next - sum);
      // An infinite sum has no error, and must not become NaN.
      lost = op_abs(error) < infinity() ? error : 0;
      sum = next;
    } else {
      sum += term;
    }
  }
  SE_DEVICE void scale(T factor) { sum *= factor, lost *= factor; }
};

// The most terms that are added in a row with no correction: of a whole sum, of one thread's share in a
// sum, and of a sum of products.
constexpr int MAX_PLAIN_TERMS = 16, MAX_SHARE_TERMS = 64, MAX_PRODUCT_TERMS = 512;

// Lets `across_group` combine several values with one wait.
template <class T, int N> SE_DEVICE Values<T, N> exchange(Values<T, N> values, int lane_mask) {
  SE_UNROLLED(i, N) values.at[i] = exchange(values.at[i], lane_mask);
  return values;
}
struct SumOfEach {
  template <class T, int N> SE_DEVICE Values<T, N> operator()(Values<T, N> a, const Values<T, N>& b) const {
    SE_UNROLLED(i, N) a.at[i] += b.at[i];
    return a;
  }
};

// Sums each of N values over the COUNT threads of a wave that are STEP apart, and calls `take(i, sum)` for
// each in one of those threads. COUNT and STEP are powers of two.
//
// In each exchange, one thread goes on with the lower half of the sums and its partner with the upper half. Only
// the recursion gives the last two arguments: the `i` of the first value, and whether this thread is to call `take`.
template <int COUNT, int STEP, int N, class Take>
SE_DEVICE void sum_across(const Values<f32, N>& values, Take take, int first = 0, bool takes = true) {
  if constexpr (COUNT == 1) {
    SE_UNROLLED(i, N) if (takes) take(first + i, values.at[i]);
  } else if constexpr (N % 2 == 0) {
    const bool is_upper = threadIdx.x & STEP;
    Values<f32, N / 2> sums;
    SE_UNROLLED(i, N / 2) {
      const f32 lower = values.at[i], upper = values.at[N / 2 + i];
      sums.at[i] = (is_upper ? upper : lower) + exchange(is_upper ? lower : upper, STEP);
    }
    sum_across<COUNT / 2, 2 * STEP>(sums, take, is_upper ? first + N / 2 : first, takes);
  } else {
    Values<f32, N> sums;
    SE_UNROLLED(i, N) sums.at[i] = values.at[i] + exchange(values.at[i], STEP);
    sum_across<COUNT / 2, 2 * STEP>(sums, take, first, takes && !(threadIdx.x & STEP));
  }
}

// Has `value` computed by this point, before any later read starts. In long unrolled code, AMD's compiler
// would otherwise put off the arithmetic, and spill the operands that wait for it.
template <class T> SE_DEVICE void compute_now(T& value) {
#if __AMDGCN__
  asm volatile("" : "+v"(value)::"memory");
#endif
}

// Asks for the line of the last cache that holds `address`, without waiting for it.
SE_DEVICE void prefetch(const void* address) {
#if __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

#if SE_OVERLAPS_LAUNCHES
// A kernel may start while the one before it still runs. It can ask for its constants then, and has to
// wait for that one to end before it touches any other memory.
//
// Most kernels let the next one start only after that wait. Otherwise a whole row of them starts at once,
// and their idle blocks crowd those that have work onto a few compute units.

SE_DEVICE void let_next_launch_start() { asm volatile("griddepcontrol.launch_dependents;"); }
SE_DEVICE void wait_for_earlier_launch() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The blocks that start first share the work. Pieces are aligned to 16 bytes, and lie within the range.
SE_DEVICE void prefetch_range(const void* start, u32 bytes) {
  constexpr u32 PIECE = 4096, MAX_BLOCKS = 64;
  if (blockIdx.x >= MAX_BLOCKS) return;
  const u32 blocks = smaller(gridDim.x, MAX_BLOCKS);
  const u64 first = ((u64)start + 15) / 16 * 16, end = ((u64)start + bytes) / 16 * 16;
#pragma unroll 1
  for (u64 at = first + (threadIdx.x * blocks + blockIdx.x) * PIECE; at < end; at += blockDim.x * blocks * PIECE) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(at), "r"((u32)smaller(end - at, (u64)PIECE)));
  }
}
#else
SE_DEVICE void let_next_launch_start() {}
SE_DEVICE void wait_for_earlier_launch() {}
#endif

// The hardware's own functions, which are off by a few of f32's last bits. A subnormal result may be 0.
#if __CUDA_ARCH__
SE_DEVICE f32 quick_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
SE_DEVICE f32 quick_reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
#if __has_builtin(__builtin_amdgcn_exp2f)
SE_DEVICE f32 quick_exp2(f32 x) { return __builtin_amdgcn_exp2f(x); }
#else
SE_DEVICE f32 quick_exp2(f32 x) { return exp2f(x); }
#endif
#if __has_builtin(__builtin_amdgcn_rcpf)
SE_DEVICE f32 quick_reciprocal(f32 x) { return __builtin_amdgcn_rcpf(x); }
#else
SE_DEVICE f32 quick_reciprocal(f32 x) { return 1 / x; }
#endif
#endif

constexpr f32 LOG2_E = 1.44269504088896340736f;

// e to the power of `x`.
SE_DEVICE f32 quick_exp(f32 x) { return quick_exp2(x * LOG2_E); }
// What a softmax measures its weights from. Until some score is finite, the peak will not do.
SE_DEVICE f32 origin_of(f32 peak) { return peak == -infinity() ? 0 : peak; }

// The activations for a result of 16 bits. With the exact ones, arithmetic would take longer than
// writing the result does. Each is off by less than 1e-4 of the result, or of the least normal f16.

SE_DEVICE f32 quick_sigmoid(f32 x) { return quick_reciprocal(1 + quick_exp2(-LOG2_E * x)); }
SE_DEVICE f32 quick_silu(f32 x) { return x * quick_sigmoid(x); }
SE_DEVICE f32 quick_gelu_tanh(f32 x) { return x * quick_sigmoid(x * (1.59576912f + 0.0713548163f * x * x)); }
// The polynomial is a fit to the binary logarithm of the normal distribution's tail, and falls for ever.
SE_DEVICE f32 quick_gelu(f32 x) {
  const f32 a = op_abs(x);
  const f32 high_terms = -0.0482376335f + a * (0.00582734317f + a * -0.000320513152f);
  const f32 tail = quick_exp2(-1.00012052f + a * (-1.14917684f + a * (-0.464119916f + a * high_terms)));
  return x * (x > 0 ? 1 - tail : tail);
}

}  // namespace se
