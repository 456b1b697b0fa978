#include "double/hip/grid.h"

#include <signal.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "double/hip/fiber.h"
#include "double/hip/matrix.h"
#include "runtime/device.h"
#include "runtime/memory.h"
#include "runtime/queue.h"

namespace standin {
namespace {

enum class State { unstarted, at_shuffle, at_multiply, at_barrier, ready, done };

struct Thread {
    Index index;
    State state;
    int source_lane;
    unsigned long long offered, received;
    MatrixOperands* operands;
    Context context;
};

std::mutex mutex;  // Guards all that follows.
Grid grid;
Thread threads[max_block_threads];
Thread *wave_begin, *wave_end, *running;
Context scheduler;

// A fiber goes on from thread to thread until one has to wait, so most kernels need only one.
Fiber fibers[max_block_threads];
Context idle_fibers[max_block_threads];
unsigned started_count, idle_count;

int trap_signal;
void* trap_address;
thread_local bool in_grid = false;

// Turns the signals of a crashing kernel into a return to the scheduler, while it lives.
class TrapHandler {
  public:
    TrapHandler() {
        static char memory[64 << 10];
        const stack_t stack{memory, 0, sizeof memory};
        sigaltstack(&stack, &outer_stack_);
        struct sigaction action {};
        action.sa_sigaction = handle;
        // Not deferred, as the handler never returns to have the signal unblocked.
        action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
        for (int number : signals) sigaction(number, &action, &outer_[number]);
        trap_signal = 0;
        in_grid = true;
    }

    ~TrapHandler() {
        in_grid = false;
        for (int number : signals) sigaction(number, &outer_[number], nullptr);
        sigaltstack(&outer_stack_, nullptr);
    }

  private:
    static void handle(int number, siginfo_t* info, void*) {
        if (!in_grid) {
            // Another thread's crash: it happens again, and reaches the program's own handler.
            sigaction(number, &outer_[number], nullptr);
            return;
        }
        trap_signal = number;
        trap_address = info->si_addr;
        Context abandoned;
        switch_context(&abandoned, scheduler);
    }

    static constexpr int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    static inline struct sigaction outer_[NSIG];
    stack_t outer_stack_;
};

[[noreturn]] void report_trap() {
    const std::string what =
        trap_signal == SIGILL   ? "made a misaligned access, or indexed past an array"
        : trap_signal == SIGFPE ? "divided an integer by zero"
                                : format("accessed %p, out of bounds or freed", trap_address);
    const Index thread = running->index, block = grid.machine->block;
    throw Fault{format("thread (%u,%u,%u) of block (%u,%u,%u) %s", thread.x, thread.y, thread.z,
                       block.x, block.y, block.z, what.c_str())};
}

void become(Thread* thread) {
    running = thread;
    grid.machine->thread = thread->index;
    grid.machine->lane = thread - wave_begin;
}

void fiber_main() {
    for (;;) {
        grid.kernel->run_thread(grid.arguments);
        running->state = State::done;
        if (running + 1 < wave_end && running[1].state == State::unstarted) {
            become(running + 1);
        } else {
            switch_context(&idle_fibers[idle_count++], scheduler);
        }
    }
}

void barrier() {
    running->state = State::at_barrier;
    switch_context(&running->context, scheduler);
}

unsigned long long shuffle(unsigned long long bits, int lane) {
    running->state = State::at_shuffle;
    running->offered = bits;
    running->source_lane = lane;
    switch_context(&running->context, scheduler);
    return running->received;
}

void join_multiply(MatrixOperands* operands) {
    running->state = State::at_multiply;
    running->operands = operands;
    switch_context(&running->context, scheduler);
}

Context spare_fiber() {
    if (idle_count) return idle_fibers[--idle_count];
    const unsigned number = started_count++;
    return fibers[number].start(fiber_main, number);
}

// Returns whether any lane was at a shuffle. One that takes no part in it gives junk.
bool exchange() {
    bool any = false;
    for (Thread* thread = wave_begin; thread < wave_end; ++thread) {
        if (thread->state != State::at_shuffle) continue;
        const int lane = thread->source_lane;
        const bool takes_part = lane >= 0 && lane < wave_end - wave_begin &&
                                wave_begin[lane].state == State::at_shuffle;
        thread->received = takes_part ? wave_begin[lane].offered : ~0ull;
        any = true;
    }
    return any;
}

// Returns whether the wave was at a matrix instruction, which needs all its lanes.
bool run_multiply() {
    MatrixOperands* lanes[64];
    int count = 0;
    for (Thread* thread = wave_begin; thread < wave_end; ++thread) {
        if (thread->state == State::at_multiply) lanes[count++] = thread->operands;
    }
    if (count == 0) return false;
    if (count < grid.wave_size) throw Fault{"only some lanes of a wave reached a matrix instruction"};
    multiply(lanes, count);
    return true;
}

// Runs the lanes up to the next barrier, or their end. Returns whether any is at a barrier.
bool run_wave() {
    bool at_barrier = false;
    do {
        for (Thread* thread = wave_begin; thread < wave_end; ++thread) {
            if (thread->state == State::done || thread->state == State::at_barrier) continue;
            become(thread);
            switch_context(&scheduler,
                           thread->state == State::unstarted ? spare_fiber() : thread->context);
            if (trap_signal) report_trap();
            // The fiber may have gone through several threads.
            thread = running;
            at_barrier |= thread->state == State::at_barrier;
        }
    } while (run_multiply() || exchange());
    return at_barrier;
}

// Each wave runs as far ahead of the others as it may, so a missing barrier shows.
void run_block(int thread_count, bool last_wave_first) {
    std::memset(grid.shared_memory, junk, grid.shared_bytes);
    for (int i = 0; i < thread_count; ++i) threads[i].state = State::unstarted;

    const int waves = (thread_count + grid.wave_size - 1) / grid.wave_size;
    for (;;) {
        bool at_barrier = false;
        for (int i = 0; i < waves; ++i) {
            wave_begin = threads + (last_wave_first ? waves - 1 - i : i) * grid.wave_size;
            wave_end = std::min(wave_begin + grid.wave_size, threads + thread_count);
            at_barrier |= run_wave();
        }
        if (!at_barrier) return;
        for (int i = 0; i < thread_count; ++i) {
            if (threads[i].state == State::at_barrier) threads[i].state = State::ready;
        }
    }
}

template <class Visit>
void for_each_index(Index size, Visit visit) {
    for (unsigned z = 0; z < size.z; ++z) {
        for (unsigned y = 0; y < size.y; ++y) {
            for (unsigned x = 0; x < size.x; ++x) visit(Index{x, y, z});
        }
    }
}

}  // namespace

void run_grid(const Grid& launched) {
    std::lock_guard lock(mutex);
    grid = launched;
    *grid.machine = {{},      {},      grid.block_size, grid.size, grid.wave_size,
                     barrier, shuffle, join_multiply,   0};
    started_count = idle_count = 0;
    int thread_count = 0;
    for_each_index(grid.block_size, [&](Index index) { threads[thread_count++].index = index; });

    const TrapHandler handler;
    bool odd = false;
    for_each_index(grid.size, [&](Index index) {
        grid.machine->block = index;
        run_block(thread_count, odd);
        odd = !odd;
    });
}

}  // namespace standin
