// Which of MIOpen's solvers apply to a convolution on the current device.
#pragma once

#include <vector>

#include "double/miopen/convolution.h"

namespace standin {

struct Solver {
    uint64_t id;
    size_t workspace_bytes;
    // Whether the immediate mode lists it. Only Find reaches the others.
    bool has_estimate;
};

// The fastest first.
std::vector<Solver> solvers_for(const Convolution& problem);
miopenConvAlgorithm_t algorithm_of(uint64_t id);

}  // namespace standin
