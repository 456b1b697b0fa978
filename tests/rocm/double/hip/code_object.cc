// Loads what the double's hiprtc compiled, and checks each launch's arguments.
#include <dlfcn.h>
#include <link.h>

#include <cstring>
#include <vector>

#include "double/hip/grid.h"
#include "double/kernel/image.h"
#include "runtime/device.h"
#include "runtime/memory.h"
#include "runtime/modules.h"
#include "runtime/queue.h"

namespace standin {
namespace {

// The library's thread-local storage holds its `__shared__` variables.
void find_shared_memory(void* library, Grid& grid) {
    reinterpret_cast<void (*)()>(dlsym(library, "standin_touch_shared_memory"))();
    dlinfo(library, RTLD_DI_TLS_DATA, &grid.shared_memory);
    const auto visit = [](dl_phdr_info* info, size_t, void* data) {
        Grid& grid = *static_cast<Grid*>(data);
        if (info->dlpi_tls_data != grid.shared_memory) return 0;
        for (int i = 0; i < info->dlpi_phnum; ++i) {
            if (info->dlpi_phdr[i].p_type == PT_TLS) grid.shared_bytes = info->dlpi_phdr[i].p_memsz;
        }
        return 1;
    };
    dl_iterate_phdr(visit, &grid);
}

struct HostKernel {
    void* library;
    const KernelInfo* info;
    std::string name;
    int device;

    using Argument = std::vector<std::max_align_t>;

    std::function<void()> operator()(const Launch& launch) const {
        const dim3 grid = launch.grid, block = launch.block;
        require(grid.y <= max_grid_yz && grid.z <= max_grid_yz, hipErrorInvalidConfiguration,
                "a grid stops at 65535 along y and z");
        require(block.x * block.y * block.z <= info->max_threads, hipErrorLaunchFailure,
                "the block is larger than the kernel's __launch_bounds__");
        require(launch.shared_bytes == 0, hipErrorNotSupported,
                "the double has no dynamic shared memory");
        require(launch.parameters || !info->parameter_count, hipErrorInvalidValue,
                "the double takes arguments through kernelParams only");

        std::vector<Argument> arguments;
        for (unsigned i = 0; i < info->parameter_count; ++i) {
            require(launch.parameters[i], hipErrorInvalidValue, "an entry of kernelParams is null");
            const size_t size = info->parameters[i].size;
            arguments.emplace_back(size / sizeof(std::max_align_t) + 1);
            std::memcpy(arguments[i].data(), launch.parameters[i], size);
        }
        return [kernel = *this, grid, block, arguments]() mutable {
            try {
                kernel.run(grid, block, arguments);
            } catch (const Fault& fault) {
                throw Fault{kernel.name + ": " + fault.reason};
            }
        };
    }

    void run(dim3 size, dim3 block, std::vector<Argument>& arguments) const {
        std::vector<void*> addresses;
        for (Argument& argument : arguments) addresses.push_back(argument.data());
        const auto for_each_pointer = [&](auto check) {
            for (unsigned i = 0; i < info->parameter_count; ++i) {
                if (!info->parameters[i].is_pointer) continue;
                if (void* pointer = *static_cast<void**>(addresses[i]))
                    check(pointer, format("argument %u", i));
            }
        };

        Grid grid{};
        grid.kernel = info;
        grid.machine = static_cast<Machine*>(dlsym(library, "standin_machine"));
        grid.arguments = addresses.data();
        grid.size = {size.x, size.y, size.z};
        grid.block_size = {block.x, block.y, block.z};
        grid.wave_size = devices()[device].target.processor->wave_size();
        find_shared_memory(library, grid);

        for_each_pointer([&](void* at, const auto& what) { check_access(device, at, 0, what); });
        run_grid(grid);
        for_each_pointer(check_canaries);
    }
};

}  // namespace

CodeObject load_code_object(const void* bytes) {
    const Image& image = *static_cast<const Image*>(bytes);
    require(std::memcmp(image.magic, Image::expected_magic, sizeof image.magic) == 0,
            hipErrorInvalidImage, "not a code object from hiprtcGetCode");
    const int device = current_device();
    const auto target = Target::parse(image.target);
    require(target && target->runs_on(devices()[device].target), hipErrorNoBinaryForGpu,
            "the code was compiled for another target");

    // Never closed: a queued launch keeps its code, as on a GPU.
    void* library = dlopen(image.path, RTLD_NOW | RTLD_LOCAL);
    if (!library) throw Refusal{hipErrorInvalidImage, dlerror()};
    return [=](const std::string& name) -> Kernel {
        const void* info = dlsym(library, ("standin_kernel_" + name).c_str());
        if (!info) return nullptr;
        return HostKernel{library, static_cast<const KernelInfo*>(info), name, device};
    };
}

}  // namespace standin
