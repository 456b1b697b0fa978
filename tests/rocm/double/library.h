// What the doubles of the libraries above HIP have in common.
#pragma once

#include <dlfcn.h>

#include <string>

#include "runtime/capture.h"
#include "runtime/device.h"
#include "runtime/memory.h"
#include "runtime/queue.h"

// A case of a switch that turns a status into its name.
#define STANDIN_NAME(status) \
    case status:             \
        return #status

namespace standin {

// The folder of the library that holds `symbol`.
inline std::string folder_of(const void* symbol) {
    Dl_info info;
    dladdr(symbol, &info);
    const std::string path = info.dli_fname;
    return path.substr(0, path.rfind('/'));
}

// Logs a call that the real library would make behind its caller's back. A capture allows none of
// them, and the library then fails with `status`.
inline void hidden_call(const char* name, const char* caller, unsigned status) {
    log_line(format("%s device=%d by=%s", name, current_device(), caller));
    forbid_during_capture(status);
}

inline void* hidden_allocate(size_t bytes, const char* caller, unsigned status) {
    if (devices().empty()) throw Refusal{status};
    hidden_call("hipMalloc", caller, status);
    return allocate(bytes, Memory::library, status);
}

inline void hidden_free(void* pointer, const char* caller, unsigned status) {
    if (!pointer) return;
    hidden_call("hipFree", caller, status);
    release(pointer);
}

// The stream for the work of an object of `device`. The libraries launch on the current device,
// so all three have to agree.
inline Stream stream_for(hipStream_t handle, int device, const char* object, unsigned status) {
    require_current(device, object, status);
    try {
        const Stream stream = Stream::of(handle);
        require_current(stream.device, "stream", status);
        require(capture_status(stream) != hipStreamCaptureStatusInvalidated, status,
                "the capture was invalidated");
        return stream;
    } catch (const Refusal& refusal) {
        throw Refusal{status, refusal.reason};
    }
}

// The memory that an operand spans.
struct Extent {
    const char* name;
    const void* start;
    size_t bytes;

    void check(int device) const {
        if (bytes) check_access(device, start, bytes, name);
    }

    void check_apart_from(const Extent& other) const {
        const auto a = static_cast<const char*>(start), b = static_cast<const char*>(other.start);
        if (bytes && other.bytes && a < b + other.bytes && b < a + bytes) {
            throw Fault{format("%s overlaps %s", name, other.name)};
        }
    }
};

}  // namespace standin
