// Runs a model of one 2x2 input `x` and one 2x2 output `y` through the provider, and prints `y`.
// Usage: host PROVIDER_LIBRARY MODEL

#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char NAME[] = "StreamExecutorExecutionProvider";
static const OrtApi* api;

static void check(OrtStatus* status) {
    if (status != NULL) {
        fprintf(stderr, "%s\n", api->GetErrorMessage(status));
        exit(1);
    }
}

static const OrtEpDevice* best_device(const OrtEnv* env) {
    const OrtEpDevice* const* devices;
    size_t count;
    check(api->GetEpDevices(env, &devices, &count));
    for (size_t i = 0; i < count; i++) {
        if (strcmp(api->EpDevice_EpName(devices[i]), NAME) == 0) {
            return devices[i];
        }
    }
    fprintf(stderr, "the provider lists no device\n");
    exit(1);
}

static void run(OrtSession* session) {
    float elements[] = {1, 2, 3, 4};
    const int64_t shape[] = {2, 2};
    OrtMemoryInfo* memory;
    check(api->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));
    OrtValue* x;
    check(api->CreateTensorWithDataAsOrtValue(memory, elements, sizeof elements, shape, 2,
                                              ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &x));

    const OrtValue* inputs[] = {x};
    const char* input_names[] = {"x"};
    const char* output_names[] = {"y"};
    OrtValue* y = NULL;
    check(api->Run(session, NULL, input_names, inputs, 1, output_names, 1, &y));
    void* data;
    check(api->GetTensorMutableData(y, &data));
    const float* found = data;
    printf("%g %g %g %g\n", found[0], found[1], found[2], found[3]);

    api->ReleaseValue(y);
    api->ReleaseValue(x);
    api->ReleaseMemoryInfo(memory);
}

int main(int count, char** arguments) {
    if (count != 3) {
        fprintf(stderr, "usage: host PROVIDER_LIBRARY MODEL\n");
        return 2;
    }
    api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    if (api == NULL) {
        fprintf(stderr, "this ONNX Runtime is older than the header; update it\n");
        return 1;
    }
    OrtEnv* env;
    check(api->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "host", &env));
    check(api->RegisterExecutionProviderLibrary(env, NAME, arguments[1]));

    OrtSessionOptions* options;
    check(api->CreateSessionOptions(&options));
    // This makes the test prove that the provider runs every node. An application leaves it out.
    check(api->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1"));
    const OrtEpDevice* device = best_device(env);
    check(api->SessionOptionsAppendExecutionProvider_V2(options, env, &device, 1, NULL, NULL, 0));
    OrtSession* session;
    check(api->CreateSession(env, arguments[2], options, &session));
    run(session);

    api->ReleaseSession(session);
    api->ReleaseSessionOptions(options);
    check(api->UnregisterExecutionProviderLibrary(env, NAME));
    api->ReleaseEnv(env);
    return 0;
}
