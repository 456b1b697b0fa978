// Each thread computes LANES neighbouring elements. READ_INPUTS and EVALUATE are generated.
KERNEL {
  SE_EACH_THREAD(item, COUNT / LANES) {
    const Index first = item * LANES;
    READ_INPUTS
    Values<Real, LANES> results;
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
      EVALUATE
    }
    out_run::write(out + out_at(first), results);
  }
}
