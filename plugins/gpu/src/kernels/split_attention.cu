// Attention for a few queries, at the speed of memory. A block takes BLOCK_ROWS rows of one group of
// heads, and one of PARTS parts of its keys. A row is one head of one query, so the rows share each
// read of the cache.
//
// A TEAM of threads has one key and its value at a time, with LANES features in each thread, and keeps
// its own running softmax. With several parts, `merge_attention.cu` finishes the work.

constexpr Index GROUP_HEADS = HEADS / GROUPS;
constexpr int TEAMS = THREADS / TEAM, WAVES = THREADS / SE_WAVE;
constexpr Index ROUND_KEYS = TEAMS * KEYS_AT_ONCE;
typedef Values<float, LANES> Piece;

// The keys of one block.
struct Share { Index start, end; };

// A thread's features of the keys and the values that its team has in one round. It reads them one
// round before it needs them, and asks the last cache for them ROUNDS_AHEAD before.
struct Round { Packed<k_t, LANES> keys[KEYS_AT_ONCE], values[KEYS_AT_ONCE]; };

// Combines a value over the teams of a wave.
template <class Combine> static SE_DEVICE float across_teams(float value, Combine combine) {
#pragma unroll
  for (int mask = TEAM; mask < SE_WAVE; mask *= 2) value = combine(value, exchange(value, mask));
  return value;
}

// The softmax of one row over some keys, with each weight measured from the peak.
struct Running {
  float peak = -infinity();
  Accumulator<float, IS_LONG> total, sums[LANES];

  // Raises the peak, and gives what weights are now measured from.
  SE_DEVICE float raise_to(float highest) {
    const float shift = origin_of(highest), decay = quick_exp(peak - shift);
    peak = highest;
    total.scale(decay);
    SE_UNROLLED(lane, LANES) sums[lane].scale(decay);
    return shift;
  }
};

