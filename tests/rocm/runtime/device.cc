#include "runtime/device.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

namespace standin {
namespace {

thread_local int current = 0;

// The processor that an override such as "9.0.10" spells, or nothing if it is malformed.
std::optional<std::string> overriding_name(const char* text) {
    unsigned major, minor, stepping;
    char trailing;
    if (std::sscanf(text, "%u.%u.%u%c", &major, &minor, &stepping, &trailing) != 3 || major > 63 ||
        minor > 255 || stepping > 255) {
        return std::nullopt;
    }
    return format("gfx%u%x%x", major, minor, stepping);
}

std::vector<Device> find_devices() {
    const char* variable = std::getenv("ROCM_STANDIN_GPUS");
    const std::string list = variable ? variable : "none";
    if (list == "none") return {};

    std::vector<Device> found;
    // Node 0 is the CPU.
    for (size_t start = 0, node = 1; start <= list.size(); ++node) {
        const std::string id = list.substr(start, list.find(',', start) - start);
        start += id.size() + 1;
        const auto target = Target::parse(id);
        if (!target) {
            complain("--gpus", "unknown target \"" + id + '"');
            std::abort();
        }

        const char* version = std::getenv(format("HSA_OVERRIDE_GFX_VERSION_%zu", node).c_str());
        if (!version) version = std::getenv("HSA_OVERRIDE_GFX_VERSION");
        if (!version) {
            found.push_back({*target, target->processor});
            continue;
        }
        const auto name = overriding_name(version);
        if (!name) return {};
        if (auto disguise = Target::parse(*name)) {
            if (disguise->processor->has_sramecc) disguise->sramecc = target->sramecc;
            if (disguise->processor->has_xnack) disguise->xnack = target->xnack;
            found.push_back({*disguise, target->processor});
        }
    }
    return found;
}

void require_exists(int device) {
    if (device < 0 || size_t(device) >= devices().size()) throw Refusal{hipErrorInvalidDevice};
}

struct ErrorText {
    const char *name, *description;
};

ErrorText text_of(hipError_t error) {
#define ERROR_TEXT(name, description) \
    case name:                        \
        return {                      \
#name, description        \
        }
    switch (error) {
        ERROR_TEXT(hipSuccess, "no error");
        ERROR_TEXT(hipErrorInvalidValue, "invalid argument");
        ERROR_TEXT(hipErrorOutOfMemory, "out of memory");
        ERROR_TEXT(hipErrorNotInitialized, "initialization error");
        ERROR_TEXT(hipErrorInvalidConfiguration, "invalid configuration argument");
        ERROR_TEXT(hipErrorInvalidMemcpyDirection, "invalid copy direction for memcpy");
        ERROR_TEXT(hipErrorNoDevice, "no ROCm-capable device is detected");
        ERROR_TEXT(hipErrorInvalidDevice, "invalid device ordinal");
        ERROR_TEXT(hipErrorInvalidImage, "device kernel image is invalid");
        ERROR_TEXT(hipErrorNoBinaryForGpu, "no kernel image is available for the device");
        ERROR_TEXT(hipErrorFileNotFound, "file not found");
        ERROR_TEXT(hipErrorInvalidHandle, "invalid resource handle");
        ERROR_TEXT(hipErrorIllegalState, "the operation cannot be performed in the present state");
        ERROR_TEXT(hipErrorNotFound, "named symbol not found");
        ERROR_TEXT(hipErrorNotReady, "device not ready");
        ERROR_TEXT(hipErrorIllegalAddress, "an illegal memory access was encountered");
        ERROR_TEXT(hipErrorLaunchFailure, "unspecified launch failure");
        ERROR_TEXT(hipErrorNotSupported, "operation not supported");
        ERROR_TEXT(hipErrorStreamCaptureUnsupported,
                   "operation not permitted when stream is capturing");
        ERROR_TEXT(hipErrorStreamCaptureInvalidated,
                   "operation failed due to a previous error during capture");
        ERROR_TEXT(hipErrorStreamCaptureMerge,
                   "operation would result in a merge of separate capture sequences");
        ERROR_TEXT(hipErrorStreamCaptureUnmatched,
                   "capture was not ended in the same stream as it began");
        ERROR_TEXT(hipErrorStreamCaptureUnjoined, "capturing stream has unjoined work");
        ERROR_TEXT(hipErrorStreamCaptureIsolation,
                   "dependency created on uncaptured work in another stream");
        ERROR_TEXT(hipErrorStreamCaptureImplicit,
                   "operation would make the legacy stream depend on a capturing blocking stream");
        ERROR_TEXT(hipErrorCapturedEvent,
                   "operation not permitted on an event last recorded in a capturing stream");
        ERROR_TEXT(hipErrorStreamCaptureWrongThread,
                   "attempt to terminate a thread-local capture sequence from another thread");
        default:
            return {"hipErrorUnknown", "unknown error"};
    }
#undef ERROR_TEXT
}

}  // namespace

const std::vector<Device>& devices() {
    static const auto& found = *new std::vector<Device>(find_devices());
    return found;
}

int current_device() {
    return current;
}

hipDeviceProp_tR0600 properties_of(int device) {
    require_exists(device);
    const auto& [target, silicon] = devices()[device];
    hipDeviceProp_tR0600 properties{};
    std::snprintf(properties.name, sizeof properties.name, "AMD stand-in (%s)", silicon->name);
    std::strcpy(properties.gcnArchName, target.id().c_str());
    properties.major = target.processor->major();
    properties.minor = target.processor->minor();
    properties.warpSize = target.processor->wave_size();
    properties.integrated = silicon->integrated;
    const char* units = std::getenv("ROCM_STANDIN_COMPUTE_UNITS");
    properties.multiProcessorCount = units ? std::atoi(units) : silicon->integrated ? 2 : 60;
    properties.clockRate = 1'700'000;
    properties.totalGlobalMem = properties.memPitch = device_memory_bytes;
    properties.totalConstMem = INT32_MAX;
    properties.sharedMemPerBlock = properties.maxSharedMemoryPerMultiProcessor = 65536;
    properties.regsPerBlock = 65536;
    properties.maxThreadsPerBlock = max_block_threads;
    properties.maxThreadsPerMultiProcessor = 2048;
    for (int& threads : properties.maxThreadsDim) threads = max_block_threads;
    properties.maxGridSize[0] = INT32_MAX;
    properties.maxGridSize[1] = properties.maxGridSize[2] = max_grid_yz;
    return properties;
}

void require_current(int device, const char* what, unsigned status) {
    if (device == current) return;
    throw Refusal{status, format("the %s belongs to device %d, but this thread is on device %d",
                                 what, device, current)};
}

hipError_t& last_error() {
    thread_local hipError_t error = hipSuccess;
    return error;
}

}  // namespace standin

