// The transforms of Winograd's F(2 x 2, 3 x 3), in which 16 products do the work of 36.
//
// Along one axis, with inputs d0..d3 and weights g0..g2:
//
//     inputs    d0 - d2,  d1 + d2,       d2 - d1,       d1 - d3
//     weights   g0,       g0 + g1 + g2,  g0 - g1 + g2,  g2
//     outputs   m0 + (m1 + m2) / 2 and (m1 - m2) / 2 - m3, for the four products m
//
// Both halves are whole numbers, so with levels the result is exact. Over both axes a weight is at
// most 9 times the largest, and wraps round if a byte cannot hold it. Inputs of 0 to 63 give 0 to
// 252 at position (1, 1), and -126 to 126 at the others, which are stored plus 128.
// Floats double g0 and g2, and halve the whole output.
#pragma once

#include "products.h"

namespace qt {
namespace {

template <class Isa, bool kFloats>
class Winograd {
 public:
  // kBits is the width of the packed fields, or 0 for lines that are not packed.
  template <int kBits>
  static void weights(const WeightsTransformJob& job) {
    if (job.row == 1) return weights_of_row<kBits, 1>(job);
    job.row == 2 ? weights_of_row<kBits, -1>(job) : weights_of_row<kBits, 0>(job);
  }

  // From 4 x 4 pixels to 16 that are `stride` bytes apart, with room for whole vectors.
  static void input(const uint8_t* corner, Index pixel_bytes, Index pitch, uint8_t* target,
                    Index stride) {
    for (Index at = 0; at < pixel_bytes; at += Isa::kBytes) {
      V columns[4][4];
      QT_UNROLL for (int j = 0; j < 4; ++j) {
        const uint8_t* top = corner + j * pixel_bytes + at;
        of_inputs(load<V>(top), load<V>(top + pitch), load<V>(top + 2 * pitch),
                  load<V>(top + 3 * pitch), columns[j]);
      }
      QT_UNROLL for (int i = 0; i < 4; ++i) {
        V row[4];
        of_inputs(columns[0][i], columns[1][i], columns[2][i], columns[3][i], row);
        QT_UNROLL for (int j = 0; j < 4; ++j) {
          if constexpr (!kFloats) {
            if (i != 1 || j != 1) row[j] ^= 128;
          }
          store(target + (4 * i + j) * stride + at, row[j]);
        }
      }
    }
  }

  // From 16 positions' rows of sums, `stride` bytes apart, to rows [tiles][2][2].
  static void sums(const void* products, Index stride, Index tiles, int blocks, void* sums) {
    for (Index tile = 0; tile < tiles; ++tile) {
      for (Index at = 0; at < blocks * kLineBytes; at += Isa::kBytes) {
        Sums outputs[4];
        of_positions(static_cast<const char*>(products) + tile * kSumsRowBytes + at, stride,
                     outputs);
        QT_UNROLL for (int i = 0; i < 4; ++i) {
          store(static_cast<char*>(sums) + (4 * tile + i) * kSumsRowBytes + at, outputs[i]);
        }
      }
    }
  }

  // `sums` and then Kernels::requantize, for a whole panel. The job has four rows for each tile.
  static void to_bytes(const void* products, Index stride, const EpilogueJob& job) {
    for (Index first = 0; first < kPanelOutputs; first += Isa::kBytes) {
      const char* source = static_cast<const char*>(products) + first * kWordBytes;
      job.residual_levels ? columns_to_bytes<true>(source, stride, job, first)
                          : columns_to_bytes<false>(source, stride, job, first);
    }
  }

 private:
  // Unsigned, so that values on the way may wrap round.
  using V = Vector<std::conditional_t<kFloats, float, uint8_t>, Isa>;
  using Sums = Vector<std::conditional_t<kFloats, float, uint32_t>, Isa>;

