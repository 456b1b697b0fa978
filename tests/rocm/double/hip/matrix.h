// AMD's matrix instructions, on the operands of a whole wave.
#pragma once

#include "double/kernel/abi.h"

namespace standin {

// `lanes` has an entry for each lane of the wave. Throws a `Fault` on operands that the
// instruction does not define.
void multiply(MatrixOperands* const* lanes, int wave_size);

}  // namespace standin
