#include "runtime/objects.h"

#include <cstring>
#include <map>
#include <mutex>

namespace standin {
namespace {

struct Entry {
    const char* kind;
    std::shared_ptr<void> object;
};

std::mutex mutex;
// Like all the stand-ins' state this is never destroyed, as calls still arrive during exit.
auto& entries = *new std::map<const void*, Entry>;
uintptr_t last_handle = 0x5e00'0000;

}  // namespace

void* add_object(const char* kind, std::shared_ptr<void> object) {
    std::lock_guard lock(mutex);
    void* handle = reinterpret_cast<void*>(last_handle += 16);
    entries[handle] = {kind, std::move(object)};
    return handle;
}

std::shared_ptr<void> find_object(const char* kind, const void* handle) {
    std::lock_guard lock(mutex);
    const auto found = entries.find(handle);
    if (found == entries.end() || std::strcmp(found->second.kind, kind) != 0) return nullptr;
    return found->second.object;
}

void remove_object(const void* handle) {
    std::lock_guard lock(mutex);
    entries.erase(handle);
}

std::vector<std::string> describe_live_objects() {
    std::lock_guard lock(mutex);
    std::vector<std::string> lines;
    for (const auto& [handle, entry] : entries)
        lines.push_back(format("%s %p", entry.kind, handle));
    return lines;
}

}  // namespace standin
