// What the doubles of the libraries above HIP have in common.
#pragma once

#include <dlfcn.h>

#include <string>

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

// Logs a call that the real library would make behind its caller's back.
inline void log_hidden(const char* name, const char* caller) {
    log_line(format("%s device=%d by=%s", name, current_device(), caller));
}

inline void* hidden_allocate(size_t bytes, const char* caller, unsigned status) {
    if (devices().empty()) throw Refusal{status};
    log_hidden("hipMalloc", caller);
    return allocate(bytes, Memory::library, status);
}

inline void hidden_free(void* pointer, const char* caller) {
    if (!pointer) return;
    log_hidden("hipFree", caller);
    release(pointer);
}

// The stream for the work of an object of `device`. The libraries launch on the current device,
// so all three have to agree.
inline Stream stream_for(hipStream_t handle, int device, const char* object, unsigned status) {
    require_current(device, object, status);
    try {
        const Stream stream = Stream::of(handle);
        require_current(stream.device, "stream", status);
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
