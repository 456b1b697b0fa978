// Hopper's wgmma. A warpgroup of four waves multiplies a fragment from each with 64 lines of a right
// factor, which the instruction reads from shared memory itself. Tiles and left fragments are as for Mma.

namespace se {

// A panel as the instruction reads it: in slabs whose rows are 128 bytes. Within a row, the pieces of 16
// bytes are permuted by the row's number, so that eight rows lie in different banks. The permutation
// follows the address, so a panel has to start at a multiple of 1024 bytes.
template <class T, int LINES_, int DEPTH_, bool IS_ACROSS_> struct SwizzledPanel {
  typedef T Element;
  static constexpr int LINES = LINES_, DEPTH = DEPTH_, ALIGNMENT = 16, BYTES = LINES * DEPTH * sizeof(T);
  static constexpr bool IS_ACROSS = IS_ACROSS_;
  static constexpr int SLAB_ROWS = IS_ACROSS ? DEPTH : LINES;

  unsigned char* memory;

  SE_DEVICE T* at(unsigned line, unsigned k) const {
    const unsigned row = IS_ACROSS ? k : line, place = IS_ACROSS ? line : k;
    return (T*)memory + (place / 64 * SLAB_ROWS + row) * 64 + (place % 64 ^ row % 8 * 8);
  }

  // Names 64 lines and 16 values of k, by their first. The fields are the address and the distance between
  // groups of eight rows, both in units of 16 bytes, and the kind of permutation.
  SE_DEVICE u64 descriptor(int line, int k) const {
    return shared_address(at(line, k)) / 16 | 1ull << 16 | (1024ull / 16) << 32 | 1ull << 62;
  }
};

template <class T> struct Wgmma : Mma<T> {
  typedef typename Mma<T>::Tile Tile;
  typedef typename Mma<T>::Left Left;

  // Makes this thread's writes to shared memory visible to the instruction, ahead of a barrier.
  static SE_DEVICE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  // Multiplies the rows with the whole panel, and adds that to the tiles or replaces them with it.
  template <bool ADDS, int DOWN, int ACROSS, int STEPS, class Panel>
  static SE_DEVICE void multiply_panel(Tile (&tiles)[DOWN][ACROSS], Left (&rows)[DOWN][STEPS], Panel right) {
    // The instructions run behind the compiler's back. These keep it from touching their registers meanwhile.
    const auto hold_registers = [&] {
      SE_UNROLLED(m, DOWN) SE_UNROLLED(n, ACROSS) SE_UNROLLED(e, 8) asm volatile("" : "+f"(tiles[m][n].at[e])::"memory");
      SE_UNROLLED(m, DOWN) SE_UNROLLED(k, STEPS) SE_UNROLLED(e, 4) asm volatile("" : "+r"(rows[m][k].at[e])::"memory");
    };
    hold_registers();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    SE_UNROLLED(k, STEPS) SE_UNROLLED(m, DOWN) SE_UNROLLED(group, ACROSS / 4) {
      start<Panel::IS_ACROSS>(&tiles[m][4 * group], rows[m][k], right.descriptor(64 * group, SIDE * k), ADDS || k > 0);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    hold_registers();
  }

 private:
  template <int IS_ACROSS> static SE_DEVICE void start(Tile* tiles, const Left& left, u64 right, bool adds) {
#define SE_SUMS(n)                                                                                \
  "+f"(tiles[n].at[0]), "+f"(tiles[n].at[1]), "+f"(tiles[n].at[4]), "+f"(tiles[n].at[5]),         \
      "+f"(tiles[n].at[2]), "+f"(tiles[n].at[3]), "+f"(tiles[n].at[6]), "+f"(tiles[n].at[7])
#define SE_WGMMA(type)                                                                            \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %37, 0; "                                    \
               "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " "                    \
               "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "          \
               "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " \
               "{%32, %33, %34, %35}, %36, adds, 1, 1, %38; }"                                    \
               : SE_SUMS(0), SE_SUMS(1), SE_SUMS(2), SE_SUMS(3)                                   \
               : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "l"(right),  \
                 "r"((int)adds), "n"(IS_ACROSS))
    if constexpr (is_same<T, f16>) {
      SE_WGMMA("f16");
    } else {
      SE_WGMMA("bf16");
    }
  }
};

}  // namespace se
