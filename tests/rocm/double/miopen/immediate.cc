// MIOpen's immediate mode: five calls for each of three directions.
#include <cstring>

#include "double/library.h"
#include "double/miopen/convolution.h"
#include "double/miopen/handle.h"
#include "double/miopen/solvers.h"
#include "runtime/objects.h"

using namespace standin;

namespace {

miopenConvSolution_t solution_of(const Solver& solver) {
    return {1, solver.workspace_bytes, solver.id, algorithm_of(solver.id)};
}

// Best first.
std::vector<miopenConvSolution_t> solutions_for(const Convolution& problem) {
    std::vector<miopenConvSolution_t> solutions;
    for (const Solver& solver : solvers_for(problem)) {
        if (solver.has_estimate) solutions.push_back(solution_of(solver));
    }
    return solutions;
}

miopenConvSolution_t find_solution(const Convolution& problem, uint64_t id) {
    for (const Solver& solver : solvers_for(problem)) {
        if (solver.id == id) return solution_of(solver);
    }
    throw Refusal{miopenStatusBadParm, format("solution %lu does not apply to this problem", id)};
}

std::string key_of(const Convolution& problem, uint64_t id) {
    return format("%s solution=%lu", problem.describe().c_str(), id);
}

// The arguments that all fifteen calls have, in one order.
struct Request {
    const char* name;
    Direction direction;
    miopenHandle_t handle;
    miopenConvolutionDescriptor_t geometry;
    miopenTensorDescriptor_t x, w, y;

    template <class Body>
    miopenStatus_t serve(const std::string& details, Body body) const {
        return dnn_call(name, format("handle=%p", handle) + details, [&] {
            const Convolution problem{direction, *lookup<Geometry>(geometry), *lookup<Tensor>(x),
                                      *lookup<Tensor>(w), *lookup<Tensor>(y)};
            problem.validate();
            body(*lookup<DnnHandle>(handle), problem);
        });
    }

    miopenStatus_t count(size_t* count) const {
        return serve("", [&](DnnHandle&, const Convolution& problem) {
            require(count, miopenStatusBadParm, "nowhere to put the result");
            *count = solutions_for(problem).size();
        });
    }

    miopenStatus_t list(size_t capacity, size_t* count, miopenConvSolution_t* solutions) const {
        return serve("", [&](DnnHandle&, const Convolution& problem) {
            require(capacity && count && solutions, miopenStatusBadParm, "no room for a solution");
            const auto all = solutions_for(problem);
            *count = std::min(capacity, all.size());
            std::copy_n(all.begin(), *count, solutions);
        });
    }

    miopenStatus_t workspace_size(uint64_t id, size_t* bytes) const {
        return serve(format(" solution=%lu", id), [&](DnnHandle&, const Convolution& problem) {
            require(bytes, miopenStatusBadParm, "nowhere to put the result");
            *bytes = find_solution(problem, id).workspace_size;
        });
    }

    miopenStatus_t compile(uint64_t id) const {
        return serve(format(" solution=%lu", id), [&](DnnHandle& state,
                                                      const Convolution& problem) {
            const bool direct = find_solution(problem, id).algorithm == miopenConvolutionAlgoDirect;
            require_current(state.device, "handle", miopenStatusUnknownError);
            const std::string key = key_of(problem, id);
            if (direct && !state.prepared.count(key))
                hidden_call("hipModuleLoadData", name, miopenStatusUnknownError);
            state.prepared.insert(key);
        });
    }

