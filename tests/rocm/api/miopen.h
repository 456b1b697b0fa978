// The part of MIOpen's interface that the double implements.
#pragma once

#include "api/hip.h"

enum miopenStatus_t : unsigned {
    miopenStatusSuccess = 0,
    miopenStatusNotInitialized = 1,
    miopenStatusInvalidValue = 2,
    miopenStatusBadParm = 3,
    miopenStatusAllocFailed = 4,
    miopenStatusInternalError = 5,
    miopenStatusNotImplemented = 6,
    miopenStatusUnknownError = 7,
    miopenStatusUnsupportedOp = 8,
};

enum miopenDataType_t : unsigned {
    miopenHalf = 0,
    miopenFloat = 1,
    miopenBFloat16 = 5,
    miopenDouble = 6,
};

enum miopenTensorLayout_t : unsigned {
    miopenTensorNCHW = 0,
    miopenTensorNHWC = 1,
    miopenTensorNCDHW = 7,
    miopenTensorNDHWC = 8,
};

enum miopenConvolutionMode_t : unsigned {
    miopenConvolution = 0,
};

enum miopenConvolutionAttrib_t : unsigned {
    MIOPEN_CONVOLUTION_ATTRIB_FP16_ALT_IMPL = 0,
};

enum miopenConvAlgorithm_t : unsigned {
    miopenConvolutionAlgoGEMM = 0,
    miopenConvolutionAlgoDirect = 1,
    miopenConvolutionAlgoWinograd = 3,
    miopenConvolutionAlgoImplicitGEMM = 5,
};

enum miopenProblemDirection_t : unsigned {
    miopenProblemDirectionForward = 0,
    miopenProblemDirectionBackward = 1,
    miopenProblemDirectionBackwardWeights = 2,
};

enum miopenTensorArgumentId_t : unsigned {
    miopenTensorConvolutionX = 1,
    miopenTensorConvolutionW = 2,
    miopenTensorConvolutionY = 3,
};

struct miopenConvSolution_t {
    float time;
    size_t workspace_size;
    uint64_t solution_id;
    miopenConvAlgorithm_t algorithm;
};

using miopenHandle_t = struct miopenHandle*;
using miopenTensorDescriptor_t = struct miopenTensorDescriptor*;
using miopenConvolutionDescriptor_t = struct miopenConvolutionDescriptor*;
using miopenProblem_t = struct miopenProblem*;
using miopenFindOptions_t = struct miopenFindOptions*;
using miopenSolution_t = struct miopenSolution*;

