// The matrices of a convolution that are no strided views, for product.cu. D, H and W are the windows,
// and CHANNELS and FILTERS those of one group.

#if !IS_GRAD_INPUT

// Moves one axis of a window to an output position and a tap, and gives the input position under it.
template <class Window> static SE_DEVICE Index input_under(Index output, Index tap, bool& is_inside) {
  // A position in the padding before the input wraps around, and so is past its end too.
  const Index input = output * (Index)Window::STRIDE + tap * (Index)Window::DILATION - (Index)Window::BEFORE;
  constexpr i64 LAST_INPUT = (Window::OUTPUT - 1) * Window::STRIDE + (Window::SIZE - 1) * Window::DILATION;
  constexpr bool MEETS_PADDING = Window::BEFORE > 0 || LAST_INPUT >= Window::INPUT;
  is_inside &= !MEETS_PADDING || input < (Index)Window::INPUT;
  return input;
}

// The matrix of patches. It has a row for each output pixel, and a column for each channel of each tap.
static SE_DEVICE Location<Index> patch_location(Index group, Index pixel, Index term) {
  const Index channel = split(term, CHANNELS);
  bool is_inside = true;
  const Index x = input_under<W>(split(pixel, W::OUTPUT), split(term, W::SIZE), is_inside);
  const Index y = input_under<H>(split(pixel, H::OUTPUT), split(term, H::SIZE), is_inside);
  const Index z = input_under<D>(split(pixel, D::OUTPUT), split(term, D::SIZE), is_inside);
  return {image_of(pixel, z, y, x, group * CHANNELS + channel), is_inside};
}

#if IS_FORWARD
static SE_DEVICE Location<Index> left_location(Index group, Index pixel, Index term) {
  return patch_location(group, pixel, term);
}
#else
static SE_DEVICE Location<Index> right_location(Index group, Index pixel, Index term) {
  return patch_location(group, pixel, term);
}
#endif

#else

// Under a stride, an input pixel meets only some of the taps, and its phase says which. Each phase of
// each group is a product of its own: a row for each of its input pixels, a term for each filter of
// each of its taps, and a column for each channel.

// One axis within one of its PHASES. Each method takes the axis's digit off a row or a term.
template <class Window, Index PHASES> struct PhasedAxis {
  static constexpr Index INPUT = Window::INPUT, SIZE = Window::SIZE, OUTPUT = Window::OUTPUT;
  static constexpr Index STRIDE = Window::STRIDE, DILATION = Window::DILATION, BEFORE = Window::BEFORE;

  Index phase;

  SE_DEVICE Index input(Index& row, bool& is_inside) const {
    const Index input = split(row, (INPUT + PHASES - 1) / PHASES) * PHASES + phase;
    is_inside &= INPUT % PHASES == 0 || input < INPUT;
    return input;
  }

  SE_DEVICE Index tap(Index& term, bool& is_inside) const {
    const Index tap = split(term, (SIZE + PHASES - 1) / PHASES) * PHASES + (phase + BEFORE) % PHASES;
    is_inside &= SIZE % PHASES == 0 || tap < SIZE;
    return tap;
  }

  // The output position whose window has the tap on the input.
  SE_DEVICE Index output(Index& row, Index& term, bool& is_inside) const {
    const Index padded_input = input(row, is_inside) + BEFORE;
    const Index from_start = tap(term, is_inside) * DILATION;
    const Index start = padded_input - from_start;
    is_inside &= padded_input >= from_start && (PHASES == STRIDE || start % STRIDE == 0) && start / STRIDE < OUTPUT;
    return start / STRIDE;
  }
};

struct Phase {
  PhasedAxis<W, W_PHASES> w;
  PhasedAxis<H, H_PHASES> h;
  PhasedAxis<D, D_PHASES> d;
  Index group;

  static SE_DEVICE Phase of(Index batch) {
    const Index w = split(batch, W_PHASES), h = split(batch, H_PHASES), d = split(batch, D_PHASES);
    return {{w}, {h}, {d}, batch};
  }
};

static SE_DEVICE Location<Index> left_location(Index batch, Index row, Index term) {
  const Phase phase = Phase::of(batch);
  const Index filter = phase.group * FILTERS + split(term, FILTERS);
  bool is_inside = true;
  const Index x = phase.w.output(row, term, is_inside);
  const Index y = phase.h.output(row, term, is_inside);
  const Index z = phase.d.output(row, term, is_inside);
  return {gradient_of(row, z, y, x, filter), is_inside};
}

static SE_DEVICE Location<Index> right_location(Index batch, Index term, Index channel) {
  const Phase phase = Phase::of(batch);
  const Index filter = phase.group * FILTERS + split(term, FILTERS);
  bool is_inside = true;
  const Index x = phase.w.tap(term, is_inside);
  const Index y = phase.h.tap(term, is_inside);
  const Index z = phase.d.tap(term, is_inside);
  return {filters_of(filter, z, y, x, channel), is_inside};
}

static SE_DEVICE Location<Index> out_location(Index batch, Index row, Index channel) {
  const Phase phase = Phase::of(batch);
  bool is_inside = true;
  const Index x = phase.w.input(row, is_inside);
  const Index y = phase.h.input(row, is_inside);
  const Index z = phase.d.input(row, is_inside);
  return {image_of(row, z, y, x, phase.group * CHANNELS + channel), is_inside};
}

#endif
