// The sums of dot products to outputs in one pass: scale, bias, residual, activation and levels.
//
// The float operations and their order are the reference's, so that integer sums give the same bits
// on every instruction set and at every batch size.
#pragma once

#include "activations.h"
#include "quantize.h"

namespace qt {
namespace {

template <class Isa>
class Epilogue {
 public:
  template <class Sum>
  static void finish(const EpilogueJob& job) {
    const bool is_plain = job.outputs % kWidth == 0 && job.parts == 1;
    if (is_plain && job.activation <= Activation::kRelu6) return rows<Sum, true>(job);
    rows<Sum, false>(job);
  }

  static void round_sums(const EpilogueJob& shared) {
    const EpilogueJob job = shared;  // a private copy stays in registers across stores
    const Floats least = splat<Floats>(static_cast<float>(job.quantizer.least));
    const Floats most = splat<Floats>(static_cast<float>(job.quantizer.most));
    const auto level = [&](const int32_t* sums, Index o) QT_INLINE_LAMBDA {
      const Floats value = Isa::fma(as_floats(sums + o), load<Floats>(job.scales[0] + o),
                                    load<Floats>(job.bias + o));
      return Isa::round(Isa::min(Isa::max(value, least), most));
    };
    for (Index row = 0; row < job.count; ++row) {
      if (job.pixels[row] < 0) continue;
      const int32_t* sums = static_cast<const int32_t*>(job.sums[0]) + row * kPanelOutputs;
      uint8_t* levels = job.levels + job.pixels[row] * job.stride;
      Index o = 0;
      for (; o + 4 * kWidth <= job.outputs; o += 4 * kWidth) {
        store(levels + o, Isa::narrowed(level(sums, o), level(sums, o + kWidth),
                                        level(sums, o + 2 * kWidth), level(sums, o + 3 * kWidth)));
      }
      for (; o < job.outputs; o += kWidth)
        store_bytes<Isa>(levels + o, level(sums, o), job.outputs - o);
    }
  }

 private:
  using Floats = Vector<float, Isa>;
  using Ints = Vector<int32_t, Isa>;
  static constexpr int kWidth = Isa::kBytes / sizeof(float);

  static QT_INLINE Floats as_floats(const float* sums) { return load<Floats>(sums); }
  static QT_INLINE Floats as_floats(const int32_t* sums) {
    return __builtin_convertvector(load<Ints>(sums), Floats);
  }

  // kPlain: one part, whole vectors, and an activation that only clamps.
  template <class Sum, bool kPlain>
  static void rows(const EpilogueJob& shared) {
    const EpilogueJob job = shared;
    const Quantizer& q = job.quantizer;
    Rounder<Isa> round(q, splat<Floats>(q.step));
    const Floats floor =
        splat<Floats>(job.activation == Activation::kNone ? -__builtin_inff() : 0.0f);
    const Floats ceiling =
        splat<Floats>(job.activation == Activation::kRelu6 ? 6.0f : __builtin_inff());
    for (Index row = 0; row < job.count; ++row) {
      const Index pixel = job.pixels[row];
      if (pixel < 0) continue;
      const Floats step = splat<Floats>(job.steps ? job.steps[pixel] : job.step);
      const Sum* sums = static_cast<const Sum*>(job.sums[0]) + row * kPanelOutputs;
      for (Index o = 0, at = pixel * job.stride; o < job.outputs; o += kWidth, at += kWidth) {
        const Index count = kPlain ? kWidth : job.outputs - o;
        Floats value = as_floats(sums + o) * load<Floats>(job.scales[0] + o);
        if (!kPlain && job.parts == 2) {
          const Sum* more = static_cast<const Sum*>(job.sums[1]) + row * kPanelOutputs;
          value += as_floats(more + o) * load<Floats>(job.scales[1] + o);
        }
        value = value * step + load<Floats>(job.bias + o);
        if (job.residual) value += load_up_to<Floats>(job.residual + at, count);
        value = kPlain ? Isa::min(ceiling, Isa::max(floor, value))
                       : activate<Isa>(value, job.activation);
        if (job.y) store_up_to(job.y + at, value, count);
        if (!job.levels) continue;
        const Ints level =
            q.lower ? compared<Isa>(q, value, load<Floats>(q.lower + o), load<Floats>(q.upper + o))
                    : round(value);
        store_bytes<Isa>(job.levels + at, level, count);
      }
    }
  }
};

}  // namespace
}  // namespace qt
