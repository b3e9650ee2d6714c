// Floats to the levels of docs/formats.md, bit for bit.
#pragma once

#include "vectors.h"

namespace qt {
namespace {

// Rounds x / step. Dividing is slow, so it multiplies by the inverse. Below 255 the two differ by
// less than 255 * 3 * 2^-24, which matters only that near to a tie, and there it does divide.
template <class Isa>
class Rounder {
 public:
  using Floats = Vector<float, Isa>;
  using Ints = Vector<int32_t, Isa>;

  QT_INLINE Rounder(const Quantizer& q, Floats step)
      : step_(step),
        least_(splat<Floats>(static_cast<float>(q.least))),
        most_(splat<Floats>(static_cast<float>(q.most))),
        for_nan_(splat<Floats>(static_cast<float>(q.nan_byte() - q.zero))),
        zero_(splat<Ints>(q.zero)) {
    // An inverse that would lose precision is NaN, and so always fails the test below.
    inverse_ = (step > 1e-30f) & (step < 1e30f) ? 1.0f / step : splat<Floats>(__builtin_nanf(""));
  }

  QT_INLINE Ints operator()(Floats x) {
    Floats ratio = clamped(x * inverse_);
    const Ints level = Isa::round(ratio);
    const Floats distance = magnitude_of<Isa>(ratio - __builtin_convertvector(level, Floats));
    if (__builtin_expect(Isa::all_below(distance, splat<Floats>(0.4999f)), 1)) return level + zero_;
    ratio = clamped(x / step_);
    met_nan = met_nan || !Isa::all_below(ratio, splat<Floats>(256.0f));
    return Isa::round(ratio == ratio ? ratio : for_nan_) + zero_;
  }

  // Four vectors, for levels that are stored from 0 up.
  QT_INLINE void operator()(const float* x, uint8_t* bytes) {
    constexpr int kWidth = sizeof(Floats) / sizeof(float);
    Ints levels[4], farthest{};  // magnitudes order like their bits, with NaN on top
    QT_UNROLL for (int v = 0; v < 4; ++v) {
      const Floats ratio = clamped(load<Floats>(x + v * kWidth) * inverse_);
      const Ints level = Isa::round(ratio);
      const Ints distance = (Ints)magnitude_of<Isa>(ratio - __builtin_convertvector(level, Floats));
      farthest = farthest < distance ? distance : farthest;
      levels[v] = (Ints)((Vector<uint32_t, Isa>)level + (Vector<uint32_t, Isa>)zero_);
    }
    if (__builtin_expect(!Isa::all_below((Floats)farthest, splat<Floats>(0.4999f)), 0)) {
      QT_UNROLL for (int v = 0; v < 4; ++v) levels[v] = (*this)(load<Floats>(x + v * kWidth));
    }
    store(bytes, Isa::narrowed(levels[0], levels[1], levels[2], levels[3]));
  }

  bool met_nan = false;

 private:
  QT_INLINE Floats clamped(Floats ratio) const { return Isa::min(most_, Isa::max(least_, ratio)); }

  Floats step_, inverse_, least_, most_, for_nan_;
  Ints zero_;
};

template <class Isa, class Floats = Vector<float, Isa>, class Ints = Vector<int32_t, Isa>>
QT_INLINE Ints compared(const Quantizer& q, Floats x, Floats lower, Floats upper) {
  const Ints lowest = splat<Ints>(q.zero + q.least);
  return x < upper ? (x < lower ? lowest : lowest + 1) : lowest + 2;
}

template <class Isa>
class Quantize {
 public:
  static bool pixels(const Quantizer& shared, const float* x, Index pixels, Index channels,
                     uint8_t* levels) {
    const Quantizer q = shared;  // a private copy stays in registers across stores
    if (!q.lower) return round_all(q, x, pixels * channels, levels);
    for (Index pixel = 0; pixel < pixels; ++pixel, x += channels, levels += channels) {
      for (Index c = 0; c < channels; c += kWidth) {
        const Ints level = compared<Isa>(q, load_up_to<Floats>(x + c, channels - c),
                                         load<Floats>(q.lower + c), load<Floats>(q.upper + c));
        store_bytes<Isa>(levels + c, level, channels - c);
      }
    }
    return false;
  }

