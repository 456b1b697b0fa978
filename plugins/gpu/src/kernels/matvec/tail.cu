// A `map` or a `scatter` that is done by the threads which compute what it reads. `take` is given each
// element of that tensor with its offset, or a pair of elements with the offset of the first.
// `position_of` says where in the tail's view of the tensor an offset is, if anywhere.
struct Part : Arguments {
  template <class Given> SE_DEVICE void take(Index offset, const Values<Given, 1>* values) const {
    const Location<Index> found = position_of(offset);
    if (!found.is_inside) return;
#if HAS_map
    // Along an axis that the view repeats, one element serves several results.
    SE_UNROLLED(copy, COPIES) {
      const Index position = found.offset + copy_at(copy);
      const auto result = map.evaluate(position, values);
      store(out[out_at(position)], result.at[0]);
      FOLLOW(out_at(position), &result)
    }
#else
    Index position = found.offset;
    const Index column = split(position, WIDTH);
    const i64 index = load(indices[indices_at(position)]);
    if (index < 0 || index >= (i64)ROWS) return;
    // Of equal indices, the last wins.
    for (Index later = position + 1; later < INDICES; ++later) {
      if (load(indices[indices_at(later)]) == index) return;
    }
    store(table[table_at(index * WIDTH + column)], values[0].at[0]);
#endif
  }
};
