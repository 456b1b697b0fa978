// Stream capture: which streams record their work instead of running it, and what is forbidden
// meanwhile. A broken rule is refused, and invalidates the capture. Safe from any thread.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "runtime/queue.h"

namespace standin {

struct Node {
    const char* name;
    std::function<void()> work;
    bool watched;                 // A signal or a host function.
    std::set<size_t> after = {};  // Earlier nodes.
};

struct Graph {
    static constexpr const char* kind = "graph";
    static constexpr unsigned bad_handle = hipErrorInvalidValue;

    int device;
    std::vector<Node> nodes;  // In the order of capture.
    std::set<hipFunction_t> functions;
};

struct Capture;

// What an event holds when it is recorded in a capture.
struct CapturedPoint {
    std::shared_ptr<Capture> capture;
    std::set<size_t> nodes;
};

void begin_capture(const Stream& stream, hipStreamCaptureMode mode);
Graph end_capture(const Stream& stream);
// For a stream that is being destroyed.
void leave_capture(const Stream& stream);
hipStreamCaptureStatus capture_status(const Stream& stream);

// These three do nothing to a stream that is not capturing, and the first two say so.
bool capture_node(const Stream& stream, const Node& node);
std::optional<CapturedPoint> capture_point(const Stream& stream);
void capture_use_of(const Stream& stream, hipFunction_t function);

// Brings `stream` into the capture of `point`, unless that has ended.
void capture_wait(const Stream& stream, const CapturedPoint& point);

// Refuses with `status` if `queue` is capturing.
void forbid_capturing(const Queue* queue, unsigned status, const char* reason);
// For a call that allocates, frees, loads or waits. The mode says which threads may not.
void forbid_during_capture(unsigned status = hipErrorStreamCaptureUnsupported);
// For hipDeviceSynchronize and hipMemset, which HIP refuses whatever the thread, the mode and the device.
void forbid_during_any_capture();

}  // namespace standin

// HIP's synchronous fill, which is refused during any capture as well.
extern "C" hipError_t hipMemset(void* to, int value, size_t bytes);
