#include "runtime/queue.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/bad_graph.h"
#include "runtime/capture.h"
#include "runtime/device.h"
#include "runtime/objects.h"

namespace standin {

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

struct Task {
    enum class Kind { plain, signal, host_function };

    const char* name;
    std::function<void()> work;
    std::vector<Point> after = {};
    Kind kind = Kind::plain;
};

struct Queue {
    enum class Kind { null, blocking, non_blocking };

    int device;
    Kind kind;
    std::deque<Task> tasks;
    // Counts of tasks. The worker runs up to `demanded`.
    uint64_t enqueued = 0, demanded = 0, finished = 0;
    uint64_t last_watched = 0, last_hastened = UINT64_MAX, first_failed = UINT64_MAX;
    Clock::time_point watched_due;
    unsigned polls = 0;
    bool closed = false;
    std::condition_variable wake_worker, progress;
};

namespace {

// A host may wait for a signal or host function without telling HIP, so neither waits for ever.
constexpr std::chrono::milliseconds watched_delay{200};
// A single query is no wait, but a loop of them is.
constexpr unsigned polls_that_make_a_wait = 3;

std::mutex mutex;  // Guards every queue, and is never held while a task runs.
auto& open_queues = *new std::vector<std::shared_ptr<Queue>>;
auto& null_streams = *new std::map<int, Stream>;
thread_local bool on_worker = false;

void demand(Queue& queue, uint64_t count) {
    if (count <= queue.demanded) return;
    queue.demanded = count;
    queue.wake_worker.notify_one();
}

hipError_t status_at(const Point& point) {
    return point.queue->first_failed <= point.count ? hipErrorIllegalAddress : hipSuccess;
}

hipError_t reach(Lock& lock, const Point& point) {
    demand(*point.queue, point.count);
    point.queue->progress.wait(lock, [&] { return point.queue->finished >= point.count; });
    return status_at(point);
}

bool succeeds(const Task& task) {
    try {
        if (task.work) task.work();
        return true;
    } catch (const Fault& fault) {
        complain(task.name, fault.reason);
        log_line(format("FAULT %s: %s", task.name, fault.reason.c_str()));
        return false;
    }
}

void run_next(Lock& lock, Queue& queue) {
    const Task task = std::move(queue.tasks.front());
    queue.tasks.pop_front();
    bool healthy = queue.first_failed == UINT64_MAX;
    for (const Point& point : task.after) healthy &= reach(lock, point) == hipSuccess;

    lock.unlock();
    if (healthy || task.kind == Task::Kind::host_function) healthy &= succeeds(task);
    lock.lock();

    ++queue.finished;
    if (!healthy) queue.first_failed = std::min(queue.first_failed, queue.finished);
    queue.progress.notify_all();
}

void serve(std::shared_ptr<Queue> queue) {
    on_worker = true;
    Lock lock(mutex);
    while (!queue->closed || !queue->tasks.empty()) {
        if (queue->finished < queue->demanded) {
            run_next(lock, *queue);
        } else if (queue->last_watched <= queue->demanded) {
            queue->wake_worker.wait(lock);
        } else if (queue->finished == queue->last_hastened &&
                   queue->tasks.front().kind == Task::Kind::signal) {
            ++queue->demanded;
        } else if (Clock::now() < queue->watched_due) {
            queue->wake_worker.wait_until(lock, queue->watched_due);
        } else {
            queue->demanded = queue->last_watched;
        }
    }
}

Stream open(int device, Queue::Kind kind) {
    auto queue = std::make_shared<Queue>();
    queue->device = device;
    queue->kind = kind;
    open_queues.push_back(queue);
    std::thread(serve, queue).detach();
    return {device, queue};
}

void forbid_in_host_function() {
    require(!on_worker, hipErrorNotSupported, "a host function may not enqueue or wait");
}

bool implicitly_ordered(const Queue& a, const Queue& b) {
    using Kind = Queue::Kind;
    return a.device == b.device && a.kind != b.kind && a.kind != Kind::non_blocking &&
           b.kind != Kind::non_blocking;
}

Point push(const Stream& stream, Task task) {
    forbid_in_host_function();
    if (capture_status(stream) != hipStreamCaptureStatusNone) {
        task.work = as_replayed(stream, task.work);
    }
    if (capture_node(stream, {task.name, task.work, task.kind != Task::Kind::plain})) return {};
    const auto& queue = stream.queue;
    Lock lock(mutex);
    for (const auto& other : open_queues) {
        if (!implicitly_ordered(*queue, *other)) continue;
        forbid_capturing(other.get(), hipErrorStreamCaptureImplicit,
                         "the null stream would wait for a capturing stream");
        task.after.push_back({other, other->enqueued});
    }
    if (task.kind != Task::Kind::plain) {
        if (queue->last_watched <= queue->demanded) {
            queue->watched_due = Clock::now() + watched_delay;
        }
        queue->last_watched = queue->enqueued + 1;
        queue->wake_worker.notify_one();
    }
    queue->tasks.push_back(std::move(task));
    return {queue, ++queue->enqueued};
}

}  // namespace

Stream Stream::create(int device, bool blocking) {
    Lock lock(mutex);
    return open(device, blocking ? Queue::Kind::blocking : Queue::Kind::non_blocking);
}

Stream Stream::of(hipStream_t handle) {
    if (handle) return *lookup<Stream>(handle);
    Lock lock(mutex);
    const int device = current_device();
    if (!null_streams.count(device)) null_streams[device] = open(device, Queue::Kind::null);
    return null_streams[device];
}

Point Stream::enqueue(const char* name, std::function<void()> work) const {
    return push(*this, {name, std::move(work)});
}

void Stream::enqueue_signal(const char* name, std::function<void()> work) const {
    push(*this, {name, std::move(work), {}, Task::Kind::signal});
}

void Stream::enqueue_host_function(std::function<void()> function) const {
    push(*this, {"host function", std::move(function), {}, Task::Kind::host_function});
}

void Stream::enqueue_wait(const Point& point) const {
    push(*this, {"wait", nullptr, {point}});
}

Point Stream::end() const {
    Lock lock(mutex);
    return {queue, queue->enqueued};
}

void Stream::close() const {
    forbid_in_host_function();
    Lock lock(mutex);
    reach(lock, {queue, queue->enqueued});
    open_queues.erase(std::find(open_queues.begin(), open_queues.end(), queue));
    queue->closed = true;
    queue->wake_worker.notify_one();
}

hipError_t wait_for(const Point& point) {
    forbid_in_host_function();
    Lock lock(mutex);
    return reach(lock, point);
}

hipError_t poll(const Point& point) {
    Lock lock(mutex);
    Queue& queue = *point.queue;
    if (queue.finished >= point.count) return status_at(point);
    if (point.count > queue.demanded && ++queue.polls % polls_that_make_a_wait == 0) {
        demand(queue, point.count);
    }
    return hipErrorNotReady;
}

void hasten(const Point& point) {
    Lock lock(mutex);
    if (point.count < point.queue->demanded) return;
    point.queue->last_hastened = point.count;
    demand(*point.queue, point.count);
}

hipError_t wait_for_device(int device) {
    forbid_in_host_function();
    Lock lock(mutex);
    std::vector<Point> ends;
    for (const auto& queue : open_queues) {
        if (queue->device != device) continue;
        ends.push_back({queue, queue->enqueued});
        // All at once, since a host function on one stream may be waiting for one on another.
        demand(*queue, queue->enqueued);
    }
    hipError_t status = hipSuccess;
    for (const Point& end : ends) status = std::max(status, reach(lock, end));
    return status;
}

}  // namespace standin
