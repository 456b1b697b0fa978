// What AMD's libraries need from HIP beyond the shared runtime. Any code object loads, has every
// kernel, and none of them runs.
#include "api/hip.h"

#include <unistd.h>

#include <utility>

#include "runtime/capture.h"
#include "runtime/device.h"
#include "runtime/memory.h"
#include "runtime/modules.h"
#include "runtime/queue.h"
#include "runtime/streams.h"
#include "runtime/transfers.h"

using namespace standin;

CodeObject standin::load_code_object(const void*) {
    return [](const std::string&) { return [](const Launch&) { return nullptr; }; };
}

namespace {

int attribute_of(const hipDeviceProp_tR0600& properties, hipDeviceAttribute_t attribute) {
    switch (attribute) {
        case hipDeviceAttributeClockRate:
            return properties.clockRate;
        case hipDeviceAttributeIntegrated:
            return properties.integrated;
        case hipDeviceAttributeMaxGridDimX:
        case hipDeviceAttributeMaxGridDimY:
        case hipDeviceAttributeMaxGridDimZ:
            return properties.maxGridSize[attribute - hipDeviceAttributeMaxGridDimX];
        case hipDeviceAttributeMaxThreadsPerBlock:
            return properties.maxThreadsPerBlock;
        case hipDeviceAttributeMultiprocessorCount:
        case hipDeviceAttributePhysicalMultiProcessorCount:
            return properties.multiProcessorCount;
        case hipDeviceAttributeMaxSharedMemoryPerBlock:
        case hipDeviceAttributeMaxSharedMemoryPerMultiprocessor:
            return properties.sharedMemPerBlock;
        case hipDeviceAttributeWarpSize:
            return properties.warpSize;
    }
    // The others that are asked for are optional features.
    return 0;
}

hipError_t allocating_call(const char* name, void** pointer, size_t bytes, bool capturable) {
    const auto body = [&] {
        if (!capturable) forbid_during_capture();
        *pointer = allocate(bytes, Memory::library, hipErrorOutOfMemory);
    };
    return hip_call(name, format("device=%d bytes=%zu", current_device(), bytes), body,
                    OnFailure::skip, hipErrorOutOfMemory);
}

hipError_t copy_and_wait(const char* name, const Copy& copy) {
    return hip_call(name, copy.describe(), [&] {
        forbid_during_capture();
        copy.enqueue();
        wait_for(Stream::of(copy.stream).end());
    });
}

thread_local struct {
    Launch launch;
    hipStream_t stream;
} pushed;

}  // namespace

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
    return hip_call(__func__, format("device=%d attribute=%u", device, attribute),
                    [&] { *value = attribute_of(properties_of(device), attribute); });
}

hipError_t hipDeviceTotalMem(size_t* bytes, int device) {
    return hip_call(__func__, format("device=%d", device),
                    [&] { *bytes = properties_of(device).totalGlobalMem; });
}

hipError_t hipPeekAtLastError() {
    log_line(__func__);
    return last_error();
}

hipError_t hipExtGetLastError() {
    log_line(__func__);
    return std::exchange(last_error(), hipSuccess);
}

hipError_t hipMallocManaged(void** pointer, size_t bytes, unsigned) {
    return allocating_call(__func__, pointer, bytes, false);
}

hipError_t hipMallocAsync(void** pointer, size_t bytes, hipStream_t) {
    return allocating_call(__func__, pointer, bytes, true);
}

hipError_t hipFreeAsync(void* pointer, hipStream_t) {
    return hip_call(
        __func__, "", [&] { release(pointer); }, OnFailure::finish);
}

hipError_t hipMemPtrGetInfo(void* pointer, size_t* bytes) {
    return hip_call(__func__, "", [&] {
        const auto allocation = allocation_at(pointer);
        if (!allocation) throw Refusal{hipErrorInvalidValue};
        *bytes = allocation->bytes;
    });
}

