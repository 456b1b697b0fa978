// A convolution in which each channel has one filter of its own, with its epilogue. Each thread sums
// LANES channels of one output pixel. `taps` has the filters with their channels last.
typedef Values<Real, LANES> Piece;

#define EACH_LANE _Pragma("unroll") for (int lane = 0; lane < LANES; ++lane)

KERNEL {
  SE_EACH_THREAD(item, COUNT / LANES) {
    const Index first = item * LANES;
    Index image = first;
    const Index channel = split(image, CHANNELS);
    const Index out_column = split(image, W::OUTPUT);
    const Index out_row = split(image, H::OUTPUT);
    const Index out_layer = split(image, D::OUTPUT);
    Piece sums = {};
    for (Index i = 0; i < D::SIZE; ++i) {
      for (Index j = 0; j < H::SIZE; ++j) {
        for (Index k = 0; k < W::SIZE; ++k) {
          const i64 layer = D::source(out_layer, i);
          const i64 row = H::source(out_row, j);
          const i64 column = W::source(out_column, k);
          if (layer < 0 || row < 0 || column < 0) continue;
          const Index tap = (i * (Index)H::SIZE + j) * (Index)W::SIZE + k;
          const Piece pixel = x_run::read<Real>(x + x_of(image, layer, row, column, channel));
          const Piece weights = taps_run::read<Real>(taps + tap * CHANNELS + channel);
          EACH_LANE sums.at[lane] += pixel.at[lane] * weights.at[lane];
        }
      }
    }
#if HAS_residual
    const Piece added = residual_run::read<Real>(residual + residual_at(first));
    EACH_LANE sums.at[lane] += added.at[lane];
#endif
#if HAS_bias
    const Piece biases = bias_run::read<Real>(bias + bias_at(channel));
    EACH_LANE sums.at[lane] += biases.at[lane];
#endif
    EACH_LANE sums.at[lane] = ACTIVATE(sums.at[lane]);
    out_run::write(out + out_at(first), sums);
  }
}
