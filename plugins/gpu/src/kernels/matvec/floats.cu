// The weights of `product.cu`, as floats. Neighbours in memory lie along k, or ACROSS the columns.
struct Weights {
  static constexpr int VECTOR = IS_ACROSS ? COLUMNS : LANES, VECTORS = IS_ACROSS ? LANES : COLUMNS;
  Packed<w_t, VECTOR> vectors[HALVES][VECTORS];

  static SE_DEVICE const a_t* inputs_from(const a_t* a) { return a; }

  template <class ColumnOf> SE_DEVICE void read(const Arguments& arguments, ColumnOf column_of, Index k) {
    SE_UNROLLED(half, HALVES) SE_UNROLLED(v, VECTORS) {
      const Index offset = IS_ACROSS ? w_of(column_of(half, 0), k + v) : w_of(column_of(half, v), k);
      vectors[half][v] = read_once<VECTOR>(arguments.w + offset);
    }
  }

  SE_DEVICE void add_products(float (&sums)[M][HALVES][COLUMNS], const a_t* a, Index k) const {
    SE_UNROLLED(row, M) {
      const auto inputs = a_run::read<float>(a + a_at(row * K + k));
      SE_UNROLLED(lane, LANES) SE_UNROLLED(half, HALVES) SE_UNROLLED(j, COLUMNS) {
        const w_t weight = vectors[half][IS_ACROSS ? lane : j].at[IS_ACROSS ? j : lane];
        sums[row][half][j] += inputs.at[lane] * load(weight);
      }
    }
  }
};

