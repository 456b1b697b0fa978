// A block reduces one of PARTS parts for THREADS / TEAM outputs, with TEAM threads for each. With
// several parts, a second launch reduces their results.

struct Best {
  Real value;
  i64 position;
};

static SE_DEVICE Best combine(Best a, Best b) {
  if (IS_SUM) return {a.value + b.value, 0};
  if (IS_MIN) return {smaller(a.value, b.value), 0};
  if (!IS_ARGMAX) return {larger(a.value, b.value), 0};
  const bool a_is_nan = a.value != a.value, b_is_nan = b.value != b.value;
  if (a.value == b.value || (a_is_nan && b_is_nan)) return a.position < b.position ? a : b;
  return a_is_nan || a.value > b.value ? a : b;
}

KERNEL {
  constexpr Index OUTPUTS_IN_BLOCK = THREADS / TEAM;
  constexpr Index BLOCKS = (OUTPUTS + OUTPUTS_IN_BLOCK - 1) / OUTPUTS_IN_BLOCK;
  // Neighbouring threads take whatever is neighbouring in memory.
  constexpr Index TEAM_STEP = ACROSS_OUTPUTS ? OUTPUTS_IN_BLOCK : 1;
  const Index member = threadIdx.x / TEAM_STEP % TEAM;
  const Index slot = ACROSS_OUTPUTS ? threadIdx.x % OUTPUTS_IN_BLOCK : threadIdx.x / TEAM;
  __shared__ Best partial[THREADS];

  SE_EACH_BLOCK(block, BLOCKS * PARTS) {
    const Index output = block % BLOCKS * OUTPUTS_IN_BLOCK + slot, part = block / BLOCKS;
    Best best = {IS_SUM ? 0 : IS_MIN ? infinity() : -infinity(), 0x7fffffffffffffff};
    if (output < OUTPUTS) {
#pragma unroll 4
      for (Index i = part * TEAM + member; i < INPUTS; i += PARTS * TEAM) {
        const Index offset = kept_at(output) + reduced_at(i);
#if HAS_found
        best = combine(best, {(Real)load(x[offset]), found[offset]});
#else
        best = combine(best, {(Real)load(x[offset]), (i64)i});
#endif
      }
    }
    for (Index half = TEAM / 2; half > 0; half /= 2) {
      __syncthreads();
      if (member >= half && member < 2 * half) partial[threadIdx.x] = best;
      __syncthreads();
      if (member < half) best = combine(best, partial[threadIdx.x + half * TEAM_STEP]);
    }
    if (output < OUTPUTS && member == 0) {
#if HAS_values
      store(values[values_at(output * PARTS + part)], best.value / (Real)DIVISOR);
#endif
#if HAS_positions
      store(positions[positions_at(output * PARTS + part)], best.position);
#endif
    }
  }
}
