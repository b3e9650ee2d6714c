// The transforms of Winograd's F(2 x 2, 3 x 3), in which 16 products do the work of 36.
//
// Along one axis, with inputs d0..d3 and weights g0..g2:
//
//     inputs    d0 - d2,  d1 + d2,       d2 - d1,       d1 - d3
//     weights   2 g0,     g0 + g1 + g2,  g0 - g1 + g2,  2 g2
//     outputs   (m0 + m1 + m2) / 2 and (m1 - m2 - m3) / 2, for the four products m
//
// Over both axes the weights are whole numbers of at most 9 times the largest weight, so a byte
// holds them for weights up to 14. Inputs of 0 to 63 give 0 to 252 at position (1, 1), and
// -126 to 126 at the others, which are stored plus 128. Each output is four times the direct sum,
// so with levels the result is exact.
#pragma once

#include "products.h"

namespace qt {
namespace {

template <class Isa, bool kFloats>
class Winograd {
 public:
  // kBits is the width of the packed fields, or 0 for lines that are not packed.
  template <int kBits>
  static void weights(const WinogradWeights& job) {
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

  // Adds one row of positions, as rows of sums [4][kMaxWinogradTiles], to rows [tiles][2][2].
  static void sums(const void* products, int row, Index tiles, int blocks, void* sums) {
    switch (row) {
      case 0: return add_row<0>(products, tiles, blocks, sums);
      case 1: return add_row<1>(products, tiles, blocks, sums);
      case 2: return add_row<2>(products, tiles, blocks, sums);
      default: return add_row<3>(products, tiles, blocks, sums);
    }
  }

 private:
  // Unsigned, so that values on the way may wrap round.
  using V = Vector<std::conditional_t<kFloats, float, uint8_t>, Isa>;
  using Sums = Vector<std::conditional_t<kFloats, float, uint32_t>, Isa>;

  // kMiddle is the sign of the window's middle row, or 0 for a row of positions at an end.
  template <int kBits, int kMiddle>
  static void weights_of_row(const WinogradWeights& shared) {
    const WinogradWeights job = shared;  // a private copy stays in registers across stores
    using Unpack = Unpacker<Isa, kFloats, kBits ? kBits : 2>;
    constexpr int kLines = kBits ? Unpack::kLines : 1, kTaps = kMiddle ? 9 : 3;
    const Unpack unpack(*job.codebook);
    const uint8_t* source = job.first_tap + (job.row == 3 ? 6 : 0) * job.tap_bytes;
    for (Index at = 0; at < job.words / kLines * kLineBytes; at += Isa::kBytes) {
      typename Unpack::Words taps[kTaps];
      QT_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
        taps[tap] = load<typename Unpack::Words>(source + tap * job.tap_bytes + at);
        if (kBits && kMiddle > 0)
          __builtin_prefetch(source + tap * job.tap_bytes + at + job.ahead, 0, 2);
      }
      uint8_t* target = job.target + at / kLineBytes * kLines * kLineBytes + at % kLineBytes;
      QT_PRAGMA(GCC unroll 4) for (int line = 0; line < kLines; ++line, target += kLineBytes) {
        V g[3];
        QT_UNROLL for (int j = 0; j < 3; ++j) {
          const auto weight = [&](int tap) QT_INLINE_LAMBDA {
            return (V)(kBits ? unpack(taps[tap], line) : taps[tap]);
          };
          g[j] = weight(j) + weight(kTaps - 3 + j);
          if constexpr (kMiddle > 0) g[j] += weight(3 + j);
          if constexpr (kMiddle < 0) g[j] -= weight(3 + j);
        }
        const V ends = g[0] + g[2];
        store(target, g[0] + g[0]);
        store(target + job.stride, ends + g[1]);
        store(target + 2 * job.stride, ends - g[1]);
        store(target + 3 * job.stride, g[2] + g[2]);
      }
    }
  }

  template <int kRow>
  static void add_row(const void* products, Index tiles, int blocks, void* sums) {
    for (Index tile = 0; tile < tiles; ++tile) {
      for (Index at = 0; at < blocks * kLineBytes; at += Isa::kBytes) {
        const char* source = static_cast<const char*>(products) + tile * kSumsRowBytes + at;
        Sums m[4];
        QT_UNROLL for (int j = 0; j < 4; ++j) m[j] =
            load<Sums>(source + j * kMaxWinogradTiles * kSumsRowBytes);
        const Sums pair[2] = {m[0] + m[1] + m[2], m[1] - m[2] - m[3]};
        QT_UNROLL for (int j = 0; j < 2; ++j) {
          char* upper = static_cast<char*>(sums) + (4 * tile + j) * kSumsRowBytes + at;
          char* lower = upper + 2 * kSumsRowBytes;
          if (kRow == 0) store(upper, pair[j]);
          if (kRow == 1) store(upper, load<Sums>(upper) + pair[j]), store(lower, pair[j]);
          if (kRow == 2) store(upper, quarter(load<Sums>(upper) + pair[j]));
          if (kRow == 2) store(lower, load<Sums>(lower) - pair[j]);
          if (kRow == 3) store(lower, quarter(load<Sums>(lower) - pair[j]));
        }
      }
    }
  }

  static QT_INLINE void of_inputs(V d0, V d1, V d2, V d3, V (&v)[4]) {
    v[0] = d0 - d2, v[1] = d1 + d2, v[2] = d2 - d1, v[3] = d1 - d3;
  }

  static QT_INLINE Sums quarter(Sums sum) {
    if constexpr (kFloats) {
      return sum * 0.25f;
    } else {
      return (Sums)((Vector<int32_t, Isa>)sum >> 2);
    }
  }
};

}  // namespace
}  // namespace qt
