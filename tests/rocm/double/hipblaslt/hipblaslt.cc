// hipBLASLt's calls. The arithmetic is that of the double of rocBLAS.
#include "api/hipblaslt.h"

#include <cstring>
#include <set>

#include "double/library.h"
#include "double/rocblas/gemm.h"
#include "runtime/objects.h"

using namespace standin;

namespace {

constexpr hipblasStatus_t invalid = HIPBLAS_STATUS_INVALID_VALUE;
constexpr hipblasStatus_t internal = HIPBLAS_STATUS_INTERNAL_ERROR;

// The workspace of each kernel, in the order of the ranking.
constexpr size_t workspace_of_kernel[] = {4096, 0};

struct Handle {
    static constexpr const char* kind = "hipBLASLt handle";
    static constexpr unsigned bad_handle = HIPBLAS_STATUS_NOT_INITIALIZED;

    int device;
    HandleMemory flags;
};

struct Layout {
    static constexpr const char* kind = "hipBLASLt layout";
    static constexpr unsigned bad_handle = invalid;

    rocblas_datatype type;
    int64_t rows, columns, leading;
    int32_t batch = 1;
    int64_t stride = 0;
};

struct Product {
    static constexpr const char* kind = "hipBLASLt product";
    static constexpr unsigned bad_handle = invalid;

    hipblasComputeType_t compute_type;
    hipblasOperation_t op_a = HIPBLAS_OP_N, op_b = HIPBLAS_OP_N;
    unsigned epilogue = HIPBLASLT_EPILOGUE_DEFAULT;
    const void* bias = nullptr;
    // The real default depends on the other types.
    hipDataType bias_type = HIP_R_32F;
};

struct Preference {
    static constexpr const char* kind = "hipBLASLt preference";
    static constexpr unsigned bad_handle = invalid;

    uint64_t max_workspace_bytes = 0;
};

template <class Body>
hipblasStatus_t lt_call(const char* name, const std::string& details, Body body) {
    return call(name, details, internal, OnFailure::skip, body);
}

template <class Object>
hipblasStatus_t destroy(const char* name, const void* handle) {
    return call(name, "", internal, OnFailure::finish, [&] { retire<Object>(handle); });
}

template <class T>
void read_into(T& field, const void* value, size_t bytes) {
    require(value && bytes == sizeof field, invalid, "the attribute has another size");
    std::memcpy(&field, value, bytes);
}

rocblas_datatype type_of(hipDataType type) {
    switch (type) {
        case HIP_R_32F:
            return rocblas_datatype_f32_r;
        case HIP_R_64F:
            return rocblas_datatype_f64_r;
        case HIP_R_16F:
            return rocblas_datatype_f16_r;
        case HIP_R_16BF:
            return rocblas_datatype_bf16_r;
    }
    throw Refusal{invalid, "unknown type"};
}

// Of A, B, C and D.
struct Layouts {
    Layout a, b, c, d;

    Layouts(const void* a, const void* b, const void* c, const void* d)
        : a(*lookup<Layout>(a)),
          b(*lookup<Layout>(b)),
          c(*lookup<Layout>(c)),
          d(*lookup<Layout>(d)) {}
};

// The product without its addresses and scalars.
Gemm describe(const Product& product, const Layouts& layouts) {
    const auto& [a, b, c, d] = layouts;
    const bool flips_a = product.op_a == HIPBLAS_OP_T, flips_b = product.op_b == HIPBLAS_OP_T;
    const int64_t k = flips_a ? a.rows : a.columns;
    require((flips_a ? a.columns : a.rows) == d.rows && (flips_b ? b.columns : b.rows) == k &&
                (flips_b ? b.rows : b.columns) == d.columns && c.rows == d.rows &&
                c.columns == d.columns,
            invalid, "the shapes do not go together");
    require(a.batch == d.batch && b.batch == d.batch && c.batch == d.batch, invalid,
            "the batches differ");
    const auto matrices = [](const Layout& layout, bool flips) {
        return Matrices{nullptr, layout.type, layout.leading, layout.stride,
                        flips ? rocblas_operation_transpose : rocblas_operation_none};
    };
    Gemm gemm{d.rows, d.columns, k, d.batch, matrices(a, flips_a), matrices(b, flips_b),
              matrices(c, false), matrices(d, false)};
    gemm.rounds_inputs = product.compute_type == HIPBLAS_COMPUTE_32F_FAST_TF32;
    if (product.epilogue & HIPBLASLT_EPILOGUE_RELU) gemm.activation = Activation::relu;
    if (product.epilogue & HIPBLASLT_EPILOGUE_GELU) gemm.activation = Activation::gelu_tanh;
    if (product.epilogue & HIPBLASLT_EPILOGUE_BIAS) {
        require(product.bias, invalid, "the bias is null");
        require(type_of(product.bias_type) == d.type, invalid, "the bias has another type than D");
        gemm.bias = product.bias;
    }
    return gemm;
}

// Null if this GPU has none. Only the MI300 and later have f64 and TF32.
GemmKernel kernel_for(const Product& product, const Gemm& gemm) {
    if (product.compute_type != HIPBLAS_COMPUTE_32F && !is_processor({"gfx942", "gfx950"})) {
        return nullptr;
    }
    const bool is_double = product.compute_type == HIPBLAS_COMPUTE_64F;
    return find_gemm_kernel(gemm, is_double ? rocblas_datatype_f64_r : rocblas_datatype_f32_r);
}

// A kernel is loaded at its first launch on a device.
void load_kernel(const std::string& which, const char* caller) {
    static std::mutex mutex;
    static auto& loaded = *new std::set<std::pair<int, std::string>>;
    std::lock_guard lock(mutex);
    if (loaded.count({current_device(), which})) return;
    hidden_call("hipModuleLoad", caller, internal);
    loaded.insert({current_device(), which});
}

}  // namespace

