// Gathers the taps of the window W into the channels of each of its positions, and fills them up with
// zeros to PADDED. Each thread writes LANES channels.
KERNEL {
  SE_EACH_THREAD(item, COUNT / LANES) {
    Index row = item * LANES;
    const Index first = split(row, PADDED), position = split(row, W::OUTPUT);
    Values<Real, LANES> results;
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
      Index tap = first + lane;
      const Index channel = split(tap, CHANNELS);
      const i64 column = tap < W::SIZE ? W::source(position, tap) : -1;
      results.at[lane] = column < 0 ? 0 : load(x[x_at((row * (Index)W::INPUT + (Index)column) * CHANNELS + channel)]);
    }
    out_run::write(out + out_at(item * LANES), results);
  }
}
