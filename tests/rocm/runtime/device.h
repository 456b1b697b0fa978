// The GPUs that `with --gpus` asked for, and each thread's current one.
#pragma once

#include <vector>

#include "api/hip.h"
#include "runtime/call.h"
#include "runtime/target.h"

namespace standin {

constexpr size_t device_memory_bytes = size_t{16} << 30;
constexpr unsigned max_block_threads = 1024;
constexpr unsigned max_grid_yz = 65535;

struct Device {
    Target target;  // As reported, so after any override.
    const Processor* silicon;
};

const std::vector<Device>& devices();
int current_device();
hipDeviceProp_tR0600 properties_of(int device);

// Refuses with `status` unless the calling thread is on `device`, which `what` belongs to.
void require_current(int device, const char* what, unsigned status);

hipError_t& last_error();

// A call of the HIP runtime: it needs a device, and leaves its failure for hipGetLastError.
template <class Body>
hipError_t hip_call(const char* name, const std::string& details, Body body,
                    OnFailure policy = OnFailure::skip,
                    hipError_t usual_failure = hipErrorUnknown) {
    const hipError_t status = call(name, details, usual_failure, policy, [&] {
        if (devices().empty()) throw Refusal{hipErrorNoDevice};
        body();
    });
    if (status != hipSuccess && status != hipErrorNotReady) last_error() = status;
    return status;
}

}  // namespace standin
