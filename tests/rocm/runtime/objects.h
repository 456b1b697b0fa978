// The live objects of all the stand-ins. A handle is a number that is never given out twice, so a
// stale one is always recognised. Safe from any thread.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/call.h"

namespace standin {

void* add_object(const char* kind, std::shared_ptr<void> object);
std::shared_ptr<void> find_object(const char* kind, const void* handle);
void remove_object(const void* handle);
std::vector<std::string> describe_live_objects();

// A `T` names its `kind`, and the status `bad_handle` of a call that is given anything else.
template <class T, class Handle>
void publish(Handle* handle, std::shared_ptr<T> object) {
    require(handle, T::bad_handle, "nowhere to put the result");
    *handle = static_cast<Handle>(add_object(T::kind, std::move(object)));
}

template <class T>
std::shared_ptr<T> lookup(const void* handle) {
    auto object = find_object(T::kind, handle);
    if (!object) throw Refusal{T::bad_handle, format("%p is not a live %s", handle, T::kind)};
    return std::static_pointer_cast<T>(object);
}

template <class T>
std::shared_ptr<T> retire(const void* handle) {
    auto object = lookup<T>(handle);
    remove_object(handle);
    return object;
}

}  // namespace standin
