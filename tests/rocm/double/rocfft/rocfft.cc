// rocFFT's calls.
#include "api/rocfft.h"

#include <atomic>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>
#include <sstream>

#include "double/library.h"
#include "double/rocfft/transform.h"
#include "runtime/objects.h"

using namespace standin;

namespace {

struct Description {
    static constexpr const char* kind = "rocFFT plan description";
    static constexpr unsigned bad_handle = rocfft_status_invalid_arg_value;

    rocfft_array_type in_type = rocfft_array_type_unset, out_type = rocfft_array_type_unset;
    Layout in, out;
    double scale = 1;
};

struct Plan {
    static constexpr const char* kind = "rocFFT plan";
    static constexpr unsigned bad_handle = rocfft_status_failure;

    Transform transform;
    bool in_place;
    int device;
    void* twiddles;

    // The real library needs none for what one kernel can do.
    size_t work_bytes() const {
        const size_t length = transform.lengths[0];
        const bool complex = !transform.in.real && !transform.out.real;
        const bool small_power_of_two = length <= 4096 && (length & (length - 1)) == 0;
        if (complex && transform.lengths.size() == 1 && small_power_of_two) return 0;
        size_t bytes = transform.batch * transform.element_bytes(Layout{});
        for (size_t each : transform.lengths) bytes *= each;
        return bytes;
    }
};

struct ExecutionInfo {
    static constexpr const char* kind = "rocFFT execution info";
    static constexpr unsigned bad_handle = rocfft_status_invalid_arg_value;

    hipStream_t stream = nullptr;
    void* work = nullptr;
    size_t work_bytes = 0;
};

std::atomic<int> setups{0};

// The names of the kernels that need no compiling. A serialized cache is a header, then a line each.
std::mutex cache_mutex;
auto& cached_kernels = *new std::set<std::string>;
constexpr const char* cache_header = "kernels of the rocFFT double";

void compile_unless_cached(const Transform& transform, const char* caller) {
    std::string kernel = format("type%u-precision%u", transform.type, transform.precision);
    for (size_t length : transform.lengths) kernel += format("-%zu", length);
    std::lock_guard lock(cache_mutex);
    if (cached_kernels.insert(kernel).second) log_line(format("hiprtcCompileProgram by=%s", caller));
}

template <class Body>
rocfft_status fft_call(const char* name, const std::string& details, Body body,
                       OnFailure policy = OnFailure::skip) {
    return call(name, details, rocfft_status_failure, policy, body);
}

Layout given_layout(const size_t* offsets, size_t rank, const size_t* strides, size_t distance) {
    return {{}, {strides, strides + (strides ? rank : 0)}, offsets ? *offsets : 0, distance};
}

// Checks one side of a description against the transform, and fills in the defaults.
Layout complete(Layout side, rocfft_array_type given, rocfft_array_type needed,
                const std::vector<size_t>& lengths, bool in_place) {
    require(given == needed || given == rocfft_array_type_unset, rocfft_status_invalid_array_type,
            "an array type does not suit the transform, or is planar, which the double lacks");
    const size_t half = lengths[0] / 2 + 1;
    side.real = needed == rocfft_array_type_real;
    side.lengths = lengths;
    if (needed == rocfft_array_type_hermitian_interleaved) side.lengths[0] = half;

    // In place, a row of reals has room for its spectrum.
    std::vector<size_t> room = side.lengths;
    if (side.real && in_place) room[0] = 2 * half;
    if (side.strides.empty()) {
        side.strides = {1};
        for (size_t i = 1; i < room.size(); ++i)
            side.strides.push_back(side.strides.back() * room[i - 1]);
    }
    require(side.strides.size() == lengths.size(), rocfft_status_invalid_strides,
            "there must be a stride for each dimension");
    if (!side.distance) side.distance = side.strides.back() * room.back();
    return side;
}

Transform make_transform(rocfft_transform_type type, rocfft_precision precision,
                         const std::vector<size_t>& lengths, size_t batch, bool in_place,
                         const Description& description) {
    require(type <= rocfft_transform_type_real_inverse && precision <= rocfft_precision_double,
            rocfft_status_invalid_arg_value, "unknown transform type or precision");
    require(batch, rocfft_status_invalid_arg_value, "the batch is empty");
    for (size_t length : lengths)
        require(length, rocfft_status_invalid_dimensions, "a length is 0");

    auto from = rocfft_array_type_real, to = rocfft_array_type_hermitian_interleaved;
    if (type == rocfft_transform_type_real_inverse) std::swap(from, to);
    const bool complex = type <= rocfft_transform_type_complex_inverse;
    if (complex) from = to = rocfft_array_type_complex_interleaved;
    const Layout in = complete(description.in, description.in_type, from, lengths, in_place);
    const Layout out = complete(description.out, description.out_type, to, lengths, in_place);
    require(!in_place || !complex || (in.strides == out.strides && in.distance == out.distance),
            rocfft_status_invalid_strides, "in place, both sides need the same layout");
    return {type, precision, lengths, batch, description.scale, in, out};
}

void run(const Plan& plan, void* input, void* output, void* work) {
    const Transform& transform = plan.transform;
    const Extent in{"the input", input, transform.span_bytes(transform.in)};
    const Extent out{"the output", output, transform.span_bytes(transform.out)};
    const Extent scratch{"the work buffer", work, plan.work_bytes()};
    const Extent twiddles{"the plan's memory", plan.twiddles, 1};
    for (const Extent& extent : {in, out, scratch, twiddles}) extent.check(plan.device);
    if (!plan.in_place) out.check_apart_from(in);
    scratch.check_apart_from(in);
    scratch.check_apart_from(out);
    if (scratch.bytes) std::memset(work, junk, scratch.bytes);
    transform.compute(input, output);
}

}  // namespace

