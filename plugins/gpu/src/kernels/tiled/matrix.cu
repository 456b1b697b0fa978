// The matrix units. Each lets a wave add the product of two fragments to a tile of 16 by 16 sums:
//
//   tile[row][column] += sum over k < DEPTH of left[row][k] * right[column][k]
//
// Every lane of the wave makes each call. A unit has:
//
//   Sum, Tile             The type of a sum, and a lane's share of a tile, with its sums in `at`.
//   ROWS, COLUMNS         The shape of that share, which is row-major.
//   row(i), column(j)     Where in the tile the lane's rows and columns are.
//   RUN                   How many of the lane's columns at a time are neighbours.
//   ROW_LANES, ROW_STEP   How many lanes share a row, and how far apart they are.
//   left, right           Load a fragment from a panel, given its first line and its first k.
//   READS_ACROSS          Whether that panel may lie across. If not, it is transposed as it is filled.
//   left_of(tile, step)   DEPTH of a tile's columns as a left fragment, for a product of a product.
//   multiply              The product.
//   UNROLL                How many steps of DEPTH are worth unrolling.
//
// The host defines SE_MMA, SE_MFMA, SE_WMMA_GFX11 or SE_WMMA_GFX12 from the GPU's target. Only that
// family's builtins may be used: the compiler aborts the process on another's.

namespace se {

// The rows, and the columns, of a tile.
constexpr int SIDE = 16;

SE_DEVICE int lane() { return threadIdx.x % SE_WAVE; }

// Keeps AMD's compiler from moving instructions past this point. In a long unrolled product it would
// start so many loads early that it runs out of registers.
SE_DEVICE void keep_order() {
#ifdef __AMDGCN__
  __builtin_amdgcn_sched_barrier(0);
#endif
}

// Two sums, rounded to a 16-bit type, with the first in the low half.
template <class T> SE_DEVICE unsigned pack(float first, float second) {
  unsigned word;
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  }
#else
  T low, high;
  store(low, first);
  store(high, second);
  word = low.bits | (unsigned)high.bits << 16;
#endif
  return word;
}

// Four neighbouring lanes share a row, and each has two pairs of its columns.
struct QuadLayout {
  static constexpr int ROWS = 64 / SE_WAVE, COLUMNS = 4, RUN = 2, ROW_LANES = 4, ROW_STEP = 1;
  static constexpr bool READS_ACROSS = true;

  static SE_DEVICE int row(int i) { return lane() / 4 + 8 * i; }
  static SE_DEVICE int column(int j) { return lane() % 4 * 2 + j % 2 + j / 2 * 8; }
};

// Ordinary multiply-adds, for any type and any GPU. A lane loads all that its own sums need.
template <class T> struct Fma : QuadLayout {
  typedef decltype(load(T())) Sum;
  typedef Values<Sum, ROWS * COLUMNS> Tile;
  static constexpr int DEPTH = 16 / sizeof(Sum), UNROLL = 2;
  struct Left { Values<Sum, DEPTH> of_row[ROWS]; };
  struct Right { Values<Sum, DEPTH> of_column[COLUMNS]; };

  template <class Panel> static SE_DEVICE Left left(Panel panel, int line, int k) {
    Left left;
    typedef Run<DEPTH, Panel::IS_ACROSS ? Panel::PITCH : 1, !Panel::IS_ACROSS> Line;
    SE_UNROLLED(i, ROWS) left.of_row[i] = Line::template read<Sum>(panel.at(line + row(i), k));
    return left;
  }

  template <class Panel> static SE_DEVICE Right right(Panel panel, int line, int k) {
    Right right;
    if constexpr (Panel::IS_ACROSS) {
      SE_UNROLLED(d, DEPTH) SE_UNROLLED(pair, COLUMNS / RUN) {
        const auto values = Run<RUN, 1, true>::template read<Sum>(panel.at(line + column(pair * RUN), k + d));
        SE_UNROLLED(j, RUN) right.of_column[pair * RUN + j].at[d] = values.at[j];
      }
    } else {
      SE_UNROLLED(j, COLUMNS) {
        right.of_column[j] = Run<DEPTH, 1, true>::template read<Sum>(panel.at(line + column(j), k));
      }
    }
    return right;
  }

  static SE_DEVICE Left left_of(const Tile& tile, int step) {
    Left left;
    SE_UNROLLED(i, ROWS) SE_UNROLLED(d, DEPTH) {
      const int wanted = step * DEPTH + d;
      const int owner = wanted % 8 / 2, j = wanted / 8 * 2 + wanted % 2;
      left.of_row[i].at[d] = exchange(tile.at[i * COLUMNS + j], lane() % 4 ^ owner);
    }
    return left;
  }

  static SE_DEVICE void multiply(Tile& tile, const Left& left, const Right& right) {
    SE_UNROLLED(d, DEPTH) SE_UNROLLED(i, ROWS) SE_UNROLLED(j, COLUMNS) {
      tile.at[i * COLUMNS + j] += left.of_row[i].at[d] * right.of_column[j].at[d];
    }
  }
};

