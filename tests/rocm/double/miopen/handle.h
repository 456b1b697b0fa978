// What MIOpen's calls share.
#pragma once

#include <set>
#include <string>

#include "api/miopen.h"
#include "double/library.h"
#include "runtime/call.h"

namespace standin {

// Like the real one, it is for one thread at a time.
struct DnnHandle {
    static constexpr const char* kind = "MIOpen handle";
    static constexpr unsigned bad_handle = miopenStatusBadParm;

    int device;
    hipStream_t stream;
    // The workspace of the handle of rocBLAS within it.
    HandleMemory own_memory;
    // Pairs of a problem and a solution.
    std::set<std::string> prepared = {}, executed = {};
};

template <class Body>
miopenStatus_t dnn_call(const char* name, const std::string& details, Body body,
                        OnFailure policy = OnFailure::skip) {
    return call(name, details, miopenStatusUnknownError, policy, body);
}

}  // namespace standin
