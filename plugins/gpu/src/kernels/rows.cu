// `norm` and `softmax`. TEAM threads share a row, each taking LANES elements at a time. As much of
// a row as fits stays in registers, and the rest is read again for each pass.
//
// The map `before` computes `x` in place of reading it, and the map `after` takes the results. As a
// prologue, each block of the surrounding kernel does all rows.

typedef Values<Real, LANES> Piece;
constexpr Index ROUNDS = (WIDTH + TEAM * LANES - 1) / (TEAM * LANES);
// The widest block has 128 registers for each thread.
constexpr Index ROOM = 100 * 4 / sizeof(Piece), HELD = ROUNDS < ROOM ? ROUNDS : ROOM;

KERNEL {
  const Index blocks = (ROWS + THREADS / TEAM - 1) / (THREADS / TEAM);
  for (Index block = IS_PROLOGUE ? 0 : blockIdx.x; block < blocks; block += IS_PROLOGUE ? 1 : gridDim.x) {
    const Index row = block * (THREADS / TEAM) + threadIdx.x / TEAM;
    Piece held[HELD];

    const auto read = [&](Index at) {
#if HAS_before
      Piece piece = as_if_stored<x_t, Real>(before.evaluate(x_at(at)));
#else
      Piece piece = x_run::read<Real>(x + x_at(at));
#endif
#if HAS_residual
      const Piece added = residual_run::read<Real>(residual + residual_at(at));
      SE_UNROLLED(lane, LANES) piece.at[lane] += added.at[lane];
#endif
      return piece;
    };
    const auto write = [&](Index at, const Piece& piece) {
#if HAS_after
      after.write(at, piece);
#else
      out_run::write(out + out_at(at), piece);
#endif
    };
    // Calls visit(piece, position, is_held) for each of this thread's pieces in the first `rounds`.
    const auto pass = [&](bool is_first, auto visit, Index rounds = ROUNDS) {
      const auto round = [&](Index number, Piece& piece, bool is_held) {
        const Index column = (number * TEAM + threadIdx.x % TEAM) * LANES;
        if (row >= ROWS || column >= WIDTH) return;
        if (is_first || !is_held) piece = read(row * WIDTH + column);
        visit(piece, row * WIDTH + column, is_held);
      };
#pragma unroll
      for (Index number = 0; number < HELD; ++number) round(number, held[number], true);
#pragma unroll 4
      for (Index number = HELD; number < rounds; ++number) {
        Piece piece;
        round(number, piece, false);
      }
    };

#if IS_SOFTMAX
    // What is not held is summed as it is first read, against the largest value so far.
    Real peak = -infinity(), far_peak = -infinity(), total = 0;
    pass(true, [&](Piece piece, Index, bool is_held) {
      SE_UNROLLED(lane, LANES) peak = larger(peak, piece.at[lane]);
      if (is_held || peak == -infinity()) return;
      total *= op_exp(far_peak - peak);
      far_peak = peak;
      SE_UNROLLED(lane, LANES) total += op_exp(piece.at[lane] - peak);
    });
    peak = across_group<TEAM, THREADS>(peak, Largest());
    if (HELD < ROUNDS) total *= op_exp(far_peak - peak);
    // For the logarithm, the weights of 1 are counted apart, so that they do not round tiny ones away.
    Real ones = 0;
    pass(false, [&](Piece& piece, Index, bool) {
      SE_UNROLLED(lane, LANES) {
        const Real weight = op_exp(piece.at[lane] - peak);
        if (IS_LOG && weight == 1) ++ones;
        else total += weight;
        if (!IS_LOG) piece.at[lane] = weight;
      }
    }, HELD);
    total = across_group<TEAM, THREADS>(total, Sum());
    if (IS_LOG) ones = across_group<TEAM, THREADS>(ones, Sum());
    const Real factor = IS_LOG ? op_log1p(total + (ones - 1)) : 1 / total;
    pass(false, [&](Piece piece, Index at, bool is_held) {
      SE_UNROLLED(lane, LANES) {
        const Real shifted = piece.at[lane] - peak;
        piece.at[lane] = IS_LOG ? shifted - factor : (is_held ? piece.at[lane] : op_exp(shifted)) * factor;
      }
      write(at, piece);
    });
#else
    // A short row's time is that of its waits for memory, so these reads start along with the row's.
    constexpr bool IS_EARLY = ROUNDS == 1;
    const Index own = smaller<Index>(threadIdx.x % TEAM * LANES, WIDTH - LANES);
#if HAS_scale
    const auto own_scales = scale_run::fetch_if(IS_EARLY, scale + scale_at(own));
#endif
#if HAS_bias
    const auto own_shifts = bias_run::fetch_if(IS_EARLY, bias + bias_at(own));
#endif
    Real mean = 0, squares = 0;
    if (IS_LAYER) {
      pass(true, [&](Piece piece, Index, bool) { SE_UNROLLED(lane, LANES) mean += piece.at[lane]; });
      mean = across_group<TEAM, THREADS>(mean, Sum()) / WIDTH;
    }
    pass(!IS_LAYER, [&](Piece piece, Index, bool) {
      SE_UNROLLED(lane, LANES) squares += (piece.at[lane] - mean) * (piece.at[lane] - mean);
    });
    const Real factor = op_rsqrt(across_group<TEAM, THREADS>(squares, Sum()) / WIDTH + (Real)EPSILON);
    pass(false, [&](Piece piece, Index at, bool) {
#if HAS_sum
      if (!IS_PROLOGUE || blockIdx.x == 0) sum_run::write(sum + sum_at(at), piece);
#endif
      SE_UNROLLED(lane, LANES) piece.at[lane] = (piece.at[lane] - mean) * factor;
#if HAS_scale
      const Piece scales = IS_EARLY ? widened<Real>(own_scales) : scale_run::read<Real>(scale + scale_at(at));
      SE_UNROLLED(lane, LANES) piece.at[lane] *= scales.at[lane];
#endif
#if HAS_bias
      const Piece shifts = IS_EARLY ? widened<Real>(own_shifts) : bias_run::read<Real>(bias + bias_at(at));
      SE_UNROLLED(lane, LANES) piece.at[lane] += shifts.at[lane];
#endif
      write(at, piece);
    });
#endif
  }
}