using namespace standin;

hipError_t hipInit(unsigned flags) {
    return hip_call(__func__, "",
                    [&] { require(!flags, hipErrorInvalidValue, "flags must be 0"); });
}

hipError_t hipRuntimeGetVersion(int* version) {
    // Not a `hip_call`, because it works without a device.
    return call(__func__, "", hipErrorUnknown, OnFailure::skip, [&] {
        require(version, hipErrorInvalidValue, "nowhere to put the result");
        const char* major = std::getenv("ROCM_STANDIN_VERSION");
        *version = major && *major == '6' ? 60'443'484 : 70'253'211;
    });
}

hipError_t hipGetDeviceCount(int* count) {
    if (count) *count = 0;
    return hip_call(__func__, "", [&] {
        require(count, hipErrorInvalidValue, "nowhere to put the result");
        *count = devices().size();
    });
}

hipError_t hipGetDevice(int* device) {
    return hip_call(__func__, format("device=%d", current), [&] {
        require(device, hipErrorInvalidValue, "nowhere to put the result");
        *device = current;
    });
}

hipError_t hipSetDevice(int device) {
    return hip_call(__func__, format("device=%d", device), [&] {
        require_exists(device);
        current = device;
    });
}

hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600* properties, int device) {
    return hip_call(__func__, format("device=%d", device), [&] {
        require(properties, hipErrorInvalidValue, "nowhere to put the result");
        *properties = properties_of(device);
    });
}

hipError_t hipGetLastError() {
    log_line(__func__);
    return std::exchange(last_error(), hipSuccess);
}

const char* hipGetErrorName(hipError_t error) {
    log_line(__func__);
    return text_of(error).name;
}

const char* hipGetErrorString(hipError_t error) {
    log_line(__func__);
    return text_of(error).description;
}
