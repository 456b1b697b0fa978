// Streams that do as little as they may: work runs only once something waits for it, and then
// only the work that stream and event order put before it. A missing wait thus reads junk every
// time, rather than losing a race now and then.
//
// Each stream runs its work on a thread of its own. Everything here is safe from any thread.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "api/hip.h"

namespace standin {

// Thrown by queued work, for a misuse that a GPU would not report at the call. Fails the stream.
struct Fault {
    std::string reason;
};

struct Queue;

// The moment at which a stream has finished its first `count` pieces of work.
struct Point {
    std::shared_ptr<Queue> queue;
    uint64_t count;
};

struct Stream {
    static constexpr const char* kind = "stream";
    static constexpr unsigned bad_handle = hipErrorInvalidHandle;

    int device;
    std::shared_ptr<Queue> queue;

    // A blocking stream is ordered with the null stream of its device.
    static Stream create(int device, bool blocking);
    // The null handle gives the current device's null stream.
    static Stream of(hipStream_t handle);

    // A failed stream skips its work, but still calls host functions. A capturing stream records
    // it, perhaps to run many times, and gives no point.
    Point enqueue(const char* name, std::function<void()> work) const;
    // For work that the host may watch for without telling HIP, which is not put off for ever.
    void enqueue_signal(const char* name, std::function<void()> work) const;
    void enqueue_host_function(std::function<void()> function) const;
    void enqueue_wait(const Point& point) const;
    Point end() const;
    void close() const;
};

// Both give the stream's error, if it failed before `point`. Polling never blocks.
hipError_t wait_for(const Point& point);
hipError_t poll(const Point& point);

// Has the stream run up to `point` for another stream's sake, without waiting for it. A signal
// that comes next runs too, or the host would take the work for stuck.
void hasten(const Point& point);

hipError_t wait_for_device(int device);

}  // namespace standin
