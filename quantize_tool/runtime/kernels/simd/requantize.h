// Integer sums to bytes, as ByteRounding defines it.
#pragma once

#include "vectors.h"

namespace qt {
namespace {

enum class Ending { kClamp, kAdd, kTable };

// Four vectors of sums make one of bytes.
template <class Isa, Ending kEnding>
class Requantizer {
 public:
  using Floats = Vector<float, Isa>;
  using Ints = Vector<int32_t, Isa>;
  using Words = Vector<uint32_t, Isa>;
  using Bytes = Vector<uint8_t, Isa>;
  static constexpr int kWidth = Isa::kBytes / sizeof(float);

  QT_INLINE explicit Requantizer(const ByteRounding& rounding)
      : shift_(splat<Words>(static_cast<uint32_t>(rounding.shift))),
        zero_(splat<Ints>(rounding.zero)),
        floor_(splat<Floats>(0.0f - rounding.zero)),
        ceiling_(splat<Floats>(255.0f - rounding.zero)),
        sum_gain_(splat<Floats>(rounding.sum_gain)),
        residual_gain_(splat<Floats>(rounding.residual_gain)),
        offset_(splat<Floats>(rounding.offset)),
        least_(splat<Bytes>(rounding.least)),
        most_(splat<Bytes>(rounding.most)),
        table_(rounding.table) {}

  // A level that may still lie beyond a byte's range. `residual` has kWidth bytes.
  QT_INLINE Ints level(Words sums, Words bias, Floats multipliers, const uint8_t* residual) const {
    const Floats ratio = Isa::min(
        __builtin_convertvector((Ints)((sums << shift_) + bias), Floats) * multipliers, ceiling_);
    const Ints rounded = Isa::round(Isa::max(ratio, floor_)) + zero_;
    if constexpr (kEnding != Ending::kAdd) return rounded;
    const Floats added = __builtin_convertvector(Isa::load_widened(residual), Floats);
    const Floats total = Isa::fma(__builtin_convertvector(rounded, Floats), sum_gain_,
                                  Isa::fma(added, residual_gain_, offset_));
    return Isa::round(Isa::min(total, splat<Floats>(255.0f)));
  }

  QT_INLINE Bytes bytes(Ints a, Ints b, Ints c, Ints d) const {
    Words words = Isa::narrowed(a, b, c, d);
    if constexpr (kEnding == Ending::kTable) words = Isa::translate(table_, words);
    const Bytes raised = (Bytes)words < least_ ? least_ : (Bytes)words;
    return raised > most_ ? most_ : raised;
  }

 private:
  Words shift_;
  Ints zero_;
  Floats floor_, ceiling_, sum_gain_, residual_gain_, offset_;
  Bytes least_, most_;
  const uint8_t* table_;
};

template <class Isa, Ending kEnding, int kVectors>
void requantize_columns(const EpilogueJob& shared, Index first) {
  using R = Requantizer<Isa, kEnding>;
  constexpr int kWidth = R::kWidth;
  const EpilogueJob job = shared;  // a private copy stays in registers across stores
  const R requantizer(job.rounding);
  const Index count = kVectors > 1 ? kWidth : job.outputs - first;
  typename R::Words bias[kVectors];
  typename R::Floats multipliers[kVectors];
  QT_UNROLL for (int v = 0; v < kVectors; ++v) {
    bias[v] = load<typename R::Words>(job.rounding.whole_bias + first + v * kWidth);
    multipliers[v] = load<typename R::Floats>(job.rounding.multipliers + first + v * kWidth);
  }
  uint8_t part[Isa::kBytes] = {};
  const int32_t* sums = static_cast<const int32_t*>(job.sums[0]) + first;
  for (Index row = 0; row < job.count; ++row, sums += kPanelOutputs) {
    if (job.pixels[row] < 0) continue;
    const Index at = job.pixels[row] * job.stride + first;
    const uint8_t* residual = kEnding == Ending::kAdd ? job.residual_levels + at : part;
    if (kEnding == Ending::kAdd && count < kWidth)
      copy_part<kWidth>(part, residual, count), residual = part;
    typename R::Ints levels[kVectors];
    QT_UNROLL for (int v = 0; v < kVectors; ++v) {
      levels[v] = requantizer.level(load<typename R::Words>(sums + v * kWidth), bias[v],
                                    multipliers[v], residual + v * kWidth);
    }
    const auto bytes = requantizer.bytes(levels[0], levels[1 % kVectors], levels[2 % kVectors],
                                         levels[3 % kVectors]);
    if (count >= kWidth) {
      std::memcpy(job.levels + at, &bytes, kVectors * kWidth);
    } else {
      store(part, bytes);
      copy_part<kWidth>(job.levels + at, part, count);
    }
  }
}

template <class Isa, Ending kEnding>
void requantize_all(const EpilogueJob& job) {
  constexpr int kWidth = Isa::kBytes / sizeof(float);
  Index o = 0;
  for (; o + 4 * kWidth <= job.outputs; o += 4 * kWidth)
    requantize_columns<Isa, kEnding, 4>(job, o);
  if (o + 2 * kWidth <= job.outputs) requantize_columns<Isa, kEnding, 2>(job, o), o += 2 * kWidth;
  for (; o < job.outputs; o += kWidth) requantize_columns<Isa, kEnding, 1>(job, o);
}

template <class Isa>
void requantize(const EpilogueJob& job) {
  if (job.residual_levels) return requantize_all<Isa, Ending::kAdd>(job);
  if (job.rounding.table) return requantize_all<Isa, Ending::kTable>(job);
  requantize_all<Isa, Ending::kClamp>(job);
}

}  // namespace
}  // namespace qt