  // kMiddle is the sign of the window's middle row, or 0 for a row of positions at an end.
  template <int kBits, int kMiddle>
  static void weights_of_row(const WeightsTransformJob& shared) {
    const WeightsTransformJob job = shared;  // a private copy stays in registers across stores
    using Unpack = Unpacker<Isa, kFloats, kBits ? kBits : 2>;
    constexpr int kLines = kBits ? Unpack::kLines : 1, kTaps = kMiddle ? 9 : 3;
    const Unpack unpack(*job.codebook);
    const uint8_t* source = job.first_tap + (job.row == 3 ? 6 : 0) * job.tap_bytes;
    for (Index at = 0; at < job.words / kLines * kLineBytes; at += Isa::kBytes) {
      typename Unpack::Words taps[kTaps];
      QT_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
        taps[tap] = load<typename Unpack::Words>(source + tap * job.tap_bytes + at);
        if (kMiddle > 0) __builtin_prefetch(source + tap * job.tap_bytes + at + job.ahead, 0, 2);
      }
      uint8_t* target = job.target + at / kLineBytes * kLines * kLineBytes + at % kLineBytes;
      QT_PRAGMA(GCC unroll 4) for (int line = 0; line < kLines; ++line, target += kLineBytes) {
        V g[3];
        QT_UNROLL for (int j = 0; j < 3; ++j) {
          const auto weight = [&](int tap) QT_INLINE_LAMBDA {
            return (V)(kBits ? unpack(taps[tap], line) : taps[tap]);
          };
          g[j] = kMiddle ? weight(j) + weight(kTaps - 3 + j) : at_end(weight(j));
          if constexpr (kMiddle > 0) g[j] += weight(3 + j);
          if constexpr (kMiddle < 0) g[j] -= weight(3 + j);
        }
        const V ends = g[0] + g[2];
        store(target, at_end(g[0]));
        store(target + job.stride, ends + g[1]);
        store(target + 2 * job.stride, ends - g[1]);
        store(target + 3 * job.stride, at_end(g[2]));
      }
    }
  }

  template <bool kAdds>
  static void columns_to_bytes(const char* source, Index stride, const EpilogueJob& job,
                               Index first) {
    const Requantizer<Isa> requantizer(job.rounding);
    const Sums shift = splat<Sums>(static_cast<uint32_t>(job.rounding.shift));
    const int32_t* bias = job.rounding.whole_bias + first;
    Vector<float, Isa> multipliers[4];
    std::memcpy(multipliers, job.rounding.multipliers + first, sizeof multipliers);
    for (const Index *pixels = job.pixels, *end = pixels + job.count; pixels != end; pixels += 4) {
      Sums rows[4][4];
      QT_UNROLL for (int v = 0; v < 4; ++v) {
        Sums outputs[4];
        of_positions(source + v * Isa::kBytes, stride, outputs);
        const Sums added = load<Sums>(bias + v * Isa::kBytes / kWordBytes);
        QT_UNROLL for (int i = 0; i < 4; ++i) rows[i][v] =
            Isa::pinned((outputs[i] << shift) + added);
      }
      source += kSumsRowBytes;
      QT_UNROLL for (int i = 0; i < 4; ++i) {
        if (pixels[i] < 0) continue;
        const Index at = pixels[i] * job.stride + first;
        requantizer.template write<kAdds>(rows[i], multipliers,
                                          kAdds ? job.residual_levels + at : nullptr,
                                          job.levels + at, Isa::kBytes);
      }
    }
  }

  static QT_INLINE void of_positions(const char* source, Index stride, Sums (&outputs)[4]) {
    Sums rows[4][2];
    QT_UNROLL for (int i = 0; i < 4; ++i, source += 4 * stride) {
      asm("" : "+r"(source));  // or else each position gets an address of its own, in memory
      of_products(load<Sums>(source), load<Sums>(source + stride), load<Sums>(source + 2 * stride),
                  load<Sums>(source + 3 * stride), rows[i]);
    }
    QT_UNROLL for (int j = 0; j < 2; ++j) {
      Sums column[2];
      of_products(rows[0][j], rows[1][j], rows[2][j], rows[3][j], column);
      if constexpr (kFloats) column[0] *= 0.25f, column[1] *= 0.25f;
      outputs[j] = column[0], outputs[2 + j] = column[1];
    }
  }

  static QT_INLINE void of_inputs(V d0, V d1, V d2, V d3, V (&v)[4]) {
    v[0] = d0 - d2, v[1] = d1 + d2, v[2] = d2 - d1, v[3] = d1 - d3;
  }

  static QT_INLINE V at_end(V weight) { return kFloats ? weight + weight : weight; }

  static QT_INLINE void of_products(Sums m0, Sums m1, Sums m2, Sums m3, Sums (&y)[2]) {
    if constexpr (kFloats) {
      y[0] = m0 + m1 + m2, y[1] = m1 - m2 - m3;
    } else {
      const Sums half = (Sums)((Vector<int32_t, Isa>)(m1 + m2) >> 1);
      y[0] = m0 + half, y[1] = half - m2 - m3;
    }
  }
};

}  // namespace
}  // namespace qt
