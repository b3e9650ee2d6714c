// Integer sums to bytes, as ByteRounding defines it.
#pragma once

#include "vectors.h"

namespace qt {
namespace {

// Up to four vectors of sums, which already hold the bias, make one vector of bytes.
template <class Isa>
class Requantizer {
 public:
  using Floats = Vector<float, Isa>;
  using Ints = Vector<int32_t, Isa>;
  using Words = Vector<uint32_t, Isa>;
  static constexpr int kWidth = Isa::kBytes / sizeof(float);

  QT_INLINE explicit Requantizer(const ByteRounding& rounding)
      : zero_(splat<Shorts>(static_cast<int16_t>(rounding.zero))),
        floor_(splat<Floats>(0.0f - rounding.zero)),
        ceiling_(splat<Floats>(255.0f - rounding.zero)),
        unround_(splat<Floats>(kRounder - rounding.zero)),
        sum_gain_(splat<Floats>(rounding.sum_gain)),
        residual_gain_(splat<Floats>(rounding.residual_gain)),
        offset_(splat<Floats>(rounding.offset)),
        least_(splat<Bytes>(rounding.least)),
        most_(splat<Bytes>(rounding.most)) {}

  // With no residual, and in the order of Isa::packed.
  template <int kVectors>
  QT_INLINE Words packed(const Words (&sums)[kVectors], const Floats* multipliers) const {
    Ints levels[kVectors];
    QT_UNROLL for (int v = 0; v < kVectors; ++v) {
      levels[v] = Isa::round(as_floats((Ints)sums[v]) * multipliers[v]);
    }
    return clamped(Isa::packed(levels[0], levels[1 % kVectors], levels[2 % kVectors],
                               levels[3 % kVectors], zero_));
  }

  // Writes `count` bytes, which end in the last of the vectors.
  template <bool kAdds, int kVectors>
  QT_INLINE void write(const Words (&sums)[kVectors], const Floats* multipliers,
                       const uint8_t* residual, uint8_t* target, Index count) const {
    if constexpr (!kAdds) {
      store_first<Isa>(target, Isa::in_order(packed(sums, multipliers)), count);
    } else {
      constexpr int kLast = kVectors - 1;
      uint8_t last[Isa::kBytes];
      const uint8_t* tail = residual + kLast * kWidth;
      if (Isa::kBytes == 64 || count < kVectors * kWidth)
        store(last, load_first<Isa>(tail, count - kLast * kWidth)), tail = last;
      Ints levels[kVectors];
      QT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats ratio = as_floats((Ints)sums[v]) * multipliers[v];
        const Floats own = Isa::max(Isa::min(ratio, ceiling_), floor_) + kRounder - unround_;
        const Floats added = as_floats(Isa::load_widened(v < kLast ? residual + v * kWidth : tail));
        levels[v] = Isa::round(Isa::fma(own, sum_gain_, Isa::fma(added, residual_gain_, offset_)));
      }
      const Words bytes = Isa::narrowed(levels[0], levels[1 % kVectors], levels[2 % kVectors],
                                        levels[3 % kVectors]);
      store_first<Isa>(target, clamped(bytes), count);
    }
  }

 private:
  using Shorts = Vector<int16_t, Isa>;
  using Bytes = Vector<uint8_t, Isa>;
  // Floats near this are whole numbers, so adding it rounds.
  static constexpr float kRounder = 3 << 22;

  static QT_INLINE Floats as_floats(Ints x) { return __builtin_convertvector(x, Floats); }
  QT_INLINE Words clamped(Words words) const {
    const Bytes bytes = (Bytes)words, least = least_, most = most_;
    const Bytes raised = bytes < least ? least : bytes;
    return (Words)(raised > most ? most : raised);
  }

  Shorts zero_;
  Floats floor_, ceiling_, unround_, sum_gain_, residual_gain_, offset_;
  Bytes least_, most_;
};

template <class Isa, bool kAdds, int kVectors>
void requantize_columns(const EpilogueJob& job, Index first, Index count) {
  using R = Requantizer<Isa>;
  using Words = typename R::Words;
  if constexpr (kVectors > 1) {
    if (count <= (kVectors - 1) * R::kWidth)
      return requantize_columns<Isa, kAdds, kVectors - 1>(job, first, count);
  }
  const R requantizer(job.rounding);
  const Words shift = splat<Words>(static_cast<uint32_t>(job.rounding.shift));
  Words bias[kVectors];
  typename R::Floats multipliers[kVectors];
  QT_UNROLL for (int v = 0; v < kVectors; ++v) {
    bias[v] = load<Words>(job.rounding.whole_bias + first + v * R::kWidth);
    multipliers[v] = load<typename R::Floats>(job.rounding.multipliers + first + v * R::kWidth);
  }
  const int32_t* row = static_cast<const int32_t*>(job.sums[0]) + first;
  const uint8_t* const residual = job.residual_levels;
  uint8_t* const target = job.levels;
  const Index stride = job.stride;
  for (const Index *pixel = job.pixels, *end = pixel + job.count; pixel != end;
       ++pixel, row += kPanelOutputs) {
    if (*pixel < 0) continue;
    const Index at = *pixel * stride + first;
    Words sums[kVectors];
    QT_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[v] = (load<Words>(row + v * R::kWidth) << shift) + bias[v];
    }
    requantizer.template write<kAdds>(sums, multipliers, kAdds ? residual + at : nullptr,
                                      target + at, count);
  }
}

template <class Isa>
void requantize(const EpilogueJob& job) {
  for (Index first = 0; first < job.outputs; first += Isa::kBytes) {
    const Index count = std::min<Index>(job.outputs - first, Isa::kBytes);
    job.residual_levels ? requantize_columns<Isa, true, 4>(job, first, count)
                        : requantize_columns<Isa, false, 4>(job, first, count);
  }
}

template <class Isa>
void translate(const uint8_t* shared, uint8_t* bytes, Index rows, Index count, Index stride) {
  uint8_t table[256];  // a private copy stays in registers across stores
  std::memcpy(table, shared, sizeof table);
  if (count == stride) count *= rows, rows = 1;
  for (; rows > 0; --rows, bytes += stride) {
    for (Index at = 0; at < count; at += Isa::kBytes) {
      const Index size = std::min<Index>(count - at, Isa::kBytes);
      store_first<Isa>(bytes + at, Isa::translate(table, load_first<Isa>(bytes + at, size)), size);
    }
  }
}

}  // namespace
}  // namespace qt
