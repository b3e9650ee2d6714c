// The sums of tables to outputs in one pass: scale, bias, residual and activation.
//
// The float operations and their order are the reference's, with none fused, so that integer sums
// give the same bits on every instruction set and at every batch size.
#pragma once

#include "epilogue.h"

namespace qt {
namespace {

template <class Isa>
class TableFinish {
 public:
  // Transposes a panel of outputs at a time into rows of sums, as the dot products leave them.
  template <class Sum, Lane kLane>
  static void linear_tile(const TableFinishJob& job, Index rows, const float* steps) {
    using Staged = std::conditional_t<kLane == Lane::kFloat, float, int32_t>;
    constexpr int kLanes = lanes_per_tile(kLane);
    alignas(kLineBytes) Staged staged[kMaxParts][kWidth][kPanelOutputs];
    EpilogueJob panel{};
    panel.parts = job.parts, panel.activation = job.activation, panel.stride = job.stride;
    panel.pixels = kPixelsInOrder.data();
    for (Index first = 0; first < job.outputs; first += kPanelOutputs) {
      panel.outputs = std::min<Index>(kPanelOutputs, job.outputs - first);
      panel.bias = job.bias + first;
      for (Index row = 0; row < rows; row += kWidth) {
        for (int part = 0; part < job.parts; ++part) {
          panel.sums[part] = staged[part], panel.scales[part] = job.scales[part] + first;
          const Sum* sums = static_cast<const Sum*>(job.sums[part]) + first * kLanes + row;
          for (Index output = 0; output < panel.outputs; output += kWidth) {
            Floats square[kWidth];
            QT_UNROLL for (int i = 0; i < kWidth; ++i) {
              square[i] = (Floats)load_sums(sums + (output + i) * kLanes);
            }
            Isa::transpose(square);
            // Unsigned, since lanes that are never stored may hold anything. Floats' offsets are 0.
            const Words offsets = load<Words>(job.offsets[part] + first + output);
            QT_UNROLL for (int i = 0; i < kWidth; ++i) {
              store(&staged[part][i][output], (Words)square[i] - offsets);
            }
          }
        }
        const Index corner = row * job.stride + first;
        panel.count = std::min<Index>(kWidth, rows - row), panel.steps = steps + row;
        panel.y = job.y + corner, panel.residual = job.residual ? job.residual + corner : nullptr;
        Epilogue<Isa>::template finish<Staged>(panel);
      }
    }
  }

  template <class Sum, Lane kLane>
  static void add_to_totals(const TotalsJob& shared) {
    using V = Vector<Sum, Isa>;
    constexpr int kLanes = lanes_per_tile(kLane), kStep = Isa::kBytes / sizeof(Sum);
    const TotalsJob job = shared;  // a private copy stays in registers across stores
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
  static void conv(const TableFinishJob& shared, Index sums_stride, const Piece* pieces,
                   Index count, float step) {
    const TableFinishJob job = shared;
    const int last = job.parts - 1;
    for (Index output = 0; output < job.outputs; ++output) {
      const Sum* sums = static_cast<const Sum*>(job.sums[0]) + output * sums_stride;
      const Sum* more = static_cast<const Sum*>(job.sums[last]) + output * sums_stride;
      const Floats scale = splat<Floats>(job.scales[0][output]);
      const Floats more_scale = splat<Floats>(job.scales[last][output]);
      const Index ahead = output + 1 < job.outputs ? job.stride : 0;
      const Floats bias = splat<Floats>(job.bias[output]);
      for (const Piece* piece = pieces; piece != pieces + count; ++piece) {
        Floats value = as_floats(sums + piece->column) * scale;
        if (last) value += as_floats(more + piece->column) * more_scale;
        const Index at = output * job.stride + piece->offset;
        // The processor's own prefetcher does not foresee the jump to the next channel.
        __builtin_prefetch(job.y + at + ahead, 1);
        if (job.residual) __builtin_prefetch(job.residual + at + ahead);
        value = value * step + bias;
        if (job.residual) value += load_up_to<Floats>(job.residual + at, piece->count);
        store_up_to(job.y + at, activate<Isa>(value, job.activation), piece->count);
      }
    }
  }

 private:
  using Floats = Vector<float, Isa>;
  using Ints = Vector<int32_t, Isa>;
  using Words = Vector<uint32_t, Isa>;
  static constexpr int kWidth = Isa::kBytes / sizeof(float);

  static QT_INLINE Floats load_sums(const float* sums) { return load<Floats>(sums); }
  static QT_INLINE Ints load_sums(const int32_t* sums) { return load<Ints>(sums); }
  static QT_INLINE Ints load_sums(const int16_t* sums) { return Isa::load_widened(sums); }

  template <class Sum>
  static QT_INLINE Floats as_floats(const Sum* sums) {
    return __builtin_convertvector(load_sums(sums), Floats);
  }
};

}  // namespace
}  // namespace qt
