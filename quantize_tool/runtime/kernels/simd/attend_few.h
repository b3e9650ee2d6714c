// Attention for a few queries that share their keys and values. Those are read once, as they lie,
// since laying them out would take longer than the products.
#pragma once

#include "../attention_job.h"
#include "activations.h"
#include "lanes.h"

namespace qt {
namespace {

template <class Isa>
class AttendFew {
 public:
  static void run(const FewQueriesJob& job) {
    // The last vector of keys moves back to be whole.
    for (Index next = 0; next < job.keys; next += kWidth) {
      const Index first = std::min(next, job.keys - kWidth);
      for (Index i = 0; i < kWidth * job.size; i += kBlockOutputs) {
        prefetch<3>(job.key + first * job.size + i, kBlockOutputs * job.size * sizeof(float));
        prefetch<2>(job.value + first * job.size + i, 0);
      }
      for (Index row = 0; row < job.queries; ++row) score(job, row, first);
    }
    for (Index row = 0; row < job.queries; ++row) {
      soften(job.scores + row * job.pitch, job.keys, job.guards);
      std::fill_n(job.y[row], job.size, 0.0f);
    }
    for (Index first = 0; first < job.keys; first += kMixedKeys) {
      const Range keys{first, std::min(first + kMixedKeys, job.keys)};
      for (Index row = 0; row < job.queries; ++row) {
        Index column = 0;
        for (; column + 4 * kWidth <= job.size; column += 4 * kWidth)
          mix<4>(job, row, keys, column);
        for (; column < job.size; column += kWidth) mix<1>(job, row, keys, column);
      }
    }
  }

 private:
  using Floats = Vector<float, Isa>;
  using Words = Vector<uint32_t, Isa>;
  static constexpr int kWidth = Isa::kBytes / sizeof(float);
  // Their values stay in the level-1 cache for all the queries.
  static constexpr Index kMixedKeys = 32;

  static QT_INLINE void score(const FewQueriesJob& job, Index row, Index first) {
    const Index size = job.size;
    Floats sums[kWidth];
    clear(sums);
    for (Index i = 0; i < size; i += kWidth) {
      const Floats query = load<Floats>(job.query[row] + i);
      const float* key = job.key + first * size + i;
      QT_UNROLL for (int k = 0; k < kWidth; ++k, key += size) {
        sums[k] = Isa::fma(query, load<Floats>(key), sums[k]);
      }
    }
    fold<kWidth / 2>(sums);
    const Floats mask = job.mask[row] ? load<Floats>(job.mask[row] + first) : Floats{};
    store(job.scores + row * job.pitch + first, Isa::fma(sums[0], splat<Floats>(job.scale), mask));
  }

  // Leaves in lane k of the first vector the sum of the lanes of vector k.
  template <uint32_t kHalf>
  static QT_INLINE void fold(Floats (&sums)[kWidth]) {
    const auto is_upper = (lane_numbers<Isa>() & kHalf) != 0;
    QT_UNROLL for (uint32_t k = 0; k < kHalf; ++k) {
      const Floats a = sums[k], b = sums[k + kHalf];
      sums[k] = (is_upper ? b : a) +
                (Floats)Isa::permute((Words)(is_upper ? a : b), lane_numbers<Isa>() ^ kHalf);
    }
    if constexpr (kHalf > 1) fold<kHalf / 2>(sums);
  }

  // The softmax, in place.
  static void soften(float* scores, Index count, bool guards) {
    Floats peak = splat<Floats>(-__builtin_inff()), total{};
    store(scores + count, peak);
    for (Index i = 0; i < count; i += kWidth) peak = Isa::max(load<Floats>(scores + i), peak);
    peak = lane_max<Isa>(peak);
    for (Index i = 0; i < count; i += kWidth) {
      Floats x[] = {load<Floats>(scores + i) - peak};
      exponential<Isa>(x);
      store(scores + i, x[0]);
      total += x[0];
    }
    const Floats share = 1 / lane_sum<Isa>(total);
    const bool drops = guards && __builtin_isnan(share[0]);
    for (Index i = 0; i < count; i += kWidth)
      store(scores + i, drops ? Floats{} : load<Floats>(scores + i) * share);
  }

  template <int kVectors>
  static QT_INLINE void mix(const FewQueriesJob& job, Index row, Range keys, Index column) {
    const float* weights = job.scores + row * job.pitch;
    const float* value = job.value + keys.begin * job.size + column;
    Floats sums[kVectors];
    clear(sums);
    for (Index key = keys.begin; key < keys.end; ++key, value += job.size) {
      QT_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[v] = Isa::fma(splat<Floats>(weights[key]), load<Floats>(value + v * kWidth), sums[v]);
      }
    }
    float* y = job.y[row] + column;
    QT_UNROLL for (int v = 0; v < kVectors; ++v)
        store(y + v * kWidth, load<Floats>(y + v * kWidth) + sums[v]);
  }
};

}  // namespace
}  // namespace qt
