// Floats to the int8 levels of docs/formats.md, bit for bit.
#pragma once

#include "vectors.h"

namespace qt {
namespace {

template <class Isa>
class Quantize {
 public:
  static void channel(const Quantizer& q, Index channel, const float* x, Index count,
                      int8_t* levels) {
    switch (q.input) {
      case Input::kInt8: return run<Input::kInt8, false>(q, q.step, 0, x, count, levels);
      case Input::kTernary: return run<Input::kTernary, false>(q, 0, channel, x, count, levels);
      default: return run<Input::kBinary, false>(q, 0, channel, x, count, levels);
    }
  }

  static float row(const Quantizer& q, const float* x, Index depth, int8_t* levels) {
    const float step = step_of(q, x, depth);
    switch (q.input) {
      case Input::kInt8: run<Input::kInt8, true>(q, step, 0, x, depth, levels); break;
      case Input::kTernary: run<Input::kTernary, true>(q, step, 0, x, depth, levels); break;
      default: run<Input::kBinary, true>(q, step, 0, x, depth, levels);
    }
    return step;
  }

  static void tile(const Quantizer& q, const float* x, Index rows, Index depth, Index lanes,
                   void* tile, float* steps) {
    for (Index first = 0; first < rows; first += kWidth) {
      const float* sources[kWidth];
      for (int i = 0; i < kWidth; ++i) {  // lanes past the last row repeat it
        sources[i] = x + std::min(first + i, rows - 1) * depth;
        steps[first + i] = step_of(q, sources[i], depth);
      }
      const Floats step = load<Floats>(steps + first);
      int8_t* levels = static_cast<int8_t*>(tile) + first;
      switch (q.input) {
        case Input::kInt8: columns<Input::kInt8>(q, step, sources, depth, lanes, levels); break;
        case Input::kTernary:
          columns<Input::kTernary>(q, step, sources, depth, lanes, levels);
          break;
        case Input::kBinary: columns<Input::kBinary>(q, step, sources, depth, lanes, levels); break;
        default:
          columns<Input::kFloat>(q, step, sources, depth, lanes, static_cast<float*>(tile) + first);
      }
    }
  }

 private:
  using Floats = Vector<float, Isa>;
  using Ints = Vector<int32_t, Isa>;
  static constexpr int kWidth = Isa::kBytes / sizeof(float);

  static float step_of(const Quantizer& q, const float* x, Index depth) {
    if (q.input != Input::kInt8) return q.step;
    // Magnitudes order like their bits, with NaN on top, so a NaN reaches the row's outputs.
    Ints peaks{};
    for (Index k = 0; k < depth; k += kWidth) {
      const Ints bits = (Ints)load_up_to<Floats>(x + k, depth - k) & INT32_MAX;
      peaks = peaks < bits ? bits : peaks;
    }
    int32_t bits = 0;
    for (int i = 0; i < kWidth; ++i) bits = bits < peaks[i] ? peaks[i] : bits;
    const float peak = load<float>(&bits);
    return (peak < 1e-20f ? 1e-20f : peak) / 127.0f;
  }

  // A comparison gives -1 where it holds and 0 elsewhere.
  template <Input kInput>
  static QT_INLINE Ints level(Floats x, Floats step, int zero_point, Floats lower, Floats upper) {
    if constexpr (kInput == Input::kInt8) {
      const Floats least = splat<Floats>(-127.0f - zero_point);
      const Floats most = splat<Floats>(127.0f - zero_point);
      return Isa::round(Isa::min(Isa::max(x / step, least), most)) + zero_point;
    } else if constexpr (kInput == Input::kTernary) {
      const Ints below = x < upper;
      return 1 + below + (below & (x < lower));
    } else {
      return (x < upper) | 1;
    }
  }

  // Consecutive values: of one channel, or with kAcross of consecutive channels.
  template <Input kInput, bool kAcross>
  static void run(const Quantizer q, float step, Index channel, const float* x, Index count,
                  int8_t* levels) {
    Floats lower{}, upper{};
    if constexpr (kInput != Input::kInt8 && !kAcross) {
      lower = splat<Floats>(q.lower[channel]), upper = splat<Floats>(q.upper[channel]);
    }
    for (Index i = 0; i < count; i += kWidth) {
      if constexpr (kInput != Input::kInt8 && kAcross) {
        lower = load<Floats>(q.lower + i), upper = load<Floats>(q.upper + i);
      }
      const Floats values = load_up_to<Floats>(x + i, count - i);
      Isa::store_narrowed(levels + i,
                          level<kInput>(values, splat<Floats>(step), q.zero_point, lower, upper));
    }
  }

  // kWidth rows to kWidth lanes of every input of a tile.
  template <Input kInput, class T>
  static void columns(const Quantizer q, Floats step, const float* const* rows, Index depth,
                      Index lanes, T* tile) {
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
        if constexpr (kInput == Input::kFloat) {
          store(tile + k * lanes, square[i]);
        } else if constexpr (kInput == Input::kInt8) {
          Isa::store_narrowed(tile + k * lanes, level<kInput>(square[i], step, 0, step, step));
        } else {
          const Floats lower = splat<Floats>(q.lower[k]), upper = splat<Floats>(q.upper[k]);
          Isa::store_narrowed(tile + k * lanes, level<kInput>(square[i], step, 0, lower, upper));
        }
      }
    }
  }
};

}  // namespace
}  // namespace qt
