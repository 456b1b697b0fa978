#include "runtime/bad_graph.h"

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <string>
#include <thread>

namespace standin {

static std::function<void()> delayed(std::function<void()> work, int milliseconds) {
    return [work, milliseconds] {
        std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
        work();
    };
}

std::function<void()> as_replayed(const Stream& stream, std::function<void()> work) {
    const char* setting = std::getenv("ROCM_STANDIN_BAD_GRAPH");
    if (!setting || !work) return work;

    static const Queue* const first_queue = stream.queue.get();
    static std::atomic<unsigned> captured{0};
    const std::string fault = setting;
    const std::string ordinal = std::to_string(++captured);
    if (fault == "lose:" + ordinal) return nullptr;
    if (fault == "side" && stream.queue.get() != first_queue) return nullptr;
    if (fault == "side") return delayed(work, 10);
    if (fault == "slow:" + ordinal) return delayed(work, 600);
    if (fault != "once:" + ordinal) return work;
    return [work, has_run = std::make_shared<std::atomic<bool>>(false)] {
        if (!has_run->exchange(true)) work();
    };
}

}  // namespace standin
