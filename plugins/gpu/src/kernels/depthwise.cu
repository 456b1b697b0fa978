// A convolution in which each channel has one filter of its own, with its epilogue. Each thread sums
// LANES channels of TILE_ROWS by TILE_COLUMNS output pixels. `taps` has the filters with their
// channels last.
typedef Values<Real, LANES> Piece;
constexpr i64 SPAN_ROWS = (TILE_ROWS - 1) * H::STRIDE + (H::SIZE - 1) * H::DILATION + 1;
constexpr i64 SPAN_COLUMNS = (TILE_COLUMNS - 1) * W::STRIDE + (W::SIZE - 1) * W::DILATION + 1;
constexpr Index ROW_TILES = (H::OUTPUT + TILE_ROWS - 1) / TILE_ROWS;
constexpr Index COLUMN_TILES = (W::OUTPUT + TILE_COLUMNS - 1) / TILE_COLUMNS;

static SE_DEVICE void add_product(Piece& sums, const Piece& pixel, const Piece& weights) {
  SE_UNROLLED(lane, LANES) sums.at[lane] += pixel.at[lane] * weights.at[lane];
}

KERNEL {
  SE_EACH_THREAD(item, TILES) {
    Index image = item;
    const Index channel = split(image, CHANNELS / LANES) * LANES;
    const Index first_column = split(image, COLUMN_TILES) * TILE_COLUMNS;
    const Index first_row = split(image, ROW_TILES) * TILE_ROWS;
    const Index out_layer = split(image, D::OUTPUT);
    const auto weights_at = [&](Index i, Index j, Index k) {
      return taps_run::read<Real>(taps + channel + ((i * (Index)H::SIZE + j) * (Index)W::SIZE + k) * CHANNELS);
    };

    Piece sums[TILE_ROWS][TILE_COLUMNS] = {};
#if !IS_UNROLLED
    Accumulator<Real, (D::SIZE * 1.0 * H::SIZE * W::SIZE > 2 * MAX_PRODUCT_TERMS)> totals[LANES];
#endif
    for (Index i = 0; i < D::SIZE; ++i) {
      const i64 layer = D::source(out_layer, i);
      if (layer < 0) continue;
#if IS_UNROLLED
      // Each pixel under the tile's windows is read once, and the compiler drops those that no tap
      // meets. A position in the padding before the image wraps around, and so lies past its end.
      const Index top = first_row * (Index)H::STRIDE - (Index)H::BEFORE;
      const Index left = first_column * (Index)W::STRIDE - (Index)W::BEFORE;
      const x_t* corner = x + (i64)x_of(image, layer, 0, 0, channel);
      corner += ((i64)first_row * H::STRIDE - H::BEFORE) * ROW_STEP + ((i64)first_column * W::STRIDE - W::BEFORE) * COLUMN_STEP;
      SE_UNROLLED(row, SPAN_ROWS) {
        Piece pixels[SPAN_COLUMNS];
        SE_UNROLLED(column, SPAN_COLUMNS) {
          const bool is_inside = top + row < (Index)H::INPUT && left + column < (Index)W::INPUT;
          pixels[column] = x_run::read_if<Real>(is_inside, corner + row * ROW_STEP + column * COLUMN_STEP);
        }
        SE_UNROLLED(m, TILE_ROWS) SE_UNROLLED(j, H::SIZE) {
          if (m * H::STRIDE + j * H::DILATION != row) continue;
          SE_UNROLLED(k, W::SIZE) {
            const Piece weights = weights_at(i, j, k);
            SE_UNROLLED(n, TILE_COLUMNS) add_product(sums[m][n], pixels[n * W::STRIDE + k * W::DILATION], weights);
          }
          SE_UNROLLED(n, TILE_COLUMNS) SE_UNROLLED(lane, LANES) compute_now(sums[m][n].at[lane]);
        }
      }
#else
      for (Index j = 0; j < H::SIZE; ++j) {
        for (Index k = 0; k < W::SIZE; ++k) {
          const i64 row = H::source(first_row, j), column = W::source(first_column, k);
          const x_t* pixel = x + x_of(image, layer, row, column, channel);
          const Piece inputs = x_run::read_if<Real>(row >= 0 && column >= 0, pixel), weights = weights_at(i, j, k);
          SE_UNROLLED(lane, LANES) totals[lane].add(inputs.at[lane] * weights.at[lane]);
        }
      }
      SE_UNROLLED(lane, LANES) sums[0][0].at[lane] = totals[lane].sum;
#endif
    }

#if HAS_bias
    const Piece biases = bias_run::read<Real>(bias + bias_at(channel));
#endif
    SE_UNROLLED(m, TILE_ROWS) SE_UNROLLED(n, TILE_COLUMNS) {
      if (H::OUTPUT % TILE_ROWS != 0 && first_row + m >= H::OUTPUT) continue;
      if (W::OUTPUT % TILE_COLUMNS != 0 && first_column + n >= W::OUTPUT) continue;
      const Index row = (image * (Index)D::OUTPUT + out_layer) * (Index)H::OUTPUT + first_row + m;
      const Index first = (row * (Index)W::OUTPUT + first_column + n) * CHANNELS + channel;
      Piece results = sums[m][n];
#if HAS_residual
      const Piece added = residual_run::read<Real>(residual + residual_at(first));
      SE_UNROLLED(lane, LANES) results.at[lane] += added.at[lane];
#endif
#if HAS_bias
      SE_UNROLLED(lane, LANES) results.at[lane] += biases.at[lane];
#endif
      SE_UNROLLED(lane, LANES) results.at[lane] = ACTIVATE(results.at[lane]);
#if HAS_epilogue
      out_run::write(out + out_at(first), epilogue.evaluate(first, &results));
#else
      out_run::write(out + out_at(first), results);
#endif
    }
  }
}