    miopenStatus_t execute(const void* x, const void* w, const void* y, void* workspace,
                           size_t workspace_bytes, uint64_t id) const {
        return serve(format(" solution=%lu", id), [&](DnnHandle& state,
                                                      const Convolution& problem) {
            require(x && w && y, miopenStatusBadParm, "a buffer is null");
            const miopenConvSolution_t solution = find_solution(problem, id);
            const std::string key = key_of(problem, id);
            require(state.prepared.count(key), miopenStatusUnknownError,
                    "No invoker was registered: this convolution was not compiled on this handle");
            require((workspace ? workspace_bytes : 0) >= solution.workspace_size,
                    miopenStatusUnknownError, "the workspace is too small");
            const Stream stream =
                stream_for(state.stream, state.device, "handle", miopenStatusUnknownError);
            // Compiling does nothing for the other solvers, which load their kernels when first run.
            if (solution.algorithm != miopenConvolutionAlgoDirect && !state.executed.count(key))
                hidden_call("hipModuleLoadData", name, miopenStatusUnknownError);
            state.executed.insert(key);

            log_line(format("convolution %s", key.c_str()));

            const Extent scratch{"the workspace", workspace, solution.workspace_size};
            // A graph of ROCm 6 loses the last, partial block of a kernel.
            const bool loses_end =
                is_rocm_6() && capture_status(stream) == hipStreamCaptureStatusActive;
            const auto work = [=, device = state.device, own = state.own_memory.start()] {
                // A graph can outlive the handle, which owns the kernels.
                check_access(device, own, 1, "the handle's memory");
                run(problem, device, x, w, y, scratch, loses_end);
            };
            if (solution.algorithm == miopenConvolutionAlgoGEMM) {
                return state.own_memory.enqueue(stream, name, work);
            }
            stream.enqueue(name, work);
        });
    }

    static void run(const Convolution& problem, int device, const void* x, const void* w,
                    const void* y, const Extent& scratch, bool loses_end) {
        const size_t size = problem.x.element_bytes();
        // In the order of the directions that write them.
        const Extent operands[] = {{"y", y, problem.y.elements() * size},
                                   {"x", x, problem.x.elements() * size},
                                   {"w", w, problem.w.elements() * size}};
        const Extent& written = operands[int(problem.direction)];
        scratch.check(device);
        for (const Extent& operand : operands) {
            operand.check(device);
            scratch.check_apart_from(operand);
            if (&operand != &written) written.check_apart_from(operand);
        }
        if (scratch.bytes) std::memset(const_cast<void*>(scratch.start), junk, scratch.bytes);
        problem.compute(const_cast<void*>(x), const_cast<void*>(w), const_cast<void*>(y));
        char* end = static_cast<char*>(const_cast<void*>(written.start)) + written.bytes;
        if (loses_end) std::memset(end - size, junk, size);
    }
};

}  // namespace

miopenStatus_t miopenConvolutionForwardGetSolutionCount(
    miopenHandle_t handle, miopenTensorDescriptor_t w_desc, miopenTensorDescriptor_t x_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t y_desc, size_t* count) {
    const Request request{__func__, Direction::forward, handle, convolution, x_desc, w_desc,
                          y_desc};
    return request.count(count);
}

miopenStatus_t miopenConvolutionForwardGetSolution(miopenHandle_t handle,
                                                   miopenTensorDescriptor_t w_desc,
                                                   miopenTensorDescriptor_t x_desc,
                                                   miopenConvolutionDescriptor_t convolution,
                                                   miopenTensorDescriptor_t y_desc, size_t capacity,
                                                   size_t* count, miopenConvSolution_t* solutions) {
    const Request request{__func__, Direction::forward, handle, convolution, x_desc, w_desc,
                          y_desc};
    return request.list(capacity, count, solutions);
}

miopenStatus_t miopenConvolutionForwardGetSolutionWorkspaceSize(
    miopenHandle_t handle, miopenTensorDescriptor_t w_desc, miopenTensorDescriptor_t x_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t y_desc, uint64_t solution,
    size_t* bytes) {
    const Request request{__func__, Direction::forward, handle, convolution, x_desc, w_desc,
                          y_desc};
    return request.workspace_size(solution, bytes);
}

miopenStatus_t miopenConvolutionForwardCompileSolution(
    miopenHandle_t handle, miopenTensorDescriptor_t w_desc, miopenTensorDescriptor_t x_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t y_desc, uint64_t solution) {
    const Request request{__func__, Direction::forward, handle, convolution, x_desc, w_desc,
                          y_desc};
    return request.compile(solution);
}

