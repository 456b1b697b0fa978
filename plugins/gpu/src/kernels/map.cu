// An expression at LANES neighbouring positions, as a kernel or as a part of one. READ_INPUTS and
// EVALUATE are generated.
struct Part : Arguments {
  // `given` has the values of the inputs that the surrounding kernel has at hand, if there are any.
  template <class Given = Real>
  SE_DEVICE Values<Real, LANES> evaluate(Index first, const Values<Given, LANES>* given = nullptr) const {
    READ_INPUTS
    Values<Real, LANES> results;
    SE_UNROLLED(lane, LANES) { EVALUATE }
    return results;
  }

#if HAS_out
  template <class Given> SE_DEVICE void write(Index first, const Values<Given, LANES>& given) const {
    out_run::write(out + out_at(first), evaluate(first, &given));
  }
#endif

#if IS_KERNEL
  SE_DEVICE void run() const {
    SE_EACH_THREAD(item, COUNT / LANES) {
      // An activation follows a product. What that has written last is still in the cache, so that comes first.
      const Index first = HAS_ACTIVATION ? COUNT - LANES - item * LANES : item * LANES;
      auto results = evaluate(first);
      SE_UNROLLED(lane, LANES) results.at[lane] = ACTIVATE(results.at[lane]);
      out_run::write(out + out_at(first), results);
    }
  }
#endif
};
