// The sums of tables to outputs in one pass: scale, bias, residual and activation.
//
// The float operations and their order are the reference's, with none fused, so that integer sums
// give the same bits on every instruction set and at every batch size.
#pragma once

#include "activations.h"

namespace qt {
namespace {

template <class Isa>
class TableFinish {
 public:
  // Transposes a strip of outputs at a time into the layout that finish_rows takes.
  template <class Sum, Lane kLane>
  static void linear_tile(const FinishJob& job, Index rows, const float* steps) {
    using Staged = std::conditional_t<std::is_same_v<Sum, float>, float, int32_t>;
    constexpr int kLanes = lanes_per_tile(kLane), kStrip = 128;
    alignas(kLineBytes) Staged staged[kMaxParts][kWidth][kStrip];
    for (Index first = 0; first < job.outputs; first += kStrip) {
      FinishJob strip = job;
      strip.outputs = std::min<Index>(kStrip, job.outputs - first);
      strip.bias += first;
      for (int part = 0; part < job.parts; ++part) {
        strip.sums[part] = staged[part], strip.offsets[part] += first, strip.scales[part] += first;
      }
      for (Index row = 0; row < rows; row += kWidth) {
        for (int part = 0; part < job.parts; ++part) {
          const Sum* sums = static_cast<const Sum*>(job.sums[part]) + first * kLanes + row;
          for (Index output = 0; output < strip.outputs; output += kWidth) {
            Floats square[kWidth];
            QT_UNROLL for (int i = 0; i < kWidth; ++i) {
              square[i] = (Floats)load_sums(sums + (output + i) * kLanes);
            }
            Isa::transpose(square);
            QT_UNROLL for (int i = 0; i < kWidth; ++i) store(&staged[part][i][output], square[i]);
          }
        }
        strip.y = job.y + row * job.stride + first;
        if (job.residual) strip.residual = job.residual + row * job.stride + first;
        finish_rows<Staged>(strip, std::min<Index>(kWidth, rows - row), kStrip, steps + row);
      }
    }
  }

  template <class Sum, Lane kLane>
  static void spread(const SpreadJob& shared) {
    using V = Vector<Sum, Isa>;
    constexpr int kLanes = lanes_per_tile(kLane), kStep = Isa::kBytes / sizeof(Sum);
    const SpreadJob job = shared;  // a private copy stays in registers across stores
    // Folds may overlap, and reloading part of a vector that was just stored would stall.
    for (Index fold = 0; fold < job.folds; ++fold) {
      for (Index output = 0; output < job.outputs; ++output) {
        const Index row = output * job.folds + fold;
        const Sum* sums = static_cast<const Sum*>(job.sums) + row * kLanes;
        Sum* totals = static_cast<Sum*>(job.totals) + (output * job.stride - fold * job.shift);
        const V offset = kLane == Lane::kFloat ? V{} : splat<V>(static_cast<Sum>(job.offsets[row]));
        QT_UNROLL for (int i = 0; i < kLanes; i += kStep) {
          store(totals + i, load<V>(totals + i) + (load<V>(sums + i) - offset));
        }
      }
    }
  }

  template <class Sum>
  static void conv(const FinishJob& shared, Index sums_stride, const Piece* pieces, Index count,
                   float step) {
    const FinishJob job = shared;
    const int last = job.parts - 1;
    for (Index output = 0; output < job.outputs; ++output) {
      const Sum* sums = static_cast<const Sum*>(job.sums[0]) + output * sums_stride;
      const Sum* more = static_cast<const Sum*>(job.sums[last]) + output * sums_stride;
      const Floats scale = splat<Floats>(job.scales[0][output]);
      const Floats more_scale = splat<Floats>(job.scales[last][output]);
      const Index ahead = output + 1 < job.outputs ? job.stride : 0;
      const Floats bias = splat<Floats>(job.bias[output]);
      for (const Piece* piece = pieces; piece != pieces + count; ++piece) {
        Floats value = scaled(sums + piece->column, Ints{}, scale);
        if (last) value += scaled(more + piece->column, Ints{}, more_scale);
        const Index at = output * job.stride + piece->offset;
        // The processor's own prefetcher does not foresee the jump to the next channel.
        __builtin_prefetch(job.y + at + ahead, 1);
        if (job.residual) __builtin_prefetch(job.residual + at + ahead);
        write(job, value * step + bias, at, piece->count);
      }
    }
  }

 private:
  using Floats = Vector<float, Isa>;
  using Ints = Vector<int32_t, Isa>;
  static constexpr int kWidth = Isa::kBytes / sizeof(float);

  static QT_INLINE Floats load_sums(const float* sums) { return load<Floats>(sums); }
  static QT_INLINE Ints load_sums(const int32_t* sums) { return load<Ints>(sums); }
  static QT_INLINE Ints load_sums(const int16_t* sums) { return Isa::load_widened(sums); }

  template <class Sum>
  static QT_INLINE Floats scaled(const Sum* sums, Ints offset, Floats scale) {
    if constexpr (std::is_same_v<Sum, float>) {
      return load_sums(sums) * scale;
    } else {
      // Unsigned, since lanes that are never stored may hold anything.
      using Words = Vector<uint32_t, Isa>;
      return __builtin_convertvector((Ints)((Words)load_sums(sums) - (Words)offset), Floats) *
             scale;
    }
  }

  template <class Sum>
  static void finish_rows(const FinishJob& shared, Index rows, Index sums_stride,
                          const float* steps) {
    const FinishJob job = shared;
    for (Index row = 0; row < rows; ++row) {
      const float step = steps[row];
      for (Index output = 0; output < job.outputs; output += kWidth) {
        Floats value = scaled_part<Sum>(job, 0, row * sums_stride, output);
        if (job.parts == 2) value += scaled_part<Sum>(job, 1, row * sums_stride, output);
        write(job, value * step + load<Floats>(job.bias + output), row * job.stride + output,
              job.outputs - output);
      }
    }
  }

  template <class Sum>
  static QT_INLINE Floats scaled_part(const FinishJob& job, int part, Index row_start,
                                      Index output) {
    return scaled(static_cast<const Sum*>(job.sums[part]) + row_start + output,
                  load<Ints>(job.offsets[part] + output), load<Floats>(job.scales[part] + output));
  }

  static QT_INLINE void write(const FinishJob& job, Floats value, Index at, Index count) {
    if (job.residual) value += load_up_to<Floats>(job.residual + at, count);
    store_up_to(job.y + at, activate<Isa>(value, job.activation), count);
  }
};

}  // namespace
}  // namespace qt
