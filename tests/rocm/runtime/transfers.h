// The work behind hipMemcpyAsync, for the calls that are variants of it.
#pragma once

#include <string>

#include "api/hip.h"

namespace standin {

struct Copy {
    void* to;
    const void* from;
    size_t bytes;
    hipMemcpyKind kind;
    hipStream_t stream;

    std::string describe() const;
    void enqueue() const;
};

}  // namespace standin
