// What passes between the double's runtime and a kernel that was compiled for the host. Includes
// nothing, because it is part of every kernel's compile.
#pragma once

namespace standin {

struct Index {
    unsigned x, y, z;
};

enum class MatrixFamily { mfma, wmma_gfx11, wmma_gfx12 };

// One lane's part in a matrix instruction, widened to float. The result replaces `c`.
struct MatrixOperands {
    MatrixFamily family;
    int factor_count;
    float a[16], b[16], c[8];
};

// Each compiled source exports one, as `standin_machine`. The runtime keeps it up to date.
struct Machine {
    Index thread, block, block_size, grid_size;
    int wave_size;
    void (*barrier)();
    // Offers `bits`, and returns those that `lane` of this wave offered.
    unsigned long long (*shuffle)(unsigned long long bits, int lane);
    // Runs a matrix instruction, once every lane of this wave has called it.
    void (*multiply)(MatrixOperands* operands);
    int lane;
};

struct Parameter {
    unsigned size;
    bool is_pointer;
};

// Exported as `standin_kernel_<name>`.
struct KernelInfo {
    void (*run_thread)(void* const* arguments);
    const Parameter* parameters;
    unsigned parameter_count;
    unsigned max_threads;
};

}  // namespace standin
