#include "runtime/modules.h"

#include <map>
#include <mutex>

#include "runtime/capture.h"
#include "runtime/device.h"
#include "runtime/objects.h"
#include "runtime/queue.h"

namespace standin {
namespace {

struct Module {
    static constexpr const char* kind = "module";
    static constexpr unsigned bad_handle = hipErrorInvalidHandle;

    int device;
    CodeObject code;
    std::mutex mutex;
    std::map<std::string, hipFunction_t> functions;
};

struct Function {
    static constexpr const char* kind = "function";
    static constexpr unsigned bad_handle = hipErrorInvalidHandle;

    int device;
    std::string name;
    Kernel kernel;
};

void check_shape(const Launch& launch) {
    const dim3 grid = launch.grid, block = launch.block;
    const double threads = double(block.x) * block.y * block.z;
    require(threads && grid.x && grid.y && grid.z, hipErrorInvalidValue, "an empty grid or block");
    require(threads <= max_block_threads, hipErrorInvalidValue, "over 1024 threads in a block");
    require(uint64_t{grid.x} * block.x <= UINT32_MAX, hipErrorInvalidConfiguration,
            "2^32 or more threads along x");
}

}  // namespace

void load_module(hipModule_t* handle, const void* image) {
    require(handle && image, hipErrorInvalidValue, "a pointer is null");
    forbid_during_capture();
    auto module = std::make_shared<Module>();
    module->device = current_device();
    module->code = load_code_object(image);
    publish(handle, module);
}

bool is_loaded(hipFunction_t function) {
    return find_object(Function::kind, function) != nullptr;
}

std::string describe_launch(hipFunction_t handle, const Launch& launch, hipStream_t stream) {
    const auto function = std::static_pointer_cast<Function>(find_object(Function::kind, handle));
    return format("stream=%p grid=%ux%ux%u block=%ux%ux%u kernel=%s", stream, launch.grid.x,
                  launch.grid.y, launch.grid.z, launch.block.x, launch.block.y, launch.block.z,
                  function ? function->name.c_str() : "?");
}

void launch_kernel(hipFunction_t handle, const Launch& launch, hipStream_t stream_handle) {
    const auto function = lookup<Function>(handle);
    const Stream stream = Stream::of(stream_handle);
    require_current(function->device, "function", hipErrorInvalidDevice);
    require_current(stream.device, "stream", hipErrorInvalidHandle);
    check_shape(launch);
    stream.enqueue("kernel", function->kernel(launch));
    capture_use_of(stream, handle);
}

}  // namespace standin

using namespace standin;

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
    return hip_call(__func__, format("device=%d", current_device()),
                    [&] { load_module(module, image); });
}

hipError_t hipModuleUnload(hipModule_t handle) {
    const auto body = [&] {
        const auto module = retire<Module>(handle);
        std::lock_guard lock(module->mutex);
        for (const auto& [name, function] : module->functions) remove_object(function);
    };
    return hip_call(__func__, format("module=%p", handle), body, OnFailure::finish);
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t handle, const char* name) {
    return hip_call(__func__, format("module=%p kernel=%s", handle, name ? name : "?"), [&] {
        require(function && name, hipErrorInvalidValue, "a pointer is null");
        const auto module = lookup<Module>(handle);
        std::lock_guard lock(module->mutex);
        if (!module->functions.count(name)) {
            const Kernel kernel = module->code(name);
            if (!kernel) throw Refusal{hipErrorNotFound};
            publish(&module->functions[name],
                    std::make_shared<Function>(Function{module->device, name, kernel}));
        }
        *function = module->functions[name];
    });
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, hipStream_t stream,
                                 void** parameters, void** extra) {
    const Launch launch{
        {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, parameters};
    return hip_call(__func__, describe_launch(function, launch, stream), [&] {
        require(!parameters || !extra, hipErrorInvalidValue, "both kernelParams and extra");
        launch_kernel(function, launch, stream);
    });
}
