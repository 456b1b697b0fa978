// `gather` and `scatter` move LANES elements at a time between a table and a list of rows.
//
// Racing writes for equal indices could mix their rows, so a scatter first has each index claim
// its row of the table. One claim survives, and only that one is written.
KERNEL {
  SE_EACH_THREAD(item, IS_CLAIM ? COUNT / WIDTH : COUNT / LANES) {
    Index position = IS_CLAIM ? item * WIDTH : item * LANES;
    const Index column = split(position, WIDTH);
    const i64 index = load(indices[indices_at(position)]);
    const i64 row = index < 0 ? 0 : index >= (i64)ROWS ? (i64)ROWS - 1 : index;
    table_t* in_table = table + table_at(row * WIDTH + column);
    list_t* in_list = list + list_at(item * LANES);
#if IS_GATHER
    list_run::write(in_list, table_run::read<Real>(in_table));
#elif IS_CLAIM
    if (row == index) claims[row] = position;
#else
    if (row != index) continue;
#if IS_ORDERED
    Index later = position + 1;
    while (later < COUNT / WIDTH && load(indices[indices_at(later)]) != index) ++later;
    if (later < COUNT / WIDTH) continue;
#elif HAS_claims
    if (claims[row] != (i64)position) continue;
#endif
    table_run::write(in_table, list_run::read<Real>(in_list));
#endif
  }
}
