// What the self-test's cases share. Each case runs in a process of its own.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

#include "api/hip.h"
#include "api/hiprtc.h"

#define EXPECT(condition) \
    ((condition)          \
         ? void()         \
         : (std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), std::exit(1)))
#define OK(call) EXPECT((call) == 0)

inline std::map<std::string, void (*)()> cases;
#define CASE(name)                                           \
    static void name();                                      \
    static const bool name##_listed = (cases[#name] = name); \
    static void name()

using Floats = std::vector<float>;

// Under `real` no kernel runs, so there are no results to compare.
inline bool computes() {
    return std::getenv("ROCM_STANDIN_MODE") == std::string("double");
}

inline hipStream_t new_stream() {
    hipStream_t stream;
    OK(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
    return stream;
}

inline float* device_floats(size_t count) {
    void* pointer;
    OK(hipMalloc(&pointer, count * sizeof(float)));
    return static_cast<float*>(pointer);
}

inline float* upload(const Floats& values, hipStream_t stream) {
    float* pointer = device_floats(values.size());
    OK(hipMemcpyAsync(pointer, values.data(), values.size() * 4, hipMemcpyHostToDevice, stream));
    return pointer;
}

inline Floats download(const float* pointer, size_t count, hipStream_t stream) {
    Floats values(count);
    OK(hipMemcpyAsync(values.data(), pointer, count * 4, hipMemcpyDeviceToHost, stream));
    return values;
}

// Captures what `enqueue` puts on `stream`.
template <class Enqueue>
hipGraphExec_t capture(hipStream_t stream, Enqueue enqueue) {
    hipGraph_t graph;
    hipGraphExec_t executable;
    OK(hipStreamBeginCapture(stream, hipStreamCaptureModeThreadLocal));
    enqueue();
    OK(hipStreamEndCapture(stream, &graph));
    OK(hipGraphInstantiateWithFlags(&executable, graph, 0));
    OK(hipGraphDestroy(graph));
    return executable;
}

// Small whole numbers, so that sums of their products are exact.
inline Floats pattern(size_t count, unsigned seed) {
    Floats values(count);
    for (float& value : values) value = int((seed = seed * 1664525 + 1013904223) >> 29) - 4;
    return values;
}
