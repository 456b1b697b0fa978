// Finishes `split_attention.cu`. Each part of a row has left its WIDTH sums, its peak and its total. A
// TEAM of threads merges LANES columns of one row, in a fixed order.
KERNEL {
  constexpr Index TEAMS = THREADS / TEAM;
  const Index pieces = ROWS * (WIDTH / LANES);
  SE_EACH_BLOCK(block, (pieces + TEAMS - 1) / TEAMS) {
    const Index piece = block * TEAMS + threadIdx.x / TEAM;
    const Index row = piece / (WIDTH / LANES), column = piece % (WIDTH / LANES) * LANES;
    // Each thread has up to PARTS_OF_THREAD parts, which it reads at once.
    float peaks[PARTS_OF_THREAD], totals[PARTS_OF_THREAD];
    Values<float, LANES> partial_sums[PARTS_OF_THREAD];
    float peak = -infinity();
    SE_UNROLLED(i, PARTS_OF_THREAD) {
      const Index part = i * TEAM + threadIdx.x % TEAM;
      const bool exists = piece < pieces && part < PARTS;
      const float* partial = partials + (row * PARTS + part) * PARTIAL_SIZE;
      peaks[i] = exists ? partial[WIDTH] : -infinity();
      totals[i] = exists ? partial[WIDTH + 1] : 0;
      partial_sums[i] = Run<LANES, 1, true>::read_if<float>(exists, partial + column);
    }
    SE_UNROLLED(i, PARTS_OF_THREAD) peak = larger(peak, peaks[i]);
    peak = across_group<TEAM, THREADS>(peak, Largest());

    float total = 0;
    Values<float, LANES> sums = {};
    SE_UNROLLED(i, PARTS_OF_THREAD) {
      const float decay = quick_exp(peaks[i] - origin_of(peak));
      total += totals[i] * decay;
      SE_UNROLLED(lane, LANES) sums.at[lane] += partial_sums[i].at[lane] * decay;
    }
    total = across_group<TEAM, THREADS>(total, Sum());
    SE_UNROLLED(lane, LANES) {
      const float sum = across_group<TEAM, THREADS>(sums.at[lane], Sum());
      sums.at[lane] = total == 0 ? 0 : sum / total;
    }
    if (threadIdx.x % TEAM == 0 && piece < pieces) out_run::write(out + out_at(row * WIDTH + column), sums);
  }
}