miopenStatus_t miopenConvolutionForwardImmediate(miopenHandle_t handle,
                                                 miopenTensorDescriptor_t w_desc, const void* w,
                                                 miopenTensorDescriptor_t x_desc, const void* x,
                                                 miopenConvolutionDescriptor_t convolution,
                                                 miopenTensorDescriptor_t y_desc, void* y,
                                                 void* workspace, size_t workspace_bytes,
                                                 uint64_t solution) {
    const Request request{__func__, Direction::forward, handle, convolution, x_desc, w_desc,
                          y_desc};
    return request.execute(x, w, y, workspace, workspace_bytes, solution);
}

miopenStatus_t miopenConvolutionBackwardDataGetSolutionCount(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t w_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t dx_desc, size_t* count) {
    const Request request{__func__, Direction::backward_data, handle, convolution, dx_desc, w_desc,
                          dy_desc};
    return request.count(count);
}

miopenStatus_t miopenConvolutionBackwardDataGetSolution(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t w_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t dx_desc, size_t capacity,
    size_t* count, miopenConvSolution_t* solutions) {
    const Request request{__func__, Direction::backward_data, handle, convolution, dx_desc, w_desc,
                          dy_desc};
    return request.list(capacity, count, solutions);
}

miopenStatus_t miopenConvolutionBackwardDataGetSolutionWorkspaceSize(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t w_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t dx_desc, uint64_t solution,
    size_t* bytes) {
    const Request request{__func__, Direction::backward_data, handle, convolution, dx_desc, w_desc,
                          dy_desc};
    return request.workspace_size(solution, bytes);
}

miopenStatus_t miopenConvolutionBackwardDataCompileSolution(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t w_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t dx_desc,
    uint64_t solution) {
    const Request request{__func__, Direction::backward_data, handle, convolution, dx_desc, w_desc,
                          dy_desc};
    return request.compile(solution);
}

miopenStatus_t miopenConvolutionBackwardDataImmediate(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, const void* dy,
    miopenTensorDescriptor_t w_desc, const void* w, miopenConvolutionDescriptor_t convolution,
    miopenTensorDescriptor_t dx_desc, void* dx, void* workspace, size_t workspace_bytes,
    uint64_t solution) {
    const Request request{__func__, Direction::backward_data, handle, convolution, dx_desc, w_desc,
                          dy_desc};
    return request.execute(dx, w, dy, workspace, workspace_bytes, solution);
}

miopenStatus_t miopenConvolutionBackwardWeightsGetSolutionCount(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t x_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t dw_desc, size_t* count) {
    const Request request{
        __func__, Direction::backward_weights, handle, convolution, x_desc, dw_desc, dy_desc};
    return request.count(count);
}

miopenStatus_t miopenConvolutionBackwardWeightsGetSolution(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t x_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t dw_desc, size_t capacity,
    size_t* count, miopenConvSolution_t* solutions) {
    const Request request{
        __func__, Direction::backward_weights, handle, convolution, x_desc, dw_desc, dy_desc};
    return request.list(capacity, count, solutions);
}

miopenStatus_t miopenConvolutionBackwardWeightsGetSolutionWorkspaceSize(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t x_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t dw_desc, uint64_t solution,
    size_t* bytes) {
    const Request request{
        __func__, Direction::backward_weights, handle, convolution, x_desc, dw_desc, dy_desc};
    return request.workspace_size(solution, bytes);
}

miopenStatus_t miopenConvolutionBackwardWeightsCompileSolution(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, miopenTensorDescriptor_t x_desc,
    miopenConvolutionDescriptor_t convolution, miopenTensorDescriptor_t dw_desc,
    uint64_t solution) {
    const Request request{
        __func__, Direction::backward_weights, handle, convolution, x_desc, dw_desc, dy_desc};
    return request.compile(solution);
}

miopenStatus_t miopenConvolutionBackwardWeightsImmediate(
    miopenHandle_t handle, miopenTensorDescriptor_t dy_desc, const void* dy,
    miopenTensorDescriptor_t x_desc, const void* x, miopenConvolutionDescriptor_t convolution,
    miopenTensorDescriptor_t dw_desc, void* dw, void* workspace, size_t workspace_bytes,
    uint64_t solution) {
    const Request request{
        __func__, Direction::backward_weights, handle, convolution, x_desc, dw_desc, dy_desc};
    return request.execute(x, dw, dy, workspace, workspace_bytes, solution);
}
