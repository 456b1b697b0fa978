// MIOpen's Find 2.0.
#include <chrono>
#include <thread>

#include "double/library.h"
#include "double/miopen/handle.h"
#include "double/miopen/solvers.h"
#include "runtime/objects.h"

using namespace standin;

namespace {

struct Problem {
    static constexpr const char* kind = "MIOpen problem";
    static constexpr unsigned bad_handle = miopenStatusBadParm;

    Convolution convolution;
};

struct Options {
    static constexpr const char* kind = "MIOpen find options";
    static constexpr unsigned bad_handle = miopenStatusBadParm;

    size_t max_workspace_bytes = SIZE_MAX;
};

struct Solution {
    static constexpr const char* kind = "MIOpen solution";
    static constexpr unsigned bad_handle = miopenStatusBadParm;

    uint64_t solver;
};

template <class Object>
miopenStatus_t destroy(const char* name, const void* handle) {
    const auto body = [&] { retire<Object>(handle); };
    return dnn_call(name, "", body, OnFailure::finish);
}

}  // namespace

miopenStatus_t miopenCreateConvProblem(miopenProblem_t* problem,
                                       miopenConvolutionDescriptor_t convolution,
                                       miopenProblemDirection_t direction) {
    return dnn_call(__func__, "", [&] {
        require(direction <= miopenProblemDirectionBackwardWeights, miopenStatusBadParm,
                "unknown direction");
        const Convolution empty{Direction(direction), *lookup<Geometry>(convolution), {}, {}, {}};
        publish(problem, std::make_shared<Problem>(Problem{empty}));
    });
}

miopenStatus_t miopenDestroyProblem(miopenProblem_t problem) {
    return destroy<Problem>(__func__, problem);
}

miopenStatus_t miopenSetProblemTensorDescriptor(miopenProblem_t problem,
                                                miopenTensorArgumentId_t role,
                                                miopenTensorDescriptor_t tensor) {
    return dnn_call(__func__, "", [&] {
        Convolution& convolution = lookup<Problem>(problem)->convolution;
        Tensor* tensors[] = {&convolution.x, &convolution.w, &convolution.y};
        require(role >= miopenTensorConvolutionX && role <= miopenTensorConvolutionY,
                miopenStatusBadParm, "unknown tensor");
        *tensors[role - miopenTensorConvolutionX] = *lookup<Tensor>(tensor);
    });
}

miopenStatus_t miopenCreateFindOptions(miopenFindOptions_t* options) {
    return dnn_call(__func__, "", [&] { publish(options, std::make_shared<Options>()); });
}

miopenStatus_t miopenDestroyFindOptions(miopenFindOptions_t options) {
    return destroy<Options>(__func__, options);
}

miopenStatus_t miopenSetFindOptionWorkspaceLimit(miopenFindOptions_t options, size_t bytes) {
    return dnn_call(__func__, "", [&] { lookup<Options>(options)->max_workspace_bytes = bytes; });
}

miopenStatus_t miopenFindSolutions(miopenHandle_t handle, miopenProblem_t problem,
                                   miopenFindOptions_t options, miopenSolution_t* solutions,
                                   size_t* count, size_t capacity) {
    return dnn_call(__func__, format("handle=%p", handle), [&] {
        require_current(lookup<DnnHandle>(handle)->device, "handle", miopenStatusUnknownError);
        const Convolution& convolution = lookup<Problem>(problem)->convolution;
        convolution.validate();
        require(hipMemset(nullptr, 0, 0) == hipSuccess, miopenStatusUnknownError,
                "its synchronous copies fail during any capture");
        // A real search takes seconds, in which other threads come to want the same answer.
        std::this_thread::sleep_for(std::chrono::milliseconds(500));
        *count = 0;
        for (const Solver& solver : solvers_for(convolution)) {
            const bool fits = solver.workspace_bytes <= lookup<Options>(options)->max_workspace_bytes;
            if (!fits || *count == capacity) continue;
            publish(&solutions[(*count)++], std::make_shared<Solution>(Solution{solver.id}));
        }
    });
}

miopenStatus_t miopenDestroySolution(miopenSolution_t solution) {
    return destroy<Solution>(__func__, solution);
}

miopenStatus_t miopenGetSolutionSolverId(miopenSolution_t solution, uint64_t* id) {
    return dnn_call(__func__, "", [&] { *id = lookup<Solution>(solution)->solver; });
}

miopenStatus_t miopenGetSolverIdConvAlgorithm(uint64_t id, miopenConvAlgorithm_t* algorithm) {
    return dnn_call(__func__, "", [&] { *algorithm = algorithm_of(id); });
}
