// Copies a spectrum for a real inverse transform, and divides it by the number of points.
//
// Vendors leave the result undefined unless the first plane along the last axis, and the last one
// for an even length, are Hermitian. Keeping just their Hermitian part gives NumPy's answer.
KERNEL {
  SE_EACH_THREAD(element, COUNT) {
    Index rest = element;
    const Index bin = split(rest, LENGTH / 2 + 1), inner = split(rest, INNER), outer = split(rest, OUTER);
    Real re = x[x_at(2 * element)], im = x[x_at(2 * element + 1)];
    if (bin == 0 || 2 * bin == LENGTH) {
      const Index plane = (rest * OUTER + (OUTER - outer) % OUTER) * INNER + (INNER - inner) % INNER;
      const Index mirror = plane * (LENGTH / 2 + 1) + bin;
      if (mirror == element) {
        im = 0;
      } else {
        re = (re + x[x_at(2 * mirror)]) / 2;
        im = (im - x[x_at(2 * mirror + 1)]) / 2;
      }
    }
    out[2 * element] = re * (Real)FACTOR;
    out[2 * element + 1] = im * (Real)FACTOR;
  }
}
