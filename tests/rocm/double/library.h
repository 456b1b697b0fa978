// What the doubles of the libraries above HIP have in common.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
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

// Whether the current device is one of these.
inline bool is_processor(std::initializer_list<std::string> names) {
    if (devices().empty()) return false;
    const std::string name = devices()[current_device()].target.processor->name;
    return std::count(names.begin(), names.end(), name);
}

// The double of ROCm 6 has no hipBLASLt, and that of ROCm 7 is built with it as AMD's is.
inline bool is_rocm_6() {
    const char* major = std::getenv("ROCM_STANDIN_VERSION");
    return major && *major == '6';
}

// What is left of an f32 input in TF32, which has 10 bits after the point.
inline float to_tf32(float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    bits &= 0xffffe000;
    std::memcpy(&value, &bits, sizeof bits);
    return value;
}

constexpr size_t hipblaslt_handle_bytes = 25 << 20;

// Making a handle of hipBLASLt ends the process if its allocation or its synchronous fill fails.
inline void exit_if_hipblaslt_cannot_start(const char* caller) {
    if (is_rocm_6() || devices().empty()) return;
    try {
        forbid_during_any_capture();
        require(bytes_in_use(current_device()) + hipblaslt_handle_bytes <= device_memory_bytes,
                hipErrorOutOfMemory, "out of memory");
    } catch (const Refusal& refusal) {
        complain(caller, "hipBLASLt exits: " + refusal.reason);
        std::_Exit(1);
    }
}

// Device memory that a handle's kernels use. Work fails if another stream has work on it that is not
// done, or has captured some in a graph that still lives. Safe from any thread.
class HandleMemory {
  public:
    HandleMemory(size_t bytes, const char* caller, unsigned status)
        : start_(hidden_allocate(bytes, caller, status)) {}

    const void* start() const { return start_; }
    void free(const char* caller, unsigned status) const { hidden_free(start_, caller, status); }

    void enqueue(const Stream& stream, const char* name, std::function<void()> work) const {
        const bool is_captured = capture_status(stream) == hipStreamCaptureStatusActive;
        std::unique_lock lock(users_->mutex);
        auto user = users_->current.lock();
        const bool is_shared = user && *user != stream.queue;
        if (!user) users_->current = user = std::make_shared<User>(stream.queue);
        lock.unlock();
        const auto hold = std::make_shared<std::shared_ptr<User>>(std::move(user));
        stream.enqueue(name, [=, device = stream.device, start = start_] {
            if (!is_captured) hold->reset();
            if (is_shared) throw Fault{"two streams use one handle's memory at once"};
            check_access(device, start, 1, "the handle's memory");
            work();
        });
    }

  private:
    using User = std::shared_ptr<Queue>;
    struct Users {
        std::mutex mutex;
        std::weak_ptr<User> current;
    };

    void* start_;
    std::shared_ptr<Users> users_ = std::make_shared<Users>();
};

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
