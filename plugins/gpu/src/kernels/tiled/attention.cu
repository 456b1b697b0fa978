// Flash attention. A block takes BLOCK_ROWS rows of one group of heads, and BLOCK_COLUMNS columns of
// their result. It goes through the keys BLOCK_KEYS at a time with a running softmax, and the scores
// never leave its registers.
//
// A row is one head of one query. The heads of a group are neighbouring rows, so they share the reads
// of its keys and values.
//
// With several STAGES, the keys and values of that many steps are in shared memory at once. With one, the
// values are read while the keys are in use, and the next keys while the values are.

constexpr Index GROUP_HEADS = HEADS / GROUPS;
constexpr Index COLUMN_BLOCKS = (WIDTH + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS;
// A wave has whole rows. These count its tiles.
constexpr int WAVE_ROWS = BLOCK_ROWS / (THREADS / SE_WAVE);
constexpr int ROW_TILES = WAVE_ROWS / SIDE, KEY_TILES = BLOCK_KEYS / SIDE, COLUMN_TILES = BLOCK_COLUMNS / SIDE;

typedef FactorPanel<Unit, q_t, BLOCK_ROWS, PADDED_DEPTH, false, PADDING> QueryPanel;
#if HAS_WARPGROUPS
typedef SwizzledPanel<k_t, BLOCK_KEYS, PADDED_DEPTH, false> KeyPanel;
typedef SwizzledPanel<v_t, BLOCK_COLUMNS, BLOCK_KEYS, true> ValuePanel;
#else
typedef FactorPanel<Unit, k_t, BLOCK_KEYS, PADDED_DEPTH, false, PADDING> KeyPanel;
typedef FactorPanel<Unit, v_t, BLOCK_COLUMNS, BLOCK_KEYS, true, PADDING> ValuePanel;
#endif
constexpr int STAGE_BYTES = KeyPanel::BYTES + ValuePanel::BYTES;
static_assert(STAGES * STAGE_BYTES + QueryPanel::BYTES <= SHARED_BYTES);

// A positive scale that nothing follows can wait for the exponential, which multiplies anyway.
constexpr bool IS_SCALED_LATE = !HAS_mask && SOFTCAP == 0 && (float)SCALE > 0x1p-20f && (float)SCALE <= 1;
constexpr float EXPONENT_FACTOR = (IS_SCALED_LATE ? (float)SCALE : 1) * LOG2_E;

// Weights are rounded to the type of the values, and gfx90a takes a subnormal f16 for 0. So in f16 they
// are all larger by this power of two, which cancels when the result is divided by their total.
constexpr float WEIGHT_EXPONENT = is_same<v_t, f16> ? 15 : 0;

// The softmax of one row so far, over the keys that one lane holds.
struct RunningSoftmax {
  // The largest score in the whole row.
  float peak = -infinity();
  // The sum of the lane's weights, each measured from the peak.
  float total = 0;

  // Turns the row's next scores into weights, and rescales what was summed with the earlier ones.
  SE_DEVICE void advance(Unit::Tile (&scores)[KEY_TILES], Unit::Tile (&results)[COLUMN_TILES], int row) {
    const int first = row * Unit::COLUMNS;
    // This passes over a NaN, which then reaches the result through its own weight.
    const auto largest = [](float a, float b) { return fmaxf(a, b); };
    float highest = peak;
    SE_UNROLLED(n, KEY_TILES) SE_UNROLLED(j, Unit::COLUMNS) highest = largest(highest, scores[n].at[first + j]);
    highest = across_row<Unit>(highest, largest);

    const float shift = origin_of(highest);
    const float decay = quick_exp2((peak - shift) * EXPONENT_FACTOR);
    peak = highest;
    total *= decay;
    SE_UNROLLED(n, KEY_TILES) SE_UNROLLED(j, Unit::COLUMNS) {
      const float weight = quick_exp2((scores[n].at[first + j] - shift) * EXPONENT_FACTOR + WEIGHT_EXPONENT);
      scores[n].at[first + j] = weight;
      total += weight;
    }
    SE_UNROLLED(n, COLUMN_TILES) SE_UNROLLED(j, Unit::COLUMNS) results[n].at[first + j] *= decay;
  }
};

// A row that IS_LONG is added up in parts. These are the sums of the parts that have ended, for one row of tiles.
struct EarlierParts {
  RunningSoftmax softmaxes[Unit::ROWS];
  Unit::Tile results[COLUMN_TILES] = {};

  // Takes over the sums of the current part, and leaves zeros.
  SE_DEVICE void take(RunningSoftmax (&current)[Unit::ROWS], Unit::Tile (&current_results)[COLUMN_TILES]) {
    SE_UNROLLED(i, Unit::ROWS) {
      const float decay = quick_exp2((softmaxes[i].peak - origin_of(current[i].peak)) * EXPONENT_FACTOR);
      softmaxes[i].peak = current[i].peak;
      softmaxes[i].total = softmaxes[i].total * decay + current[i].total;
      current[i].total = 0;
      SE_UNROLLED(n, COLUMN_TILES) SE_UNROLLED(j, Unit::COLUMNS) {
        const int e = i * Unit::COLUMNS + j;
        results[n].at[e] = results[n].at[e] * decay + current_results[n].at[e];
        current_results[n].at[e] = 0;
      }
    }
  }
};

#if HAS_WARPGROUPS
static SE_DEVICE void multiply_keys(Unit::Tile (&scores)[ROW_TILES][KEY_TILES], QueryPanel queries, int wave_row,
                                    KeyPanel keys) {
  Unit::Left rows[ROW_TILES][PADDED_DEPTH / SIDE];
  SE_UNROLLED(m, ROW_TILES) SE_UNROLLED(k, PADDED_DEPTH / SIDE) rows[m][k] = Unit::left(queries, wave_row + m * SIDE, k * SIDE);
  Unit::multiply_panel<false>(scores, rows, keys);
}

static SE_DEVICE void add_weighted_values(Unit::Tile (&results)[ROW_TILES][COLUMN_TILES],
                                          const Unit::Tile (&weights)[ROW_TILES][KEY_TILES], ValuePanel values) {
  Unit::Left rows[ROW_TILES][KEY_TILES];
  SE_UNROLLED(m, ROW_TILES) SE_UNROLLED(tile, KEY_TILES) rows[m][tile] = Unit::left_of(weights[m][tile], 0);
  Unit::multiply_panel<true>(results, rows, values);
}
#else
static SE_DEVICE void multiply_keys(Unit::Tile (&scores)[ROW_TILES][KEY_TILES], QueryPanel queries, int wave_row,
                                    KeyPanel keys) {
  SE_UNROLLED(m, ROW_TILES) SE_UNROLLED(n, KEY_TILES) scores[m][n] = Unit::Tile{};
  multiply_panels<Unit>(scores, queries, wave_row, keys, 0);
}

static SE_DEVICE void add_weighted_values(Unit::Tile (&results)[ROW_TILES][COLUMN_TILES],
                                          const Unit::Tile (&weights)[ROW_TILES][KEY_TILES], ValuePanel values) {
  SE_UNROLLED(tile, KEY_TILES) SE_UNROLLED(step, SIDE / Unit::DEPTH) {
    Unit::Left rows[ROW_TILES];
    SE_UNROLLED(m, ROW_TILES) rows[m] = Unit::left_of(weights[m][tile], step);
    SE_UNROLLED(n, COLUMN_TILES) {
      const Unit::Right columns = Unit::right(values, n * SIDE, tile * SIDE + step * Unit::DEPTH);
      SE_UNROLLED(m, ROW_TILES) Unit::multiply(results[m][n], rows[m], columns);
    }
    if (Unit::DEPTH < SIDE) keep_order();
  }
}
#endif

KERNEL {
  const Index ROWS = QUERIES * GROUP_HEADS, ROW_BLOCKS = (ROWS + BLOCK_ROWS - 1) / BLOCK_ROWS;
  SE_SHARED_MEMORY(shared, SHARED_BYTES);
  const QueryPanel queries = {shared + STAGES * STAGE_BYTES};
  const auto keys_of = [&](unsigned step) { return KeyPanel{shared + step % STAGES * STAGE_BYTES}; };
  const auto values_of = [&](unsigned step) { return ValuePanel{keys_of(step).memory + KeyPanel::BYTES}; };
  const int wave_row = threadIdx.x / SE_WAVE * WAVE_ROWS;

  SE_EACH_TILE(block, BATCH * ROW_BLOCKS * GROUPS * COLUMN_BLOCKS) {
    Index batch = block;
    const Index first_column = split(batch, COLUMN_BLOCKS) * BLOCK_COLUMNS;
    const Index group = split(batch, GROUPS);
    // Under a causal mask the last rows take longest, so they start first.
    const Index first_row = (ROW_BLOCKS - 1 - split(batch, ROW_BLOCKS)) * BLOCK_ROWS;
    const Sequence sequence = SEQUENCE(batch);
    const Index start = sequence.first_key(first_row / GROUP_HEADS);
    const Index end_for_all = sequence.end_of_keys(first_row / GROUP_HEADS);
    const Index end = sequence.end_of_keys((first_row + BLOCK_ROWS - 1) / GROUP_HEADS);
    const auto head_of = [&](Index row) { return group * GROUP_HEADS + row % GROUP_HEADS; };
    const auto own_row = [&](int m, int i) { return first_row + wave_row + m * SIDE + Unit::row(i); };

    const auto locate_query = [&](int line, int feature) -> Location<Index> {
      const Index row = first_row + line;
      return {q_of(batch, row / GROUP_HEADS, head_of(row), feature), row < ROWS && (Index)feature < DEPTH};
    };
    const auto locate_keys = [&](Index first_key) {
      return [=](int line, int feature) -> Location<Index> {
        const Index key = first_key + line;
        return {k_of(batch, key, group, feature), key < end && (Index)feature < DEPTH};
      };
    };
    const auto locate_values = [&](Index first_key) {
      return [=](int line, int k) -> Location<Index> {
        const Index key = first_key + k, column = first_column + line;
        return {v_of(batch, key, group, column), key < end && column < WIDTH};
      };
    };

    PanelCopy<QueryPanel, false, Q_VECTOR, THREADS, true> query_copy;
    PanelCopy<KeyPanel, false, K_VECTOR, THREADS, true> key_copy;
    PanelCopy<ValuePanel, true, V_VECTOR, THREADS, true> value_copy;
    const auto copy_stage = [&](unsigned step) {
      const Index first_key = start + step * BLOCK_KEYS;
      if (first_key < end) {
        key_copy.start(keys_of(step), k, locate_keys(first_key));
        value_copy.start(values_of(step), v, locate_values(first_key));
        key_copy.finish(keys_of(step), k, locate_keys(first_key));
        value_copy.finish(values_of(step), v, locate_values(first_key));
      }
      commit_copies();
    };
    query_copy.start(queries, q, locate_query);
    if (STAGES == 1) {
      key_copy.start(keys_of(0), k, locate_keys(start));
      commit_copies();
    }
    SE_UNROLLED(step, STAGES - 1) copy_stage(step);
    query_copy.finish(queries, q, locate_query);

    RunningSoftmax softmaxes[ROW_TILES][Unit::ROWS];
    Unit::Tile results[ROW_TILES][COLUMN_TILES] = {};
    EarlierParts earlier[ROW_TILES];
#pragma unroll 1
    for (Index step = 0, first_key = start; first_key < end; ++step, first_key += BLOCK_KEYS) {
      const KeyPanel keys = keys_of(step);
      const ValuePanel values = values_of(step);
      if (STAGES == 1) key_copy.finish(keys, k, locate_keys(first_key));
      wait_for_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
#if HAS_WARPGROUPS
      Unit::publish();
#endif
      __syncthreads();  // The keys are whole, and the last values have been used.
      if (STAGES == 1) {
        value_copy.start(values, v, locate_values(first_key));
        commit_copies();
      } else {
        copy_stage(step + STAGES - 1);
      }

#if HAS_mask
      const auto mask_at = [&](int m, int i, int n, int j) {
        const Index row = smaller(own_row(m, i), ROWS - 1);
        const Index key = smaller(first_key + n * SIDE + Unit::column(j), KEYS - 1);
        return (float)load(mask[mask_of(batch, head_of(row), row / GROUP_HEADS, key)]);
      };
      // A mask of padding is small enough for registers, so its reads can overlap the products.
      float key_masks[KEY_TILES][Unit::COLUMNS];
      if (MASK_IS_OF_KEYS) {
        SE_UNROLLED(n, KEY_TILES) SE_UNROLLED(j, Unit::COLUMNS) key_masks[n][j] = mask_at(0, 0, n, j);
      }
#endif

      Unit::Tile scores[ROW_TILES][KEY_TILES];
      multiply_keys(scores, queries, wave_row, keys);

      if (STAGES == 1) {
        value_copy.finish(values, v, locate_values(first_key));
        wait_for_copies<0>();
        __syncthreads();  // The values are whole, and the keys have been used.
        key_copy.start(keys, k, locate_keys(first_key + BLOCK_KEYS));
        commit_copies();
      }

      SE_UNROLLED(m, ROW_TILES) SE_UNROLLED(n, KEY_TILES) SE_UNROLLED(e, Unit::ROWS * Unit::COLUMNS) {
        if (!IS_SCALED_LATE) scores[m][n].at[e] = score_of(scores[m][n].at[e]);
      }
#if HAS_mask
      SE_UNROLLED(m, ROW_TILES) SE_UNROLLED(i, Unit::ROWS) SE_UNROLLED(n, KEY_TILES) SE_UNROLLED(j, Unit::COLUMNS) {
        const int e = i * Unit::COLUMNS + j;
        scores[m][n].at[e] = masked(scores[m][n].at[e], MASK_IS_OF_KEYS ? key_masks[n][j] : mask_at(m, i, n, j));
      }
#endif
      if (WINDOW > 0 || first_key + BLOCK_KEYS > end_for_all) {
        SE_UNROLLED(m, ROW_TILES) SE_UNROLLED(i, Unit::ROWS) {
          const Index own_start = sequence.first_key(own_row(m, i) / GROUP_HEADS);
          const Index own_end = sequence.end_of_keys(own_row(m, i) / GROUP_HEADS);
          SE_UNROLLED(n, KEY_TILES) SE_UNROLLED(j, Unit::COLUMNS) {
            const Index key = first_key + n * SIDE + Unit::column(j);
            const bool is_seen = key >= own_start && key < own_end;
            if (!is_seen) scores[m][n].at[i * Unit::COLUMNS + j] = -infinity();
          }
        }
      }
      SE_UNROLLED(m, ROW_TILES) SE_UNROLLED(i, Unit::ROWS) softmaxes[m][i].advance(scores[m], results[m], i);
      add_weighted_values(results, scores, values);
      if (IS_LONG && (step + 1) % (MAX_PRODUCT_TERMS / BLOCK_KEYS) == 0) {
        SE_UNROLLED(m, ROW_TILES) earlier[m].take(softmaxes[m], results[m]);
      }
    }
    if (IS_LONG) SE_UNROLLED(m, ROW_TILES) earlier[m].take(softmaxes[m], results[m]);
    wait_for_copies<0>();

    constexpr int VECTOR = OUT_VECTOR < Unit::RUN ? OUT_VECTOR : Unit::RUN;
    SE_UNROLLED(m, ROW_TILES) SE_UNROLLED(i, Unit::ROWS) {
      const Index row = own_row(m, i), query = row / GROUP_HEADS;
      const float total = across_row<Unit>(IS_LONG ? earlier[m].softmaxes[i].total : softmaxes[m][i].total, Sum());
      const float factor = 1 / total;
      const bool sees_a_key = total != 0;
      SE_UNROLLED(n, COLUMN_TILES) SE_UNROLLED(piece, Unit::COLUMNS / VECTOR) {
        const Index column = first_column + n * SIDE + Unit::column(piece * VECTOR);
        auto run = run_of<Unit, VECTOR>(IS_LONG ? earlier[m].results[n] : results[m][n], i, piece * VECTOR);
        SE_UNROLLED(e, VECTOR) run.at[e] = sees_a_key ? run.at[e] * factor : 0;
        if (row < ROWS && column < WIDTH) {
          Run<VECTOR, 1, true>::write(out + out_of(batch, query, head_of(row), column), run);
        }
      }
    }
    __syncthreads();  // The panels may be filled again.
  }
}
