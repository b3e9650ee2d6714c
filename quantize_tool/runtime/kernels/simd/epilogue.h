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
    if constexpr (std::is_same_v<Sum, int32_t>) {
      if (job.levels && job.quantizer.lower) return all_columns<Sum, Rule::kCompared>(job);
      if (job.levels) return all_columns<Sum, Rule::kRounded>(job);
    }
    all_columns<Sum, Rule::kNone>(job);
  }

  static void round_sums(const EpilogueJob& job) {
    job.residual_levels ? round_all<true>(job) : round_all<false>(job);
  }

  static void compare_sums(const EpilogueJob& job) {
    Index o = 0;
    for (; o + 4 * kWidth <= job.outputs; o += 4 * kWidth) compare_columns<4>(job, o);
    for (; o < job.outputs; o += kWidth) compare_columns<1>(job, o);
  }

 private:
  using Floats = Vector<float, Isa>;
  using Ints = Vector<int32_t, Isa>;
  using Bytes = Vector<uint8_t, Isa>;
  static constexpr int kWidth = Isa::kBytes / sizeof(float);

  static QT_INLINE Floats as_floats(const float* sums) { return load<Floats>(sums); }
  static QT_INLINE Floats as_floats(const int32_t* sums) {
    return __builtin_convertvector(load<Ints>(sums), Floats);
  }

  template <int kVectors>
  static QT_INLINE void load_all(const float* source, Floats (&vectors)[kVectors]) {
    QT_UNROLL for (int v = 0; v < kVectors; ++v) vectors[v] = load<Floats>(source + v * kWidth);
  }

  template <bool kAdds>
  static void round_all(const EpilogueJob& job) {
    Index o = 0;
    for (; o + 4 * kWidth <= job.outputs; o += 4 * kWidth) round_columns<4, kAdds>(job, o);
    if (o + 2 * kWidth <= job.outputs) round_columns<2, kAdds>(job, o), o += 2 * kWidth;
    for (; o < job.outputs; o += kWidth) round_columns<1, kAdds>(job, o);
  }

  // `bytes` if a vector's lanes can be read there, and else a copy of the `count` that can.
  static QT_INLINE const uint8_t* whole(const uint8_t* bytes, Index count, uint8_t* copy) {
    if (__builtin_expect(count >= kWidth, 1)) return bytes;
    copy_part<kWidth>(copy, bytes, count);
    return copy;
  }

  static QT_INLINE Floats as_floats(const uint8_t* levels) {
    return __builtin_convertvector(Isa::load_widened(levels), Floats);
  }

  template <int kVectors, bool kAdds>
  static void round_columns(const EpilogueJob& shared, Index first) {
    const EpilogueJob job = shared;  // a private copy stays in registers across stores
    const Bytes least = splat<Bytes>(static_cast<uint8_t>(job.quantizer.least));
    const Floats most = splat<Floats>(static_cast<float>(job.quantizer.most));
    const Floats gain = splat<Floats>(job.residual_step);
    const Index count = kVectors > 1 ? kWidth : job.outputs - first;
    uint8_t copy[kWidth] = {};
    Floats scales[kVectors], bias[kVectors];
    load_all(job.scales[0] + first, scales), load_all(job.bias + first, bias);
    const int32_t* sums = static_cast<const int32_t*>(job.sums[0]) + first;
    for (Index row = 0; row < job.count; ++row, sums += kPanelOutputs) {
      if (job.pixels[row] < 0) continue;
      const Index at = job.pixels[row] * job.stride + first;
      const uint8_t* added = kAdds ? whole(job.residual_levels + at, count, copy) : nullptr;
      Ints levels[kVectors];
      QT_UNROLL for (int v = 0; v < kVectors; ++v) {
        Floats level = Isa::fma(as_floats(sums + v * kWidth), scales[v], bias[v]);
        if constexpr (kAdds) level = Isa::fma(as_floats(added + v * kWidth), gain, level);
        levels[v] = Isa::round(Isa::min(level, most));
      }
      Bytes bytes = (Bytes)Isa::narrowed(levels[0], levels[1 % kVectors], levels[2 % kVectors],
                                         levels[3 % kVectors]);
      bytes = bytes < least ? least : bytes;
      if constexpr (kAdds) {
        Bytes own{};
        std::memcpy(&own, added, kVectors * kWidth);
        bytes = own == kNanByte ? own : bytes;
      }
      uint8_t* target = job.levels + at;
      if (count >= kWidth) {
        std::memcpy(target, &bytes, kVectors * kWidth);
      } else {
        uint8_t part[sizeof bytes];
        store(part, bytes);
        copy_part<kWidth>(target, part, count);
      }
    }
  }

  template <int kVectors>
  static void compare_columns(const EpilogueJob& shared, Index first) {
    const EpilogueJob job = shared;
    Ints flip[kVectors], lower[kVectors], upper[kVectors];
    QT_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Index output = first + v * kWidth, lane = output % kBlockOutputs;
      const SumEdges& edges = job.edges[output / kBlockOutputs];
      flip[v] = load<Ints>(edges.flip + lane);
      lower[v] = load<Ints>(edges.lower + lane), upper[v] = load<Ints>(edges.upper + lane);
    }
    const int32_t* sums = static_cast<const int32_t*>(job.sums[0]) + first;
    for (Index row = 0; row < job.count; ++row, sums += kPanelOutputs) {
      if (job.pixels[row] < 0) continue;
      Ints levels[kVectors];
      QT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Ints sum = load<Ints>(sums + v * kWidth) ^ flip[v];
        levels[v] = sum > upper[v] ? splat<Ints>(2) : sum > lower[v] ? splat<Ints>(1) : Ints{};
      }
      uint8_t* target = job.levels + job.pixels[row] * job.stride + first;
      if constexpr (kVectors == 4) {
        store(target, Isa::narrowed(levels[0], levels[1], levels[2], levels[3]));
      } else {
        store_bytes<Isa>(target, levels[0], job.outputs - first);
      }
    }
  }

  template <class Sum, Rule kRule>
  static void all_columns(const EpilogueJob& job) {
    Index o = 0;
    for (; job.parts == 1 && o + 4 * kWidth <= job.outputs; o += 4 * kWidth) {
      job.activation <= Activation::kRelu6 ? columns<Sum, kRule, 4, true>(job, o)
                                           : columns<Sum, kRule, 4, false>(job, o);
    }
    for (; o < job.outputs; o += kWidth) columns<Sum, kRule, 1, false>(job, o);
  }

  // Four vectors are whole, and of one part. With kClamps the activation is no more than that.
  template <class Sum, Rule kRule, int kVectors, bool kClamps>
  static __attribute__((noinline)) void columns(const EpilogueJob& shared, Index first) {
    const EpilogueJob job = shared;
    const Quantizer& q = job.quantizer;
    const Index count = kVectors > 1 ? kWidth : job.outputs - first;
    const Floats floor =
        splat<Floats>(job.activation == Activation::kNone ? -__builtin_inff() : 0.0f);
    const Floats ceiling =
        splat<Floats>(job.activation == Activation::kRelu6 ? 6.0f : __builtin_inff());
    const Floats inverse = splat<Floats>(1 / q.step),
                 zero = splat<Floats>(static_cast<float>(q.zero));
    const Floats top = splat<Floats>(static_cast<float>(q.zero + q.most));
    Floats scales[kVectors], bias[kVectors], lower[kVectors], upper[kVectors];
    load_all(job.scales[0] + first, scales), load_all(job.bias + first, bias);
    if constexpr (kRule == Rule::kCompared)
      load_all(q.lower + first, lower), load_all(q.upper + first, upper);

    for (Index row = 0; row < job.count; ++row) {
      const Index pixel = job.pixels[row], at = pixel * job.stride + first,
                  from = row * kPanelOutputs + first;
      if (pixel < 0) continue;
      const Floats step = splat<Floats>(job.steps ? job.steps[pixel] : job.step);
      // The next panel's floats can arrive while its products are computed.
      QT_UNROLL for (int i = 0; i < kVectors * kWidth; i += kBlockOutputs) {
        if (job.residual) __builtin_prefetch(job.residual + at + kPanelOutputs + i, 0, 2);
        if (job.y) __builtin_prefetch(job.y + at + kPanelOutputs + i, 0, 2);
      }
      Floats y[kVectors];
      QT_UNROLL for (int v = 0; v < kVectors; ++v) {
        y[v] = as_floats(static_cast<const Sum*>(job.sums[0]) + from + v * kWidth) * scales[v];
        if (kVectors == 1 && job.parts == 2) {
          y[v] += as_floats(static_cast<const Sum*>(job.sums[1]) + from) *
                  load<Floats>(job.scales[1] + first);
        }
        y[v] = y[v] * step + bias[v];
      }
      if (job.residual) {
        QT_UNROLL for (int v = 0; v < kVectors; ++v) {
          y[v] += load_up_to<Floats>(job.residual + at + v * kWidth, count);
        }
      }
      if (std::is_integral_v<Sum> && job.residual_levels) {
        uint8_t copy[kWidth] = {};
        const uint8_t* added = whole(job.residual_levels + at, count, copy);
        QT_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Floats byte = as_floats(added + v * kWidth);
          y[v] += byte == float{kNanByte} ? splat<Floats>(__builtin_nanf(""))
                                          : (byte - job.residual_zero) * job.residual_step;
        }
      }
      if constexpr (kClamps) {
        QT_UNROLL for (Floats& value : y) value = Isa::min(ceiling, Isa::max(floor, value));
      } else {
        activate_all<Isa>(y, job.activation);
      }
      if (kRule == Rule::kNone || job.y) {
        QT_UNROLL for (int v = 0; v < kVectors; ++v)
            store_up_to(job.y + at + v * kWidth, y[v], count);
      }
      if constexpr (kRule != Rule::kNone) {
        Ints levels[kVectors];
        QT_UNROLL for (int v = 0; v < kVectors; ++v) {
          if constexpr (kRule == Rule::kCompared) {
            levels[v] = compared<Isa>(q, y[v], lower[v], upper[v]);
          } else {
            const Floats level = Isa::min(top, Isa::max(Floats{}, Isa::fma(y[v], inverse, zero)));
            levels[v] = Isa::round(Isa::min(level, splat<Floats>(float{kNanByte})));
          }
        }
        if constexpr (kVectors == 4) {
          store(job.levels + at, Isa::narrowed(levels[0], levels[1], levels[2], levels[3]));
        } else {
          store_bytes<Isa>(job.levels + at, levels[0], count);
        }
      }
    }
  }
};

}  // namespace
}  // namespace qt
