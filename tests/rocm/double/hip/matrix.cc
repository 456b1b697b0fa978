// Each instruction computes D = A * B + C for a D of 16 by 16. A lane holds part of row `lane % 16` of
// A, and part of column `lane % 16` of B, C and D. The families differ in which part.
#include "double/hip/matrix.h"

#include <cstring>

#include "runtime/queue.h"

// Tests spend most of their time here.
#pragma GCC optimize("O3")

namespace standin {
namespace {

constexpr int side = 16;

// Which k element `e` of a lane's A and B has. `group` is `lane / 16`.
int depth_of(const MatrixOperands& operands, int group, int e) {
    switch (operands.family) {
        case MatrixFamily::mfma:
            return operands.factor_count * group + e;
        case MatrixFamily::wmma_gfx11:
            return e;
        case MatrixFamily::wmma_gfx12:
            return 8 * (e / 4) + 4 * group + e % 4;
    }
    __builtin_unreachable();
}

// Which row element `e` of a lane's C and D has.
int row_of(MatrixFamily family, int group, int e) {
    switch (family) {
        case MatrixFamily::mfma:
            return 4 * group + e;
        case MatrixFamily::wmma_gfx11:
            return 2 * e + group;
        case MatrixFamily::wmma_gfx12:
            return 8 * group + e;
    }
    __builtin_unreachable();
}

void require_equal_halves(MatrixOperands* const* lanes) {
    for (int lane = 0; lane < side; ++lane) {
        const MatrixOperands &low = *lanes[lane], &high = *lanes[lane + side];
        if (std::memcmp(low.a, high.a, sizeof low.a) || std::memcmp(low.b, high.b, sizeof low.b)) {
            throw Fault{"the halves of a wave gave different factors to gfx11's WMMA"};
        }
    }
}

}  // namespace

void multiply(MatrixOperands* const* lanes, int wave_size) {
    const MatrixFamily family = lanes[0]->family;
    if (family == MatrixFamily::wmma_gfx11) require_equal_halves(lanes);

    float a[side][side] = {}, b[side][side] = {};
    for (int lane = 0; lane < wave_size; ++lane) {
        const MatrixOperands& operands = *lanes[lane];
        for (int e = 0; e < operands.factor_count; ++e) {
            const int k = depth_of(operands, lane / side, e);
            a[lane % side][k] = operands.a[e];
            b[k][lane % side] = operands.b[e];
        }
    }

    float product[side][side] = {};
    for (int row = 0; row < side; ++row) {
        for (int k = 0; k < side; ++k) {
            for (int column = 0; column < side; ++column) {
                product[row][column] += a[row][k] * b[k][column];
            }
        }
    }
    for (int lane = 0; lane < wave_size; ++lane) {
        for (int e = 0; e < side * side / wave_size; ++e) {
            lanes[lane]->c[e] += product[row_of(family, lane / side, e)][lane % side];
        }
    }
}

}  // namespace standin
