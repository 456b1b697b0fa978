// In place of a PanelCopy, fills a panel from quantized weights, eight at a time. The offset of a
// Location counts weights, with K of them in each column.
template <class Panel> struct DequantizingCopy {
  static constexpr int VECTOR = 8, WORDS = VECTOR * BITS / 32;
  static constexpr unsigned PER_LINE = Panel::DEPTH / VECTOR, COUNT = Panel::LINES * PER_LINE;
  static constexpr int PER_THREAD = (COUNT + THREADS - 1) / THREADS;
  static constexpr Index IN_BYTE = 8 / BITS, ROW_BYTES = (K + IN_BYTE - 1) / IN_BYTE;

  Packed<u32, WORDS> words[PER_THREAD];
  Scaling scalings[PER_THREAD];

  template <class Locate> SE_DEVICE void start(Panel, const Arguments& arguments, Locate locate) {
    for_each_piece([&](int piece, int line, int depth) {
      // What lies outside the matrix is read from its start, and then not used.
      const Location<Index> location = locate(line, depth);
      Index column = location.is_inside ? location.offset : 0;
      const Index k = split(column, K), first_byte = k / IN_BYTE;
      scalings[piece] = Scaling::of(arguments, column, k);
      if constexpr (RIGHT_IS_PACKED) {
        words[piece] = *(const Packed<u32, WORDS>*)(arguments.right + right_of(column, first_byte));
      } else {
        words[piece] = {};
        SE_UNROLLED(i, 4 * WORDS) {
          const u32 byte = arguments.right[right_of(column, smaller(first_byte + i, ROW_BYTES - 1))];
          words[piece].at[i / 4] |= byte << (i % 4 * 8);
        }
      }
    });
  }

  template <class Locate> SE_DEVICE void finish(Panel panel, const Arguments&, Locate locate) {
    // A panel's lines are aligned to its padding.
    constexpr int RUN = Panel::ALIGNMENT / sizeof(typename Panel::Element);
    for_each_piece([&](int piece, int line, int depth) {
      SE_UNROLLED(run, VECTOR / RUN) {
        Values<float, RUN> weights;
        SE_UNROLLED(e, RUN) {
          const int i = run * RUN + e;
          const u32 number = (words[piece].at[i * BITS / 32] >> (i * BITS % 32)) & ((1 << BITS) - 1);
          const float weight = (as_float(number) - scalings[piece].zero_point()) * scalings[piece].scale();
          weights.at[e] = locate(line, K % VECTOR == 0 ? depth : depth + i).is_inside ? weight : 0;
        }
        Run<RUN, 1, true>::write(panel.at(line, depth + run * RUN), weights);
      }
    });
  }

 private:
  // Calls visit(piece, line, depth) for each of this thread's pieces.
  template <class Visit> static SE_DEVICE void for_each_piece(Visit visit) {
    SE_UNROLLED(piece, PER_THREAD) {
      const unsigned number = piece * THREADS + threadIdx.x;
      if (COUNT % THREADS == 0 || number < COUNT) visit(piece, number / PER_LINE, number % PER_LINE * VECTOR);
    }
  }
};

static SE_DEVICE Location<Index> right_location(Index, Index k, Index column) { return {column * K + k, true}; }

