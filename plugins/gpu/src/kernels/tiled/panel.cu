// Panels: the pieces of a matrix that a block keeps in shared memory, and how they get there.
//
// A panel has lines, which are the rows of a left factor or the columns of a right one, and a depth,
// which the product sums over. It lies "along" if neighbours in memory are neighbours in depth, and
// "across" if they are neighbouring lines.

// A kernel can declare only 48 KiB on NVIDIA's GPUs, so there the launch asks for the memory. It is
// aligned for the panels of `warpgroup.cu`.
#if defined(__HIP__) || defined(__HIPCC_RTC__)
#define SE_SHARED_MEMORY(name, bytes) __shared__ __attribute__((aligned(16))) unsigned char name[bytes]
#else
#define SE_SHARED_MEMORY(name, bytes) extern __shared__ __align__(1024) unsigned char name[]
#endif

// As SE_EACH_BLOCK, for a constant count. Where the grid covers it, the compiler sees no loop, and so
// spends no registers on hoisting values out of one.
#define SE_EACH_TILE(i, count) \
  for (Index i = blockIdx.x; i < (count); i = (count) <= SE_MAX_BLOCKS ? (count) : i + SE_MAX_BLOCKS)

namespace se {

// Bytes that are moved as one, without being looked at.
template <int BYTES, int ALIGNMENT = BYTES>
struct alignas(ALIGNMENT < BYTES ? ALIGNMENT : BYTES) Bytes {
  unsigned words[BYTES / 4];

  SE_DEVICE unsigned half_word(int i) const { return words[i / 2] >> i % 2 * 16 & 0xffff; }
};
template <int ALIGNMENT> struct Bytes<2, ALIGNMENT> {
  unsigned short bits;

  SE_DEVICE unsigned half_word(int) const { return bits; }
};

// PADDING bytes follow each row in memory, so that the rows start in different banks.
template <class T, int LINES_, int DEPTH_, bool IS_ACROSS_, int PADDING> struct Panel {
  typedef T Element;
  static constexpr int LINES = LINES_, DEPTH = DEPTH_, ALIGNMENT = PADDING;
  static constexpr bool IS_ACROSS = IS_ACROSS_;
  static constexpr int PITCH = (IS_ACROSS ? LINES : DEPTH) + PADDING / sizeof(T);
  static constexpr int BYTES = (IS_ACROSS ? DEPTH : LINES) * PITCH * sizeof(T);

  unsigned char* memory;

  SE_DEVICE T* at(int line, int k) const {
    return (T*)memory + (IS_ACROSS ? k * PITCH + line : line * PITCH + k);
  }
};

#if __CUDA_ARCH__ >= 800
constexpr bool HAS_ASYNC_COPIES = true;

SE_DEVICE unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// Copies global memory to shared memory, or zeros if `is_read` is false, without waiting.
template <int BYTES> SE_DEVICE void copy_async(void* to, const void* from, bool is_read) {
  const int read = is_read ? BYTES : 0;
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(read));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from), "n"(BYTES),
                 "r"(read));
  }
}

// Makes one group of this thread's copies since the last call.
SE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Waits for all of this thread's groups of copies but the last PENDING.
template <int PENDING> SE_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#else
constexpr bool HAS_ASYNC_COPIES = false;
template <int BYTES> SE_DEVICE void copy_async(void*, const void*, bool);
SE_DEVICE void commit_copies() {}
template <int PENDING> SE_DEVICE void wait_for_copies() {}
#endif

