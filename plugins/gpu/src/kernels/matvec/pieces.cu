// A thread's quantized weights of one round. A piece lies within one block, so the scale comes after its sum.
struct QuantizedPieces {
  static constexpr int WORDS = LANES * BITS / 32;

  Packed<u32, WORDS> words[HALVES][COLUMNS];
  Scaling scalings[HALVES][COLUMNS];

  template <class ColumnOf> SE_DEVICE void read(const Arguments& arguments, ColumnOf column_of, Index k) {
    SE_UNROLLED(half, HALVES) SE_UNROLLED(j, COLUMNS) {
      words[half][j] = read_once<WORDS>((const u32*)(arguments.w + w_of(column_of(half, j), k / (8 / BITS))));
      scalings[half][j] = Scaling::of(arguments, column_of(half, j), k);
    }
  }
};