extern "C" {
miopenStatus_t miopenCreateWithStream(miopenHandle_t* handle, hipStream_t stream);
miopenStatus_t miopenDestroy(miopenHandle_t handle);
miopenStatus_t miopenSetStream(miopenHandle_t handle, hipStream_t stream);
const char* miopenGetErrorString(miopenStatus_t status);

miopenStatus_t miopenCreateTensorDescriptor(miopenTensorDescriptor_t* tensor);
miopenStatus_t miopenSetTensorDescriptor(miopenTensorDescriptor_t tensor, miopenDataType_t type,
                                         int rank, const int* lengths, const int* strides);
miopenStatus_t miopenSetNdTensorDescriptorWithLayout(miopenTensorDescriptor_t tensor,
                                                     miopenDataType_t type,
                                                     miopenTensorLayout_t layout,
                                                     const int* lengths, int rank);
miopenStatus_t miopenDestroyTensorDescriptor(miopenTensorDescriptor_t tensor);

miopenStatus_t miopenCreateConvolutionDescriptor(miopenConvolutionDescriptor_t* convolution);
miopenStatus_t miopenInitConvolutionNdDescriptor(miopenConvolutionDescriptor_t convolution,
                                                 int rank, const int* padding, const int* stride,
                                                 const int* dilation, miopenConvolutionMode_t mode);
miopenStatus_t miopenSetConvolutionGroupCount(miopenConvolutionDescriptor_t convolution,
                                              int groups);
miopenStatus_t miopenSetConvolutionAttribute(miopenConvolutionDescriptor_t convolution,
                                             miopenConvolutionAttrib_t attribute, int value);
miopenStatus_t miopenDestroyConvolutionDescriptor(miopenConvolutionDescriptor_t convolution);

miopenStatus_t miopenConvolutionForwardGetSolutionCount(
    miopenHandle_t handle, miopenTensorDescriptor_t w_desc, miopenTensorDescriptor_t x_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t y_desc, size_t* count);
miopenStatus_t miopenConvolutionForwardGetSolution(miopenHandle_t handle,
                                                   miopenTensorDescriptor_t w_desc,
                                                   miopenTensorDescriptor_t x_desc,
                                                   miopenConvolutionDescriptor_t convolution,
                                                   miopenTensorDescriptor_t y_desc, size_t capacity,
                                                   size_t* count, miopenConvSolution_t* solutions);
miopenStatus_t miopenConvolutionForwardGetSolutionWorkspaceSize(
    miopenHandle_t handle, miopenTensorDescriptor_t w_desc, miopenTensorDescriptor_t x_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t y_desc, uint64_t solution,
    size_t* bytes);
miopenStatus_t miopenConvolutionForwardCompileSolution(
    miopenHandle_t handle, miopenTensorDescriptor_t w_desc, miopenTensorDescriptor_t x_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t y_desc, uint64_t solution);
miopenStatus_t miopenConvolutionForwardImmediate(miopenHandle_t handle,
                                                 miopenTensorDescriptor_t w_desc, const void* w,
                                                 miopenTensorDescriptor_t x_desc, const void* x,
                                                 miopenConvolutionDescriptor_t convolution,
                                                 miopenTensorDescriptor_t y_desc, void* y,
                                                 void* workspace, size_t workspace_bytes,
                                                 uint64_t solution);

miopenStatus_t miopenConvolutionBackwardDataGetSolutionCount(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t w_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t dx_desc, size_t* count);
miopenStatus_t miopenConvolutionBackwardDataGetSolution(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t w_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t dx_desc, size_t capacity,
    size_t* count, miopenConvSolution_t* solutions);
miopenStatus_t miopenConvolutionBackwardDataGetSolutionWorkspaceSize(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t w_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t dx_desc, uint64_t solution,
    size_t* bytes);
miopenStatus_t miopenConvolutionBackwardDataCompileSolution(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t w_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t dx_desc, uint64_t solution);
miopenStatus_t miopenConvolutionBackwardDataImmediate(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, const void* dy,
    miopenTensorDescriptor_t w_desc, const void* w, miopenConvolutionDescriptor_t convolution,
    miopenTensorDescriptor_t dx_desc, void* dx, void* workspace, size_t workspace_bytes,
    uint64_t solution);

miopenStatus_t miopenConvolutionBackwardWeightsGetSolutionCount(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t x_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t dw_desc, size_t* count);
miopenStatus_t miopenConvolutionBackwardWeightsGetSolution(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t x_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t dw_desc, size_t capacity,
    size_t* count, miopenConvSolution_t* solutions);
miopenStatus_t miopenConvolutionBackwardWeightsGetSolutionWorkspaceSize(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t x_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t dw_desc, uint64_t solution,
    size_t* bytes);
miopenStatus_t miopenConvolutionBackwardWeightsCompileSolution(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t x_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t dw_desc, uint64_t solution);
miopenStatus_t miopenConvolutionBackwardWeightsImmediate(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, const void* dy,
    miopenTensorDescriptor_t x_desc, const void* x, miopenConvolutionDescriptor_t convolution,
    miopenTensorDescriptor_t dw_desc, void* dw, void* workspace, size_t workspace_bytes,
    uint64_t solution);

miopenStatus_t miopenCreateConvProblem(miopenProblem_t* problem,
                                       miopenConvolutionDescriptor_t convolution,
                                       miopenProblemDirection_t direction);
miopenStatus_t miopenDestroyProblem(miopenProblem_t problem);
miopenStatus_t miopenSetProblemTensorDescriptor(miopenProblem_t problem,
                                                miopenTensorArgumentId_t role,
                                                miopenTensorDescriptor_t tensor);
miopenStatus_t miopenCreateFindOptions(miopenFindOptions_t* options);
miopenStatus_t miopenDestroyFindOptions(miopenFindOptions_t options);
miopenStatus_t miopenSetFindOptionWorkspaceLimit(miopenFindOptions_t options, size_t bytes);
miopenStatus_t miopenFindSolutions(miopenHandle_t handle, miopenProblem_t problem,
                                   miopenFindOptions_t options, miopenSolution_t* solutions,
                                   size_t* count, size_t capacity);
miopenStatus_t miopenDestroySolution(miopenSolution_t solution);
miopenStatus_t miopenGetSolutionSolverId(miopenSolution_t solution, uint64_t* id);
miopenStatus_t miopenGetSolverIdConvAlgorithm(uint64_t id, miopenConvAlgorithm_t* algorithm);
}
