// Each thread computes one column of ROWS rows. The sums are unsigned, so that they wrap.
#define EACH_ROW _Pragma("unroll") for (Index i = 0; i < ROWS; ++i)

KERNEL {
  const Index tiles = (M + ROWS - 1) / ROWS;
  SE_EACH_THREAD(item, MATRICES * tiles * N) {
    const Index column = item % N, first_row = item / N % tiles * ROWS, matrix = item / N / tiles;
    u32 sums[ROWS] = {};
    for (Index k = 0; k < K; ++k) {
      const Index in_b = (matrix * K + k) * N + column;
      i32 right = b[b_at(in_b)];
#if HAS_b_zero_point
      right -= b_zero_point[b_zero_point_at(in_b)];
#endif
      EACH_ROW {
        const Index in_a = (matrix * M + smaller(first_row + i, M - 1)) * K + k;
        i32 left = a[a_at(in_a)];
#if HAS_a_zero_point
        left -= a_zero_point[a_zero_point_at(in_a)];
#endif
        sums[i] += (u32)(left * right);
      }
    }
    EACH_ROW {
      if (first_row + i < M) out[out_at((matrix * M + first_row + i) * N + column)] = (i32)sums[i];
    }
  }
}
