// The product of M rows, at most eight, with a K by N matrix of weights, which is read once.
//
// A TEAM of threads shares the sums of COLUMNS neighbouring columns. Each member takes a piece of LANES
// values of k in each round, and reads its weights AHEAD rounds before it needs them. With two HALVES,
// a team also has the columns that lie DISTANCE further on, so that a tail can combine the two.
//
// The part `norm` first computes the rows into shared memory. `Weights` comes from `floats.cu`, `words.cu`
// or `integers.cu`. FOLLOW and FOLLOW_PAIR hand each result to the tails of `tail.cu`.

constexpr int TEAMS = THREADS / TEAM;
constexpr Index PIECES = K / LANES, ROUNDS = (PIECES + TEAM - 1) / TEAM;
// Neighbouring threads read neighbouring memory, which decides how far apart a team's members are.
constexpr int MEMBER_STEP = IS_ACROSS ? TEAMS : 1;
constexpr int MEMBERS_IN_WAVE = TEAM * MEMBER_STEP < SE_WAVE ? TEAM : SE_WAVE / MEMBER_STEP;
constexpr int RESULTS = M * TEAMS * COLUMNS, RESULTS_OF_THREAD = (RESULTS + THREADS - 1) / THREADS;

// The column `j` of one half of a team's. The last teams' may lie past N.
static SE_DEVICE Index column_at(Index team, int half, int j) {
  const Index first = (blockIdx.x * TEAMS + team) * COLUMNS;
  return (HALVES == 1 ? first : first / DISTANCE * 2 * DISTANCE + first % DISTANCE + half * DISTANCE) + j;
}

// A result, or a pair of them, that one thread finishes.
struct Result {
  Index row, team, j;
  bool exists;

  static SE_DEVICE Result of(int turn) {
    Index row = turn * THREADS + threadIdx.x;
    const Index j = split(row, COLUMNS), team = split(row, TEAMS);
    return {row, team, j, row < M && column_at(team, 0, j) < N};
  }

  SE_DEVICE Index position(int half) const { return row * N + column_at(team, half, j); }
};

KERNEL {
  const Index team = IS_ACROSS ? threadIdx.x % TEAMS : threadIdx.x / TEAM;
  const Index member = IS_ACROSS ? threadIdx.x / TEAMS : threadIdx.x % TEAM;
  // A column past the end is read from an earlier one that has the same alignment.
  const auto column_of = [&](int half, int j) {
    const Index column = column_at(team, half, j);
    return N % (TEAMS * HALVES * COLUMNS) == 0 || column < N ? column : 0;
  };
  const auto has_piece = [&](Index round) {
    return PIECES % TEAM == 0 ? round < ROUNDS : round * TEAM + member < PIECES;
  };
  const auto first_k = [&](Index round) { return (round * TEAM + member) * LANES; };

  // The next products of a decoder can then read their weights while short kernels leave memory idle.
  let_next_launch_start();
  if (!HAS_CONSTANT_WEIGHTS) wait_for_earlier_launch();
  Weights weights[AHEAD];
  SE_UNROLLED(round, AHEAD) {
    if (has_piece(round)) weights[round].read(*this, column_of, first_k(round));
  }
  if (HAS_CONSTANT_WEIGHTS) wait_for_earlier_launch();

  float added[RESULTS_OF_THREAD][HALVES] = {};
  SE_UNROLLED(turn, RESULTS_OF_THREAD) SE_UNROLLED(half, HALVES) {
    const Result result = Result::of(turn);
    if (!result.exists) continue;
#if HAS_addend
    added[turn][half] += (float)BETA * load(addend[addend_at(result.position(half))]);
#endif
#if HAS_bias
    added[turn][half] += load(bias[bias_at(column_at(result.team, half, result.j))]);
#endif
  }

#if HAS_norm
  __shared__ __align__(16) a_t rows[M * K];
  auto into_rows = norm;
  into_rows.out = rows;
  into_rows.run();
  __syncthreads();
#else
  const a_t* rows = a;
#endif

  const auto inputs = Weights::inputs_from(rows);

  float sums[M][HALVES][COLUMNS] = {};
  // A sum that IS_LONG is moved here after every few rounds.
  Accumulator<float, true> totals[M][HALVES][COLUMNS];
#pragma unroll 1
  for (Index first_round = 0; first_round < ROUNDS; first_round += AHEAD) {
    SE_UNROLLED(i, AHEAD) {
      const Index round = first_round + i;
      if (has_piece(round)) weights[i].add_products(sums, inputs, first_k(round));
      if (has_piece(round + AHEAD)) weights[i].read(*this, column_of, first_k(round + AHEAD));
    }
    if (!IS_LONG) continue;
    SE_UNROLLED(row, M) SE_UNROLLED(half, HALVES) SE_UNROLLED(j, COLUMNS) {
      totals[row][half][j].add(sums[row][half][j]);
      sums[row][half][j] = 0;
    }
  }

  constexpr int SUMS = HALVES * COLUMNS * M;
  const auto number_of = [](int row, int half, int j) { return (half * COLUMNS + j) * M + row; };
  __shared__ float wave_sums[TEAM / MEMBERS_IN_WAVE][TEAMS][SUMS];
  Values<float, SUMS> own_sums;
  SE_UNROLLED(row, M) SE_UNROLLED(half, HALVES) SE_UNROLLED(j, COLUMNS) {
    own_sums.at[number_of(row, half, j)] = IS_LONG ? totals[row][half][j].sum : sums[row][half][j];
  }
  sum_across<MEMBERS_IN_WAVE, MEMBER_STEP>(own_sums, [&](int number, float sum) {
    wave_sums[member / MEMBERS_IN_WAVE][team][number] = sum;
  });
  __syncthreads();

  SE_UNROLLED(turn, RESULTS_OF_THREAD) {
    const Result result = Result::of(turn);
    if (!result.exists) continue;
    Values<float, 1> values[HALVES];
    SE_UNROLLED(half, HALVES) {
      float sum = 0;
      SE_UNROLLED(wave, TEAM / MEMBERS_IN_WAVE) sum += wave_sums[wave][result.team][number_of(result.row, half, result.j)];
      values[half].at[0] = ACTIVATE((float)ALPHA * sum + added[turn][half]);
#if HAS_epilogue
      values[half] = as_if_stored<out_t, float>(epilogue.evaluate(result.position(half), &values[half]));
#endif
      store(out[out_at(result.position(half))], values[half].at[0]);
      FOLLOW(result.position(half), &values[half])
    }
    FOLLOW_PAIR(result.position(0), values)
  }
}