KERNEL {
  __shared__ float wave_peaks[WAVES][BLOCK_ROWS], wave_totals[WAVES][BLOCK_ROWS];
  __shared__ float wave_sums[WAVES][BLOCK_ROWS][TEAM * LANES];
  const Index ROWS = QUERIES * GROUP_HEADS, ROW_BLOCKS = (ROWS + BLOCK_ROWS - 1) / BLOCK_ROWS;
  const Index team = threadIdx.x / TEAM, feature = threadIdx.x % TEAM * LANES;

  let_next_launch_start();
  SE_EACH_BLOCK(block, BATCH * PARTS * GROUPS * ROW_BLOCKS) {
    Index batch = block;
    const Index first_row = split(batch, ROW_BLOCKS) * BLOCK_ROWS;
    const Index group = split(batch, GROUPS), part = split(batch, PARTS);
    // Rows past the end repeat the last one, and are not written.
    const auto query_of = [&](Index i) { return smaller(first_row + i, ROWS - 1) / GROUP_HEADS; };
    const auto head_of = [&](Index i) { return group * GROUP_HEADS + smaller(first_row + i, ROWS - 1) % GROUP_HEADS; };

    // The parts share the keys that there are now, and not the cache's whole capacity.
    const auto share_of = [&](Sequence sequence) -> Share {
      const Index start = sequence.first_key(query_of(0)), end = sequence.end_of_keys(query_of(BLOCK_ROWS - 1));
      const Index count = (end - start + PARTS * TEAMS - 1) / (PARTS * TEAMS) * TEAMS;
      return {start + part * count, smaller(start + (part + 1) * count, end)};
    };
    const auto prefetch_round = [&](Index round_start, Index end) {
      SE_UNROLLED(j, KEYS_AT_ONCE) {
        const Index key = round_start + j * TEAMS + team;
        if (key < end && feature < DEPTH) prefetch(k + k_of(batch, key, group, feature));
        if (key < end && feature < WIDTH) prefetch(v + v_of(batch, key, group, feature));
      }
    };
    // The length may still change, so until the earlier launch has ended it is only good for a guess.
    if (SE_OVERLAPS_LAUNCHES) {
      const Share guess = share_of(SEQUENCE_FROM((const volatile i32*)lengths, batch));
      SE_UNROLLED(round, ROUNDS_AHEAD) prefetch_round(guess.start + round * ROUND_KEYS, guess.end);
    }
    wait_for_earlier_launch();

    const Sequence sequence = SEQUENCE(batch);
    Piece queries[BLOCK_ROWS];
    SE_UNROLLED(i, BLOCK_ROWS) {
      queries[i] = q_run::read_if<float>(feature < DEPTH, q + q_of(batch, query_of(i), head_of(i), feature));
    }
    const Share share = share_of(sequence);
    const Index end = share.end;
    const auto read_round = [&](Index round_start) {
      Round round;
      SE_UNROLLED(j, KEYS_AT_ONCE) {
        const Index key = round_start + j * TEAMS + team;
        round.keys[j] = k_run::fetch_if(key < end && feature < DEPTH, k + k_of(batch, key, group, feature));
        round.values[j] = v_run::fetch_if(key < end && feature < WIDTH, v + v_of(batch, key, group, feature));
      }
      return round;
    };

    Running rows[BLOCK_ROWS];
    Round next = read_round(share.start);
#pragma unroll 1
    for (Index round_start = share.start; round_start < end; round_start += ROUND_KEYS) {
      const auto key_of = [&](Index j) { return round_start + j * TEAMS + team; };
      const Round round = next;
      next = read_round(round_start + ROUND_KEYS);
      prefetch_round(round_start + ROUNDS_AHEAD * ROUND_KEYS, end);

      float weights[BLOCK_ROWS][KEYS_AT_ONCE];
      SE_UNROLLED(j, KEYS_AT_ONCE) {
        const Piece key = widened<float>(round.keys[j]);
        SE_UNROLLED(i, BLOCK_ROWS) {
          float product = 0;
          SE_UNROLLED(lane, LANES) product += queries[i].at[lane] * key.at[lane];
          float score = score_of(across_group<TEAM, THREADS>(product, Sum()));
          bool is_seen = key_of(j) < end;
          if (!IS_ONE_QUERY) {
            is_seen &= key_of(j) >= sequence.first_key(query_of(i)) && key_of(j) < sequence.end_of_keys(query_of(i));
          }
#if HAS_mask
          if (is_seen) score = masked(score, load(mask[mask_of(batch, head_of(i), query_of(i), key_of(j))]));
#endif
          weights[i][j] = is_seen ? score : -infinity();
        }
      }
      SE_UNROLLED(i, BLOCK_ROWS) {
        float highest = rows[i].peak;
        SE_UNROLLED(j, KEYS_AT_ONCE) highest = larger(highest, weights[i][j]);
        const float shift = rows[i].raise_to(highest);
        SE_UNROLLED(j, KEYS_AT_ONCE) {
          weights[i][j] = quick_exp(weights[i][j] - shift);
          rows[i].total.add(weights[i][j]);
        }
      }
      SE_UNROLLED(j, KEYS_AT_ONCE) {
        const Piece value = widened<float>(round.values[j]);
        SE_UNROLLED(i, BLOCK_ROWS) SE_UNROLLED(lane, LANES) rows[i].sums[lane].add(weights[i][j] * value.at[lane]);
      }
    }

    __syncthreads();  // The waves' results of the last iteration have been read.
    const int wave = threadIdx.x / SE_WAVE;
    SE_UNROLLED(i, BLOCK_ROWS) {
      rows[i].raise_to(across_teams(rows[i].peak, Largest()));
      const float total = across_teams(rows[i].total.sum, Sum());
      Piece sums;
      SE_UNROLLED(lane, LANES) sums.at[lane] = rows[i].sums[lane].sum;
      sum_across<SE_WAVE / TEAM, TEAM>(sums, [&](int lane, float sum) { wave_sums[wave][i][feature + lane] = sum; });
      if (threadIdx.x % SE_WAVE == 0) wave_peaks[wave][i] = rows[i].peak, wave_totals[wave][i] = total;
    }
    __syncthreads();

    for (Index item = threadIdx.x; item < BLOCK_ROWS * WIDTH; item += THREADS) {
      const Index i = item / WIDTH, column = item % WIDTH;
      if (first_row + i >= ROWS) break;
      float peak = -infinity(), total = 0, sum = 0;
      SE_UNROLLED(other, WAVES) peak = larger(peak, wave_peaks[other][i]);
      SE_UNROLLED(other, WAVES) {
        const float decay = quick_exp(wave_peaks[other][i] - origin_of(peak));
        total += wave_totals[other][i] * decay;
        sum += wave_sums[other][i][column] * decay;
      }
#if HAS_partials
      float* partial = partials + (((batch * QUERIES + query_of(i)) * HEADS + head_of(i)) * PARTS + part) * PARTIAL_SIZE;
      partial[column] = sum;
      if (column == 0) partial[WIDTH] = peak, partial[WIDTH + 1] = total;
#else
      store(out[out_of(batch, query_of(i), head_of(i), column)], total == 0 ? 0.0f : sum / total);
#endif
    }
  }
}
