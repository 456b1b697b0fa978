// `norm` and `softmax`. TEAM threads share a row, each taking LANES elements at a time. As much of
// a row as fits stays in registers, and the rest is read again for each pass.
//
// The map `before` computes `x` in place of reading it, and the map `after` takes the results. As a
// prologue, each block of the surrounding kernel does all rows.

typedef Values<Real, LANES> Piece;
constexpr Index ROUNDS = (WIDTH + TEAM * LANES - 1) / (TEAM * LANES);
// The widest block has 128 registers for each thread.
constexpr Index ROOM = 100 * 4 / sizeof(Piece), HELD = ROUNDS < ROOM ? ROUNDS : ROOM;
// A thread's sum over its part of a row.
typedef Accumulator<Real, (ROUNDS * LANES > 2 * MAX_SHARE_TERMS)> RowSum;

// A power of two that makes the sum of the squares of any row finite. Squares of f16 always are.
constexpr Real DOWNSCALE = (Real)(sizeof(Real) == 8 ? 0x1p-600 : 0x1p-80);
constexpr bool MAY_OVERFLOW = !is_same<x_t, f16>;
constexpr Real MIN_NORMAL = (Real)(sizeof(Real) == 8 ? 0x1p-1022 : 0x1p-126);
constexpr Real MAX_FINITE = (Real)(sizeof(Real) == 8 ? 0x1.fffffffffffffp1023 : 0x1.fffffep127);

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
    Real peak = -infinity(), far_peak = -infinity();
    RowSum weights;
    pass(true, [&](Piece piece, Index, bool is_held) {
      SE_UNROLLED(lane, LANES) peak = larger(peak, piece.at[lane]);
      if (is_held || peak == -infinity()) return;
      weights.scale(op_exp(far_peak - peak));
      far_peak = peak;
      SE_UNROLLED(lane, LANES) weights.add(op_exp(piece.at[lane] - peak));
    });
    peak = across_group<TEAM, THREADS>(peak, Largest());
    if (HELD < ROUNDS) weights.scale(op_exp(far_peak - peak));
    // For the logarithm, the weights of 1 are counted apart, so that they do not round tiny ones away.
    Real ones = 0;
    pass(false, [&](Piece& piece, Index, bool) {
      SE_UNROLLED(lane, LANES) {
        const Real weight = op_exp(piece.at[lane] - peak);
        if (IS_LOG && weight == 1) ++ones;
        else weights.add(weight);
        if (!IS_LOG) piece.at[lane] = weight;
      }
    }, HELD);
    const Real total = across_group<TEAM, THREADS>(weights.sum, Sum());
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
    // The mean is `origin + offset`. One number could not hold it as finely as the row's values differ.
    Real origin = 0;
    if (IS_LAYER) {
      // Halving each share keeps the sum finite, however it is rounded.
      RowSum shares;
      pass(true, [&](Piece piece, Index, bool) { SE_UNROLLED(lane, LANES) shares.add(piece.at[lane] * (Real)(0.5 / WIDTH)); });
      const Real half_mean = across_group<TEAM, THREADS>(shares.sum, Sum());
      origin = larger(smaller(2 * half_mean, MAX_FINITE), -MAX_FINITE);
    }
    // A norm gives the same for a scaled row. So the moments are also taken of the row times DOWNSCALE,
    // and those serve if the row's own have overflowed.
    constexpr int SCALES = MAY_OVERFLOW ? 2 : 1, POWERS = IS_LAYER ? 2 : 1;
    RowSum own_moments[SCALES][POWERS];
    pass(!IS_LAYER, [&](Piece piece, Index, bool) {
      SE_UNROLLED(lane, LANES) SE_UNROLLED(i, SCALES) {
        const Real scaling = i == 0 ? 1 : DOWNSCALE, distance = piece.at[lane] * scaling - origin * scaling;
        own_moments[i][0].add(distance * distance);
        if (IS_LAYER) own_moments[i][POWERS - 1].add(distance);
      }
    });
    Values<Real, SCALES * POWERS> moments;
    SE_UNROLLED(i, SCALES * POWERS) moments.at[i] = own_moments[i / POWERS][i % POWERS].sum;
    moments = across_group<TEAM, THREADS>(moments, SumOfEach());
    const bool is_scaled = MAY_OVERFLOW && !(moments.at[0] < infinity());
    const auto moment = [&](int i) { return (is_scaled ? moments.at[(SCALES - 1) * POWERS + i] : moments.at[i]) / WIDTH; };
    const Real scaling = is_scaled ? DOWNSCALE : 1, offset = IS_LAYER ? moment(POWERS - 1) : 0;
    const Real epsilon = is_scaled ? larger((Real)EPSILON * DOWNSCALE * DOWNSCALE, MIN_NORMAL) : (Real)EPSILON;
    const Real factor = op_rsqrt(larger(moment(0) - offset * offset, (Real)0) + epsilon);
    pass(false, [&](Piece piece, Index at, bool) {
#if HAS_sum
      if (!IS_PROLOGUE || blockIdx.x == 0) sum_run::write(sum + sum_at(at), piece);
#endif
      SE_UNROLLED(lane, LANES) piece.at[lane] = (piece.at[lane] * scaling - origin * scaling - offset) * factor;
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
