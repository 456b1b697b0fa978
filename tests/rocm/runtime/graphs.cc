// HIP's calls that capture graphs and replay them.
#include <algorithm>
#include <cstring>

#include "runtime/capture.h"
#include "runtime/device.h"
#include "runtime/memory.h"
#include "runtime/modules.h"
#include "runtime/objects.h"

using namespace standin;

namespace {

struct Executable {
    static constexpr const char* kind = "executable graph";
    static constexpr unsigned bad_handle = hipErrorInvalidValue;

    int device;
    std::vector<Node> steps;
    std::set<hipFunction_t> functions;

    void run() const {
        for (const Node& step : steps) {
            try {
                if (step.work) step.work();
            } catch (const Fault& fault) {
                throw Fault{step.name + (": " + fault.reason)};
            }
        }
    }
};

// The latest node goes first, after nothing but what it depends on. So a node that lacks a
// dependency on an earlier one tends to overtake it, and does so at every launch.
std::vector<Node> in_replay_order(const std::vector<Node>& nodes) {
    std::vector<Node> steps;
    std::vector<bool> placed(nodes.size());
    std::vector<size_t> wanted;
    for (size_t i = 0; i < nodes.size(); ++i) wanted.push_back(i);
    while (!wanted.empty()) {
        const size_t next = wanted.back(), depth = wanted.size();
        for (size_t earlier : nodes[next].after) {
            if (!placed[earlier]) wanted.push_back(earlier);
        }
        if (wanted.size() > depth) continue;
        if (!placed[next]) steps.push_back(nodes[next]);
        placed[next] = true;
        wanted.pop_back();
    }
    return steps;
}

Stream stream_for(const Executable& executable, hipStream_t handle) {
    const Stream stream = Stream::of(handle);
    require(stream.device == executable.device, hipErrorInvalidValue,
            "the graph and the stream belong to different devices");
    forbid_capturing(stream.queue.get(), hipErrorStreamCaptureUnsupported,
                     "the stream is capturing");
    return stream;
}

}  // namespace

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
    return hip_call(__func__, format("stream=%p mode=%u", stream, mode), [&] {
        require(stream, hipErrorStreamCaptureUnsupported, "the null stream cannot capture");
        require(mode <= hipStreamCaptureModeRelaxed, hipErrorInvalidValue, "unknown mode");
        begin_capture(Stream::of(stream), mode);
    });
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
    std::shared_ptr<Graph> captured;
    const auto body = [&] {
        require(graph, hipErrorInvalidValue, "nowhere to put the result");
        *graph = nullptr;
        captured = std::make_shared<Graph>(end_capture(Stream::of(stream)));
    };
    // Made to fail, it still ends the capture, but gives no graph.
    const hipError_t status =
        hip_call(__func__, format("stream=%p", stream), body, OnFailure::finish);
    if (status == hipSuccess) publish(graph, captured);
    return status;
}

hipError_t hipMemset(void* to, int value, size_t bytes) {
    return hip_call(__func__, format("bytes=%zu", bytes), [&] {
        forbid_during_any_capture();
        if (!bytes) return;
        const Stream stream = Stream::of(nullptr);
        wait_for(stream.enqueue("fill", [=, device = stream.device] {
            check_access(device, to, bytes, "the destination");
            std::memset(to, value, bytes);
        }));
    });
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
    return hip_call(__func__, format("stream=%p", stream), [&] {
        require(status, hipErrorInvalidValue, "nowhere to put the result");
        *status = capture_status(Stream::of(stream));
    });
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t handle,
                                        unsigned long long flags) {
    return hip_call(__func__, format("graph=%p flags=%llu", handle, flags), [&] {
        require(flags == 0, hipErrorInvalidValue, "the stand-in has no flags");
        const auto graph = lookup<Graph>(handle);
        publish(executable, std::make_shared<Executable>(Executable{
                                graph->device, in_replay_order(graph->nodes), graph->functions}));
    });
}

hipError_t hipGraphUpload(hipGraphExec_t executable, hipStream_t stream) {
    return hip_call(__func__, format("stream=%p graph=%p", stream, executable), [&] {
        stream_for(*lookup<Executable>(executable), stream).enqueue("upload", nullptr);
    });
}

hipError_t hipGraphLaunch(hipGraphExec_t handle, hipStream_t stream_handle) {
    return hip_call(__func__, format("stream=%p graph=%p", stream_handle, handle), [&] {
        const auto executable = lookup<Executable>(handle);
        const Stream stream = stream_for(*executable, stream_handle);
        require_current(stream.device, "stream", hipErrorInvalidHandle);
        const auto& [device, steps, functions] = *executable;
        // Decided now, as a launch that is already queued keeps its code.
        const bool loaded = std::all_of(functions.begin(), functions.end(), is_loaded);
        const auto replay = [executable, loaded] {
            if (!loaded) throw Fault{"the module of a captured kernel was unloaded"};
            executable->run();
        };
        const auto watched = [](const Node& step) { return step.watched; };
        if (std::any_of(steps.begin(), steps.end(), watched)) {
            return stream.enqueue_signal("graph", replay);
        }
        stream.enqueue("graph", replay);
    });
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
    const auto body = [&] { retire<Graph>(graph); };
    return hip_call(__func__, format("graph=%p", graph), body, OnFailure::finish);
}

hipError_t hipGraphExecDestroy(hipGraphExec_t executable) {
    const auto body = [&] { retire<Executable>(executable); };
    return hip_call(__func__, format("graph=%p", executable), body, OnFailure::finish);
}