hipblasStatus_t hipblasLtCreate(hipblasLtHandle_t* handle) {
    return lt_call(__func__, format("device=%d", current_device()), [&, name = __func__] {
        exit_if_hipblaslt_cannot_start(name);
        const HandleMemory flags(hipblaslt_handle_bytes, name, HIPBLAS_STATUS_ALLOC_FAILED);
        publish(handle, std::make_shared<Handle>(Handle{current_device(), flags}));
    });
}

hipblasStatus_t hipblasLtDestroy(hipblasLtHandle_t handle) {
    const auto body = [&, name = __func__] { retire<Handle>(handle)->flags.free(name, internal); };
    return call(__func__, format("handle=%p", handle), internal, OnFailure::finish, body);
}

hipblasStatus_t hipblasLtMatrixLayoutCreate(hipblasLtMatrixLayout_t* layout, hipDataType type,
                                            uint64_t rows, uint64_t columns, int64_t leading) {
    return lt_call(__func__, "", [&] {
        require(leading >= int64_t(rows), invalid, "the leading dimension is too short");
        publish(layout, std::make_shared<Layout>(
                            Layout{type_of(type), int64_t(rows), int64_t(columns), leading}));
    });
}

hipblasStatus_t hipblasLtMatrixLayoutDestroy(hipblasLtMatrixLayout_t layout) {
    return destroy<Layout>(__func__, layout);
}

hipblasStatus_t hipblasLtMatrixLayoutSetAttribute(hipblasLtMatrixLayout_t layout,
                                                  hipblasLtMatrixLayoutAttribute_t attribute,
                                                  const void* value, size_t bytes) {
    return lt_call(__func__, "", [&] {
        const auto state = lookup<Layout>(layout);
        switch (attribute) {
            case HIPBLASLT_MATRIX_LAYOUT_BATCH_COUNT:
                return read_into(state->batch, value, bytes);
            case HIPBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET:
                return read_into(state->stride, value, bytes);
        }
        throw Refusal{invalid, "unknown attribute"};
    });
}

hipblasStatus_t hipblasLtMatmulDescCreate(hipblasLtMatmulDesc_t* product,
                                          hipblasComputeType_t compute_type,
                                          hipDataType scale_type) {
    return lt_call(__func__, "", [&] {
        require(scale_type == (compute_type == HIPBLAS_COMPUTE_64F ? HIP_R_64F : HIP_R_32F),
                invalid, "the scalars have another type than the sum");
        publish(product, std::make_shared<Product>(Product{compute_type}));
    });
}

hipblasStatus_t hipblasLtMatmulDescDestroy(hipblasLtMatmulDesc_t product) {
    return destroy<Product>(__func__, product);
}

hipblasStatus_t hipblasLtMatmulDescSetAttribute(hipblasLtMatmulDesc_t product,
                                                hipblasLtMatmulDescAttributes_t attribute,
                                                const void* value, size_t bytes) {
    return lt_call(__func__, "", [&] {
        const auto state = lookup<Product>(product);
        switch (attribute) {
            case HIPBLASLT_MATMUL_DESC_TRANSA:
                return read_into(state->op_a, value, bytes);
            case HIPBLASLT_MATMUL_DESC_TRANSB:
                return read_into(state->op_b, value, bytes);
            case HIPBLASLT_MATMUL_DESC_EPILOGUE:
                return read_into(state->epilogue, value, bytes);
            case HIPBLASLT_MATMUL_DESC_BIAS_POINTER:
                return read_into(state->bias, value, bytes);
            case HIPBLASLT_MATMUL_DESC_BIAS_DATA_TYPE:
                return read_into(state->bias_type, value, bytes);
        }
        throw Refusal{invalid, "unknown attribute"};
    });
}

