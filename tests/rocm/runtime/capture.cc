#include "runtime/capture.h"

#include <map>
#include <mutex>
#include <thread>

#include "runtime/call.h"

namespace standin {

struct Capture {
    const Queue* origin;
    hipStreamCaptureMode mode;
    std::thread::id thread;
    Graph graph;
    bool invalidated = false, ended = false;

    [[noreturn]] void invalidate(unsigned status, const char* reason) {
        invalidated = true;
        throw Refusal{status, reason};
    }

    void require_valid() const {
        require(!invalidated, hipErrorStreamCaptureInvalidated, "the capture was invalidated");
    }
};

namespace {

std::mutex mutex;  // Guards every capture.
// Each capturing stream, and what its next node will come after.
auto& tails = *new std::map<const Queue*, CapturedPoint>;

CapturedPoint* tail_of(const Queue* queue) {
    const auto found = tails.find(queue);
    return found == tails.end() ? nullptr : &found->second;
}

void release_streams(Capture& capture) {
    capture.ended = true;
    for (auto at = tails.begin(); at != tails.end();) {
        at = at->second.capture.get() == &capture ? tails.erase(at) : std::next(at);
    }
}

bool all_lead_to(std::set<size_t> reached, const std::vector<Node>& nodes) {
    for (size_t i = nodes.size(); i-- > 0;) {
        if (!reached.count(i)) return false;
        reached.insert(nodes[i].after.begin(), nodes[i].after.end());
    }
    return true;
}

template <class Forbids>
void forbid_where(Forbids forbids, unsigned status, const char* reason) {
    std::lock_guard lock(mutex);
    bool allowed = true;
    for (const auto& [queue, tail] : tails) {
        if (!forbids(queue, *tail.capture)) continue;
        tail.capture->invalidated = true;
        allowed = false;
    }
    require(allowed, status, reason);
}

}  // namespace

void begin_capture(const Stream& stream, hipStreamCaptureMode mode) {
    std::lock_guard lock(mutex);
    const Queue* queue = stream.queue.get();
    require(!tail_of(queue), hipErrorIllegalState, "the stream is already capturing");
    tails[queue].capture = std::make_shared<Capture>(
        Capture{queue, mode, std::this_thread::get_id(), {stream.device, {}, {}}});
}

Graph end_capture(const Stream& stream) {
    std::lock_guard lock(mutex);
    const CapturedPoint* tail = tail_of(stream.queue.get());
    require(tail, hipErrorIllegalState, "the stream is not capturing");
    const auto [capture, last] = *tail;
    require(capture->origin == stream.queue.get(), hipErrorStreamCaptureUnmatched,
            "the capture began on another stream");
    require(capture->mode == hipStreamCaptureModeRelaxed ||
                capture->thread == std::this_thread::get_id(),
            hipErrorStreamCaptureWrongThread, "the capture began on another thread");
    release_streams(*capture);
    capture->require_valid();
    require(all_lead_to(last, capture->graph.nodes), hipErrorStreamCaptureUnjoined,
            "the stream has not waited for all that other streams added to the capture");
    return std::move(capture->graph);
}

void leave_capture(const Stream& stream) {
    std::lock_guard lock(mutex);
    const auto left = tails.extract(stream.queue.get());
    if (left && left.mapped().capture->origin == left.key()) {
        release_streams(*left.mapped().capture);
    }
}

hipStreamCaptureStatus capture_status(const Stream& stream) {
    std::lock_guard lock(mutex);
    const CapturedPoint* tail = tail_of(stream.queue.get());
    if (!tail) return hipStreamCaptureStatusNone;
    return tail->capture->invalidated ? hipStreamCaptureStatusInvalidated
                                      : hipStreamCaptureStatusActive;
}

bool capture_node(const Stream& stream, const Node& node) {
    std::lock_guard lock(mutex);
    CapturedPoint* tail = tail_of(stream.queue.get());
    if (!tail) return false;
    tail->capture->require_valid();
    std::vector<Node>& nodes = tail->capture->graph.nodes;
    nodes.emplace_back(node).after = tail->nodes;
    tail->nodes = {nodes.size() - 1};

    // HIP numbers the nodes of all graphs with one unguarded counter, and drops a node whose number
    // is taken. Here that befalls each node that follows one of another thread's open capture.
    static auto& last_to_add = *new std::weak_ptr<Capture>;
    const auto other = last_to_add.lock();
    if (other && !other->ended && other->thread != tail->capture->thread) {
        nodes.back().work = nullptr;
    }
    last_to_add = tail->capture;
    return true;
}

std::optional<CapturedPoint> capture_point(const Stream& stream) {
    std::lock_guard lock(mutex);
    const CapturedPoint* tail = tail_of(stream.queue.get());
    if (!tail) return std::nullopt;
    tail->capture->require_valid();
    return *tail;
}

void capture_use_of(const Stream& stream, hipFunction_t function) {
    std::lock_guard lock(mutex);
    if (auto tail = tail_of(stream.queue.get())) tail->capture->graph.functions.insert(function);
}

void capture_wait(const Stream& stream, const CapturedPoint& point) {
    std::lock_guard lock(mutex);
    Capture& capture = *point.capture;
    if (capture.ended) return;
    capture.require_valid();
    if (stream.device != capture.graph.device) {
        capture.invalidate(hipErrorStreamCaptureUnsupported, "the stand-in captures on one device");
    }
    CapturedPoint& tail = tails.emplace(stream.queue.get(), point).first->second;
    if (tail.capture != point.capture) {
        tail.capture->invalidated = true;
        capture.invalidate(hipErrorStreamCaptureMerge, "the stream is in another capture");
    }
    tail.nodes.insert(point.nodes.begin(), point.nodes.end());
}

void forbid_capturing(const Queue* queue, unsigned status, const char* reason) {
    forbid_where([&](const Queue* it, const Capture&) { return it == queue; }, status, reason);
}

void forbid_during_capture(unsigned status) {
    const auto forbids = [](const Queue*, const Capture& capture) {
        return capture.mode == hipStreamCaptureModeGlobal ||
               (capture.mode == hipStreamCaptureModeThreadLocal &&
                capture.thread == std::this_thread::get_id());
    };
    forbid_where(forbids, status, "no allocating, freeing, loading or waiting during a capture");
}

void forbid_during_any_capture() {
    forbid_where([](const Queue*, const Capture&) { return true; },
                 hipErrorStreamCaptureUnsupported, "a stream of this process is capturing");
}

}  // namespace standin
