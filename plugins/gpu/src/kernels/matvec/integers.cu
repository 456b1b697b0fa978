// The weights of `product.cu`, quantized, for a product that may round its inputs. The inputs of each piece
// become 16-bit integers. A GPU multiplies four pairs of bytes at once, so each is split into two bytes.

// The sum of `sum` and the products of the four signed bytes of `a` with those of `b`.
static SE_DEVICE i32 add_byte_products(i32 sum, u32 a, u32 b) {
#if __CUDA_ARCH__ >= 610
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
#else
  SE_UNROLLED(i, 4) sum += (i8)(a >> 8 * i) * (i8)(b >> 8 * i);
#endif
  return sum;
}

constexpr int OCTETS = LANES / 8;

// Eight inputs, each 256 times its high byte plus its low one. They are in the order of `Weights::bytes_of`.
struct alignas(16) Octet { u32 high[2], low[2]; };

// What the integers of a piece stand for: the value of 1, and their sum.
struct alignas(8) Rounding { float unit, total; };

struct RoundedRows {
  // Neighbouring threads have neighbouring pieces, so this order avoids bank conflicts.
  Octet octets[OCTETS][M * K / LANES];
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
      peak = across_group<OCTETS, THREADS>(peak, Largest());
      const float factor = LARGEST / peak;

      Octet octet = {};
      u32 total = 0;
      SE_UNROLLED(i, 8) {
        const u32 bits = __float_as_uint(fmaf(inputs.at[i], factor, ROUNDER));
        total += bits - __float_as_uint(ROUNDER);
        const int word = BITS == 8 ? i / 4 : i % 2, byte = BITS == 8 ? i % 4 : i / 2;
        octet.high[word] |= (bits >> 8 & 0xff) << 8 * byte;
        octet.low[word] |= (bits & 0xff) << 8 * byte;
      }
      SE_UNROLLED(word, 2) octet.low[word] ^= 0x80808080;
      total = across_group<OCTETS, THREADS>(total, Sum());
      if (COUNT % THREADS != 0 && item >= COUNT) continue;
      rounded.octets[item % OCTETS][item / OCTETS] = octet;
      if (item % OCTETS == 0) rounded.roundings[item / OCTETS] = {peak * (1 / LARGEST), (float)(i32)total};
    }
    __syncthreads();
    return &rounded;
  }

  // Four of an octet's weights as signed bytes. Of 4 bits, the even ones come first, and then the odd ones.
  static SE_DEVICE u32 bytes_of(const Packed<u32, WORDS>& piece, int octet, int word) {
    if constexpr (BITS == 8) return piece.at[2 * octet + word] ^ 0x80808080;
    else return piece.at[octet] >> 4 * word & 0x0f0f0f0f;
  }

  SE_DEVICE void add_products(float (&sums)[M][HALVES][COLUMNS], const RoundedRows* rows, Index k) const {
    SE_UNROLLED(row, M) {
      const Index piece = (row * K + k) / LANES;
      i32 highs[HALVES][COLUMNS] = {}, lows[HALVES][COLUMNS] = {};
      SE_UNROLLED(i, OCTETS) {
        const Octet octet = rows->octets[i][piece];
        SE_UNROLLED(half, HALVES) SE_UNROLLED(j, COLUMNS) SE_UNROLLED(word, 2) {
          const u32 bytes = bytes_of(words[half][j], i, word);
          highs[half][j] = add_byte_products(highs[half][j], bytes, octet.high[word]);
          lows[half][j] = add_byte_products(lows[half][j], bytes, octet.low[word]);
        }
      }
      const Rounding rounding = rows->roundings[piece];
      SE_UNROLLED(half, HALVES) SE_UNROLLED(j, COLUMNS) {
        const Scaling scaling = scalings[half][j];
        const float sum = (float)(256 * highs[half][j] + lows[half][j]) - (scaling.zero_point() - OFFSET) * rounding.total;
        sums[row][half][j] += sum * rounding.unit * scaling.scale();
      }
    }
  }
};
