#include "double/rocfft/transform.h"

#include <algorithm>
#include <complex>
#include <cstring>

#include "runtime/call.h"
#include "runtime/memory.h"

namespace standin {
namespace {

using Complex = std::complex<double>;
using Values = std::vector<Complex>;

// The forward transform of one length: radix 2 for a power of two, else Bluestein's on top of it.
class Fourier {
  public:
    explicit Fourier(size_t length) : length_(length) {
        const bool power_of_two = (length & (length - 1)) == 0;
        while (padded_ < (power_of_two ? length : 2 * length - 1)) padded_ *= 2;
        for (size_t i = 0; i < padded_ / 2; ++i)
            roots_.push_back(std::polar(1.0, -2 * M_PI * i / padded_));
        if (power_of_two) return;

        filter_.resize(padded_);
        for (size_t i = 0; i < length; ++i) {
            chirp_.push_back(std::polar(1.0, -M_PI * (i * i % (2 * length)) / length));
            filter_[i] = filter_[(padded_ - i) % padded_] = conj(chirp_[i]) / double(padded_);
        }
        radix_2(filter_);
    }

    void run(Values& line) const {
        if (chirp_.empty()) return radix_2(line);
        for (size_t i = 0; i < length_; ++i) line[i] *= chirp_[i];
        line.resize(padded_);
        radix_2(line);
        for (size_t i = 0; i < padded_; ++i) line[i] = conj(line[i] * filter_[i]);
        radix_2(line);
        line.resize(length_);
        for (size_t i = 0; i < length_; ++i) line[i] = conj(line[i]) * chirp_[i];
    }

  private:
    void radix_2(Values& line) const {
        for (size_t i = 1, reversed = 0; i < padded_; ++i) {
            size_t bit = padded_ / 2;
            for (; reversed & bit; bit /= 2) reversed ^= bit;
            reversed ^= bit;
            if (i < reversed) std::swap(line[i], line[reversed]);
        }
        for (size_t half = 1; half < padded_; half *= 2) {
            const size_t step = padded_ / (2 * half);
            for (size_t start = 0; start < padded_; start += 2 * half) {
                for (size_t i = 0; i < half; ++i) {
                    const Complex odd = line[start + half + i] * roots_[i * step];
                    line[start + half + i] = line[start + i] - odd;
                    line[start + i] += odd;
                }
            }
        }
    }

    size_t length_, padded_ = 1;
    Values roots_, chirp_, filter_;
};

// One transform's values, dense, at their full lengths.
struct Cube {
    size_t n[3] = {1, 1, 1};
    Values values;

    Complex& at(size_t x, size_t y, size_t z) { return values[(z * n[1] + y) * n[0] + x]; }

    // Calls `visit(value, position in the buffer)` for what `side` holds of transform `index`.
    template <class Visit>
    void pair_with(const Layout& side, size_t index, Visit visit) {
        size_t strides[3] = {};
        std::copy(side.strides.begin(), side.strides.end(), strides);
        for (size_t z = 0; z < n[2]; ++z) {
            for (size_t y = 0; y < n[1]; ++y) {
                const size_t row =
                    side.offset + index * side.distance + y * strides[1] + z * strides[2];
                for (size_t x = 0; x < side.lengths[0]; ++x)
                    visit(at(x, y, z), row + x * strides[0]);
            }
        }
    }

    // Fills in the redundant half. Returns whether the stored half agrees with itself.
    bool complete_hermitian(double tolerance) {
        double largest = 0, worst = 0;
        for (size_t z = 0; z < n[2]; ++z) {
            for (size_t y = 0; y < n[1]; ++y) {
                for (size_t x = 0; 2 * x <= n[0]; ++x) {
                    const Complex value = at(x, y, z);
                    Complex& mirror = at((n[0] - x) % n[0], (n[1] - y) % n[1], (n[2] - z) % n[2]);
                    largest = std::max(largest, norm(value));
                    if (x == 0 || 2 * x == n[0]) {
                        worst = std::max(worst, norm(mirror - conj(value)));
                    } else {
                        mirror = conj(value);
                    }
                }
            }
        }
        return worst <= tolerance * tolerance * largest;
    }

    void transform(const std::vector<Fourier>& axes) {
        Values line;
        for (size_t axis = 0, step = 1; axis < axes.size(); step *= n[axis++]) {
            line.resize(n[axis]);
            for (size_t i = 0; i < values.size() / n[axis]; ++i) {
                Complex* first = &values[i / step * step * n[axis] + i % step];
                for (size_t j = 0; j < n[axis]; ++j) line[j] = first[j * step];
                axes[axis].run(line);
                for (size_t j = 0; j < n[axis]; ++j) first[j * step] = line[j];
            }
        }
    }

    void conjugate() {
        for (Complex& value : values) value = conj(value);
    }
};

template <class Real>
void compute_as(const Transform& plan, Real* input, Real* output) {
    const bool to_real = plan.type == rocfft_transform_type_real_inverse;
    const bool inverse = to_real || plan.type == rocfft_transform_type_complex_inverse;
    const std::vector<Fourier> axes(plan.lengths.begin(), plan.lengths.end());
    Cube cube;
    std::copy(plan.lengths.begin(), plan.lengths.end(), cube.n);
    cube.values.resize(cube.n[0] * cube.n[1] * cube.n[2]);

    bool warned = false;
    for (size_t index = 0; index < plan.batch; ++index) {
        cube.pair_with(plan.in, index, [&](Complex& value, size_t at) {
            value = plan.in.real ? Complex(input[at]) : Complex(input[2 * at], input[2 * at + 1]);
        });
        // The tolerance lets through the rounding of a forward transform.
        if (to_real && !cube.complete_hermitian(sizeof(Real) == 4 ? 1e-5 : 1e-12)) {
            if (!warned)
                complain("rocfft_execute", "the input is not Hermitian, so the output is junk");
            warned = true;
            std::fill(cube.values.begin(), cube.values.end(), NAN);
        }
        if (inverse) cube.conjugate();
        cube.transform(axes);
        if (inverse) cube.conjugate();
        cube.pair_with(plan.out, index, [&](Complex& value, size_t at) {
            output[plan.out.real ? at : 2 * at] = plan.scale * value.real();
            if (!plan.out.real) output[2 * at + 1] = plan.scale * value.imag();
        });
    }

    const size_t bytes = plan.element_bytes(plan.in);
    for (size_t index = 0; input != output && index < plan.batch; ++index) {
        cube.pair_with(plan.in, index, [&](Complex&, size_t at) {
            std::memset(reinterpret_cast<char*>(input) + at * bytes, junk, bytes);
        });
    }
}

}  // namespace

size_t Transform::element_bytes(const Layout& side) const {
    return (precision == rocfft_precision_single ? 4 : 8) * (side.real ? 1 : 2);
}

size_t Transform::span_bytes(const Layout& side) const {
    size_t last = side.offset + (batch - 1) * side.distance;
    for (size_t axis = 0; axis < lengths.size(); ++axis)
        last += (side.lengths[axis] - 1) * side.strides[axis];
    return (last + 1) * element_bytes(side);
}

void Transform::compute(void* input, void* output) const {
    if (precision == rocfft_precision_single) {
        compute_as(*this, static_cast<float*>(input), static_cast<float*>(output));
    } else {
        compute_as(*this, static_cast<double*>(input), static_cast<double*>(output));
    }
}

}  // namespace standin
