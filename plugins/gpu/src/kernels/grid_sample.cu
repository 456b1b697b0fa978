// Each thread samples LANES channels at one point.
constexpr int TAPS = IS_NEAREST ? 1 : IS_CUBIC ? 4 : 2;

// The taps along one axis. Those with a weight of 0 are not read.
struct Taps {
  Index pixel[TAPS];
  Real weight[TAPS];
};

// The pixel that stands for `index`. It is outside the axis where a zero does.
template <i64 SIZE> static SE_DEVICE i64 pixel_for(i64 index) {
  if (HAS_BORDER) return larger(smaller(index, SIZE - 1), (i64)0);
  if (!REFLECTS) return index;
  // A mirror at the outer edge of a pixel repeats that pixel.
  constexpr i64 REPEATED = !ALIGNS_CORNERS, PERIOD = 2 * (SIZE - 1 + REPEATED);
  index = op_mod(index, PERIOD);
  return index < SIZE ? index : PERIOD - REPEATED - index;
}

template <i64 SIZE> static SE_DEVICE Taps taps_along(Position coordinate) {
  const Position share = (coordinate + 1) / 2, limit = (Position)MAX_POSITION;
  Position position = ALIGNS_CORNERS ? share * (SIZE - 1) : share * SIZE - (Position)0.5;
  position = position > -limit ? smaller(position, limit) : -limit;
  const Position below = IS_NEAREST ? op_round(position) : op_floor(position);
  Taps taps;
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
    const int step = tap - IS_CUBIC;
    const i64 pixel = pixel_for<SIZE>((i64)below + step);
    taps.pixel[tap] = (Index)pixel;
    taps.weight[tap] = pixel < 0 || pixel >= SIZE ? 0 : weight_at(op_abs((Real)(below - position) + step));
  }
  return taps;
}

KERNEL {
  SE_EACH_THREAD(item, COUNT / LANES) {
    Index point = item * LANES;
    const Index channel = split(point, CHANNELS);
    const auto coordinate = [&](Index number) { return (Position)load(grid[grid_at(point * RANK + number)]); };
    const Taps only_pixel = {{0}, {1}};
    const Taps w = taps_along<WIDTH>(coordinate(0));
    const Taps h = RANK > 1 ? taps_along<HEIGHT>(coordinate(1)) : only_pixel;
    const Taps d = RANK > 2 ? taps_along<DEPTH>(coordinate(2)) : only_pixel;
    Values<Real, LANES> results = {};
    for (int i = 0; i < (RANK > 2 ? TAPS : 1); ++i) {
      for (int j = 0; j < (RANK > 1 ? TAPS : 1); ++j) {
        for (int k = 0; k < TAPS; ++k) {
          const Real weight = d.weight[i] * h.weight[j] * w.weight[k];
          if (weight == 0) continue;
          const auto values = x_run::read<Real>(x + x_of(point / POINTS, d.pixel[i], h.pixel[j], w.pixel[k], channel));
#pragma unroll
          for (int lane = 0; lane < LANES; ++lane) results.at[lane] += weight * values.at[lane];
        }
      }
    }
    out_run::write(out + out_at(item * LANES), results);
  }
}