hipError_t hipMemcpy(void* to, const void* from, size_t bytes, hipMemcpyKind kind) {
    return copy_and_wait(__func__, {to, from, bytes, kind, nullptr});
}

hipError_t hipMemcpyWithStream(void* to, const void* from, size_t bytes, hipMemcpyKind kind,
                               hipStream_t stream) {
    return copy_and_wait(__func__, {to, from, bytes, kind, stream});
}

hipError_t hipStreamCreate(hipStream_t* stream) {
    return hip_call(__func__, format("device=%d", current_device()),
                    [&] { create_stream(stream, 0); });
}

hipError_t hipEventCreate(hipEvent_t* event) {
    return hip_call(__func__, format("device=%d", current_device()),
                    [&] { create_event(event, 0); });
}

hipError_t hipModuleLoad(hipModule_t* module, const char* path) {
    return hip_call(__func__, format("device=%d path=%s", current_device(), path), [&] {
        if (access(path, R_OK) != 0) throw Refusal{hipErrorFileNotFound};
        load_module(module, path);
    });
}

hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, hipFunction_t, int,
                                                              size_t) {
    return hip_call(__func__, "", [&] { *blocks = 2; });
}

hipError_t hipExtModuleLaunchKernel(hipFunction_t function, uint32_t threads_x, uint32_t threads_y,
                                    uint32_t threads_z, uint32_t block_x, uint32_t block_y,
                                    uint32_t block_z, size_t shared_bytes, hipStream_t stream,
                                    void** parameters, void**, hipEvent_t start, hipEvent_t stop,
                                    uint32_t) {
    const auto blocks = [](uint64_t threads, uint32_t size) -> uint32_t {
        return size ? (threads + size - 1) / size : 0;
    };
    const dim3 grid{blocks(threads_x, block_x), blocks(threads_y, block_y),
                    blocks(threads_z, block_z)};
    const Launch launch{grid, {block_x, block_y, block_z}, shared_bytes, parameters};
    return hip_call(__func__, describe_launch(function, launch, stream), [&] {
        if (start) record_event(start, stream);
        launch_kernel(function, launch, stream);
        if (stop) record_event(stop, stream);
    });
}

hipError_t hipLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, hipStream_t stream) {
    return hip_call(__func__, describe_launch(nullptr, {grid, block, 0, nullptr}, stream),
                    [&] { Stream::of(stream).enqueue("kernel", nullptr); });
}

// What the compiler makes of `kernel<<<...>>>`.
hipError_t __hipPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                      hipStream_t stream) {
    pushed = {{grid, block, shared_bytes, nullptr}, stream};
    return hipSuccess;
}

hipError_t __hipPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                     hipStream_t* stream) {
    *grid = pushed.launch.grid;
    *block = pushed.launch.block;
    *shared_bytes = pushed.launch.shared_bytes;
    *stream = pushed.stream;
    return hipSuccess;
}

// These look at none of their arguments, and so declare none.
extern "C" {

// A library registers its built-in kernels as it loads.
void* __hipRegisterFatBinary() {
    return &pushed;
}
void __hipUnregisterFatBinary() {}
void __hipRegisterFunction() {}
void __hipRegisterVar() {}

// Imported, but not called for anything that the plugin asks of the libraries.
#define UNSUPPORTED(name)                                            \
    hipError_t name() {                                              \
        return hip_call(#name, "", [] {                              \
            throw Refusal{hipErrorNotSupported, "not stood in for"}; \
        });                                                          \
    }
UNSUPPORTED(hipDeviceGetDefaultMemPool)
UNSUPPORTED(hipMemPoolTrimTo)
UNSUPPORTED(hipMemcpy2D)
UNSUPPORTED(hipMemcpy2DAsync)
UNSUPPORTED(hipMemcpyFromSymbol)
UNSUPPORTED(hipMemcpyPeerAsync)
UNSUPPORTED(hipModuleLaunchCooperativeKernel)
UNSUPPORTED(hipPointerGetAttributes)
}
