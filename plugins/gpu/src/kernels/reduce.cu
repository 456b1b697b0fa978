// A block reduces one of PARTS parts for SLOTS slots, with TEAM threads for each. With several parts,
// a second launch reduces their results.
//
// A thread reads LANES neighbours at once. ACROSS_OUTPUTS, they belong to as many outputs, which make
// up its slot. Otherwise a slot is one output.
//
// With a `factor` and an epilogue, it is a matrix product for problems too small or thin for tiles.
// The map `before` computes `x` in place of reading it, and the map `after` takes the results.

constexpr int WIDE = ACROSS_OUTPUTS ? LANES : 1;
constexpr Index SLOTS = THREADS / TEAM, STEPS = ACROSS_OUTPUTS ? INPUTS : INPUTS / LANES;
constexpr Index BLOCKS = (OUTPUTS / WIDE + SLOTS - 1) / SLOTS;
constexpr i64 NOWHERE = 0x7fffffffffffffff;

struct Best {
  Real value;
  i64 position;
};

struct Combine {
  SE_DEVICE Real operator()(Real a, Real b) const { return COMBINE(a, b); }
};
struct Earliest {
  SE_DEVICE i64 operator()(i64 a, i64 b) const { return a < b ? a : b; }
};

static SE_DEVICE bool ties(Real a, Real b) { return a == b || (a != a && b != b); }

static SE_DEVICE Best combine(Best a, Best b) {
  if (!FINDS_POSITION) return {Combine()(a.value, b.value), 0};
  if (ties(a.value, b.value)) return a.position < b.position ? a : b;
  return ties(COMBINE(a.value, b.value), a.value) ? a : b;
}

// Combines up to TERMS values, one after another.
template <u64 TERMS> struct Running {
  Best best = {IDENTITY, NOWHERE};
  Accumulator<Real, true> total;

  SE_DEVICE void add(Best next) {
    if constexpr (IS_SUM && !is_integer<Real> && TERMS > MAX_SHARE_TERMS) {
      total.add(next.value);
      best.value = total.sum;
    } else {
      best = combine(best, next);
    }
  }
};

KERNEL {
  // Neighbouring threads take whatever is neighbouring in memory.
  const Index member = ACROSS_OUTPUTS ? threadIdx.x / SLOTS : threadIdx.x % TEAM;
  const Index slot = ACROSS_OUTPUTS ? threadIdx.x % SLOTS : threadIdx.x / TEAM;

  SE_EACH_BLOCK(block, BLOCKS * PARTS) {
    const Index first = block % BLOCKS * SLOTS * WIDE, output = first + slot * WIDE, part = block / BLOCKS;
    const auto finish = [&](Index of, Best result) {
      if (of >= OUTPUTS) return;
#if HAS_factor
      result.value *= (Real)ALPHA;
#if HAS_addend
      result.value += (Real)BETA * load(addend[addend_at(of)]);
#endif
#if HAS_bias
      result.value += load(bias[bias_at(of)]);
#endif
      result.value = ACTIVATE(result.value);
#else
      result.value /= (Real)DIVISOR;
#endif
#if HAS_after
      after.write(of, Values<Real, 1>{result.value});
#elif HAS_values
      store(values[values_at(of * PARTS + part)], result.value);
#endif
#if HAS_positions
      store(positions[positions_at(of * PARTS + part)], result.position);
#endif
    };

    Running<STEPS / PARTS / TEAM * (LANES / WIDE)> running[WIDE];
    if (output < OUTPUTS) {
#pragma unroll 4
      for (Index step = part * TEAM + member; step < STEPS; step += PARTS * TEAM) {
        const Index at = ACROSS_OUTPUTS ? step * OUTPUTS + output : output * INPUTS + step * LANES;
#if HAS_before
        auto read = as_if_stored<x_t, Real>(before.evaluate(x_at(at)));
#else
        auto read = x_run::read<Real>(x + x_at(at));
#endif
#if HAS_factor
        const auto factors = factor_run::read<Real>(factor + factor_at(at));
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) read.at[lane] *= factors.at[lane];
#endif
#if !HAS_found
        // Most runs hold no new best, and that is quicker to see than where it is.
        if (FINDS_POSITION && !ACROSS_OUTPUTS) {
          Real peak = read.at[0];
#pragma unroll
          for (int lane = 1; lane < LANES; ++lane) peak = COMBINE(peak, read.at[lane]);
          if (!ties(COMBINE(peak, running[0].best.value), peak)) continue;
        }
#endif
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) {
#if HAS_found
          const i64 position = found[found_at(at + lane)];
#else
          const i64 position = ACROSS_OUTPUTS ? step : step * LANES + lane;
#endif
          running[lane % WIDE].add({read.at[lane], position});
        }
      }
    }

#if ACROSS_OUTPUTS
    __shared__ Real of_member[TEAM][SLOTS * WIDE];
    __shared__ i64 found_by[FINDS_POSITION ? TEAM : 1][FINDS_POSITION ? SLOTS * WIDE : 1];
    __syncthreads();
#pragma unroll
    for (int lane = 0; lane < WIDE; ++lane) {
      of_member[member][slot * WIDE + lane] = running[lane].best.value;
      if (FINDS_POSITION) found_by[member][slot * WIDE + lane] = running[lane].best.position;
    }
    __syncthreads();
    for (Index column = threadIdx.x; column < SLOTS * WIDE; column += THREADS) {
      const auto of = [&](Index other) { return Best{of_member[other][column], FINDS_POSITION ? found_by[other][column] : 0}; };
      Running<TEAM> result;
      for (Index other = 0; other < TEAM; ++other) result.add(of(other));
      finish(first + column, result.best);
    }
#else
    Best result = {across_group<TEAM, THREADS>(running[0].best.value, Combine()), 0};
    if (FINDS_POSITION) {
      const i64 own = ties(running[0].best.value, result.value) ? running[0].best.position : NOWHERE;
      result.position = across_group<TEAM, THREADS>(own, Earliest());
    }
    if (member == 0) finish(output, result);
#endif
  }
}
