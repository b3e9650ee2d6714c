// LayerNorm and RmsNorm of rows of floats.
#pragma once

#include "lanes.h"

namespace qt {
namespace {

template <class Isa>
class Normalize {
 public:
  // A row's passes wait for each other, so several rows go together.
  static void layer_norm(const float* x, const float* gain, const float* bias, Index rows,
                         Index size, float epsilon, float* y) {
    Index row = 0;
    for (; row + 4 <= rows; row += 4)
      normalize<4>(x + row * size, gain, bias, size, epsilon, y + row * size);
    for (; row < rows; ++row)
      normalize<1>(x + row * size, gain, bias, size, epsilon, y + row * size);
  }

  static void rms_norm(const float* x, const float* gain, Index size, float epsilon, float* y) {
    Floats squares{};
    for_each_vector(size, [&](Index first, Index count) QT_INLINE_LAMBDA {
      const Floats values = load_up_to<Floats>(x + first, count);
      squares = Isa::fma(values, values, squares);
    });
    const float scale = 1 / __builtin_sqrtf(lane_sum<Isa>(squares)[0] / size + epsilon);
    for_each_vector(size, [&](Index first, Index count) QT_INLINE_LAMBDA {
      const Floats normal = load_up_to<Floats>(x + first, count) * scale;
      store_up_to(y + first, normal * load_up_to<Floats>(gain + first, count), count);
    });
  }

 private:
  using Floats = Vector<float, Isa>;
  static constexpr int kWidth = Isa::kBytes / sizeof(float);

  // Calls visit(first, count) for each vector of a row. `count` is a constant for the whole ones.
  template <class Visit>
  static QT_INLINE void for_each_vector(Index size, const Visit& visit) {
    Index first = 0;
    for (; first + kWidth <= size; first += kWidth) visit(first, kWidth);
    if (first < size) visit(first, size - first);
  }

  template <int kRows>
  static void normalize(const float* x, const float* gain, const float* bias, Index size,
                        float epsilon, float* y) {
    const float share = 1 / static_cast<float>(size);
    // `offsets` make up for the rounding of `means`, which shows in a row of nearly equal values.
    Floats means[kRows], offsets[kRows], scales[kRows];
    clear(means), clear(offsets), clear(scales);
    const auto deviation = [&](int row, Index first, Index count) QT_INLINE_LAMBDA {
      const Floats values = load_up_to<Floats>(x + row * size + first, count) - means[row];
      return count < kWidth ? first_lanes<Isa>(values, count, Floats{}) : values;
    };
    for_each_vector(size, [&](Index first, Index count) QT_INLINE_LAMBDA {
      QT_UNROLL for (int r = 0; r < kRows; ++r) {
        means[r] += load_up_to<Floats>(x + r * size + first, count);
      }
    });
    QT_UNROLL for (int r = 0; r < kRows; ++r) means[r] = lane_sum<Isa>(means[r]) * share;
    for_each_vector(size, [&](Index first, Index count) QT_INLINE_LAMBDA {
      QT_UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats values = deviation(r, first, count);
        offsets[r] += values, scales[r] = Isa::fma(values, values, scales[r]);
      }
    });
    QT_UNROLL for (int r = 0; r < kRows; ++r) {
      scales[r] = splat<Floats>(1 / __builtin_sqrtf(lane_sum<Isa>(scales[r])[0] * share + epsilon));
      offsets[r] = lane_sum<Isa>(offsets[r]) * -share * scales[r];
    }
    for_each_vector(size, [&](Index first, Index count) QT_INLINE_LAMBDA {
      const Floats gains = load_up_to<Floats>(gain + first, count),
                   biases = load_up_to<Floats>(bias + first, count);
      Floats normal[kRows];
      QT_UNROLL for (int r = 0; r < kRows; ++r) {
        normal[r] = Isa::fma(deviation(r, first, count), scales[r], offsets[r]);
      }
      QT_UNROLL for (int r = 0; r < kRows; ++r) {
        store_up_to(y + r * size + first, Isa::fma(normal[r], gains, biases), count);
      }
    });
  }
};

}  // namespace
}  // namespace qt
