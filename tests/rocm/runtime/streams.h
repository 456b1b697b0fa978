// The work behind HIP's stream and event calls, for the calls that are variants of them.
#pragma once

#include "api/hip.h"

namespace standin {

void create_stream(hipStream_t* handle, unsigned flags);
void create_event(hipEvent_t* handle, unsigned flags);
void record_event(hipEvent_t handle, hipStream_t stream);

}  // namespace standin
