// A batch of products of an M by K matrix and a K by N one, with an epilogue.
//
// The matrices need not exist in memory. `left_location(batch, row, k)`, `right_location(batch, k,
// column)` and `out_location(batch, row, column)` say where each element is, and so do
// `addend_location` and `bias_location`.
//
// For a gemm, M is an argument of the kernel, so that one compile serves any length of a sequence.
//
// A block sums STEPS steps of BLOCK_DEPTH, for BLOCK_ROWS by BLOCK_COLUMNS results. With several SPLITS
// of K, each block writes partial sums, and a second launch, which IS_COMBINING, adds them up in order.

typedef Values<Real, OUT_VECTOR> Results;
typedef Run<OUT_VECTOR, 1, true> ResultRun;

#if HAS_partials
static SE_DEVICE Index partial_offset(Index rows, Index part, Index batch, Index row, Index column) {
  return ((part * BATCH + batch) * rows + row) * N + column;
}
#endif

#if HAS_out
struct Finisher {
  const Arguments& arguments;

  // All that comes before the activation. The run is one whose `out_location` is inside.
  SE_DEVICE Results add_to(Results sums, Index batch, Index row, Index column) const {
    SE_UNROLLED(e, OUT_VECTOR) sums.at[e] *= (Real)ALPHA;
#if HAS_addend
    const Results addends = ResultRun::read<Real>(arguments.addend + addend_location(batch, row, column).offset);
    SE_UNROLLED(e, OUT_VECTOR) sums.at[e] += (Real)BETA * addends.at[e];
#endif
#if HAS_bias
    const Results biases = ResultRun::read<Real>(arguments.bias + bias_location(batch, row, column).offset);
    SE_UNROLLED(e, OUT_VECTOR) sums.at[e] += biases.at[e];
#endif
    return sums;
  }

  SE_DEVICE void write(Results results, Index offset) const {
    SE_UNROLLED(e, OUT_VECTOR) results.at[e] = ACTIVATE(results.at[e]);
#if HAS_epilogue
    ResultRun::write(arguments.out + offset, arguments.epilogue.evaluate(offset, &results));
#else
    ResultRun::write(arguments.out + offset, results);
#endif
  }
};
#endif

#if IS_COMBINING

KERNEL {
  const Finisher finisher = {*this};
  SE_EACH_THREAD(item, BATCH * M * (N / OUT_VECTOR)) {
    Index batch = item;
    const Index column = split(batch, N / OUT_VECTOR) * OUT_VECTOR, row = split(batch, M);
    const Location<Index> location = out_location(batch, row, column);
    if (!location.is_inside) continue;
    Accumulator<Real, (SPLITS > MAX_SHARE_TERMS)> totals[OUT_VECTOR];
#pragma unroll 16
    for (Index part = 0; part < SPLITS; ++part) {
      const Results partial = ResultRun::read<Real>(partials + partial_offset(M, part, batch, row, column));
      SE_UNROLLED(e, OUT_VECTOR) totals[e].add(partial.at[e]);
    }
    Results sums;
    SE_UNROLLED(e, OUT_VECTOR) sums.at[e] = totals[e].sum;
    finisher.write(finisher.add_to(sums, batch, row, column), location.offset);
  }
}

#else

