// Sorts each RUN elements of a row. A thread takes one element, and counts those that come before it.
//
// With `halves`, which holds the positions of each half of a run in order, that takes one binary
// search in the other half. Only the first KEPT of any run can matter, so no more are written.
struct Key {
  Real value;
  Index position;
};

// NaN is the largest value, and equal values keep their order.
static SE_DEVICE bool precedes(Key a, Key b) {
  const auto is_less = [](Real p, Real q) { return p == p && !(q <= p); };
  if (is_less(a.value, b.value)) return !IS_DESCENDING;
  if (is_less(b.value, a.value)) return IS_DESCENDING;
  return a.position < b.position;
}

KERNEL {
  SE_EACH_THREAD(item, COUNT) {
    const Index row = item / LENGTH, row_start = row * LENGTH, column = item - row_start;
    const Index start = column / RUN * RUN, end = smaller(start + RUN, LENGTH);
    const auto key = [&](Index position) { return Key{(Real)load(x[x_at(row_start + position)]), position}; };
#if HAS_halves
    const Index middle = smaller(start + RUN / 2, end);
    const bool is_in_first = column < middle;
    Index rank = column - (is_in_first ? start : middle);
    if (rank >= KEPT) continue;
    const Key own = key(halves[item]);
    const Index other = row_start + (is_in_first ? middle : start);
    Index low = 0, high = smaller(is_in_first ? end - middle : middle - start, KEPT);
    while (low < high) {
      const Index probe = low + (high - low) / 2;
      if (precedes(key(halves[other + probe]), own)) low = probe + 1;
      else high = probe;
    }
    rank += low;
#else
    const Key own = key(column);
    Index rank = 0;
    for (Index position = start; position < end; ++position) rank += precedes(key(position), own);
#endif
    if (rank >= KEPT) continue;
#if HAS_merged
    merged[row_start + start + rank] = own.position;
#else
    out[out_at(row * KEPT + rank)] = x[x_at(row_start + own.position)];
#endif
#if HAS_indices
    indices[indices_at(row * KEPT + rank)] = own.position;
#endif
  }
}