#ifdef SE_MMA
// NVIDIA's mma.sync, for f16 and bf16. A fragment is four blocks of 8 by 8, with a word of each in a lane.
template <class T> struct Mma : QuadLayout {
  typedef float Sum;
  typedef Values<float, 8> Tile;
  typedef Values<unsigned, 4> Left, Right;
  static constexpr int DEPTH = 16, UNROLL = 16;

  // Each group of eight lanes names one block, by its first line and its first k.
  template <class Panel> static SE_DEVICE Left load_blocks(Panel panel, int line, int k) {
    Left blocks;
    if constexpr (Panel::IS_ACROSS) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(blocks.at[0]), "=r"(blocks.at[1]), "=r"(blocks.at[2]), "=r"(blocks.at[3])
                   : "r"(shared_address(panel.at(line, k + lane() % 8))));
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(blocks.at[0]), "=r"(blocks.at[1]), "=r"(blocks.at[2]), "=r"(blocks.at[3])
                   : "r"(shared_address(panel.at(line + lane() % 8, k))));
    }
    return blocks;
  }

  template <class Panel> static SE_DEVICE Left left(Panel panel, int line, int k) {
    return load_blocks(panel, line + lane() / 8 % 2 * 8, k + lane() / 16 * 8);
  }

  template <class Panel> static SE_DEVICE Right right(Panel panel, int line, int k) {
    return load_blocks(panel, line + lane() / 16 * 8, k + lane() / 8 % 2 * 8);
  }

  static SE_DEVICE Left left_of(const Tile& tile, int) {
    return {pack<T>(tile.at[0], tile.at[1]), pack<T>(tile.at[4], tile.at[5]),
            pack<T>(tile.at[2], tile.at[3]), pack<T>(tile.at[6], tile.at[7])};
  }

  // One instruction covers eight columns.
  static SE_DEVICE void multiply(Tile& tile, const Left& left, const Right& right) {
#define SE_MMA_SYNC(type)                                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                             \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
      : "+f"(tile.at[j]), "+f"(tile.at[j + 1]), "+f"(tile.at[j + 4]), "+f"(tile.at[j + 5])       \
      : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "r"(right.at[j]),    \
        "r"(right.at[j + 1]))
    SE_UNROLLED(half, 2) {
      const int j = 2 * half;
      if constexpr (is_same<T, f16>) {
        SE_MMA_SYNC("f16");
      } else {
        SE_MMA_SYNC("bf16");
      }
    }
  }
};
#endif

#if defined(SE_MFMA) || defined(SE_WMMA_GFX11) || defined(SE_WMMA_GFX12)
template <class T, int N> struct VectorOf { typedef T Type __attribute__((vector_size(N * sizeof(T)))); };
template <class T, int N> using Vector = typename VectorOf<T, N>::Type;

