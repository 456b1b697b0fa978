// Each thread pools LANES channels of one output pixel.
KERNEL {
  SE_EACH_THREAD(item, COUNT / LANES) {
    Index rest = item * LANES;
    const Index channel = split(rest, CHANNELS), w = split(rest, W::OUTPUT),
                h = split(rest, H::OUTPUT), d = split(rest, D::OUTPUT);
    Values<Real, LANES> results;
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) results.at[lane] = -infinity();
    Accumulator<Real, (D::SIZE * 1.0 * H::SIZE * W::SIZE > MAX_PLAIN_TERMS)> sums[LANES];
    // Where each maximum is. It stays -1 for a window that is all padding.
    Values<i64, LANES> found;
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) found.at[lane] = -1;
    Index seen = 0;
    for (i64 i = 0; i < D::SIZE; ++i) {
      for (i64 j = 0; j < H::SIZE; ++j) {
        for (i64 k = 0; k < W::SIZE; ++k) {
          const i64 z = D::source(d, i), y = H::source(h, j), column = W::source(w, k);
          if (z < 0 || y < 0 || column < 0) continue;
          const auto tap = x_run::read<Real>(x + x_of(rest, z, y, column, channel));
#pragma unroll
          for (int lane = 0; lane < LANES; ++lane) {
            Real& result = results.at[lane];
            const bool is_best = seen == 0 || (result == result && !(tap.at[lane] <= result));
            if (HAS_indices && is_best) found.at[lane] = (z * H::INPUT + y) * W::INPUT + column;
            if (IS_MAX) result = larger(result, tap.at[lane]);
            else sums[lane].add(tap.at[lane]);
          }
          ++seen;
        }
      }
    }
    if (!IS_MAX) {
      const Real count = COUNT_PADDING ? (Real)D::SIZE * H::SIZE * W::SIZE : (Real)seen;
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane) results.at[lane] = sums[lane].sum / count;
    }
    out_run::write(out + out_at(item * LANES), results);
#if HAS_indices
    indices_run::write(indices + indices_at(item * LANES), found);
#endif
  }
}
