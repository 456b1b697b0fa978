// The weights of `product.cu`, quantized, and multiplied as floats.
struct Weights : QuantizedPieces {
  static constexpr int IN_WORD = 32 / BITS;
  // A number's bits, with nothing above them, are a subnormal float: the number times 2^-149. That saves
  // converting it, and the zero point then comes after the sum too. Only inputs of f16 have few enough
  // digits for that, and a range that can be scaled up.
  static constexpr bool IS_SUBNORMAL = is_same<a_t, f16>;
  static constexpr float INPUT_FACTOR = IS_SUBNORMAL ? 0x1p100f : 1;

  static SE_DEVICE const a_t* inputs_from(const a_t* a) { return a; }

  SE_DEVICE void add_products(float (&sums)[M][HALVES][COLUMNS], const a_t* a, Index k) const {
    float products[M][HALVES][COLUMNS] = {}, input_totals[M] = {};
    SE_UNROLLED(word, WORDS) SE_UNROLLED(row, M) {
      // This keeps the compiler from holding the address of every read in registers.
      compute_now(k);
      const auto inputs = a_run::read<float>(a + a_at(row * K + k + word * IN_WORD));
      SE_UNROLLED(i, IN_WORD) {
        input_totals[row] += inputs.at[i];
        // A number stays where it is in its half of the word, and the input makes up for that.
        const int shift = i * BITS % 16;
        const float input = inputs.at[i] * (INPUT_FACTOR / (1 << shift));
        SE_UNROLLED(half, HALVES) SE_UNROLLED(j, COLUMNS) {
          const u32 half_word = words[half][j].at[word] >> (i * BITS - shift);
          const u32 number = half_word & (((1 << BITS) - 1) << shift);
          const float centred = as_float(number) - scalings[half][j].zero_point() * (1 << shift);
          products[row][half][j] += input * (IS_SUBNORMAL ? __uint_as_float(number) : centred);
        }
      }
      compute_now(input_totals[row]);
      SE_UNROLLED(half, HALVES) SE_UNROLLED(j, COLUMNS) compute_now(products[row][half][j]);
    }
    SE_UNROLLED(row, M) SE_UNROLLED(half, HALVES) SE_UNROLLED(j, COLUMNS) {
      const Scaling scaling = scalings[half][j];
      float sum = products[row][half][j];
      if (IS_SUBNORMAL) sum = sum * 0x1p49f - scaling.zero_point() * input_totals[row];
      sums[row][half][j] += scaling.scale() * sum;
    }
  }
};