// What AMD's units share. Their instructions give a lane one column of the result, so `multiply`
// passes the right factor first, and the lane gets one row.
//
// A lane has HELD neighbouring values of k, of the line that has its place among 16 lanes. The
// instructions ask only that both factors have k in the same order.
template <class T, int HELD> struct AmdUnit {
  typedef float Sum;
  // Unrolling lets the compiler load fragments early, which only small ones leave it the registers for.
  static constexpr int DEPTH = 16, UNROLL = HELD < DEPTH ? 4 : 1;
  // Across a panel, a lane would have to load its 16-bit elements one by one.
  static constexpr bool READS_ACROSS = sizeof(T) == 4;
  static constexpr int ROWS = 1, COLUMNS = SIDE * SIDE / SE_WAVE, ROW_LANES = SE_WAVE / SIDE, ROW_STEP = SIDE;
  struct Tile { Vector<float, COLUMNS> at; };
  typedef Vector<unsigned, HELD * sizeof(T) / 4> Left;
  typedef Left Right;

  static SE_DEVICE int row(int) { return lane() % SIDE; }
  // Which of the lanes that share a row this one is.
  static SE_DEVICE int part() { return lane() / SIDE; }

  template <class Panel> static SE_DEVICE Left left(Panel panel, int line, int k) {
    const T* first = panel.at(line + row(0), k + part() * HELD % DEPTH);
    if constexpr (Panel::IS_ACROSS) {
      Values<T, HELD> values;
      SE_UNROLLED(d, HELD) values.at[d] = first[d * Panel::PITCH];
      return reinterpret<Left>(values);
    } else {
      return reinterpret<Left>(*(const Bytes<sizeof(Left), Panel::ALIGNMENT>*)first);
    }
  }

  template <class Panel> static SE_DEVICE Right right(Panel panel, int line, int k) { return left(panel, line, k); }
};

// The units in which a lane's columns are the values of k that it holds.
template <class T> struct AmdRunUnit : AmdUnit<T, SIDE * SIDE / SE_WAVE> {
  static constexpr int RUN = SIDE * SIDE / SE_WAVE;
  typedef AmdUnit<T, RUN> Base;

  static SE_DEVICE int column(int j) { return Base::part() * RUN + j; }

  static SE_DEVICE typename Base::Left left_of(const typename Base::Tile& tile, int) {
    typename Base::Left left;
    if constexpr (is_same<T, f32>) {
      left = reinterpret<typename Base::Left>(tile.at);
    } else {
      SE_UNROLLED(word, RUN / 2) left[word] = pack<T>(tile.at[2 * word], tile.at[2 * word + 1]);
    }
    return left;
  }
};
#endif

#ifdef SE_MFMA
// The MFMA of gfx908 to gfx950, for f16, bf16 and f32. SE_MFMA is 1 on gfx908, and 2 after it.
template <class T> struct Mfma : AmdRunUnit<T> {
  template <class Tile, class Fragment> static SE_DEVICE void multiply(Tile& tile, Fragment left, Fragment right) {
    if constexpr (is_same<T, f32>) {
      const auto a = reinterpret<Vector<float, 4>>(right), b = reinterpret<Vector<float, 4>>(left);
      SE_UNROLLED(d, 4) tile.at = __builtin_amdgcn_mfma_f32_16x16x4f32(a[d], b[d], tile.at, 0, 0, 0);
    } else if constexpr (is_same<T, f16>) {
      const auto a = reinterpret<Vector<_Float16, 4>>(right), b = reinterpret<Vector<_Float16, 4>>(left);
      tile.at = __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, tile.at, 0, 0, 0);
    } else {
#if SE_MFMA == 1
      SE_UNROLLED(word, 2) {
        const auto a = reinterpret<Vector<short, 2>>((unsigned)right[word]);
        const auto b = reinterpret<Vector<short, 2>>((unsigned)left[word]);
        tile.at = __builtin_amdgcn_mfma_f32_16x16x8bf16(a, b, tile.at, 0, 0, 0);
      }
#else
      const auto a = reinterpret<Vector<short, 4>>(right), b = reinterpret<Vector<short, 4>>(left);
      tile.at = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, tile.at, 0, 0, 0);
#endif
    }
  }
};
#endif

