// Logs what is still alive when the process exits.
#include "runtime/memory.h"
#include "runtime/objects.h"

namespace standin {
namespace {

// A library's destructor runs after the program's own exit handlers.
[[gnu::destructor]] void report_leaks() {
    for (const std::string& object : describe_live_objects()) {
        // A function is part of its module.
        if (object.rfind("function ", 0) != 0) log_line("LEAK " + object);
    }
    for (const Allocation& allocation : live_allocations()) {
        // And a library's memory is part of its handle or plan.
        if (allocation.memory == Memory::library) continue;
        const char* kind = allocation.memory == Memory::pinned ? "pinned allocation" : "allocation";
        log_line(format("LEAK %s device=%d bytes=%zu", kind, allocation.device, allocation.bytes));
    }
}

}  // namespace
}  // namespace standin