  static void colours(const Quantizer& q, const float* x, Index stride, Index pixels,
                      uint8_t* levels) {
    using Words = Vector<uint32_t, Isa>;
    Rounder<Isa> round(q, splat<Floats>(q.step));
    // A pixel is first a word. These two close the gaps within each 16 bytes, and then between
    // them.
    Words bytes{}, words{};
    QT_UNROLL for (int i = 0; i < kWidth; ++i) {
      bytes[i] = i % 4 == 0 ? 0x04020100 : i % 4 == 1 ? 0x09080605 : 0x0e0d0c0a;
      words[i] = (i + i / 3) % kWidth;
    }
    const auto convert = [&](Index first, Index count) QT_INLINE_LAMBDA {
      Words pixel{};
      QT_UNROLL for (int c = 0; c < 3; ++c) {
        __builtin_prefetch(x + c * stride + first + kFloatsAhead / 8);
        pixel |= (Words)round(load_up_to<Floats>(x + c * stride + first, count)) << 8 * c;
      }
      store_first<Isa>(levels + 3 * first, Isa::permute(Isa::look_up(pixel, bytes), words),
                       3 * count);
    };
    Index i = 0;
    for (; i + kWidth <= pixels; i += kWidth) convert(i, kWidth);
    if (i < pixels) convert(i, pixels - i);
  }

  static void rows(const Quantizer& shared, const float* x, Index rows, Index count,
                   uint8_t* levels, Index pitch, float* steps) {
    const Quantizer q = shared;
    // A step is the end of a long chain of operations, so it is found a row before it is needed.
    float next = row_step(x, count);
    for (Index row = 0; row < rows; ++row, x += count, levels += pitch) {
      Quantizer own = q;
      own.step = next;
      if (row + 1 < rows) next = row_step(x + count, count);
      round_all(own, x, count, levels);
      // A NaN makes the step NaN. So must an infinity, whose level is infinity over infinity.
      steps[row] = own.step == __builtin_inff() ? __builtin_nanf("") : own.step;
    }
  }

  static QT_INLINE float row_step(const float* x, Index count) {
    // Magnitudes order like their bits, with NaN on top, so a NaN reaches the row's outputs.
    const auto larger = [&](Ints a, Ints b) QT_INLINE_LAMBDA { return a < b ? b : a; };
    const auto at = [&](Index k)
                        QT_INLINE_LAMBDA { return (Ints)magnitude_of<Isa>(load<Floats>(x + k)); };
    Ints peaks{};
    Index k = 0;
    for (; k + 4 * kWidth <= count; k += 4 * kWidth) {
      peaks = larger(peaks, larger(larger(at(k), at(k + kWidth)),
                                   larger(at(k + 2 * kWidth), at(k + 3 * kWidth))));
    }
    for (; k < count; k += kWidth)
      peaks = larger(peaks, (Ints)magnitude_of<Isa>(load_up_to<Floats>(x + k, count - k)));
    QT_UNROLL for (int half = kWidth / 2; half > 0; half /= 2) {
      Vector<uint32_t, Isa> others{};
      QT_UNROLL for (int i = 0; i < kWidth; ++i) others[i] = i ^ half;
      peaks = larger(peaks, (Ints)Isa::permute((Vector<uint32_t, Isa>)peaks, others));
    }
    const float peak = ((Floats)peaks)[0];
    return (peak < 1e-20f ? 1e-20f : peak) / 127.0f;
  }

  static bool has_nan(const uint8_t* levels, Index count) {
    using Bytes = Vector<uint8_t, Isa>;
    Bytes peaks{};
    Index i = 0;
    for (; i + Isa::kBytes <= count; i += Isa::kBytes) {
      const Bytes bytes = load<Bytes>(levels + i);
      peaks = peaks < bytes ? bytes : peaks;
    }
    const Floats marks = __builtin_convertvector((Ints)((peaks == kNanByte) & 1), Floats);
    bool found = !Isa::all_below(marks, splat<Floats>(1.0f));
    for (; i < count; ++i) found |= levels[i] == kNanByte;
    return found;
  }

  // The rest serve the sum tables.

