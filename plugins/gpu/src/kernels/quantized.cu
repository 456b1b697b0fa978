// The scale and the zero point that a block of quantized weights shares, as they lie in memory.
struct Scaling {
  scales_t stored_scale;
#if HAS_zero_points
  zero_points_t stored_zero_point;
#endif

  // Of the block that has the weight `k` of a column.
  static SE_DEVICE Scaling of(const Arguments& arguments, Index column, Index k) {
    const Index block = column * ((K + BLOCK - 1) / BLOCK) + k / BLOCK;
    Scaling scaling;
    scaling.stored_scale = arguments.scales[scales_at(block)];
#if HAS_zero_points
    scaling.stored_zero_point = arguments.zero_points[zero_points_at(block)];
#endif
    return scaling;
  }

  SE_DEVICE float scale() const { return load(stored_scale); }
#if HAS_zero_points
  SE_DEVICE float zero_point() const { return (float)load(stored_zero_point); }
#else
  SE_DEVICE float zero_point() const { return DEFAULT_ZERO_POINT; }
#endif
};

// A whole number below 2^23, as a float. A GPU's own conversion is several times slower.
static SE_DEVICE float as_float(u32 number) { return __uint_as_float(number | 0x4b000000) - 0x1p23f; }

