#include "double/miopen/solvers.h"

#include "double/library.h"

namespace standin {
namespace {

// A kind of solver, with MIOpen's id for each direction.
struct Family {
    uint64_t ids[3];
    miopenConvAlgorithm_t algorithm;
};

constexpr Family assembly{{107, 108, 110}, miopenConvolutionAlgoImplicitGEMM};
constexpr Family composable{{137, 155, 156}, miopenConvolutionAlgoImplicitGEMM};
constexpr Family gemm{{91, 97, 102}, miopenConvolutionAlgoGEMM};
constexpr Family winograd{{139, 139, 139}, miopenConvolutionAlgoWinograd};
constexpr Family naive{{85, 86, 87}, miopenConvolutionAlgoDirect};

}  // namespace

std::vector<Solver> solvers_for(const Convolution& problem) {
    if (!problem.has_solver()) return {};
    const auto& [direction, geometry, x, w, y] = problem;
    const size_t taps = w.elements() / w.lengths[0] * geometry.groups;
    const size_t places = y.elements() / y.lengths[0] / y.lengths[1];
    // The patches of one image.
    const size_t patch_bytes = taps * places * x.element_bytes();
    const int pass = int(direction);

    std::vector<Solver> solvers;
    if (!(x.is_packed(true) && w.is_packed(true) && y.is_packed(true))) {
        solvers.push_back({gemm.ids[pass], patch_bytes, true});
        solvers.push_back({winograd.ids[pass], 0, true});
    } else if (is_processor({"gfx908", "gfx90a", "gfx942", "gfx950"})) {
        solvers.push_back({assembly.ids[pass], 0, false});
        solvers.push_back({composable.ids[pass], patch_bytes, true});
    }
    solvers.push_back({naive.ids[pass], 0, true});
    return solvers;
}

miopenConvAlgorithm_t algorithm_of(uint64_t id) {
    for (const Family& family : {assembly, composable, gemm, winograd, naive}) {
        if (std::count(family.ids, family.ids + 3, id)) return family.algorithm;
    }
    throw Refusal{miopenStatusInvalidValue, "unknown solver"};
}

}  // namespace standin
