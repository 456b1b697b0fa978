// Element types, and the matrix product under both GEMM and convolution.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace standin {

using Half = _Float16;

class BFloat16 {
  public:
    // Rounds to nearest, ties to even.
    explicit BFloat16(float value) {
        uint32_t bits;
        std::memcpy(&bits, &value, sizeof bits);
        bits_ = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }

    explicit operator float() const {
        const uint32_t bits = uint32_t{bits_} << 16;
        float value;
        std::memcpy(&value, &bits, sizeof value);
        return value;
    }

  private:
    uint16_t bits_;
};

// c[m][n] += a[m][k] * b[k][n], all dense and row-major.
template <class T>
void multiply_add(size_t m, size_t n, size_t k, const T* a, const T* b, T* __restrict c) {
    // A strip of `b` stays in the cache while all the rows of `a` go by.
    constexpr size_t strip = 64;
    for (size_t first = 0; first < k; first += strip) {
        const size_t last = std::min(first + strip, k);
        for (size_t i = 0; i < m; ++i) {
            const T* x = a + i * k;
            T* row = c + i * n;
            size_t p = first;
            for (; p + 4 <= last; p += 4) {
                const T* y = b + p * n;
                for (size_t j = 0; j < n; ++j) {
                    row[j] += x[p] * y[j] + x[p + 1] * y[n + j] + x[p + 2] * y[2 * n + j] +
                              x[p + 3] * y[3 * n + j];
                }
            }
            for (; p < last; ++p) {
                for (size_t j = 0; j < n; ++j) row[j] += x[p] * b[p * n + j];
            }
        }
    }
}

}  // namespace standin
