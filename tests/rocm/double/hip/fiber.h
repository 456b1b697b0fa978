// Stacks that take turns on one thread. `swapcontext` would make a system call at every switch.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdlib>

#ifndef __x86_64__
#error "the double switches fibers on x86-64 only"
#endif

namespace standin {

// The stack pointer of a suspended fiber. It points at the address to go on from.
using Context = void**;

[[gnu::always_inline]] inline void switch_context(Context* save, Context resume) {
    // Steps over the red zone. All registers but rbp are declared lost, so none needs saving.
    asm volatile(
        "lea -128(%%rsp), %%rsp\n"
        "push %%rbp\n"
        "lea 1f(%%rip), %%rax\n"
        "push %%rax\n"
        "mov %%rsp, (%0)\n"
        "mov %1, %%rsp\n"
        "pop %%rax\n"
        "jmp *%%rax\n"
        "1: pop %%rbp\n"
        "lea 128(%%rsp), %%rsp\n"
        : "+D"(save), "+S"(resume)
        :
        : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
          "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
          "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
}

class Fiber {
  public:
    // `entry` must never return.
    Context start(void (*entry)(), unsigned number) {
        if (!stack_) {
            const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
            stack_ = static_cast<char*>(
                mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, flags, -1, 0));
            if (stack_ == MAP_FAILED) std::abort();
            mprotect(stack_, guard_bytes, PROT_NONE);
        }
        // Staggered, or the tops of all stacks would fight over the same few cache lines.
        const auto top = reinterpret_cast<Context>(stack_ + stack_bytes - number % 64 * 320);
        // Leaves the stack as a call would: a (null) return address below a 16-byte boundary.
        top[-1] = nullptr;
        top[-2] = reinterpret_cast<void*>(entry);
        return top - 2;
    }

  private:
    static constexpr size_t stack_bytes = 260 << 10, guard_bytes = 64 << 10;
    char* stack_ = nullptr;
};

}  // namespace standin
