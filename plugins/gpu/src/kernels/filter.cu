// The weight of an element that is `distance` away from the position that is sampled.
static SE_DEVICE Real weight_at(Real distance) {
  constexpr Real A = (Real)CUBIC_A;
  if (IS_NEAREST) return 1;
  if (!IS_CUBIC) return distance < 1 ? 1 - distance : 0;
  if (distance < 1) return ((A + 2) * distance - (A + 3)) * distance * distance + 1;
  return distance < 2 ? A * (distance - 1) * (distance - 2) * (distance - 2) : 0;
}

