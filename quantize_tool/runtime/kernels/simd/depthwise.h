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
      const ChannelSpan span(next, job.channels, Isa::kBytes);
      span.has_two_rows ? run_span<Isa::kBytes == 64>(job, constants, span)
                        : run_span<false>(job, constants, span);
      constants += depthwise_vectors(kSize) * Isa::kBytes;
    }
  }

 private:
  using Isa = typename Multiply::Isa;
  using Words = Vector<uint32_t, Isa>;
  using Floats = Vector<float, Isa>;
  // The words in a column of the window, and the outputs that are being summed at one time.
  static constexpr int kWords = ceil_div(kSize, kWordBytes), kOpen = ceil_div(kSize, kStride);
  static constexpr int kHalf = Isa::kBytes / 2;

  template <bool kTwoRows>
  static QT_INLINE void run_span(const DepthwiseJob& job, const uint8_t* constants,
                                 ChannelSpan span) {
    const Index count = Isa::kBytes == 64 ? span.count : Isa::kBytes;
    [[maybe_unused]] const uint64_t upper = ~uint64_t{0} >> (64 - count) << kHalf;
    const Requantizer<Isa> requantizer(job.rounding);
    const Floats* multipliers = reinterpret_cast<const Floats*>(constants);
    const Words* initial = reinterpret_cast<const Words*>(constants) + 4;
    // Those of a 3 x 3 window can stay in registers.
    Words held[3 * 4];
    QT_UNROLL for (int i = 0; i < 3 * 4; ++i) held[i] = initial[4 + i];
    const Words* weights = kSize == 3 ? held : initial + 4;
    const Words padding = Multiply::input(splat<Words>(0x01010101u * job.zero));
    for (Index row = 0; row < job.count; row += 1 + kTwoRows) {
      const Index second = row + 1 < job.count;  // or else the upper half repeats the row
      const uint8_t *rows[kSize], *second_rows[kSize];
      QT_UNROLL for (int i = 0; i < kSize; ++i) {
        rows[i] = job.rows[row * kStride + i] + span.first;
        second_rows[i] = job.rows[(row + second) * kStride + i] + span.first;
      }
      uint8_t* target = job.target + row * job.columns * job.channels + span.first;
      const auto read = [&](int i, Index column) QT_INLINE_LAMBDA {
        Words bytes = load_first<Isa>(rows[i] + column * job.channels, count);
        if constexpr (kTwoRows)
          bytes |= Isa::load_masked(second_rows[i] + column * job.channels - kHalf, upper);
        return Multiply::input(bytes);
      };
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
              taps[i] = 4 * word + i < kSize ? read(4 * word + i, column) : taps[i - 1];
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
          const Words bytes = requantizer.packed(sums[oldest], multipliers);
          store_first<Isa>(target, bytes, count);
          if constexpr (kTwoRows)
            Isa::store_masked(target + second * job.columns * job.channels - kHalf, bytes, upper);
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
