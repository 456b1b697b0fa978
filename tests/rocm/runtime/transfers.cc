// HIP's calls that allocate, copy and fill memory.
#include "runtime/transfers.h"

#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>

#include "runtime/capture.h"
#include "runtime/device.h"
#include "runtime/memory.h"
#include "runtime/queue.h"

namespace standin {
namespace {

// One end of a copy.
struct Side {
    const void* pointer;
    const char* name;
    std::optional<Allocation> allocation = allocation_at(pointer);

    bool pageable() const { return !was_ever_allocated(pointer); }
    bool on_device() const { return allocation && allocation->memory != Memory::pinned; }
    void check(int device, size_t bytes) const { check_access(device, pointer, bytes, name); }

    // HIP knows its allocations, so it catches these mistakes at the call.
    void check_now(int device, size_t bytes) const {
        try {
            check(device, bytes);
        } catch (const Fault& fault) {
            throw Refusal{hipErrorInvalidValue, fault.reason};
        }
    }
};

// The pinned allocations whose flags did not ask for coherence. Addresses are never used again.
std::mutex incoherent_mutex;
auto& incoherent = *new std::set<const void*>;

void note_coherence(const void* base, unsigned flags) {
    if (flags == 0 || flags & (hipHostMallocCoherent | hipHostMallocMapped)) return;
    std::lock_guard lock(incoherent_mutex);
    incoherent.insert(base);
}

bool is_coherent(const Allocation& allocation) {
    std::lock_guard lock(incoherent_mutex);
    return !incoherent.count(allocation.base);
}

bool is_rocm_6() {
    const char* major = std::getenv("ROCM_STANDIN_VERSION");
    return major && *major == '6';
}

hipError_t allocating_call(const char* name, void** pointer, size_t bytes, Memory memory,
                           unsigned flags) {
    const auto body = [&] {
        constexpr unsigned both = hipHostMallocCoherent | hipHostMallocNonCoherent;
        require(pointer && (flags & both) != both, hipErrorInvalidValue, "bad argument");
        forbid_during_capture();
        *pointer = allocate(bytes, memory, hipErrorOutOfMemory);
        note_coherence(*pointer, flags);
    };
    return hip_call(name, format("device=%d bytes=%zu", current_device(), bytes), body,
                    OnFailure::skip, hipErrorOutOfMemory);
}

std::string describe_allocation(const void* pointer) {
    const auto allocation = allocation_at(pointer);
    return allocation ? format("device=%d bytes=%zu", allocation->device, allocation->bytes) : "";
}

}  // namespace

std::string Copy::describe() const {
    const bool pageable = !was_ever_allocated(to) || !was_ever_allocated(from);
    return format("stream=%p bytes=%zu kind=%u%s", stream, bytes, kind,
                  pageable ? " pageable" : "");
}

void Copy::enqueue() const {
    const Stream queue = Stream::of(stream);
    if (bytes == 0) return;
    require(to && from, hipErrorInvalidValue, "a pointer is null");
    require(kind <= hipMemcpyDefault, hipErrorInvalidMemcpyDirection, "unknown kind");

    const Side source{from, "the source"}, target{to, "the destination"};
    // A copy between two devices may run on the stream of either.
    const bool between_devices =
        source.on_device() && target.on_device() &&
        (source.allocation->device == queue.device || target.allocation->device == queue.device);
    const auto device_of = [&](const Side& side) {
        return between_devices ? side.allocation->device : queue.device;
    };
    const int from_device = device_of(source), to_device = device_of(target);
    if (!source.pageable()) source.check_now(from_device, bytes);
    if (!target.pageable()) target.check_now(to_device, bytes);

    // The four explicit kinds are these two bits.
    const unsigned actual = source.on_device() << 1 | target.on_device();
    require(kind == hipMemcpyDefault || kind == actual, hipErrorInvalidMemcpyDirection,
            "the kind does not match the pointers");
    const char *first = static_cast<const char*>(from), *second = static_cast<const char*>(to);
    require(first == second || first + bytes <= second || second + bytes <= first,
            hipErrorInvalidValue, "the source and the destination overlap");

    // The device cannot reach pageable memory: HIP is done with it when the call returns. But a
    // graph keeps only the address.
    const bool now = capture_status(queue) == hipStreamCaptureStatusNone;
    std::string staged = now && source.pageable() ? std::string(first, bytes) : "";
    const Point done = queue.enqueue("copy", [=, copy = *this, staged = std::move(staged)] {
        if (source.allocation) source.check(from_device, copy.bytes);
        if (target.allocation) target.check(to_device, copy.bytes);
        std::memmove(copy.to, staged.empty() ? copy.from : staged.data(), copy.bytes);
    });
    if (now && target.pageable()) {
        if (const hipError_t status = wait_for(done)) throw Refusal{status};
    }
}

}  // namespace standin

using namespace standin;

hipError_t hipMalloc(void** pointer, size_t bytes) {
    return allocating_call(__func__, pointer, bytes, Memory::device, 0);
}

hipError_t hipHostMalloc(void** pointer, size_t bytes, unsigned flags) {
    return allocating_call(__func__, pointer, bytes, Memory::pinned, flags);
}

hipError_t hipFree(void* pointer) {
    const auto body = [&] {
        forbid_during_capture();
        release(pointer);
    };
    return hip_call(__func__, describe_allocation(pointer), body, OnFailure::finish);
}

hipError_t hipHostFree(void* pointer) {
    const auto body = [&] {
        require(!Side{pointer, ""}.on_device(), hipErrorInvalidValue, "this is device memory");
        forbid_during_capture();
        release(pointer);
    };
    return hip_call(__func__, describe_allocation(pointer), body, OnFailure::finish);
}

hipError_t hipMemGetInfo(size_t* free, size_t* total) {
    return hip_call(__func__, format("device=%d", current_device()), [&] {
        if (free) *free = device_memory_bytes - bytes_in_use(current_device());
        if (total) *total = device_memory_bytes;
    });
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind,
                          hipStream_t stream) {
    const Copy copy{to, from, bytes, kind, stream};
    return hip_call(__func__, copy.describe(), [&] { copy.enqueue(); });
}

hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t stream) {
    return hip_call(__func__, format("stream=%p bytes=%zu", stream, bytes), [&] {
        const Stream queue = Stream::of(stream);
        if (bytes == 0) return;
        const Side target{to, "the destination"};
        target.check_now(queue.device, bytes);
        const auto fill = [=, device = queue.device] {
            target.check(device, bytes);
            std::memset(to, value, bytes);
        };
        if (target.on_device()) {
            queue.enqueue("fill", fill);
        } else if (is_rocm_6() && capture_status(queue) == hipStreamCaptureStatusNone) {
            // That release waits for the stream, and then writes pinned memory with the CPU.
            if (const hipError_t status = wait_for(queue.end())) throw Refusal{status};
            fill();
        } else {
            queue.enqueue_signal("fill", fill);
        }
    });
}

hipError_t hipStreamWriteValue32(hipStream_t stream, void* to, uint32_t value, unsigned) {
    return hip_call(__func__, format("stream=%p value=%u", stream, value), [&] {
        const Stream queue = Stream::of(stream);
        const Side target{to, "the destination"};
        target.check_now(queue.device, sizeof value);
        // Without coherence the value may stay in the GPU's cache, and here it always does.
        const bool is_seen = is_coherent(*target.allocation);
        queue.enqueue_signal("write", [=, device = queue.device] {
            target.check(device, sizeof value);
            if (is_seen) __atomic_store_n(static_cast<uint32_t*>(to), value, __ATOMIC_RELAXED);
        });
    });
}