#ifdef SE_WMMA_GFX11
// The WMMA of gfx11, for f16 and bf16. Both halves of a wave hold whole lines of each factor. One half
// gets the even columns of the result, and the other the odd ones.
template <class T> struct Wmma : AmdUnit<T, 16> {
  typedef AmdUnit<T, 16> Base;
  static constexpr int RUN = 1;

  static SE_DEVICE int column(int j) { return 2 * j + Base::part(); }

  static SE_DEVICE typename Base::Left left_of(const typename Base::Tile& tile, int) {
    typename Base::Left left;
    SE_UNROLLED(pair, 4) {
      const unsigned own = pack<T>(tile.at[2 * pair], tile.at[2 * pair + 1]);
      const unsigned other = exchange(own, SIDE);
      const unsigned even = Base::part() == 0 ? own : other;
      const unsigned odd = Base::part() == 0 ? other : own;
      left[2 * pair] = (even & 0xffff) | odd << 16;
      left[2 * pair + 1] = even >> 16 | (odd & 0xffff0000);
    }
    return left;
  }

  template <class Tile, class Fragment> static SE_DEVICE void multiply(Tile& tile, Fragment left, Fragment right) {
    if constexpr (is_same<T, f16>) {
      const auto a = reinterpret<Vector<_Float16, 16>>(right), b = reinterpret<Vector<_Float16, 16>>(left);
      tile.at = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, tile.at);
    } else {
      const auto a = reinterpret<Vector<short, 16>>(right), b = reinterpret<Vector<short, 16>>(left);
      tile.at = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, tile.at);
    }
  }
};
#endif

#ifdef SE_WMMA_GFX12
// The WMMA of gfx12, for f16 and bf16.
template <class T> struct Wmma : AmdRunUnit<T> {
  template <class Tile, class Fragment> static SE_DEVICE void multiply(Tile& tile, Fragment left, Fragment right) {
    if constexpr (is_same<T, f16>) {
      const auto a = reinterpret<Vector<_Float16, 8>>(right), b = reinterpret<Vector<_Float16, 8>>(left);
      tile.at = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, tile.at);
    } else {
      const auto a = reinterpret<Vector<short, 8>>(right), b = reinterpret<Vector<short, 8>>(left);
      tile.at = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, tile.at);
    }
  }
};
#endif

// The panel from which a unit reads a factor, given how the factor's tensor lies.
template <class Unit, class T, int LINES, int DEPTH, bool TENSOR_IS_ACROSS, int PADDING>
using FactorPanel = Panel<T, LINES, DEPTH, TENSOR_IS_ACROSS && Unit::READS_ACROSS, PADDING>;

// Adds to a wave's tiles the product of two panels' lines, from `first_row` and `first_column` on.
template <class Unit, int DOWN, int ACROSS, class LeftPanel, class RightPanel>
SE_DEVICE void multiply_panels(typename Unit::Tile (&tiles)[DOWN][ACROSS], LeftPanel left, int first_row,
                               RightPanel right, int first_column) {
  constexpr int UNROLL = Unit::UNROLL;
#pragma unroll UNROLL
  for (int k = 0; k < LeftPanel::DEPTH; k += Unit::DEPTH) {
    typename Unit::Left rows[DOWN];
    SE_UNROLLED(m, DOWN) rows[m] = Unit::left(left, first_row + m * SIDE, k);
    SE_UNROLLED(n, ACROSS) {
      const typename Unit::Right columns = Unit::right(right, first_column + n * SIDE, k);
      SE_UNROLLED(m, DOWN) Unit::multiply(tiles[m][n], rows[m], columns);
    }
  }
}

// Combines a value over the lanes that share a row of a tile, and gives the result to them all.
template <class Unit, class T, class Combine> SE_DEVICE T across_row(T value, Combine combine) {
#pragma unroll
  for (int lanes = 1; lanes < Unit::ROW_LANES; lanes *= 2) {
    value = combine(value, exchange(value, lanes * Unit::ROW_STEP));
  }
  return value;
}

// A lane's sums of one row of a tile, from its column `j` on. COUNT is at most the unit's RUN.
template <class Unit, int COUNT>
SE_DEVICE Values<typename Unit::Sum, COUNT> run_of(const typename Unit::Tile& tile, int i, int j) {
  Values<typename Unit::Sum, COUNT> run;
  SE_UNROLLED(e, COUNT) run.at[e] = tile.at[i * Unit::COLUMNS + j + e];
  return run;
}

}  // namespace se
