// A depthwise convolution from bytes to bytes, in one pass.
//
// Four rows of the input are interleaved, so that a word holds a column of one channel's window and
// one multiply-add does four taps. Each column is added to the sums of all outputs that read it.
#pragma once

#include "requantize.h"

namespace qt {
namespace {

template <class Multiply, int kSize, int kStride>
class Depthwise {
 public:
  static void run(const DepthwiseJob& shared) {
    const DepthwiseJob job = shared;  // a private copy stays in registers across stores
    const uint8_t* constants = job.constants;
    for (Index next = 0; next < job.channels; next += Isa::kBytes) {
      const Index first = std::min(next, job.channels - count_of(job));
      run_channels(job, constants, first);
      constants += depthwise_vectors(kSize) * Isa::kBytes;
    }
  }

 private:
  using Isa = typename Multiply::Isa;
  using Words = Vector<uint32_t, Isa>;
  using Floats = Vector<float, Isa>;
  // The words in a column of the window, and the outputs that are being summed at one time.
  static constexpr int kWords = ceil_div(kSize, kWordBytes), kOpen = ceil_div(kSize, kStride);

  // The channels in a vector.
  static QT_INLINE Index count_of(const DepthwiseJob& job) {
    return Isa::kBytes == 64 ? std::min<Index>(job.channels, 64) : Isa::kBytes;
  }

  static QT_INLINE void run_channels(const DepthwiseJob& job, const uint8_t* constants,
                                     Index first) {
    const Index count = count_of(job);
    const Requantizer<Isa> requantizer(job.rounding);
    const Floats* multipliers = reinterpret_cast<const Floats*>(constants);
    const Words* initial = reinterpret_cast<const Words*>(constants) + 4;
    // Those of a 3 x 3 window can stay in registers.
    Words held[3 * 4];
    QT_UNROLL for (int i = 0; i < 3 * 4; ++i) held[i] = initial[4 + i];
    const Words* weights = kSize == 3 ? held : initial + 4;
    const Words padding = Multiply::input(splat<Words>(0x01010101u * job.zero));
    uint8_t* target = job.target + first;
    for (Index row = 0; row < job.count; ++row) {
      const uint8_t* rows[kSize];
      QT_UNROLL for (int i = 0; i < kSize; ++i) rows[i] = job.rows[row * kStride + i] + first;
      Words sums[kOpen][4];
      QT_UNROLL for (int k = 0; k < kOpen; ++k) {
        QT_UNROLL for (int v = 0; v < 4; ++v) sums[k][v] = initial[v];
      }
      // Adds the input's column that is `tap` of the output in sums[oldest].
      const auto add = [&](Index column, int tap, int oldest) QT_INLINE_LAMBDA {
        const bool is_inside = static_cast<uint64_t>(column) < static_cast<uint64_t>(job.width);
        QT_UNROLL for (int word = 0; word < kWords; ++word) {
          Words x[4] = {padding, padding, padding, padding};
          if (__builtin_expect(is_inside, 1)) {
            Words taps[4];
            QT_UNROLL for (int i = 0; i < 4; ++i) {
              taps[i] = 4 * word + i >= kSize
                            ? taps[i - 1]
                            : Multiply::input(load_first<Isa>(
                                  rows[4 * word + i] + column * job.channels, count));
            }
            Isa::interleave(taps[0], taps[1], taps[2], taps[3], x);
          }
          QT_UNROLL for (int k = 0; k < kOpen; ++k) {
            if (tap < k * kStride) continue;
            const Words* w = weights + ((tap - k * kStride) * kWords + word) * 4;
            Words* own = sums[(oldest + k) % kOpen];
            QT_UNROLL for (int v = 0; v < 4; ++v) own[v] = Multiply::step(own[v], x[v], w[v]);
          }
        }
      };
      Index column = -job.pad;
      QT_UNROLL for (int tap = 0; tap < kSize - kStride; ++tap) add(column++, tap, 0);
      for (Index left = job.columns; left > 0;) {
        QT_UNROLL for (int oldest = 0; oldest < kOpen; ++oldest) {
          QT_UNROLL for (int tap = kSize - kStride; tap < kSize; ++tap) add(column++, tap, oldest);
          store_first<Isa>(target, requantizer.packed(sums[oldest], multipliers), count);
          target += job.channels;
          if (--left == 0) break;
          QT_UNROLL for (int v = 0; v < 4; ++v) sums[oldest][v] = initial[v];
        }
      }
    }
  }
};

}  // namespace
}  // namespace qt
