// rocBLAS's calls.
#include "api/rocblas.h"

#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <mutex>
#include <set>

#include "double/library.h"
#include "double/rocblas/gemm.h"
#include "runtime/objects.h"

namespace standin {
namespace {

struct Handle {
    static constexpr const char* kind = "rocBLAS handle";
    static constexpr unsigned bad_handle = rocblas_status_invalid_handle;

    int device;
    void* own_workspace;
    hipStream_t stream = nullptr;
    Extent workspace = {"the workspace", nullptr, 0};
    rocblas_math_mode math_mode = rocblas_default_math;
    // The device memory in which hipBLASLt's kernels keep flags, if this handle holds one of hipBLASLt.
    std::optional<HandleMemory> flags = {};
};

// The indices of the solutions that every product has.
constexpr int32_t other_solutions[] = {-7, 12};

const char* version() {
    const char* chosen = std::getenv("ROCM_STANDIN_ROCBLAS_VERSION");
    return chosen ? chosen : is_rocm_6() ? "4.4.1.0" : "5.2.0.0";
}

bool has_hipblaslt() {
    return !is_rocm_6() && is_processor({"gfx950", "gfx1200", "gfx1201"});
}

bool passes_to_hipblaslt(rocblas_datatype type) {
    if (const char* setting = std::getenv("ROCBLAS_USE_HIPBLASLT")) {
        const bool is_complex = type == rocblas_datatype_f32_c || type == rocblas_datatype_f64_c;
        return has_hipblaslt() && setting[0] == '1' && !is_complex;
    }
    const bool is_short = type == rocblas_datatype_f16_r || type == rocblas_datatype_bf16_r;
    const auto other = is_processor({"gfx950"}) ? rocblas_datatype_f64_r : rocblas_datatype_f32_r;
    return has_hipblaslt() && (is_short || type == other);
}

// An older rocBLAS has one table of kernels, that of the first processor to use it.
void require_own_table() {
    static const Processor* first = devices()[current_device()].target.processor;
    require(is_processor({first->name}) || strverscmp(version(), "5.5") >= 0,
            rocblas_status_internal_error, "the table of kernels is that of another processor");
}

template <class Body>
rocblas_status blas_call(const char* name, const std::string& details, Body body,
                         OnFailure policy = OnFailure::skip) {
    return call(name, details, rocblas_status_internal_error, policy, body);
}

void abort_without_tensile_index() {
    const auto exists = [](const std::string& path) { return access(path.c_str(), R_OK) == 0; };
    const char* chosen = std::getenv("ROCBLAS_TENSILE_LIBPATH");
    std::string folder = chosen ? chosen
                                : folder_of(reinterpret_cast<void*>(&abort_without_tensile_index)) +
                                      "/rocblas/library";
    const std::string processor =
        devices().empty() ? "none" : devices()[current_device()].target.processor->name;
    if (exists(folder + '/' + processor)) folder += '/' + processor;
    for (const std::string& suffix : {"_lazy_" + processor, '_' + processor, std::string()}) {
        if (exists(folder + "/TensileLibrary" + suffix + ".dat")) return;
    }
    std::fprintf(stderr, "rocBLAS error: Cannot read %s/TensileLibrary.dat for GPU arch : %s\n",
                 folder.c_str(), processor.c_str());
    std::abort();
}

// Loads the kernels for one kind of problem, or for "all", unless this device has them.
void load_kernels(const std::string& which, const char* caller) {
    static std::mutex mutex;
    static auto& loaded = *new std::set<std::pair<int, std::string>>;
    std::lock_guard lock(mutex);
    const int device = current_device();
    if (loaded.count({device, "all"}) || loaded.count({device, which})) return;
    abort_without_tensile_index();
    hidden_call("hipModuleLoadData", caller, rocblas_status_internal_error);
    loaded.insert({device, which});
}

std::complex<double> read_scalar(const void* scalar, rocblas_datatype type) {
    const auto allocation = allocation_at(scalar);
    require(scalar && (!allocation || allocation->memory == Memory::pinned),
            rocblas_status_invalid_pointer, "alpha and beta must be in host memory");
    switch (type) {
        case rocblas_datatype_f64_r:
            return *static_cast<const double*>(scalar);
        case rocblas_datatype_f32_c:
            return *static_cast<const std::complex<float>*>(scalar);
        case rocblas_datatype_f64_c:
            return *static_cast<const std::complex<double>*>(scalar);
        default:
            return *static_cast<const float*>(scalar);
    }
}

void check_sizes(const Gemm& gemm) {
    for (const rocblas_operation operation : {gemm.a.operation, gemm.b.operation}) {
        require(operation >= rocblas_operation_none &&
                    operation <= rocblas_operation_conjugate_transpose,
                rocblas_status_invalid_value, "unknown operation");
    }
    require(gemm.m >= 0 && gemm.n >= 0 && gemm.k >= 0 && gemm.batch >= 0,
            rocblas_status_invalid_size, "a size is negative");
    const int64_t a_rows = gemm.a.operation == rocblas_operation_none ? gemm.m : gemm.k;
    const int64_t b_rows = gemm.b.operation == rocblas_operation_none ? gemm.k : gemm.n;
    require(gemm.a.leading >= a_rows && gemm.b.leading >= b_rows && gemm.c.leading >= gemm.m &&
                gemm.d.leading >= gemm.m,
            rocblas_status_invalid_size, "a leading dimension is too short");
}

void check_pointers(const Gemm& gemm) {
    require(gemm.d.data && (gemm.c.data || gemm.beta == 0.0) &&
                ((gemm.a.data && gemm.b.data) || gemm.alpha == 0.0),
            rocblas_status_invalid_pointer, "an operand is null");
    require(gemm.c.data != gemm.d.data || gemm.c.leading == gemm.d.leading,
            rocblas_status_invalid_size, "C is D, but ldc is not ldd");
}

}  // namespace
}  // namespace standin

