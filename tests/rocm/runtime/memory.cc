#include "runtime/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "runtime/device.h"
#include "runtime/queue.h"

namespace standin {
namespace {

constexpr size_t alignment = 256;
constexpr size_t guard_bytes = 1 << 20;
// Junk costs real memory, so a huge allocation gets this much at each end.
constexpr size_t most_junk = 256 << 20;
// NaN again, so that reading past an end spoils the result; but not junk, so that copying shows.
constexpr uint16_t canary = 0xfffe;

struct Mapping {
    Allocation allocation;
    char *first_page, *end_of_pages;
    bool live;
};

std::mutex mutex;
auto& mappings = *new std::map<const char*, Mapping>;  // By the start of the lower guard.
auto& used_bytes = *new std::map<int, size_t>;

size_t round_up(size_t value, size_t unit) {
    return (value + unit - 1) / unit * unit;
}

char canary_at(const char* address) {
    return canary >> reinterpret_cast<uintptr_t>(address) % 2 * 8;
}

template <class Visit>
void for_each_canary(const Mapping& mapping, Visit visit) {
    const Allocation& allocation = mapping.allocation;
    for (char* at = mapping.first_page; at < allocation.base; ++at) visit(at);
    for (char* at = allocation.base + allocation.bytes; at < mapping.end_of_pages; ++at) visit(at);
}

std::optional<Mapping> mapping_around(const void* pointer) {
    const char* address = static_cast<const char*>(pointer);
    std::lock_guard lock(mutex);
    auto next = mappings.upper_bound(address);
    if (next == mappings.begin()) return std::nullopt;
    const Mapping& mapping = std::prev(next)->second;
    if (address >= mapping.end_of_pages + guard_bytes) return std::nullopt;
    return mapping;
}

char* reserve(void* where, size_t bytes) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (where ? MAP_FIXED : 0);
    return static_cast<char*>(mmap(where, bytes, PROT_NONE, flags, -1, 0));
}

}  // namespace

void* allocate(size_t bytes, Memory memory, unsigned status) {
    if (bytes == 0) return nullptr;
    const int device = current_device();
    std::lock_guard lock(mutex);
    const size_t taken = memory == Memory::pinned ? 0 : used_bytes[device];
    if (bytes > device_memory_bytes - taken) throw Refusal{status};

    const size_t span = round_up(bytes, getpagesize());
    char* start = reserve(nullptr, span + 2 * guard_bytes);
    if (start == MAP_FAILED) throw Refusal{status};
    char* pages = start + guard_bytes;
    if (mprotect(pages, span, PROT_READ | PROT_WRITE) != 0) throw Refusal{status};

    char* base = pages + span - round_up(bytes, alignment);
    const Mapping mapping{{base, bytes, device, memory}, pages, pages + span, true};
    for_each_canary(mapping, [](char* at) { *at = canary_at(at); });
    if (memory != Memory::library) {
        const size_t head = std::min(bytes, most_junk), tail = std::min(bytes - head, most_junk);
        std::memset(base, junk, head);
        std::memset(base + bytes - tail, junk, tail);
    }
    mappings[start] = mapping;
    if (memory != Memory::pinned) used_bytes[device] += bytes;
    return base;
}

void release(void* pointer) {
    if (!pointer) return;
    const auto allocation = allocation_at(pointer);
    require(allocation && allocation->base == pointer, hipErrorInvalidValue,
            "not the start of a live allocation");
    wait_for_device(allocation->device);

    std::lock_guard lock(mutex);
    Mapping& mapping = std::prev(mappings.upper_bound(allocation->base))->second;
    require(mapping.live, hipErrorInvalidValue, "freed by two threads at once");
    mapping.live = false;
    reserve(mapping.first_page, mapping.end_of_pages - mapping.first_page);
    if (allocation->memory != Memory::pinned) used_bytes[allocation->device] -= allocation->bytes;
}

size_t bytes_in_use(int device) {
    std::lock_guard lock(mutex);
    return used_bytes[device];
}

std::vector<Allocation> live_allocations() {
    std::lock_guard lock(mutex);
    std::vector<Allocation> live;
    for (const auto& [start, mapping] : mappings) {
        if (mapping.live) live.push_back(mapping.allocation);
    }
    return live;
}

std::optional<Allocation> allocation_at(const void* pointer) {
    const auto mapping = mapping_around(pointer);
    if (!mapping || !mapping->live) return std::nullopt;
    const Allocation& allocation = mapping->allocation;
    if (pointer < allocation.base || pointer > allocation.base + allocation.bytes)
        return std::nullopt;
    return allocation;
}

bool was_ever_allocated(const void* pointer) {
    return mapping_around(pointer).has_value();
}

void check_access(int device, const void* pointer, size_t bytes, const std::string& what) {
    const auto mapping = mapping_around(pointer);
    if (!mapping) throw Fault{what + format(" (%p) is not device memory", pointer)};
    if (!mapping->live) throw Fault{what + " was freed"};
    const Allocation& allocation = mapping->allocation;
    if (allocation.memory != Memory::pinned && allocation.device != device) {
        throw Fault{what + format(" belongs to device %d, not %d", allocation.device, device)};
    }
    const ptrdiff_t offset = static_cast<const char*>(pointer) - allocation.base;
    if (size_t(offset) > allocation.bytes || bytes > allocation.bytes - offset) {
        throw Fault{what + format(" is out of bounds: %zu bytes at offset %td of %zu", bytes,
                                  offset, allocation.bytes)};
    }
}

void check_canaries(const void* pointer, const std::string& what) {
    const auto mapping = mapping_around(pointer);
    if (!mapping || !mapping->live) return;
    const char* first_dead = nullptr;
    // Mended on the way, so that the next kernel is not blamed.
    for_each_canary(*mapping, [&](char* at) {
        if (*at == canary_at(at)) return;
        if (!first_dead) first_dead = at;
        *at = canary_at(at);
    });
    if (first_dead) {
        throw Fault{what + format(" was written out of bounds: offset %td of %zu bytes",
                                  first_dead - mapping->allocation.base,
                                  mapping->allocation.bytes)};
    }
}

}  // namespace standin
