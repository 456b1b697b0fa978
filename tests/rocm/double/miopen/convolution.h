// A convolution as MIOpen's descriptors state it, and its three directions computed.
#pragma once

#include <string>
#include <vector>

#include "api/miopen.h"

namespace standin {

struct Tensor {
    static constexpr const char* kind = "MIOpen tensor descriptor";
    static constexpr unsigned bad_handle = miopenStatusBadParm;

    miopenDataType_t type = miopenFloat;
    // In the order N, C, (D,) H, W, whatever the layout.
    std::vector<int64_t> lengths, strides;

    std::vector<int64_t> packed_strides(bool channels_last) const;
    bool is_packed(bool channels_last) const;
    size_t elements() const;
    size_t element_bytes() const { return type == miopenFloat ? 4 : 2; }
};

struct Geometry {
    static constexpr const char* kind = "MIOpen convolution descriptor";
    static constexpr unsigned bad_handle = miopenStatusBadParm;

    std::vector<int64_t> padding = {0, 0}, stride = {1, 1}, dilation = {1, 1};
    int64_t groups = 1;
    bool allows_tf32 = false;
};

enum class Direction { forward, backward_data, backward_weights };

struct Convolution {
    Direction direction;
    Geometry geometry;
    Tensor x, w, y;  // Or their gradients.

    // Refuses descriptors that do not go together.
    void validate() const;
    bool has_solver() const;
    std::string describe() const;

    // Writes the one of the three that the direction says.
    void compute(void* x_data, void* w_data, void* y_data) const;
};

}  // namespace standin
