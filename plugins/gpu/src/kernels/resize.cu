// Each thread computes LANES results at one position along the axis. `x_at` gives their place in the
// first slice along it.
KERNEL {
  SE_EACH_THREAD(item, COUNT / LANES) {
    const Index at = item * LANES;
    const f64 position = fma((f64)(at / PERIOD % OUTPUTS), STEP, START);
    const f64 first = floor(position - RADIUS) + 1;
    const Real to_first = (Real)(first - position);
    Accumulator<Real, (TAPS > MAX_PLAIN_TERMS)> sums[LANES], total;
    for (Index tap = 0; tap < TAPS; ++tap) {
      const i64 index = (i64)first + tap, inside = larger(smaller(index, (i64)INPUTS - 1), (i64)0);
      const Real weight = weight_at(op_abs(to_first + tap) / (Real)STRETCH);
      if (weight == 0 || (EXCLUDES_OUTSIDE && index != inside)) continue;
      const auto values = x_run::read<Real>(x + x_at(at) + (Index)inside * STRIDE);
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane) sums[lane].add(weight * values.at[lane]);
      total.add(weight);
    }
    Values<Real, LANES> results;
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) results.at[lane] = total.sum == 0 ? 0 : sums[lane].sum / total.sum;
    out_run::write(out + out_at(at), results);
  }
}
