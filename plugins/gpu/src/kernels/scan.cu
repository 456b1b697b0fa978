// Each thread accumulates one CHUNK of a row. It writes either the chunk's total to `totals`, or its
// results to `out`, starting from the total of the chunks before it in `carries`.
static SE_DEVICE Real combine(Real a, Real b) { return IS_SUM ? plus(a, b) : times(a, b); }

KERNEL {
  const Index chunks = (LENGTH + CHUNK - 1) / CHUNK;
  SE_EACH_THREAD(item, ROWS * chunks) {
    const Index row = item / chunks, first = item % chunks * CHUNK;
    Real total = IS_SUM ? 0 : 1;
    for (Index step = first; step < smaller(first + CHUNK, LENGTH); ++step) {
      const Index position = row * LENGTH + (IS_REVERSE ? LENGTH - 1 - step : step);
      const Real next = combine(total, (Real)load(x[x_at(position)]));
#if HAS_carries
      store(out[out_at(position)], combine(carries[item], IS_EXCLUSIVE ? total : next));
#elif HAS_out
      store(out[out_at(position)], IS_EXCLUSIVE ? total : next);
#endif
      total = next;
    }
#if HAS_totals
    totals[item] = total;
#endif
  }
}
