// The sums of products that a vendor's library lacks: each thread sums DEPTH terms for one element.

#if IS_GEMM
// A complex result is two elements, the real part first.
static SE_DEVICE Real term(const a_t* a, const b_t* b, Index element, Index k) {
  const Index part = split(element, IS_COMPLEX ? 2 : 1), n = split(element, N);
  const a_t* left = a + a_row_at(element) + k * A_STEP;
  const b_t* right = b + b_matrix_at(element / M) + k * B_STEP + n * B_COLUMN_STEP;
  const Real same = load(left[0]) * load(right[part]);
  if (!IS_COMPLEX) return same;
  const Real crossed = load(left[1]) * load(right[1 - part]);
  return part == 0 ? same - crossed : same + crossed;
}
#elif IS_FORWARD
// a is the image and b the filters.
static SE_DEVICE Real term(const a_t* a, const b_t* b, Index element, Index k) {
  const Index filter = split(element, FILTERS * GROUPS), w = split(element, W::OUTPUT),
              h = split(element, H::OUTPUT), d = split(element, D::OUTPUT);
  const Index channel = split(k, CHANNELS), s = split(k, W::SIZE), r = split(k, H::SIZE);
  const i64 z = D::source(d, k), y = H::source(h, r), x = W::source(w, s);
  if (z < 0 || y < 0 || x < 0) return 0;
  return load(a[a_of(element, z, y, x, filter / FILTERS * CHANNELS + channel)]) *
         load(b[b_of(filter, k, r, s, channel)]);
}
#elif IS_GRAD_INPUT
// a is the gradient of the result and b the filters.
static SE_DEVICE Real term(const a_t* a, const b_t* b, Index element, Index k) {
  const Index channel = split(element, CHANNELS), group = split(element, GROUPS),
              x = split(element, W::INPUT), y = split(element, H::INPUT), z = split(element, D::INPUT);
  const Index filter = group * FILTERS + split(k, FILTERS), s = split(k, W::SIZE), r = split(k, H::SIZE);
  const i64 d = D::reader(z, k), h = H::reader(y, r), w = W::reader(x, s);
  if (d < 0 || h < 0 || w < 0) return 0;
  return load(a[a_of(element, d, h, w, filter)]) * load(b[b_of(filter, k, r, s, channel)]);
}
#else
// a is the gradient of the result and b the image.
static SE_DEVICE Real term(const a_t* a, const b_t* b, Index element, Index k) {
  const Index channel = split(element, CHANNELS), s = split(element, W::SIZE),
              r = split(element, H::SIZE), q = split(element, D::SIZE);
  const Index w = split(k, W::OUTPUT), h = split(k, H::OUTPUT), d = split(k, D::OUTPUT);
  const i64 z = D::source(d, q), y = H::source(h, r), x = W::source(w, s);
  if (z < 0 || y < 0 || x < 0) return 0;
  return load(a[a_of(k, d, h, w, element)]) *
         load(b[b_of(k, z, y, x, element / FILTERS * CHANNELS + channel)]);
}
#endif

KERNEL {
  SE_EACH_THREAD(element, COUNT) {
    Accumulator<Real, true> total;
    for (Index start = 0; start < DEPTH; start += MAX_PRODUCT_TERMS) {
      Real partial = 0;
      for (Index k = start; k < DEPTH && k < start + MAX_PRODUCT_TERMS; ++k) partial += term(a, b, element, k);
      total.add(partial);
    }
    store(out[out_at(element)], total.sum * (Real)ALPHA);
  }
}