rocfft_status rocfft_setup() {
    return fft_call(__func__, "", [] { ++setups; });
}

rocfft_status rocfft_cleanup() {
    const auto body = [] {
        if (setups > 0) --setups;
    };
    return fft_call(__func__, "", body, OnFailure::finish);
}

rocfft_status rocfft_plan_description_create(rocfft_plan_description* description) {
    return fft_call(__func__, "", [&] { publish(description, std::make_shared<Description>()); });
}

rocfft_status rocfft_plan_description_destroy(rocfft_plan_description description) {
    return fft_call(
        __func__, "", [&] { retire<Description>(description); }, OnFailure::finish);
}

rocfft_status rocfft_plan_description_set_scale_factor(rocfft_plan_description description,
                                                       double scale) {
    return fft_call(__func__, format("scale=%g", scale), [&] {
        require(std::isfinite(scale), rocfft_status_invalid_arg_value, "the factor is not finite");
        lookup<Description>(description)->scale = scale;
    });
}

rocfft_status rocfft_plan_description_set_data_layout(
    rocfft_plan_description description, rocfft_array_type in_type, rocfft_array_type out_type,
    const size_t* in_offsets, const size_t* out_offsets, size_t in_rank, const size_t* in_strides,
    size_t in_distance, size_t out_rank, const size_t* out_strides, size_t out_distance) {
    return fft_call(__func__, "", [&] {
        const auto state = lookup<Description>(description);
        state->in_type = in_type;
        state->out_type = out_type;
        state->in = given_layout(in_offsets, in_rank, in_strides, in_distance);
        state->out = given_layout(out_offsets, out_rank, out_strides, out_distance);
    });
}

rocfft_status rocfft_plan_create(rocfft_plan* plan, rocfft_result_placement placement,
                                 rocfft_transform_type type, rocfft_precision precision,
                                 size_t rank, const size_t* lengths, size_t batch,
                                 rocfft_plan_description description) {
    const int device = current_device();
    const std::string details =
        format("device=%d type=%u rank=%zu batch=%zu", device, type, rank, batch);
    return fft_call(__func__, details, [&, name = __func__] {
        require(setups > 0, rocfft_status_failure, "rocfft_setup comes first");
        require(plan && lengths && placement <= rocfft_placement_notinplace,
                rocfft_status_invalid_arg_value, "bad argument");
        require(rank >= 1 && rank <= 3, rocfft_status_invalid_dimensions, "1 to 3 dimensions");
        const bool in_place = placement == rocfft_placement_inplace;
        const Transform transform =
            make_transform(type, precision, {lengths, lengths + rank}, batch, in_place,
                           description ? *lookup<Description>(description) : Description{});
        compile_unless_cached(transform, name);
        void* twiddles = hidden_allocate(4096, name, rocfft_status_failure);
        hidden_call("hipModuleLoadData", name, rocfft_status_failure);
        publish(plan, std::make_shared<Plan>(Plan{transform, in_place, device, twiddles}));
    });
}

