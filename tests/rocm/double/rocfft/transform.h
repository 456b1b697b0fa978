// A batch of discrete Fourier transforms as a rocFFT plan states it, computed in f64.
#pragma once

#include <vector>

#include "api/rocfft.h"

namespace standin {

// Where one side's elements are, counted in elements. As everywhere in rocFFT, the first axis is
// the fastest.
struct Layout {
    std::vector<size_t> lengths, strides;
    size_t offset = 0, distance = 0;
    bool real = false;
};

struct Transform {
    rocfft_transform_type type;
    rocfft_precision precision;
    std::vector<size_t> lengths;
    size_t batch;
    double scale;
    Layout in, out;

    size_t element_bytes(const Layout& side) const;
    // From the start of the buffer to the end of the last element.
    size_t span_bytes(const Layout& side) const;

    // Leaves junk in the input, unless that is the output too.
    void compute(void* input, void* output) const;
};

}  // namespace standin
