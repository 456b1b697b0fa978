// A TEAM of threads computes one column of ROWS rows. Each thread unpacks LANES weights at a time, and
// uses them for every row.
constexpr Index ROW_BYTES = (K * BITS + 7) / 8, BLOCKS = (K + BLOCK - 1) / BLOCK, TEAMS = THREADS / TEAM;
#define EACH_ROW _Pragma("unroll") for (Index i = 0; i < ROWS; ++i)
#define EACH_LANE _Pragma("unroll") for (int lane = 0; lane < LANES; ++lane)

KERNEL {
  const Index pieces = (M + ROWS - 1) / ROWS * N;
  SE_EACH_BLOCK(block, (pieces + TEAMS - 1) / TEAMS) {
    const Index piece = block * TEAMS + threadIdx.x / TEAM, column = piece % N, first_row = piece / N * ROWS;
    Real sums[ROWS] = {};
    for (Index k = threadIdx.x % TEAM * LANES; k < K && piece < pieces; k += TEAM * LANES) {
      const Index of_block = column * BLOCKS + k / BLOCK;
      const Real scale = load(scales[scales_at(of_block)]);
#if HAS_zero_points
      const Real zero_point = (Real)load(zero_points[zero_points_at(of_block)]);
#else
      const Real zero_point = DEFAULT_ZERO_POINT;
#endif
      Real weights[LANES];
      EACH_LANE {
        const unsigned byte = b[b_at(column * ROW_BYTES + (k + lane) / (8 / BITS))];
        const unsigned shift = (k + lane) % (8 / BITS) * BITS;
        const unsigned number = (byte >> shift) & ((1 << BITS) - 1);
        weights[lane] = ((Real)number - zero_point) * scale;
      }
      EACH_ROW {
        const auto values = a_run::read<Real>(a + a_at(smaller(first_row + i, M - 1) * K + k));
        EACH_LANE sums[i] += values.at[lane] * weights[lane];
      }
    }
    EACH_ROW {
      Real sum = across_group<TEAM, THREADS>(sums[i], Sum());
      if (threadIdx.x % TEAM != 0 || first_row + i >= M) continue;
#if HAS_bias
      sum += load(bias[bias_at(column)]);
#endif
      store(out[out_at((first_row + i) * N + column)], sum);
    }
  }
}