  static bool channel(const Quantizer& shared, Index channel, const float* x, Index count,
                      int8_t* levels) {
    const Quantizer q = shared;
    if (!q.lower) return round_all(q, x, count, levels);
    const Floats lower = splat<Floats>(q.lower[channel]), upper = splat<Floats>(q.upper[channel]);
    for (Index i = 0; i < count; i += kWidth) {
      Isa::store_narrowed(levels + i,
                          compared<Isa>(q, load_up_to<Floats>(x + i, count - i), lower, upper));
    }
    return false;
  }

  static void tile(const Quantizer& q, const float* x, Index rows, Index depth, Index lanes,
                   void* tile, float* steps) {
    for (Index first = 0; first < rows; first += kWidth) {
      const float* sources[kWidth];
      for (int i = 0; i < kWidth; ++i) {  // lanes past the last row repeat it
        sources[i] = x + std::min(first + i, rows - 1) * depth;
        steps[first + i] = q.input == Input::kInt8 ? row_step(sources[i], depth) : q.step;
      }
      const Floats step = load<Floats>(steps + first);
      int8_t* levels = static_cast<int8_t*>(tile) + first;
      if (q.input == Input::kFloat) {
        columns<Rule::kNone>(q, step, sources, depth, lanes, static_cast<float*>(tile) + first);
      } else if (q.lower) {
        columns<Rule::kCompared>(q, step, sources, depth, lanes, levels);
      } else {
        columns<Rule::kRounded>(q, step, sources, depth, lanes, levels);
      }
    }
  }

 private:
  using Floats = Vector<float, Isa>;
  using Ints = Vector<int32_t, Isa>;
  static constexpr int kWidth = Isa::kBytes / sizeof(float);
  // A Linear's later rows arrive while this one is rounded, so finding their steps need not wait.
  static constexpr int kFloatsAhead = 3072;

  static QT_INLINE bool round_all(const Quantizer& q, const float* x, Index count, void* levels) {
    Rounder<Isa> round(q, splat<Floats>(q.step));
    uint8_t* bytes = static_cast<uint8_t*>(levels);
    Index i = 0;
    for (; q.zero + q.least >= 0 && i + 4 * kWidth <= count; i += 4 * kWidth) {
      QT_UNROLL for (int line = 0; line < 4 * kWidth; line += kBlockOutputs)
          __builtin_prefetch(x + i + line + kFloatsAhead);
      round(x + i, bytes + i);
    }
    for (; i + kWidth <= count; i += kWidth) {
      Isa::store_narrowed(bytes + i, round(load<Floats>(x + i)));
    }
    if (i < count)
      store_bytes<Isa>(bytes + i, round(load_up_to<Floats>(x + i, count - i)), count - i);
    return round.met_nan;
  }

  // kWidth rows to kWidth lanes of every input of a tile.
  template <Rule kRule, class T>
  static void columns(const Quantizer q, Floats step, const float* const* rows, Index depth,
                      Index lanes, T* tile) {
    Rounder<Isa> round(q, step);
    float last_square[kWidth][kWidth] = {};
    const Index whole = depth / kWidth * kWidth;
    for (int i = 0; i < kWidth && whole < depth; ++i) {
      std::memcpy(last_square[i], rows[i] + whole, (depth - whole) * sizeof(float));
    }
    for (Index first = 0; first < depth; first += kWidth) {
      Floats square[kWidth];
      if (first < whole) {
        QT_UNROLL for (int i = 0; i < kWidth; ++i) square[i] = load<Floats>(rows[i] + first);
      } else {
        QT_UNROLL for (int i = 0; i < kWidth; ++i) square[i] = load<Floats>(last_square[i]);
      }
      Isa::transpose(square);
      QT_UNROLL for (int i = 0; i < kWidth; ++i) {
        const Index k = first + i;
        if constexpr (kRule == Rule::kNone) {
          store(tile + k * lanes, square[i]);
        } else if constexpr (kRule == Rule::kRounded) {
          Isa::store_narrowed(tile + k * lanes, round(square[i]));
        } else {
          const Floats lower = splat<Floats>(q.lower[k]), upper = splat<Floats>(q.upper[k]);
          Isa::store_narrowed(tile + k * lanes, compared<Isa>(q, square[i], lower, upper));
        }
      }
    }
  }
};

}  // namespace
}  // namespace qt
