// Any gather or scatter. A thread takes PER_THREAD elements of the list in a row, and LOOK_UPS has a
// call of `look_up` for each coordinate of an element. A gather moves LANES neighbours that share their
// indices at once.

#if !IS_GATHER && !IS_REPLACING
template <int BYTES> struct Word { typedef u32 Type; };
template <> struct Word<8> { typedef u64 Type; };
typedef Word<sizeof(table_t)>::Type Bits;

template <class To, class From> static SE_DEVICE To bits_as(From from) {
  union { From from; To to; } both = {from};
  return both.to;
}

static SE_DEVICE table_t combined(table_t element, Real update) {
  store(element, COMBINE((Real)load(element), update));
  return element;
}

template <class T> static SE_DEVICE void combine_atomically(T* element, Real update) {
  if constexpr (IS_ADDING && is_integer<T>) {
    atomicAdd((Bits*)element, (Bits)update);
  } else if constexpr (IS_ADDING) {
    atomicAdd(element, (T)update);
  } else {
    Bits seen = *(volatile Bits*)element, expected;
    do {
      expected = seen;
      const Bits wanted = bits_as<Bits>(combined(bits_as<T>(expected), update));
      if (wanted != expected) seen = atomicCAS((Bits*)element, expected, wanted);
    } while (seen != expected);
  }
}
#endif

KERNEL {
  SE_EACH_THREAD(item, COUNT / PER_THREAD) {
    for (Index position = item * PER_THREAD; position < (item + 1) * PER_THREAD; position += LANES) {
      table_t* element = table + table_at(position);
      bool is_in_range = true;
      const auto look_up = [&](Index step, i64 size, i64 stride) {
        i64 index = load(indices[indices_at(position) + step]);
        if (FROM_END && index < 0) index += size;
        is_in_range &= index >= 0 && index < size;
        element += larger(smaller(index, size - 1), (i64)0) * stride;
      };
      LOOK_UPS
      list_t& in_list = list[list_at(position)];
#if IS_GATHER
      typedef Packed<table_t, LANES> Run;
      *(Run*)&in_list = *(const Run*)element;
#elif IS_REPLACING
      if (is_in_range) *element = in_list;
#elif IS_ATOMIC
      if (is_in_range) combine_atomically(element, (Real)load(in_list));
#else
      if (is_in_range) *element = combined(*element, (Real)load(in_list));
#endif
    }
  }
}
