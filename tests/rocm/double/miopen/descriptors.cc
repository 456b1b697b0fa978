// MIOpen's calls for handles and descriptors.
#include "double/library.h"
#include "double/miopen/convolution.h"
#include "double/miopen/handle.h"
#include "runtime/objects.h"

using namespace standin;

namespace {

std::vector<int64_t> at_least(int least, const int* values, int count, const char* reason) {
    require(values && count > 0, miopenStatusBadParm, "an array is null or empty");
    for (int i = 0; i < count; ++i) require(values[i] >= least, miopenStatusBadParm, reason);
    return {values, values + count};
}

Tensor tensor_of(miopenDataType_t type, const int* lengths, int rank) {
    return {type, at_least(1, lengths, rank, "lengths must be positive"), {}};
}

// MIOPEN_CONVOLUTION_ATTRIB_MATH_TYPE, of releases after 7.2. 0 allows TF32, and 1 does not.
constexpr unsigned math_type = 3;

bool has_tf32() {
    return !is_rocm_6();
}

}  // namespace

miopenStatus_t miopenCreateWithStream(miopenHandle_t* handle, hipStream_t stream) {
    const int device = current_device();
    return dnn_call(__func__, format("device=%d stream=%p", device, stream), [&, name = __func__] {
        require(handle, miopenStatusBadParm, "nowhere to put the result");
        stream_for(stream, device, "handle", miopenStatusBadParm);
        exit_if_hipblaslt_cannot_start(name);
        const HandleMemory memory(32 << 20, name, miopenStatusAllocFailed);
        publish(handle, std::make_shared<DnnHandle>(DnnHandle{device, stream, memory}));
    });
}

miopenStatus_t miopenDestroy(miopenHandle_t handle) {
    const auto body = [&, name = __func__] {
        retire<DnnHandle>(handle)->own_memory.free(name, miopenStatusUnknownError);
    };
    return dnn_call(__func__, format("handle=%p", handle), body, OnFailure::finish);
}

miopenStatus_t miopenSetStream(miopenHandle_t handle, hipStream_t stream) {
    return dnn_call(__func__, format("handle=%p stream=%p", handle, stream), [&] {
        const auto state = lookup<DnnHandle>(handle);
        stream_for(stream, state->device, "handle", miopenStatusBadParm);
        state->stream = stream;
    });
}

const char* miopenGetErrorString(miopenStatus_t status) {
    log_line(__func__);
    switch (status) {
        STANDIN_NAME(miopenStatusSuccess);
        STANDIN_NAME(miopenStatusNotInitialized);
        STANDIN_NAME(miopenStatusInvalidValue);
        STANDIN_NAME(miopenStatusBadParm);
        STANDIN_NAME(miopenStatusAllocFailed);
        STANDIN_NAME(miopenStatusInternalError);
        STANDIN_NAME(miopenStatusNotImplemented);
        STANDIN_NAME(miopenStatusUnknownError);
        STANDIN_NAME(miopenStatusUnsupportedOp);
    }
    return "Unknown error status";
}

miopenStatus_t miopenCreateTensorDescriptor(miopenTensorDescriptor_t* tensor) {
    return dnn_call(__func__, "", [&] { publish(tensor, std::make_shared<Tensor>()); });
}

miopenStatus_t miopenSetTensorDescriptor(miopenTensorDescriptor_t tensor, miopenDataType_t type,
                                         int rank, const int* lengths, const int* strides) {
    return dnn_call(__func__, "", [&] {
        Tensor value = tensor_of(type, lengths, rank);
        value.strides = strides ? at_least(1, strides, rank, "strides must be positive")
                                : value.packed_strides(false);
        *lookup<Tensor>(tensor) = value;
    });
}

miopenStatus_t miopenSetNdTensorDescriptorWithLayout(miopenTensorDescriptor_t tensor,
                                                     miopenDataType_t type,
                                                     miopenTensorLayout_t layout,
                                                     const int* lengths, int rank) {
    return dnn_call(__func__, "", [&] {
        const bool flat = layout == miopenTensorNCHW || layout == miopenTensorNHWC;
        const bool solid = layout == miopenTensorNCDHW || layout == miopenTensorNDHWC;
        require((flat && rank == 4) || (solid && rank == 5), miopenStatusBadParm,
                "the layout does not match the rank");
        Tensor value = tensor_of(type, lengths, rank);
        value.strides =
            value.packed_strides(layout == miopenTensorNHWC || layout == miopenTensorNDHWC);
        *lookup<Tensor>(tensor) = value;
    });
}

miopenStatus_t miopenDestroyTensorDescriptor(miopenTensorDescriptor_t tensor) {
    return dnn_call(
        __func__, "", [&] { retire<Tensor>(tensor); }, OnFailure::finish);
}

miopenStatus_t miopenCreateConvolutionDescriptor(miopenConvolutionDescriptor_t* convolution) {
    return dnn_call(__func__, "", [&] { publish(convolution, std::make_shared<Geometry>()); });
}

miopenStatus_t miopenInitConvolutionNdDescriptor(miopenConvolutionDescriptor_t convolution,
                                                 int rank, const int* padding, const int* stride,
                                                 const int* dilation,
                                                 miopenConvolutionMode_t mode) {
    return dnn_call(__func__, "", [&] {
        require(rank == 2 || rank == 3, miopenStatusBadParm, "a convolution has 2 or 3 dimensions");
        require(mode == miopenConvolution, miopenStatusNotImplemented,
                "the double has only the mode miopenConvolution");
        // This also puts the group count back to 1.
        *lookup<Geometry>(convolution) = {
            at_least(0, padding, rank, "padding must not be negative"),
            at_least(1, stride, rank, "strides must be positive"),
            at_least(1, dilation, rank, "dilations must be positive")};
        lookup<Geometry>(convolution)->allows_tf32 =
            has_tf32() && std::getenv("MIOPEN_TF32_OVERRIDE");
    });
}

miopenStatus_t miopenSetConvolutionGroupCount(miopenConvolutionDescriptor_t convolution,
                                              int groups) {
    return dnn_call(__func__, "", [&] {
        require(groups > 0, miopenStatusBadParm, "the group count must be positive");
        lookup<Geometry>(convolution)->groups = groups;
    });
}

miopenStatus_t miopenSetConvolutionAttribute(miopenConvolutionDescriptor_t convolution,
                                             miopenConvolutionAttrib_t attribute, int value) {
    return dnn_call(__func__, "", [&] {
        const auto geometry = lookup<Geometry>(convolution);
        if (attribute == math_type && has_tf32()) return void(geometry->allows_tf32 = value == 0);
        // This one only chooses among kernels.
        require(attribute == MIOPEN_CONVOLUTION_ATTRIB_FP16_ALT_IMPL && value >= -1 && value <= 1,
                miopenStatusBadParm, "unknown attribute or value");
    });
}

miopenStatus_t miopenDestroyConvolutionDescriptor(miopenConvolutionDescriptor_t convolution) {
    return dnn_call(
        __func__, "", [&] { retire<Geometry>(convolution); }, OnFailure::finish);
}
