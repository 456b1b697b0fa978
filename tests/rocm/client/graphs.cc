// Cases for stream capture. Those that replay kernels or library calls are in their files.
#include <cmath>
#include <thread>

#include "client/client.h"

namespace {

hipEvent_t record(hipStream_t stream) {
    hipEvent_t event;
    OK(hipEventCreateWithFlags(&event, 0));
    OK(hipEventRecord(event, stream));
    return event;
}

void order(hipStream_t first, hipStream_t second) {
    OK(hipStreamWaitEvent(second, record(first), 0));
}

void copy(float* to, const float* from, hipStream_t stream) {
    OK(hipMemcpyAsync(to, from, 4, hipMemcpyDeviceToDevice, stream));
}

hipStreamCaptureStatus status_of(hipStream_t stream) {
    hipStreamCaptureStatus status;
    OK(hipStreamIsCapturing(stream, &status));
    return status;
}

}  // namespace

CASE(graphs_replay_only_captured_order) {
    const hipStream_t origin = new_stream(), side = new_stream(), other = new_stream();
    for (const bool ordered : {true, false}) {
        float* x = upload({7, NAN, NAN, NAN}, other);
        const hipGraphExec_t graph = capture(origin, [&] {
            order(origin, side);
            EXPECT(status_of(side) == hipStreamCaptureStatusActive);
            OK(hipMemsetAsync(x + 3, 0, 4, side));
            copy(x + 1, x, origin);
            if (ordered) order(origin, side);
            copy(x + 2, x + 1, side);
            order(side, origin);
        });
        EXPECT(status_of(side) == hipStreamCaptureStatusNone);
        OK(hipDeviceSynchronize());
        EXPECT(std::isnan(download(x + 3, 1, other)[0]));
        OK(hipGraphUpload(graph, other));
        OK(hipGraphLaunch(graph, other));
        const Floats seen = download(x, 4, other);
        EXPECT(seen[1] == 7 && seen[3] == 0 && (seen[2] == 7) == ordered);
        OK(hipMemsetAsync(x, 0, 4, other));
        OK(hipGraphLaunch(graph, other));
        if (ordered) OK(hipGraphExecDestroy(graph));
        EXPECT(download(x + 1, 1, other)[0] == 0);
    }
}

CASE(captures_have_rules) {
    const hipStream_t origin = new_stream(), side = new_stream();
    float* x = device_floats(1);
    const hipEvent_t earlier = record(origin), outside = record(side);
    hipGraph_t graph;
    void* pointer;
    hipModule_t module;
#define INVALIDATES(call, error)                                                     \
    OK(hipStreamBeginCapture(origin, hipStreamCaptureModeThreadLocal));              \
    EXPECT((call) == error);                                                         \
    EXPECT(status_of(origin) == hipStreamCaptureStatusInvalidated);                  \
    EXPECT(hipMemsetAsync(x, 0, 4, origin) == hipErrorStreamCaptureInvalidated);     \
    EXPECT(hipStreamEndCapture(origin, &graph) == hipErrorStreamCaptureInvalidated); \
    EXPECT(!graph)
    INVALIDATES(hipStreamSynchronize(origin), hipErrorStreamCaptureUnsupported);
    INVALIDATES(hipStreamQuery(origin), hipErrorStreamCaptureUnsupported);
    INVALIDATES(hipStreamSynchronize(side), hipErrorStreamCaptureUnsupported);
    INVALIDATES(hipDeviceSynchronize(), hipErrorStreamCaptureUnsupported);
    INVALIDATES(hipEventSynchronize(record(origin)), hipErrorCapturedEvent);
    INVALIDATES(hipEventQuery(record(origin)), hipErrorCapturedEvent);
    INVALIDATES(hipEventQuery(earlier), hipErrorCapturedEvent);
    INVALIDATES(hipStreamWaitEvent(origin, outside, 0), hipErrorStreamCaptureIsolation);
    INVALIDATES(hipMalloc(&pointer, 4), hipErrorStreamCaptureUnsupported);
    INVALIDATES(hipFree(x), hipErrorStreamCaptureUnsupported);
    INVALIDATES(hipModuleLoadData(&module, "code"), hipErrorStreamCaptureUnsupported);

    OK(hipStreamBeginCapture(origin, hipStreamCaptureModeThreadLocal));
    EXPECT(hipStreamBeginCapture(origin, hipStreamCaptureModeThreadLocal) == hipErrorIllegalState);
    std::thread([&] {
        OK(hipFree(device_floats(1)));
        OK(hipStreamSynchronize(side));
        EXPECT(hipStreamEndCapture(origin, &graph) == hipErrorStreamCaptureWrongThread);
    }).join();
    order(origin, side);
    OK(hipMemsetAsync(x, 0, 4, side));
    EXPECT(hipStreamEndCapture(side, &graph) == hipErrorStreamCaptureUnmatched);
    EXPECT(hipStreamEndCapture(origin, &graph) == hipErrorStreamCaptureUnjoined);
    OK(hipStreamSynchronize(side));
}

CASE(a_graph_does_not_keep_its_memory) {
    const hipStream_t stream = new_stream();
    float* x = device_floats(1);
    const hipGraphExec_t graph = capture(stream, [&] { OK(hipMemsetAsync(x, 0, 4, stream)); });
    OK(hipFree(x));
    OK(hipGraphLaunch(graph, stream));
    EXPECT(hipStreamSynchronize(stream) == hipErrorIllegalAddress);
}

// Prints each status, for the tests of injected failures.
CASE(capture_nothing) {
    const hipStream_t stream = new_stream();
    hipGraph_t graph;
    OK(hipStreamBeginCapture(stream, hipStreamCaptureModeThreadLocal));
    std::printf("%u ", hipStreamEndCapture(stream, &graph));
    std::printf("%u;", hipStreamDestroy(stream));
}
