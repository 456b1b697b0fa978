// Cases for devices, memory and streams, and the client's `main`.
#include <atomic>
#include <cmath>
#include <thread>

#include "client/client.h"

CASE(describe_devices) {
    if (const hipError_t status = hipInit(0)) return void(std::puts(hipGetErrorName(status)));
    int count;
    OK(hipGetDeviceCount(&count));
    for (int device = 0; device < count; ++device) {
        hipDeviceProp_tR0600 it;
        OK(hipGetDevicePropertiesR0600(&it, device));
        OK(hipSetDevice(device));
        hipStream_t stream;
        std::printf("%s %d %d %s;", it.gcnArchName, it.warpSize, it.integrated,
                    hipGetErrorName(hipStreamCreateWithFlags(&stream, 0)));
    }
}

CASE(only_events_order_streams) {
    const hipStream_t writer = new_stream(), reader = new_stream();
    float* buffer = upload({7}, writer);
    hipEvent_t written;
    OK(hipEventCreateWithFlags(&written, 0));
    OK(hipEventRecord(written, writer));
    EXPECT(std::isnan(download(buffer, 1, reader)[0]));
    OK(hipStreamWaitEvent(reader, written, 0));
    EXPECT(download(buffer, 1, reader)[0] == 7);
}

CASE(a_blocked_host_function_stops_only_its_stream) {
    static std::atomic<int> step{0};
    const hipStream_t stream = new_stream();
    const auto block = [](void*) {
        for (step = 1; step != 2;) std::this_thread::yield();
    };
    OK(hipLaunchHostFunc(stream, block, nullptr));
    while (step != 1) EXPECT(hipStreamQuery(stream) == hipErrorNotReady);
    upload({1}, stream);
    step = 2;
    while (hipStreamQuery(stream) == hipErrorNotReady) continue;
}

CASE(freeing_waits_for_the_device) {
    const hipStream_t stream = new_stream();
    float* buffer = upload({1}, stream);
    EXPECT(hipStreamQuery(stream) == hipErrorNotReady);
    OK(hipFree(buffer));
    OK(hipStreamQuery(stream));
    EXPECT(hipFree(buffer) == hipErrorInvalidValue);
    EXPECT(hipMemsetAsync(buffer, 0, 4, stream) == hipErrorInvalidValue);
}

CASE(memory_and_events_have_bounds_and_owners) {
    const hipStream_t stream = new_stream();
    float host[2], *buffer = device_floats(1);
    EXPECT(hipMemcpyAsync(host, buffer, 8, hipMemcpyDefault, stream) == hipErrorInvalidValue);
    EXPECT(hipMemcpyAsync(host, buffer, 4, hipMemcpyHostToDevice, stream) ==
           hipErrorInvalidMemcpyDirection);
    OK(hipSetDevice(1));
    std::thread([buffer] { OK(hipMemsetAsync(buffer, 0, 4, new_stream())); }).join();
    EXPECT(hipMemsetAsync(buffer, 0, 4, new_stream()) == hipErrorInvalidValue);
    hipEvent_t event;
    OK(hipEventCreateWithFlags(&event, 0));
    EXPECT(hipEventRecord(event, stream) == hipErrorInvalidHandle);
}

// Prints each status, for the tests of injected failures.
CASE(allocate_twice_and_free_once) {
    void *first = nullptr, *second = nullptr;
    std::printf("%u ", hipMalloc(&first, 100));
    std::printf("%u ", hipMalloc(&second, 200));
    std::printf("%u;", hipFree(first));
}

int main(int count, char** arguments) {
    EXPECT(count == 2 && cases.count(arguments[1]));
    cases[arguments[1]]();
}