// Fills a panel from a tensor in global memory, VECTOR neighbouring elements at a time, with a block's
// THREADS. A tensor of 16-bit elements that lies across can fill a panel that lies along.
//
// A copy has a `start` and a `finish`, so that its reads overlap the work between the two. Both take
// `locate(line, k)`, which gives an element's Location. The panel may be written from the start on if
// IS_FREE_AT_START, and otherwise only at the finish. It is whole after `wait_for_copies` and a barrier.
template <class Panel, bool TENSOR_IS_ACROSS, int VECTOR, int THREADS, bool IS_FREE_AT_START> struct PanelCopy {
  typedef typename Panel::Element T;
  static constexpr int BYTES = VECTOR * sizeof(T);
  static constexpr bool TRANSPOSES = TENSOR_IS_ACROSS && !Panel::IS_ACROSS;
  // A thread copies pieces. To transpose, it takes the vectors of two values of k, and writes whole words.
  static constexpr int VECTORS = TRANSPOSES ? 2 : 1;
  struct Piece { Bytes<BYTES> vectors[VECTORS]; };
  static constexpr unsigned COUNT = Panel::LINES * Panel::DEPTH / (VECTOR * VECTORS);
  static constexpr int PER_THREAD = (COUNT + THREADS - 1) / THREADS;
  // Unrolling more vectors than this would take too many registers for their addresses.
  static constexpr bool IS_UNROLLED = PER_THREAD * VECTORS <= (HAS_ASYNC_COPIES ? 16 : 8);
  static constexpr bool IS_ASYNC = HAS_ASYNC_COPIES && IS_FREE_AT_START && BYTES >= 4 && !TRANSPOSES;
  static constexpr bool IS_HELD = !IS_ASYNC && IS_UNROLLED;

  // What the start has read, for the finish to write.
  Piece held[IS_HELD ? PER_THREAD : 1];

  template <class Locate> SE_DEVICE void start(Panel panel, const T* tensor, Locate locate) {
    if constexpr (IS_ASYNC) {
      for_each_piece([&](int, int line, int k) {
        const auto from = locate(line, k);
        copy_async<BYTES>(panel.at(line, k), tensor + (from.is_inside ? from.offset : 0), from.is_inside);
      });
    } else if constexpr (IS_HELD) {
      for_each_piece([&](int piece, int line, int k) { held[piece] = read(tensor, locate, line, k); });
    }
  }

  template <class Locate> SE_DEVICE void finish(Panel panel, const T* tensor, Locate locate) {
    if constexpr (IS_HELD) {
      for_each_piece([&](int piece, int line, int k) { write(panel, held[piece], line, k); });
    } else if constexpr (!IS_ASYNC) {
      for_each_piece([&](int, int line, int k) { write(panel, read(tensor, locate, line, k), line, k); });
    }
  }

 private:
  template <class Locate> static SE_DEVICE Piece read(const T* tensor, Locate locate, int line, int k) {
    Piece piece = {};
    SE_UNROLLED(v, VECTORS) {
      const auto from = locate(line, k + v);
      if (from.is_inside) piece.vectors[v] = *(const Bytes<BYTES>*)(tensor + from.offset);
    }
    return piece;
  }

  static SE_DEVICE void write(Panel panel, const Piece& piece, int line, int k) {
    if constexpr (TRANSPOSES) {
      static_assert(sizeof(T) == 2);
      SE_UNROLLED(i, VECTOR) {
        *(unsigned*)panel.at(line + i, k) = piece.vectors[0].half_word(i) | piece.vectors[1].half_word(i) << 16;
      }
    } else {
      typedef Bytes<BYTES, Panel::ALIGNMENT> InPanel;
      *(InPanel*)panel.at(line, k) = reinterpret<InPanel>(piece.vectors[0]);
    }
  }

  // Neighbouring threads write neighbouring places in one row of the panel.
  template <class Visit> static SE_DEVICE void visit_piece(int piece, Visit visit) {
    constexpr int LENGTH = TRANSPOSES ? VECTORS : VECTOR, HEIGHT = TRANSPOSES ? VECTOR : 1;
    constexpr unsigned PER_ROW = (Panel::IS_ACROSS ? Panel::LINES : Panel::DEPTH) / LENGTH;
    const unsigned number = piece * THREADS + threadIdx.x;
    unsigned piece_row = number / PER_ROW, piece_column = number % PER_ROW;
    if constexpr (THREADS % PER_ROW == 0) {
      // The same, in a form that shows the compiler that all of a thread's pieces are in one column.
      piece_row = piece * (THREADS / PER_ROW) + threadIdx.x / PER_ROW;
      piece_column = threadIdx.x % PER_ROW;
    }
    const int row = piece_row * HEIGHT, place = piece_column * LENGTH;
    if (COUNT % THREADS == 0 || number < COUNT) {
      visit(piece, Panel::IS_ACROSS ? place : row, Panel::IS_ACROSS ? row : place);
    }
  }

  // Calls visit(piece, line, k) for each of this thread's pieces.
  template <class Visit> static SE_DEVICE void for_each_piece(Visit visit) {
    if constexpr (IS_UNROLLED) {
      SE_UNROLLED(piece, PER_THREAD) visit_piece(piece, visit);
    } else {
#pragma unroll 4
      for (int piece = 0; piece < PER_THREAD; ++piece) visit_piece(piece, visit);
    }
  }
};

}  // namespace se
