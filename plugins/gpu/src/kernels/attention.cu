// A block takes TILE queries of one head, and COLUMNS columns of their result. It goes through the
// keys THREADS at a time with a running softmax, so no matrix of scores is ever held whole.

constexpr Index CHUNKS = (WIDTH + COLUMNS - 1) / COLUMNS;
// For the weighted sum, the threads split into this many slices of the keys.
constexpr Index SLICES = THREADS / COLUMNS;

#define EACH_QUERY _Pragma("unroll") for (int i = 0; i < TILE; ++i)

KERNEL {
  __shared__ float weights[TILE][THREADS];
  const Index TILES = (QUERIES + TILE - 1) / TILE;

  SE_EACH_BLOCK(block, BATCH * HEADS * TILES * CHUNKS) {
    Index b = block;
    const Index column = split(b, CHUNKS) * COLUMNS + threadIdx.x % COLUMNS, slice = threadIdx.x / COLUMNS;
    const Index first = split(b, TILES) * TILE, head = split(b, HEADS), group = head / (HEADS / GROUPS);
    const Sequence sequence = SEQUENCE(b);
    if (sequence.length >= SHORTER_THAN) continue;
    // Queries past the end repeat the last one, and are not written.
    const auto query = [&](int i) { return smaller(first + i, QUERIES - 1); };

    float peak[TILE];
    Accumulator<float, true> weight_sums[TILE], value_sums[TILE];
    EACH_QUERY peak[i] = -infinity();

    const Index end = sequence.end_of_keys(query(TILE - 1));
    for (Index start = sequence.first_key(first); start < end; start += THREADS) {
      const Index key = start + threadIdx.x;
      float score[TILE] = {};
      if (key < end) {
        for (Index feature = 0; feature < DEPTH; feature += LANES) {
          const auto of_key = k_run::read<float>(k + k_of(b, key, group, feature));
          EACH_QUERY {
            const auto of_query = q_run::read<float>(q + q_of(b, query(i), head, feature));
#pragma unroll
            for (int lane = 0; lane < LANES; ++lane) score[i] += of_query.at[lane] * of_key.at[lane];
          }
        }
      }
      __syncthreads();
      EACH_QUERY {
        const bool is_seen = key >= sequence.first_key(query(i)) && key < sequence.end_of_keys(query(i));
        float scaled = is_seen ? score_of(score[i]) : -infinity();
#if HAS_mask
        if (is_seen) scaled = masked(scaled, load(mask[mask_of(b, head, query(i), key)]));
#endif
        const float highest = larger(peak[i], across_group<THREADS, THREADS>(scaled, Largest()));
        const float shift = origin_of(highest);
        const float decay = op_exp(peak[i] - shift), weight = op_exp(scaled - shift);
        weights[i][threadIdx.x] = weight;
        peak[i] = highest;
        weight_sums[i].scale(decay);
        weight_sums[i].add(weight);
        value_sums[i].scale(decay);
      }
      __syncthreads();
      if (column < WIDTH) {
        float partial[TILE] = {};
        for (Index j = slice; j < THREADS && start + j < end; j += SLICES) {
          const float value = load(v[v_of(b, start + j, group, column)]);
          EACH_QUERY partial[i] += weights[i][j] * value;
        }
        EACH_QUERY value_sums[i].add(partial[i]);
      }
    }

    __syncthreads();
    float total[TILE], result[TILE];
    EACH_QUERY {
      total[i] = across_group<THREADS, THREADS>(weight_sums[i].sum, Sum());
      weights[i][threadIdx.x] = result[i] = value_sums[i].sum;
    }
    __syncthreads();
    if (slice == 0 && column < WIDTH) {
      EACH_QUERY {
        if (first + i >= QUERIES) continue;
        for (Index other = 1; other < SLICES; ++other) result[i] += weights[i][other * COLUMNS + threadIdx.x];
        store(out[out_of(b, first + i, head, column)], total[i] == 0 ? 0.0f : result[i] / total[i]);
      }
    }
  }
}
