// Which keys the queries of one sequence see. A query past the last one counts as the last.
struct Sequence {
  Index length, queries;

  // The keys up to the one that a query lines up with.
  SE_DEVICE Index keys_so_far(Index query) const {
    const Index later_queries = queries - 1 - smaller(query, queries - 1);
    return length > later_queries ? length - later_queries : 0;
  }

  // A query sees the keys from `first_key` up to `end_of_keys`. Neither falls from one query to the next.
  SE_DEVICE Index first_key(Index query) const {
    return WINDOW > 0 && keys_so_far(query) > WINDOW ? keys_so_far(query) - WINDOW : 0;
  }
  SE_DEVICE Index end_of_keys(Index query) const { return IS_CAUSAL ? keys_so_far(query) : length; }
};

// The sequence with this number in the batch, with its length read through the pointer `from`.
#if HAS_lengths
#define SEQUENCE_FROM(from, batch) Sequence{(Index)smaller(larger(load((from)[lengths_at(batch)]), (i64)0), (i64)KEYS), QUERIES}
#else
#define SEQUENCE_FROM(from, batch) Sequence{KEYS, QUERIES}
#endif
#define SEQUENCE(batch) SEQUENCE_FROM(lengths, batch)

// The score of a key ahead of the mask, from its product with the query.
static SE_DEVICE float score_of(float product) {
  constexpr float BOUND = SOFTCAP > 0 ? SOFTCAP : 1;
  return SOFTCAP > 0 ? BOUND * op_tanh(product * (float)SCALE / BOUND) : product * (float)SCALE;
}

static SE_DEVICE float masked(float score, float mask) {
  if (MASK_IS_BOOL) return mask != 0 ? score : -infinity();
  return mask <= (float)MAX_HIDING_BIAS ? mask : score + mask;
}