constexpr Index COLUMN_BLOCKS = (N + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS;
constexpr int WAVES_DOWN = BLOCK_ROWS / WAVE_ROWS, WAVES_ACROSS = BLOCK_COLUMNS / WAVE_COLUMNS;
constexpr int ROW_TILES = WAVE_ROWS / SIDE, COLUMN_TILES = WAVE_COLUMNS / SIDE;

typedef FactorPanel<Unit, left_t, BLOCK_ROWS, BLOCK_DEPTH, LEFT_IS_ACROSS, PADDING> LeftPanel;
typedef FactorPanel<Unit, left_t, BLOCK_COLUMNS, BLOCK_DEPTH, RIGHT_IS_ACROSS, PADDING> RightPanel;
// The panels of STAGES steps are in shared memory at once, and the reads run AHEAD of the sums.
constexpr int STAGE_BYTES = LeftPanel::BYTES + RightPanel::BYTES;
constexpr int AHEAD = STAGES > 1 ? STAGES - 1 : 1;
// The results pass through the same memory, one row of tiles from each wave at a time.
typedef Panel<Real, WAVES_DOWN * SIDE, BLOCK_COLUMNS, false, RESULT_PADDING> ResultPanel;
static_assert((STEPS < STAGES ? STEPS : STAGES) * STAGE_BYTES <= SHARED_BYTES && ResultPanel::BYTES <= SHARED_BYTES);

static SE_DEVICE Index row_blocks_of(Index rows) { return (rows + BLOCK_ROWS - 1) / BLOCK_ROWS; }

// The share of the work that one block has.
struct Share {
  Index batch, part, first_row, first_column;
  // M, which is an argument of the kernel.
  Index rows;

  // Blocks that run at the same time lie in one band of rows, and so find both factors in the cache.
  static SE_DEVICE Share of(Index block, Index rows) {
    constexpr Index BAND_ROWS = 8, BAND_TILES = BAND_ROWS * COLUMN_BLOCKS;
    const Index row_blocks = row_blocks_of(rows);
    const Index last_band_rows = (row_blocks - 1) % BAND_ROWS + 1;
    // One product with one part has no other blocks, which saves a division.
    const Index tile = BATCH * SPLITS == 1 ? block : split(block, row_blocks * COLUMN_BLOCKS);
    if (BATCH * SPLITS == 1) block = 0;
    const Index part = split(block, SPLITS);
    const Index band_start = tile / BAND_TILES * BAND_ROWS;
    const bool is_last_band = band_start + BAND_ROWS >= row_blocks;
    // Within a band, the blocks go down one column and then the next.
    Index column = tile % BAND_TILES;
    const Index row_in_band = is_last_band ? split(column, last_band_rows) : split(column, BAND_ROWS);
    return {block, part, (band_start + row_in_band) * BLOCK_ROWS, column * BLOCK_COLUMNS, rows};
  }

  // Each test folds away where the blocks cover the axis exactly.
  SE_DEVICE bool has_row(Index row) const { return BLOCKS_COVER_ROWS || row < rows; }
  static SE_DEVICE bool has_column(Index column) { return N % BLOCK_COLUMNS == 0 || column < N; }
  static SE_DEVICE bool has_term(Index k) { return K == SPLITS * STEPS * BLOCK_DEPTH || k < K; }
};

typedef Unit::Tile WaveTiles[ROW_TILES][COLUMN_TILES];

static SE_DEVICE int wave_down() { return threadIdx.x / SE_WAVE / WAVES_ACROSS; }
static SE_DEVICE int wave_across() { return threadIdx.x / SE_WAVE % WAVES_ACROSS; }

// Adds `from` to `to`, and leaves zeros.
static SE_DEVICE void move_sums(WaveTiles& to, WaveTiles& from) {
  SE_UNROLLED(m, ROW_TILES) SE_UNROLLED(n, COLUMN_TILES) SE_UNROLLED(e, Unit::ROWS * Unit::COLUMNS) {
    to[m][n].at[e] += from[m][n].at[e];
    from[m][n].at[e] = 0;
  }
}

static SE_DEVICE void sum_products(WaveTiles& tiles, Share share, const Arguments& arguments, unsigned char* shared) {
  const auto left_panel = [&](Index step) { return LeftPanel{shared + step % STAGES * STAGE_BYTES}; };
  const auto right_panel = [&](Index step) { return RightPanel{left_panel(step).memory + LeftPanel::BYTES}; };
  const auto locate_left = [&](Index step) {
    return [=](int line, int depth) -> Location<Index> {
      const Index row = share.first_row + line, k = (share.part * STEPS + step) * BLOCK_DEPTH + depth;
      const Location<Index> location = left_location(share.batch, row, k);
      return {location.offset, location.is_inside && share.has_row(row) && Share::has_term(k)};
    };
  };
  const auto locate_right = [&](Index step) {
    return [=](int line, int depth) -> Location<Index> {
      const Index column = share.first_column + line, k = (share.part * STEPS + step) * BLOCK_DEPTH + depth;
      const Location<Index> location = right_location(share.batch, k, column);
      return {location.offset, location.is_inside && Share::has_column(column) && Share::has_term(k)};
    };
  };

  PanelCopy<LeftPanel, LEFT_IS_ACROSS, LEFT_VECTOR, THREADS, (STAGES > 1)> left_copy;
  const left_t* left = arguments.left;
#if IS_QUANTIZED
  DequantizingCopy<RightPanel> right_copy;
  const Arguments& right = arguments;
#else
  PanelCopy<RightPanel, RIGHT_IS_ACROSS, RIGHT_VECTOR, THREADS, (STAGES > 1)> right_copy;
  const right_t* right = arguments.right;
#endif
  const auto start_copies = [&](Index step) {
    if (step < STEPS) {
      left_copy.start(left_panel(step), left, locate_left(step));
      right_copy.start(right_panel(step), right, locate_right(step));
    }
    commit_copies();
  };
  const auto finish_copies = [&](Index step) {
    if (step < STEPS) {
      left_copy.finish(left_panel(step), left, locate_left(step));
      right_copy.finish(right_panel(step), right, locate_right(step));
    }
  };

#pragma unroll 1
  for (Index step = 0; step < AHEAD; ++step) {
    start_copies(step);
    finish_copies(step);
  }
  // A sum that IS_LONG is added up in parts, as a BLAS does.
  WaveTiles earlier_parts = {};
#pragma unroll 1
  for (Index step = 0; step < STEPS; ++step) {
    if (IS_LONG && step % (MAX_PRODUCT_TERMS / BLOCK_DEPTH) == 0) move_sums(earlier_parts, tiles);
    wait_for_copies<AHEAD - 1>();
    __syncthreads();  // This step's panels are whole, and the last step's have been used.
    start_copies(step + AHEAD);
    multiply_panels<Unit>(tiles, left_panel(step), wave_down() * WAVE_ROWS, right_panel(step),
                          wave_across() * WAVE_COLUMNS);
    if (STAGES == 1) __syncthreads();  // The only panels have been used.
    finish_copies(step + AHEAD);
  }
  if (IS_LONG) move_sums(tiles, earlier_parts);
}

// Puts the row `round` of each wave's tiles into the panel.
static SE_DEVICE void stage_results(ResultPanel panel, const WaveTiles& tiles, int round) {
  // Registers can only be indexed by constants.
  SE_UNROLLED(m, ROW_TILES) {
    if (m != round) continue;
    SE_UNROLLED(n, COLUMN_TILES) SE_UNROLLED(i, Unit::ROWS) SE_UNROLLED(run, Unit::COLUMNS / Unit::RUN) {
      const int row = wave_down() * SIDE + Unit::row(i);
      const int column = wave_across() * WAVE_COLUMNS + n * SIDE + Unit::column(run * Unit::RUN);
      Run<Unit::RUN, 1, true>::write(panel.at(row, column), run_of<Unit, Unit::RUN>(tiles[m][n], i, run * Unit::RUN));
    }
  }
}

// A run of results in the panel that one thread writes out.
struct ResultPiece {
  const Real* sums;
  Index row, column;
  bool is_inside;

  static constexpr unsigned PER_ROW = BLOCK_COLUMNS / OUT_VECTOR, COUNT = ResultPanel::LINES * PER_ROW;
  static constexpr int PER_THREAD = (COUNT + THREADS - 1) / THREADS;

  static SE_DEVICE ResultPiece of(ResultPanel panel, Share share, int round, int piece) {
    const unsigned number = piece * THREADS + threadIdx.x;
    const int line = number / PER_ROW, place = number % PER_ROW * OUT_VECTOR;
    const Index row = share.first_row + line / SIDE * WAVE_ROWS + round * SIDE + line % SIDE;
    const Index column = share.first_column + place;
    const bool exists = COUNT % THREADS == 0 || number < COUNT;
    return {panel.at(line, place), row, column, exists && share.has_row(row) && Share::has_column(column)};
  }
};

KERNEL {
  SE_SHARED_MEMORY(shared, SHARED_BYTES);
  SE_EACH_TILE(block, BATCH * SPLITS * row_blocks_of(M) * COLUMN_BLOCKS) {
    const Share share = Share::of(block, M);
    WaveTiles tiles = {};
    sum_products(tiles, share, *this, shared);

    // Through shared memory, neighbouring threads get neighbouring results, whatever the unit's layout.
    const ResultPanel panel = {shared};
    __syncthreads();  // The factors' panels have been used.
#pragma unroll 1
    for (int round = 0; round < ROW_TILES; ++round) {
      stage_results(panel, tiles, round);
      __syncthreads();  // The results' panel is whole.

      // The addend may be the output, so the compiler keeps each read behind the writes before it.
      // Reading for several pieces first lets those reads overlap.
      constexpr int TOGETHER = ResultPiece::PER_THREAD < 4 ? ResultPiece::PER_THREAD : 4;
#pragma unroll 1
      for (int first = 0; first < ResultPiece::PER_THREAD; first += TOGETHER) {
#if HAS_partials
        SE_UNROLLED(i, TOGETHER) {
          const ResultPiece piece = ResultPiece::of(panel, share, round, first + i);
          if (!piece.is_inside) continue;
          const Index offset = partial_offset(M, share.part, share.batch, piece.row, piece.column);
          ResultRun::write(partials + offset, ResultRun::read<Real>(piece.sums));
        }
#else
        const Finisher finisher = {*this};
        Results results[TOGETHER];
        Location<Index> locations[TOGETHER];
        SE_UNROLLED(i, TOGETHER) {
          const ResultPiece piece = ResultPiece::of(panel, share, round, first + i);
          locations[i] = out_location(share.batch, piece.row, piece.column);
          locations[i].is_inside &= piece.is_inside;
          if (!locations[i].is_inside) continue;
          const Results sums = ResultRun::read<Real>(piece.sums);
          results[i] = finisher.add_to(sums, share.batch, piece.row, piece.column);
        }
        SE_UNROLLED(i, TOGETHER) {
          if (locations[i].is_inside) finisher.write(results[i], locations[i].offset);
        }
#endif
      }
      __syncthreads();  // The results' panel has been used.
    }
  }
}

#endif
