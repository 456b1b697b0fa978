// Device memory and pinned host memory. Safe from any thread.
//
// An allocation is aligned to 256 bytes and no more than it happens to be. It lies between guard
// pages, with canaries in what is left of its own pages. Its addresses are never used again.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace standin {

// Repeated, this is a NaN in every floating-point type.
constexpr unsigned char junk = 0xff;

enum class Memory {
    device,
    pinned,
    library,  // A library's private device memory, which nobody reads and so needs no junk.
};

struct Allocation {
    char* base;
    size_t bytes;
    int device;
    Memory memory;
};

// On the current device. Refuses with `status` when that is full.
void* allocate(size_t bytes, Memory memory, unsigned status);
// Waits for the owning device first, as hipFree does.
void release(void* pointer);
size_t bytes_in_use(int device);
std::vector<Allocation> live_allocations();

// The live allocation that `pointer` is inside of, or just past.
std::optional<Allocation> allocation_at(const void* pointer);
// Whether `pointer` is in or near an allocation, live or freed.
bool was_ever_allocated(const void* pointer);

// For queued work: these throw a `Fault` that names the operand `what`.
void check_access(int device, const void* pointer, size_t bytes, const std::string& what);
void check_canaries(const void* pointer, const std::string& what);

}  // namespace standin
