// Runs a grid on the calling thread: block by block, with a fiber for each thread that is waiting
// at a barrier, a shuffle or a matrix instruction. One grid runs at a time in the whole process.
#pragma once

#include <cstddef>

#include "double/kernel/abi.h"

namespace standin {

struct Grid {
    const KernelInfo* kernel;
    Machine* machine;
    void* const* arguments;
    Index size, block_size;
    int wave_size;
    // Filled with junk before each block.
    void* shared_memory;
    size_t shared_bytes;
};

// Throws a `Fault` if a thread traps.
void run_grid(const Grid& grid);

}  // namespace standin
