// The weights of `product.cu`, quantized, for a product that may round its inputs. The inputs of each piece
// become 16-bit integers. A GPU multiplies four pairs of bytes at once, so each is split into two bytes.

// The sum of `sum` and the products of the four signed bytes of `a` with those of `b`.
static SE_DEVICE i32 add_byte_products(i32 sum, u32 a, u32 b) {
#if __CUDA_ARCH__ >= 610
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
#elif __GFX11__ || __GFX12__
  sum = __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#elif __gfx906__ || __gfx908__ || __gfx90a__ || __gfx942__ || __gfx950__ || (__GFX10__ && !__gfx1010__ && !__gfx1013__)
  sum = __builtin_amdgcn_sdot4(a, b, sum, false);
#else
  SE_UNROLLED(i, 4) sum += (i8)(a >> 8 * i) * (i8)(b >> 8 * i);
#endif
  return sum;
}

// The runs of eight inputs in a piece.
constexpr int RUNS = LANES / 8;

// Eight inputs, each 256 times its high byte plus its low one. They are in the order of `Weights::bytes_of`.
struct alignas(16) RoundedRun { u32 high[2], low[2]; };

// The scale of a piece's integers, and their sum.
struct alignas(8) Rounding { float scale, sum; };

struct RoundedRows {
  // Neighbouring threads have neighbouring pieces, so this order avoids bank conflicts.
  RoundedRun runs[RUNS][M * K / LANES];
  Rounding roundings[M * K / LANES];
};

struct Weights : QuantizedPieces {
  // What is taken off a weight of 8 bits to make it a signed byte.
  static constexpr float OFFSET = BITS == 8 ? 128 : 0;

  // Rounds the rows into shared memory. Every thread of the block makes the call.
  static SE_DEVICE const RoundedRows* inputs_from(const a_t* a) {
    // The largest integer whose high byte is still signed. Adding ROUNDER leaves an integer, plus 128, in the
    // low bits of a float.
    constexpr float LARGEST = 127 * 256 + 127, ROUNDER = 0x1.8p23f + 128;
    // Below this peak, LARGEST over it would be infinite.
    constexpr float MIN_PEAK = 0x1p-112f;
    constexpr int COUNT = M * K / 8, TURNS = (COUNT + THREADS - 1) / THREADS;
    __shared__ RoundedRows rounded;

    Packed<a_t, 8> stored[TURNS];
    SE_UNROLLED(turn, TURNS) {
      const Index item = turn * THREADS + threadIdx.x;
      stored[turn] = a_run::fetch_if(COUNT % THREADS == 0 || item < COUNT, a + a_at(item * 8));
    }
    SE_UNROLLED(turn, TURNS) {
      const Index item = turn * THREADS + threadIdx.x;
      const auto inputs = widened<float>(stored[turn]);
      float peak = MIN_PEAK;
      SE_UNROLLED(i, 8) peak = larger(peak, op_abs(inputs.at[i]));
      peak = across_group<RUNS, THREADS>(peak, Largest());
      const float factor = LARGEST / peak;

      RoundedRun run = {};
      u32 total = 0;
      SE_UNROLLED(i, 8) {
        const u32 bits = __float_as_uint(fmaf(inputs.at[i], factor, ROUNDER));
        total += bits - __float_as_uint(ROUNDER);
        // The place that `bytes_of` gives this input's weight.
        const int word = BITS == 8 ? i / 4 : i % 2, byte = BITS == 8 ? i % 4 : i / 2;
        run.high[word] |= (bits >> 8 & 0xff) << 8 * byte;
        run.low[word] |= (bits & 0xff) << 8 * byte;
      }
      // Taking ROUNDER's 128 off again makes each low byte signed.
      SE_UNROLLED(word, 2) run.low[word] ^= 0x80808080;
      total = across_group<RUNS, THREADS>(total, Sum());
      if (COUNT % THREADS != 0 && item >= COUNT) continue;
      rounded.runs[item % RUNS][item / RUNS] = run;
      // An infinite input has no integer. Its piece's scale is NaN, and so are the row's results.
      const float scale = peak == infinity() ? __uint_as_float(0x7fc00000) : peak * (1 / LARGEST);
      if (item % RUNS == 0) rounded.roundings[item / RUNS] = {scale, (float)(i32)total};
    }
    __syncthreads();
    return &rounded;
  }

  // Four of a run's weights as signed bytes. Of 4 bits, the even ones come first, and then the odd ones.
  static SE_DEVICE u32 bytes_of(const Packed<u32, WORDS>& piece, int run, int word) {
    if constexpr (BITS == 8) return piece.at[2 * run + word] ^ 0x80808080;
    else return piece.at[run] >> 4 * word & 0x0f0f0f0f;
  }

  SE_DEVICE void add_products(float (&sums)[M][HALVES][COLUMNS], const RoundedRows* rows, Index k) const {
    SE_UNROLLED(row, M) {
      const Index piece = (row * K + k) / LANES;
      i32 highs[HALVES][COLUMNS] = {}, lows[HALVES][COLUMNS] = {};
      SE_UNROLLED(i, RUNS) {
        const RoundedRun run = rows->runs[i][piece];
        SE_UNROLLED(half, HALVES) SE_UNROLLED(j, COLUMNS) SE_UNROLLED(word, 2) {
          const u32 bytes = bytes_of(words[half][j], i, word);
          highs[half][j] = add_byte_products(highs[half][j], bytes, run.high[word]);
          lows[half][j] = add_byte_products(lows[half][j], bytes, run.low[word]);
        }
      }
      const Rounding rounding = rows->roundings[piece];
      SE_UNROLLED(half, HALVES) SE_UNROLLED(j, COLUMNS) {
        const Scaling scaling = scalings[half][j];
        const float sum = (float)(256 * highs[half][j] + lows[half][j]) - (scaling.zero_point() - OFFSET) * rounding.sum;
        sums[row][half][j] += sum * rounding.scale * scaling.scale();
        compute_now(sums[row][half][j]);
      }
    }
  }
};
