// Softmax and LayerNorm of rows of floats.
#pragma once

#include "activations.h"

namespace qt {
namespace {

template <class Isa>
class Normalize {
 public:
  // A row's passes wait for each other, so each pass covers all rows, which can overlap.
  static void softmax(const SoftmaxJob& shared) {
    const SoftmaxJob job = shared;  // a private copy stays in registers across stores
    const Floats lowest = splat<Floats>(-__builtin_inff()), least = splat<Floats>(-64.0f);
    for (Index row = 0; row < job.count; ++row) {
      const float* mask = job.mask ? job.mask + row * job.mask_row_stride : nullptr;
      Floats added = splat<Floats>(mask ? *mask : 0.0f), peaks = lowest;
      rewrite_row(job, row, [&](Floats scores, Index key, Index count) QT_INLINE_LAMBDA {
        if (job.mask_has_keys) added = load_up_to<Floats>(mask + key, count);
        scores = scores * job.scale + added;
        if (count < kWidth) scores = first_lanes(scores, count, lowest);
        peaks = Isa::max(scores, peaks);
        return scores;
      });
      job.shares[row] =
          across(peaks, [&](Floats a, Floats b) QT_INLINE_LAMBDA { return Isa::max(a, b); })[0];
    }
    for (Index row = 0; row < job.count; ++row) {
      const Floats peak = splat<Floats>(job.shares[row]);
      Floats sums{};
      rewrite_row(job, row, [&](Floats scores, Index, Index) QT_INLINE_LAMBDA {
        const Floats power = (scores - peak) * kLog2OfE;
        // Smaller weights change no sum, and their products would be slow subnormal numbers.
        const Floats weights = power < least ? Floats{} : two_to_the<Isa>(Isa::max(least, power));
        sums += weights;
        return weights;
      });
      job.shares[row] = 1 / total(sums)[0];
    }
    for (Index row = 0; job.guards && row < job.count; ++row) {
      if (job.shares[row] == job.shares[row]) continue;
      rewrite_row(job, row, [&](Floats, Index, Index) QT_INLINE_LAMBDA { return Floats{}; });
      job.shares[row] = 1;
    }
  }

  // A row's passes wait for each other, so several rows go together.
  static void layer_norm(const float* x, const float* gain, const float* bias, Index rows,
                         Index size, float epsilon, float* y) {
    Index row = 0;
    for (; row + 4 <= rows; row += 4)
      normalize<4>(x + row * size, gain, bias, size, epsilon, y + row * size);
    for (; row < rows; ++row)
      normalize<1>(x + row * size, gain, bias, size, epsilon, y + row * size);
  }

 private:
  using Floats = Vector<float, Isa>;
  using Words = Vector<uint32_t, Isa>;
  static constexpr int kWidth = Isa::kBytes / sizeof(float);

  // Replaces each vector of a row by change(vector, its first key, the keys from there on).
  template <class Change>
  static QT_INLINE void rewrite_row(const SoftmaxJob& job, Index row, const Change& change) {
    float* scores = job.scores + row * kPanelOutputs;
    Index key = 0;
    for (; key + kPanelOutputs <= job.keys; key += kPanelOutputs, scores += job.panel_stride) {
      QT_PRAGMA(GCC unroll 4) for (int i = 0; i < kPanelOutputs; i += kWidth) {
        store(scores + i, change(load<Floats>(scores + i), key + i, kWidth));
      }
    }
    for (; key < job.keys; key += kWidth, scores += kWidth) {
      store(scores, change(load<Floats>(scores), key, job.keys - key));
    }
  }

  static QT_INLINE Words lane_numbers() {
    static constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<Words>(kNumbers);
  }

  static QT_INLINE Floats first_lanes(Floats values, Index count, Floats others) {
    return lane_numbers() < static_cast<uint32_t>(count) ? values : others;
  }

  // All lanes combined, in every lane.
  template <class Combine>
  static QT_INLINE Floats across(Floats values, const Combine& combine) {
    QT_UNROLL for (uint32_t distance = kWidth / 2; distance > 0; distance /= 2) {
      values = combine(values, (Floats)Isa::permute((Words)values, lane_numbers() ^ distance));
    }
    return values;
  }

  static QT_INLINE Floats total(Floats values) {
    return across(values, [&](Floats a, Floats b) QT_INLINE_LAMBDA { return a + b; });
  }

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
      return count < kWidth ? first_lanes(values, count, Floats{}) : values;
    };
    for_each_vector(size, [&](Index first, Index count) QT_INLINE_LAMBDA {
      QT_UNROLL for (int r = 0; r < kRows; ++r) {
        means[r] += load_up_to<Floats>(x + r * size + first, count);
      }
    });
    QT_UNROLL for (int r = 0; r < kRows; ++r) means[r] = total(means[r]) * share;
    for_each_vector(size, [&](Index first, Index count) QT_INLINE_LAMBDA {
      QT_UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats values = deviation(r, first, count);
        offsets[r] += values, scales[r] = Isa::fma(values, values, scales[r]);
      }
    });
    QT_UNROLL for (int r = 0; r < kRows; ++r) {
      scales[r] = splat<Floats>(1 / __builtin_sqrtf(total(scales[r])[0] * share + epsilon));
      offsets[r] = total(offsets[r]) * -share * scales[r];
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