hipblasStatus_t hipblasLtMatmulPreferenceCreate(hipblasLtMatmulPreference_t* preference) {
    return lt_call(__func__, "", [&] { publish(preference, std::make_shared<Preference>()); });
}

hipblasStatus_t hipblasLtMatmulPreferenceDestroy(hipblasLtMatmulPreference_t preference) {
    return destroy<Preference>(__func__, preference);
}

hipblasStatus_t hipblasLtMatmulPreferenceSetAttribute(
    hipblasLtMatmulPreference_t preference, hipblasLtMatmulPreferenceAttributes_t attribute,
    const void* value, size_t bytes) {
    return lt_call(__func__, "", [&] {
        require(attribute == HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, invalid,
                "unknown attribute");
        read_into(lookup<Preference>(preference)->max_workspace_bytes, value, bytes);
    });
}

hipblasStatus_t hipblasLtMatmulAlgoGetHeuristic(
    hipblasLtHandle_t handle, hipblasLtMatmulDesc_t product, hipblasLtMatrixLayout_t a,
    hipblasLtMatrixLayout_t b, hipblasLtMatrixLayout_t c, hipblasLtMatrixLayout_t d,
    hipblasLtMatmulPreference_t preference, int wanted, hipblasLtMatmulHeuristicResult_t* results,
    int* count) {
    return lt_call(__func__, format("wanted=%d", wanted), [&] {
        require(wanted > 0 && results && count, invalid, "no room for a result");
        require_current(lookup<Handle>(handle)->device, "handle", internal);
        const auto state = lookup<Product>(product);
        const uint64_t limit = lookup<Preference>(preference)->max_workspace_bytes;
        *count = 0;
        if (!kernel_for(*state, describe(*state, {a, b, c, d}))) return;
        for (uint8_t index = 0; index < std::size(workspace_of_kernel); ++index) {
            const size_t bytes = workspace_of_kernel[index];
            if (bytes > limit || *count == wanted) continue;
            results[(*count)++] = {{{index}, limit}, bytes, HIPBLAS_STATUS_SUCCESS, {}};
        }
    });
}

hipblasStatus_t hipblasLtMatmul(hipblasLtHandle_t handle, hipblasLtMatmulDesc_t product,
                                const void* alpha, const void* a, hipblasLtMatrixLayout_t a_layout,
                                const void* b, hipblasLtMatrixLayout_t b_layout, const void* beta,
                                const void* c, hipblasLtMatrixLayout_t c_layout, void* d,
                                hipblasLtMatrixLayout_t d_layout,
                                const hipblasLtMatmulAlgo_t* algorithm, void* workspace,
                                size_t workspace_bytes, hipStream_t stream_handle) {
    const unsigned index = algorithm ? algorithm->data[0] : 0;
    const std::string details =
        format("handle=%p stream=%p kernel=%u", handle, stream_handle, index);
    return lt_call(__func__, details, [&, name = __func__] {
        const auto state = lookup<Handle>(handle);
        const auto settings = lookup<Product>(product);
        Gemm gemm = describe(*settings, {a_layout, b_layout, c_layout, d_layout});
        const GemmKernel kernel = kernel_for(*settings, gemm);
        require(kernel && index < std::size(workspace_of_kernel), internal, "no such kernel");
        require(alpha && beta && a && b && c && d, invalid, "an argument is null");
        const Extent scratch{"the workspace", workspace, workspace_of_kernel[index]};
        require(workspace_bytes >= scratch.bytes, invalid, "the workspace is too small");

        const auto scalar = [&](const void* value) -> double {
            const bool is_double = settings->compute_type == HIPBLAS_COMPUTE_64F;
            return is_double ? *static_cast<const double*>(value)
                             : *static_cast<const float*>(value);
        };
        gemm.alpha = scalar(alpha);
        gemm.beta = scalar(beta);
        gemm.a.data = a;
        gemm.b.data = b;
        gemm.c.data = c;
        gemm.d.data = d;

        const Stream stream = stream_for(stream_handle, state->device, "handle", internal);
        load_kernel(format("%u %u %u", gemm.a.type, gemm.d.type, index), name);
        state->flags.enqueue(stream, name, [=, device = state->device] {
            scratch.check(device);
            if (scratch.bytes) std::memset(workspace, junk, scratch.bytes);
            kernel(gemm, device);
        });
    });
}
