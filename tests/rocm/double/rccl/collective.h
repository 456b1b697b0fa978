// One rank's part in a collective, and what all the parts compute together.
#pragma once

#include <string>
#include <vector>

#include "api/rccl.h"

namespace standin {

struct Collective {
    enum class Kind { all_reduce, all_gather, reduce_scatter, broadcast };

    const char* name;
    Kind kind;
    const void* send;
    void* receive;
    size_t count;  // Of the smaller buffer.
    ncclDataType_t type;
    ncclRedOp_t op = ncclSum;
    int root = 0;

    // The arguments that the ranks must agree on.
    std::string describe() const;
    // Refuses what RCCL refuses at the call.
    void validate(int ranks) const;
    // Throws a `Fault` for a buffer that is out of reach, or overlaps without being in place.
    void check_buffers(int device, int rank, int ranks) const;
    void spoil_result(int ranks) const;
};

// `parts` are by rank, and agree.
void compute(const std::vector<Collective>& parts);

}  // namespace standin
