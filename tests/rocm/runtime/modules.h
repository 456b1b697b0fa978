// Modules and launches. What a code object is, and what a launch does, is up to each mode.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "api/hip.h"

namespace standin {

struct Launch {
    dim3 grid, block;
    size_t shared_bytes;
    void** parameters;
};

// Checks a launch, takes a copy of its arguments, and returns the work to enqueue.
using Kernel = std::function<std::function<void()>(const Launch&)>;
// Finds a kernel by name, or returns an empty one.
using CodeObject = std::function<Kernel(const std::string&)>;

// Loads for the current device. Defined by each mode.
CodeObject load_code_object(const void* image);

void load_module(hipModule_t* handle, const void* image);
bool is_loaded(hipFunction_t function);
std::string describe_launch(hipFunction_t function, const Launch& launch, hipStream_t stream);
void launch_kernel(hipFunction_t function, const Launch& launch, hipStream_t stream);

}  // namespace standin
