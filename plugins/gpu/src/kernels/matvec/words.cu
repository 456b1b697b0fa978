// The weights of `product.cu`, quantized. A piece lies within one block, so its products are summed as
// the stored numbers are, and the zero point and the scale come after that.
struct Weights {
  static constexpr int IN_WORD = 32 / BITS, WORDS = LANES / IN_WORD;
  // A number's bits, with nothing above them, are a subnormal float: the number times 2^-149. That
  // saves converting it. The inputs have to be scaled up for it, which only the range of f16 allows.
  static constexpr bool IS_SUBNORMAL = is_same<a_t, f16>;
  static constexpr float INPUT_FACTOR = IS_SUBNORMAL ? 0x1p100f : 1, SUM_FACTOR = IS_SUBNORMAL ? 0x1p49f : 1;

  Packed<u32, WORDS> words[HALVES][COLUMNS];
  Scaling scalings[HALVES][COLUMNS];

  template <class ColumnOf> SE_DEVICE void read(const Arguments& arguments, ColumnOf column_of, Index k) {
    SE_UNROLLED(half, HALVES) SE_UNROLLED(j, COLUMNS) {
      words[half][j] = read_once<WORDS>((const u32*)(arguments.w + w_of(column_of(half, j), k / (8 / BITS))));
      scalings[half][j] = Scaling::of(arguments, column_of(half, j), k);
    }
  }

  SE_DEVICE void add_products(float (&sums)[M][HALVES][COLUMNS], const a_t* a, Index k) const {
    float products[M][HALVES][COLUMNS] = {}, input_totals[M] = {};
    SE_UNROLLED(word, WORDS) SE_UNROLLED(row, M) {
      const auto inputs = a_run::read<float>(a + a_at(row * K + k + word * IN_WORD));
      SE_UNROLLED(i, IN_WORD) {
        input_totals[row] += inputs.at[i];
        // A number stays where it is in its half of the word, and the input makes up for that.
        const int shift = i * BITS % 16;
        const float input = inputs.at[i] * (INPUT_FACTOR / (1 << shift));
        SE_UNROLLED(half, HALVES) SE_UNROLLED(j, COLUMNS) {
          const u32 number = words[half][j].at[word] >> (i * BITS - shift) & ((1 << BITS) - 1) << shift;
          products[row][half][j] += input * (IS_SUBNORMAL ? __uint_as_float(number) : as_float(number));
        }
      }
    }
    SE_UNROLLED(row, M) SE_UNROLLED(half, HALVES) SE_UNROLLED(j, COLUMNS) {
      const Scaling scaling = scalings[half][j];
      const float centred = products[row][half][j] * SUM_FACTOR - scaling.zero_point() * input_totals[row];
      sums[row][half][j] += scaling.scale() * centred;
    }
  }
};