using namespace standin;

void rocblas_initialize() {
    log_line(format("%s device=%d", __func__, current_device()));
    try {
        load_kernels("all", __func__);
    } catch (const Refusal& refusal) {
        complain(__func__, refusal.reason);
    }
}

rocblas_status rocblas_create_handle(rocblas_handle* handle) {
    return blas_call(__func__, format("device=%d", current_device()), [&, name = __func__] {
        require(handle, rocblas_status_invalid_handle, "nowhere to put the result");
        if (has_hipblaslt()) exit_if_hipblaslt_cannot_start(name);
        void* workspace = hidden_allocate(32 << 20, name, rocblas_status_memory_error);
        const auto state = std::make_shared<Handle>(Handle{current_device(), workspace});
        if (has_hipblaslt()) {
            state->flags.emplace(hipblaslt_handle_bytes, name, rocblas_status_memory_error);
        }
        publish(handle, state);
    });
}

rocblas_status rocblas_destroy_handle(rocblas_handle handle) {
    const auto body = [&, name = __func__] {
        const auto state = retire<Handle>(handle);
        hidden_free(state->own_workspace, name, rocblas_status_internal_error);
        if (state->flags) state->flags->free(name, rocblas_status_internal_error);
    };
    return blas_call(__func__, format("handle=%p", handle), body, OnFailure::finish);
}

rocblas_status rocblas_set_atomics_mode(rocblas_handle handle, rocblas_atomics_mode mode) {
    return blas_call(__func__, format("handle=%p mode=%u", handle, mode),
                     [&] { lookup<Handle>(handle); });
}

rocblas_status rocblas_get_version_string(char* text, size_t bytes) {
    return blas_call(__func__, "", [&] {
        require(text && bytes > std::strlen(version()), rocblas_status_invalid_size, "no room");
        std::strcpy(text, version());
    });
}

rocblas_status rocblas_set_math_mode(rocblas_handle handle, rocblas_math_mode mode) {
    return blas_call(__func__, format("handle=%p mode=%u", handle, mode),
                     [&] { lookup<Handle>(handle)->math_mode = mode; });
}

rocblas_status rocblas_set_stream(rocblas_handle handle, hipStream_t stream) {
    return blas_call(__func__, format("handle=%p stream=%p", handle, stream), [&] {
        require(!stream || find_object(Stream::kind, stream), rocblas_status_invalid_value,
                "not a live stream");
        lookup<Handle>(handle)->stream = stream;
    });
}

rocblas_status rocblas_set_workspace(rocblas_handle handle, void* workspace, size_t bytes) {
    return blas_call(__func__, format("handle=%p bytes=%zu", handle, bytes), [&, name = __func__] {
        const auto state = lookup<Handle>(handle);
        hidden_free(state->own_workspace, name, rocblas_status_internal_error);
        state->own_workspace = nullptr;
        state->workspace.start = workspace;
        state->workspace.bytes = workspace ? bytes : 0;
    });
}

