// HIP's stream and event calls.
#include "runtime/streams.h"

#include <chrono>
#include <cstring>
#include <mutex>

#include "runtime/capture.h"
#include "runtime/device.h"
#include "runtime/objects.h"
#include "runtime/queue.h"

namespace standin {
namespace {

using Clock = std::chrono::steady_clock;

struct Recording {
    Point point;
    std::shared_ptr<Clock::time_point> time;  // Set when the point is reached.
};

struct Event {
    static constexpr const char* kind = "event";
    static constexpr unsigned bad_handle = hipErrorInvalidHandle;

    int device;
    bool timed;
    std::mutex mutex;
    // At most one of these two. An event from a capture that has ended orders nothing.
    std::optional<Recording> recording;
    std::optional<CapturedPoint> captured;
    std::shared_ptr<Queue> recorded_on;

    // For the host. HIP goes by the event's stream, so it also refuses an event that was recorded
    // before the capture began.
    std::optional<Recording> latest() {
        std::lock_guard lock(mutex);
        forbid_capturing(recorded_on.get(), hipErrorCapturedEvent,
                         "the event's stream is capturing");
        return recording;
    }
};

void wait_for_event(hipStream_t handle, Event& event) {
    const Stream stream = Stream::of(handle);
    std::lock_guard lock(event.mutex);
    if (event.captured) {
        require(handle, hipErrorInvalidHandle, "the null stream cannot join a capture");
        capture_wait(stream, *event.captured);
    } else if (event.recording) {
        for (const auto& queue : {stream.queue, event.recorded_on}) {
            forbid_capturing(queue.get(), hipErrorStreamCaptureIsolation,
                             "the event is from outside a capture, but a stream is inside");
        }
        stream.enqueue_wait(event.recording->point);
    }
}

// A stream that the host is about to wait for or ask about.
Stream observed(hipStream_t handle) {
    const Stream stream = Stream::of(handle);
    forbid_capturing(stream.queue.get(), hipErrorStreamCaptureUnsupported,
                     "the stream is capturing");
    forbid_during_capture();
    return stream;
}

void pass_on(hipError_t status) {
    if (status != hipSuccess) throw Refusal{status};
}

std::string describe(hipStream_t stream) {
    return format("stream=%p", stream);
}
std::string describe(hipEvent_t event) {
    return format("event=%p", event);
}

}  // namespace

void create_stream(hipStream_t* handle, unsigned flags) {
    require(handle && flags <= hipStreamNonBlocking, hipErrorInvalidValue, "bad argument");
    // The runtime's own kernels are the first code to meet the wrong processor.
    const auto& [target, silicon] = devices()[current_device()];
    if (std::strcmp(target.processor->family, silicon->family)) throw Refusal{hipErrorOutOfMemory};
    publish(handle, std::make_shared<Stream>(Stream::create(current_device(), flags == 0)));
}

void create_event(hipEvent_t* handle, unsigned flags) {
    constexpr unsigned known = hipEventBlockingSync | hipEventDisableTiming |
                               hipEventDisableSystemFence | hipEventReleaseToDevice |
                               hipEventReleaseToSystem;
    require(handle && !(flags & ~known), hipErrorInvalidValue, "bad argument");
    auto event = std::make_shared<Event>();
    event->device = current_device();
    event->timed = !(flags & hipEventDisableTiming);
    publish(handle, event);
}

void record_event(hipEvent_t handle, hipStream_t stream_handle) {
    const auto event = lookup<Event>(handle);
    const Stream stream = Stream::of(stream_handle);
    require(event->device == stream.device, hipErrorInvalidHandle,
            "the event and the stream belong to different devices");
    auto time = std::make_shared<Clock::time_point>();
    std::lock_guard lock(event->mutex);
    event->captured = capture_point(stream);
    event->recorded_on = stream.queue;
    if (event->captured) return event->recording.reset();
    event->recording = {stream.enqueue("event", [time] { *time = Clock::now(); }), time};
}

}  // namespace standin

using namespace standin;

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
    return hip_call(__func__, format("device=%d flags=%u", current_device(), flags),
                    [&] { create_stream(stream, flags); });
}

hipError_t hipStreamDestroy(hipStream_t stream) {
    const auto body = [&] {
        const auto retired = retire<Stream>(stream);
        leave_capture(*retired);
        retired->close();
    };
    return hip_call(__func__, describe(stream), body, OnFailure::finish);
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
    // Enqueued, so that the null stream also waits for the blocking ones.
    const auto body = [&] { pass_on(wait_for(observed(stream).enqueue("wait", nullptr))); };
    return hip_call(__func__, describe(stream), body, OnFailure::finish);
}

hipError_t hipStreamQuery(hipStream_t stream) {
    return hip_call(__func__, describe(stream), [&] { pass_on(poll(observed(stream).end())); });
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
    return hip_call(__func__, describe(stream) + ' ' + describe(event), [&] {
        require(flags == 0, hipErrorInvalidValue, "flags must be 0");
        wait_for_event(stream, *lookup<Event>(event));
    });
}

hipError_t hipLaunchHostFunc(hipStream_t stream, hipHostFn_t function, void* data) {
    return hip_call(__func__, describe(stream), [&] {
        require(function, hipErrorInvalidValue, "the function is null");
        Stream::of(stream).enqueue_host_function([=] { function(data); });
    });
}

hipError_t hipDeviceSynchronize() {
    const auto body = [] {
        forbid_during_any_capture();
        pass_on(wait_for_device(current_device()));
    };
    return hip_call(__func__, format("device=%d", current_device()), body, OnFailure::finish);
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
    return hip_call(__func__, format("device=%d flags=%u", current_device(), flags),
                    [&] { create_event(event, flags); });
}

hipError_t hipEventDestroy(hipEvent_t event) {
    return hip_call(
        __func__, describe(event), [&] { retire<Event>(event); }, OnFailure::finish);
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    return hip_call(__func__, describe(stream) + ' ' + describe(event),
                    [&] { record_event(event, stream); });
}

hipError_t hipEventQuery(hipEvent_t event) {
    return hip_call(__func__, describe(event), [&] {
        if (auto recording = lookup<Event>(event)->latest()) pass_on(poll(recording->point));
    });
}

hipError_t hipEventSynchronize(hipEvent_t event) {
    const auto body = [&] {
        const auto recording = lookup<Event>(event)->latest();
        forbid_during_capture();
        if (recording) pass_on(wait_for(recording->point));
    };
    return hip_call(__func__, describe(event), body, OnFailure::finish);
}

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t stop) {
    return hip_call(__func__, "", [&] {
        require(milliseconds, hipErrorInvalidValue, "nowhere to put the result");
        const auto first = lookup<Event>(start), last = lookup<Event>(stop);
        require(first->device == last->device, hipErrorInvalidHandle,
                "the events belong to different devices");
        const auto from = first->latest(), to = last->latest();
        require(first->timed && last->timed && from && to, hipErrorInvalidHandle,
                "an event has timing disabled, or was never recorded");
        pass_on(poll(from->point));
        pass_on(poll(to->point));
        *milliseconds = std::chrono::duration<float, std::milli>(*to->time - *from->time).count();
    });
}
