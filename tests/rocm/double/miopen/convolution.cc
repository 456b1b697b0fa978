#include "double/miopen/convolution.h"

#include <array>

#include "double/library.h"
#include "double/numbers.h"
#include "runtime/call.h"

namespace standin {
namespace {

using Floats = std::vector<float>;
using Triple = std::array<int64_t, 3>;

// The values from `first` on, with `filler` for the depth of a 2-D problem.
Triple in_3d(const std::vector<int64_t>& values, size_t first, int64_t filler) {
    Triple triple = {filler, filler, filler};
    std::copy_backward(values.begin() + first, values.end(), triple.end());
    return triple;
}

int64_t volume(const Triple& size) {
    return size[0] * size[1] * size[2];
}

// Visits the elements in channels-last order.
template <class T, class Visit>
void for_each_element(const Tensor& tensor, void* data, Visit visit) {
    const int64_t channels = tensor.lengths[1], places = volume(in_3d(tensor.lengths, 2, 1));
    const bool last = tensor.is_packed(true);
    for (int64_t n = 0; n < tensor.lengths[0]; ++n) {
        T* image = static_cast<T*>(data) + n * places * channels;
        for (int64_t place = 0; place < places; ++place) {
            for (int64_t c = 0; c < channels; ++c)
                visit(image[last ? place * channels + c : c * places + place]);
        }
    }
}

template <class Visit>
void for_each_typed_element(const Tensor& tensor, void* data, Visit visit) {
    if (tensor.type == miopenHalf) return for_each_element<Half>(tensor, data, visit);
    if (tensor.type == miopenBFloat16) return for_each_element<BFloat16>(tensor, data, visit);
    for_each_element<float>(tensor, data, visit);
}

Floats load(const Tensor& tensor, void* data) {
    Floats values(tensor.elements());
    float* next = values.data();
    for_each_typed_element(tensor, data, [&](auto& element) { *next++ = float(element); });
    return values;
}

void store(const Tensor& tensor, void* data, const Floats& values) {
    const float* next = values.data();
    for_each_typed_element(
        tensor, data, [&](auto& element) { element = std::decay_t<decltype(element)>(*next++); });
}

Floats transposed(const float* matrix, int64_t rows, int64_t columns) {
    Floats result(rows * columns);
    for (int64_t row = 0; row < rows; ++row) {
        for (int64_t i = 0; i < columns; ++i) result[i * rows + row] = matrix[row * columns + i];
    }
    return result;
}

// One group of a convolution as matrices: y[places][filters] = patches[places][taps] * w', where a
// patch is the part of x under the window. All three tensors are channels-last here.
class Group {
  public:
    Group(const Convolution& problem, int64_t index)
        : in_(in_3d(problem.x.lengths, 2, 1)),
          window_(in_3d(problem.w.lengths, 2, 1)),
          out_(in_3d(problem.y.lengths, 2, 1)),
          padding_(in_3d(problem.geometry.padding, 0, 0)),
          stride_(in_3d(problem.geometry.stride, 0, 1)),
          dilation_(in_3d(problem.geometry.dilation, 0, 1)),
          groups_(problem.geometry.groups),
          index_(index),
          channels_(problem.w.lengths[1]),
          filters_(problem.w.lengths[0] / groups_),
          taps_(volume(window_) * channels_),
          places_(problem.y.lengths[0] * volume(out_)) {}

    void run(Direction direction, Floats& x, Floats& all_w, Floats& y) const {
        constexpr int64_t tile = 128;
        float* w = all_w.data() + index_ * filters_ * taps_;
        const Floats w_by_tap =
            direction == Direction::forward ? transposed(w, filters_, taps_) : Floats();
        Floats patches, outputs;
        for (int64_t first = 0; first < places_; first += tile) {
            const int64_t rows = std::min(tile, places_ - first);
            patches.assign(rows * taps_, 0);
            outputs.assign(rows * filters_, 0);
            const auto copy_in = [](float& whole, float& part) { part = whole; };
            const auto add_out = [](float& whole, float& part) { whole += part; };

            if (direction != Direction::backward_data) pair_patches(x, patches, first, copy_in);
            if (direction != Direction::forward) pair_outputs(y, outputs, first, copy_in);
            if (direction == Direction::forward) {
                multiply_add(rows, filters_, taps_, patches.data(), w_by_tap.data(),
                             outputs.data());
                pair_outputs(y, outputs, first, add_out);
            } else if (direction == Direction::backward_data) {
                multiply_add(rows, taps_, filters_, outputs.data(), w, patches.data());
                pair_patches(x, patches, first, add_out);
            } else {
                const Floats by_filter = transposed(outputs.data(), rows, filters_);
                multiply_add(filters_, taps_, rows, by_filter.data(), patches.data(), w);
            }
        }
    }

  private:
    // The place of x that is under `tap` of the window at output `place`, or -1 in the padding.
    int64_t place_under(int64_t place, int64_t tap) const {
        int64_t found = 0, step = 1;
        for (int axis = 2; axis >= 0; --axis) {
            const int64_t at = place % out_[axis] * stride_[axis] +
                               tap % window_[axis] * dilation_[axis] - padding_[axis];
            if (at < 0 || at >= in_[axis]) return -1;
            found += at * step;
            step *= in_[axis];
            place /= out_[axis];
            tap /= window_[axis];
        }
        return found + place * step;
    }