rocfft_status rocfft_plan_destroy(rocfft_plan plan) {
    const auto body = [&, name = __func__] {
        hidden_free(retire<Plan>(plan)->twiddles, name, rocfft_status_failure);
    };
    return fft_call(__func__, format("plan=%p", plan), body, OnFailure::finish);
}

rocfft_status rocfft_plan_get_work_buffer_size(rocfft_plan plan, size_t* bytes) {
    return fft_call(__func__, format("plan=%p", plan), [&] {
        require(bytes, rocfft_status_invalid_arg_value, "nowhere to put the result");
        *bytes = lookup<Plan>(plan)->work_bytes();
    });
}

rocfft_status rocfft_execution_info_create(rocfft_execution_info* info) {
    return fft_call(__func__, "", [&] { publish(info, std::make_shared<ExecutionInfo>()); });
}

rocfft_status rocfft_execution_info_destroy(rocfft_execution_info info) {
    return fft_call(
        __func__, "", [&] { retire<ExecutionInfo>(info); }, OnFailure::finish);
}

rocfft_status rocfft_execution_info_set_stream(rocfft_execution_info info, void* stream) {
    return fft_call(__func__, format("stream=%p", stream), [&] {
        lookup<ExecutionInfo>(info)->stream = static_cast<hipStream_t>(stream);
    });
}

rocfft_status rocfft_execution_info_set_work_buffer(rocfft_execution_info info, void* buffer,
                                                    size_t bytes) {
    return fft_call(__func__, format("bytes=%zu", bytes), [&] {
        require(buffer, rocfft_status_invalid_work_buffer, "the work buffer is null");
        const auto state = lookup<ExecutionInfo>(info);
        state->work = buffer;
        state->work_bytes = bytes;
    });
}

rocfft_status rocfft_execute(rocfft_plan handle, void** in, void** out,
                             rocfft_execution_info info) {
    return fft_call(__func__, format("plan=%p", handle), [&, name = __func__] {
        const auto plan = lookup<Plan>(handle);
        const ExecutionInfo how = info ? *lookup<ExecutionInfo>(info) : ExecutionInfo{};
        require(in && (out || plan->in_place), rocfft_status_invalid_arg_value, "no buffers");
        require(!how.work || how.work_bytes >= plan->work_bytes(),
                rocfft_status_invalid_work_buffer, "the work buffer is too small");
        const Stream stream = stream_for(how.stream, plan->device, "plan", rocfft_status_failure);

        const bool borrows = !how.work && plan->work_bytes();
        void* work =
            borrows ? hidden_allocate(plan->work_bytes(), name, rocfft_status_failure) : how.work;
        void *input = *in, *output = plan->in_place ? *in : *out;
        stream.enqueue(name, [=] { run(*plan, input, output, work); });
        if (borrows) hidden_free(work, name, rocfft_status_failure);
    });
}

rocfft_status rocfft_cache_serialize(void** buffer, size_t* bytes) {
    return fft_call(__func__, "", [&] {
        require(buffer && bytes, rocfft_status_invalid_arg_value, "nowhere to put the result");
        require(setups > 0, rocfft_status_failure, "rocfft_setup comes first");
        std::string text = cache_header;
        std::lock_guard lock(cache_mutex);
        for (const std::string& kernel : cached_kernels) text += '\n' + kernel;
        *buffer = strdup(text.c_str());
        *bytes = text.size();
    });
}

rocfft_status rocfft_cache_buffer_free(void* buffer) {
    return fft_call(
        __func__, "", [&] { std::free(buffer); }, OnFailure::finish);
}

rocfft_status rocfft_cache_deserialize(const void* buffer, size_t bytes) {
    return fft_call(__func__, format("bytes=%zu", bytes), [&] {
        require(buffer && bytes, rocfft_status_invalid_arg_value, "the buffer is empty");
        require(setups > 0, rocfft_status_failure, "rocfft_setup comes first");
        std::istringstream lines(std::string(static_cast<const char*>(buffer), bytes));
        std::string line;
        require(std::getline(lines, line) && line == cache_header, rocfft_status_failure,
                "this is no serialized cache");
        std::lock_guard lock(cache_mutex);
        while (std::getline(lines, line)) cached_kernels.insert(line);
    });
}