const char* rocblas_status_to_string(rocblas_status status) {
    log_line(__func__);
    switch (status) {
        STANDIN_NAME(rocblas_status_success);
        STANDIN_NAME(rocblas_status_invalid_handle);
        STANDIN_NAME(rocblas_status_not_implemented);
        STANDIN_NAME(rocblas_status_invalid_pointer);
        STANDIN_NAME(rocblas_status_invalid_size);
        STANDIN_NAME(rocblas_status_memory_error);
        STANDIN_NAME(rocblas_status_internal_error);
        STANDIN_NAME(rocblas_status_invalid_value);
    }
    return "<undefined rocblas_status value>";
}

rocblas_status rocblas_gemm_strided_batched_ex(
    rocblas_handle handle, rocblas_operation op_a, rocblas_operation op_b, int32_t m, int32_t n,
    int32_t k, const void* alpha, const void* a, rocblas_datatype a_type, int32_t lda,
    int64_t stride_a, const void* b, rocblas_datatype b_type, int32_t ldb, int64_t stride_b,
    const void* beta, const void* c, rocblas_datatype c_type, int32_t ldc, int64_t stride_c,
    void* d, rocblas_datatype d_type, int32_t ldd, int64_t stride_d, int32_t batch,
    rocblas_datatype compute_type, rocblas_gemm_algo algorithm, int32_t solution, uint32_t flags) {
    const std::string details =
        format("device=%d m=%d n=%d k=%d batch=%d d_type=%u solution=%d", current_device(), m, n, k,
               batch, d_type, solution);
    return blas_call(__func__, details, [&, name = __func__] {
        const auto state = lookup<Handle>(handle);
        Gemm gemm{m,
                  n,
                  k,
                  batch,
                  {a, a_type, lda, stride_a, op_a},
                  {b, b_type, ldb, stride_b, op_b},
                  {c, c_type, ldc, stride_c},
                  {d, d_type, ldd, stride_d}};
        check_sizes(gemm);
        if (!m || !n || !batch) return;

        const GemmKernel kernel = find_gemm_kernel(gemm, compute_type);
        require(kernel, rocblas_status_not_implemented, "no kernel for these types");
        require(flags == 0, rocblas_status_not_implemented, "the double has no flags");
        require(algorithm == rocblas_gemm_algo_standard
                    ? solution == 0
                    : std::count(std::begin(other_solutions), std::end(other_solutions), solution),
                rocblas_status_invalid_value, "no such solution");
        gemm.rounds_inputs = state->math_mode == rocblas_xf32_xdl_math_op && is_processor({"gfx942"});
        if (k) gemm.alpha = read_scalar(alpha, compute_type);
        gemm.beta = read_scalar(beta, compute_type);
        check_pointers(gemm);

        const Stream stream =
            stream_for(state->stream, state->device, "handle", rocblas_status_internal_error);
        load_kernels(format("%u %u %u %u %d", a_type, d_type, op_a, op_b, solution), name);
        require_own_table();
        const Extent own{"the handle's memory", state->own_workspace,
                         state->own_workspace ? 1u : 0u};
        const auto work = [=, device = state->device, workspace = state->workspace] {
            own.check(device);
            workspace.check(device);
            // Any GEMM may write here. A page of junk shows that, and is cheap.
            if (workspace.bytes)
                std::memset(const_cast<void*>(workspace.start), junk,
                            std::min<size_t>(workspace.bytes, 4096));
            kernel(gemm, device);
        };
        if (!passes_to_hipblaslt(a_type)) return void(stream.enqueue(name, work));
        log_line(format("hipMallocAsync device=%d by=%s", state->device, name));
        state->flags->enqueue(stream, name, work);
    });
}

rocblas_status rocblas_gemm_strided_batched_ex_get_solutions(
    rocblas_handle handle, rocblas_operation, rocblas_operation, int32_t, int32_t, int32_t,
    const void*, const void* a, rocblas_datatype, int32_t, int64_t, const void* b, rocblas_datatype,
    int32_t, int64_t, const void*, const void* c, rocblas_datatype, int32_t, int64_t, void* d,
    rocblas_datatype, int32_t, int64_t, int32_t, rocblas_datatype, rocblas_gemm_algo, uint32_t,
    int32_t* solutions, int32_t* count) {
    return blas_call(__func__, "", [&] {
        require_current(lookup<Handle>(handle)->device, "handle", rocblas_status_internal_error);
        require(a && b && c && d && count, rocblas_status_invalid_pointer, "a pointer is null");
        abort_without_tensile_index();
        const int32_t total = std::size(other_solutions);
        if (!solutions) *count = total;
        if (solutions) std::copy_n(other_solutions, std::min(*count, total), solutions);
    });
}