    template <class Visit>
    void pair_patches(Floats& x, Floats& patches, int64_t first, Visit visit) const {
        const int64_t window = volume(window_), cells = patches.size() / channels_;
        for (int64_t cell = 0; cell < cells; ++cell) {
            const int64_t place = place_under(first + cell / window, cell % window);
            if (place < 0) continue;
            float* pixel = &x[(place * groups_ + index_) * channels_];
            for (int64_t c = 0; c < channels_; ++c) visit(pixel[c], patches[cell * channels_ + c]);
        }
    }

    template <class Visit>
    void pair_outputs(Floats& y, Floats& outputs, int64_t first, Visit visit) const {
        const int64_t rows = outputs.size() / filters_;
        for (int64_t row = 0; row < rows; ++row) {
            float* pixel = &y[((first + row) * groups_ + index_) * filters_];
            for (int64_t k = 0; k < filters_; ++k) visit(pixel[k], outputs[row * filters_ + k]);
        }
    }

    Triple in_, window_, out_, padding_, stride_, dilation_;
    int64_t groups_, index_, channels_, filters_, taps_, places_;
};

std::string joined(const std::vector<int64_t>& values) {
    std::string text;
    for (int64_t value : values) text += (text.empty() ? "" : "x") + std::to_string(value);
    return text;
}

}  // namespace

std::vector<int64_t> Tensor::packed_strides(bool channels_last) const {
    std::vector<int64_t> packed(lengths.size());
    int64_t step = 1;
    const auto place = [&](size_t axis) {
        packed[axis] = step;
        step *= lengths[axis];
    };
    if (channels_last) place(1);
    for (size_t axis = lengths.size(); axis-- > 0;) {
        if (axis != 1 || !channels_last) place(axis);
    }
    return packed;
}

bool Tensor::is_packed(bool channels_last) const {
    const std::vector<int64_t> packed = packed_strides(channels_last);
    for (size_t axis = 0; axis < lengths.size(); ++axis) {
        if (lengths[axis] > 1 && strides[axis] != packed[axis]) return false;
    }
    return true;
}

size_t Tensor::elements() const {
    size_t count = 1;
    for (int64_t length : lengths) count *= length;
    return count;
}

void Convolution::validate() const {
    const size_t rank = geometry.padding.size();
    for (const Tensor* tensor : {&x, &w, &y}) {
        require(tensor->lengths.size() == rank + 2, miopenStatusBadParm,
                "a tensor's rank does not match the convolution's");
        require(tensor->type == x.type, miopenStatusBadParm, "the tensors differ in type");
    }
    require(x.lengths[1] == w.lengths[1] * geometry.groups && w.lengths[0] % geometry.groups == 0,
            miopenStatusBadParm, "the channels do not match the filter and the groups");

    // MIOpen's immediate mode takes a wrong output shape on trust, and writes out of bounds.
    std::vector<int64_t> expected = {x.lengths[0], w.lengths[0]};
    for (size_t axis = 0; axis < rank; ++axis) {
        const int64_t room = x.lengths[axis + 2] + 2 * geometry.padding[axis] -
                             geometry.dilation[axis] * (w.lengths[axis + 2] - 1) - 1;
        expected.push_back(room < 0 ? 0 : room / geometry.stride[axis] + 1);
    }
    if (y.lengths != expected) {
        throw Refusal{miopenStatusBadParm,
                      "y is " + joined(y.lengths) + ", not " + joined(expected)};
    }
}

bool Convolution::has_solver() const {
    const auto all_packed = [&](bool last) {
        return x.is_packed(last) && w.is_packed(last) && y.is_packed(last);
    };
    const bool known_type =
        x.type == miopenHalf || x.type == miopenBFloat16 || x.type == miopenFloat;
    return known_type && (all_packed(true) || all_packed(false));
}

std::string Convolution::describe() const {
    const bool last = x.is_packed(true) && w.is_packed(true) && y.is_packed(true);
    return format("type=%u channels=%s x=%s w=%s padding=%s stride=%s dilation=%s groups=%ld",
                  x.type, last ? "last" : "first", joined(x.lengths).c_str(),
                  joined(w.lengths).c_str(), joined(geometry.padding).c_str(),
                  joined(geometry.stride).c_str(), joined(geometry.dilation).c_str(),
                  geometry.groups);
}

void Convolution::compute(void* x_data, void* w_data, void* y_data) const {
    const auto start = [&](const Tensor& tensor, void* data, Direction writer) {
        return direction == writer ? Floats(tensor.elements()) : load(tensor, data);
    };
    Floats xs = start(x, x_data, Direction::backward_data);
    Floats ws = start(w, w_data, Direction::backward_weights);
    Floats ys = start(y, y_data, Direction::forward);
    if (geometry.allows_tf32 && x.type == miopenFloat) {
        for (Floats* values : {&xs, &ws, &ys})
            std::transform(values->begin(), values->end(), values->begin(), to_tf32);
    }
    for (int64_t index = 0; index < geometry.groups; ++index)
        Group(*this, index).run(direction, xs, ws, ys);
    if (direction == Direction::backward_data) store(x, x_data, xs);
    if (direction == Direction::backward_weights) store(w, w_data, ws);
    if (direction == Direction::forward) store(y, y_data, ys);
}

}  // namespace standin
