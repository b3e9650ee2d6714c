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

#include "vectors.h"

namespace qt {
namespace {

template <class Isa, bool kFloats>
class Winograd {
 public:
  // From `lines` lines at each of nine taps, to 16 runs of lines that are `stride` bytes apart.
  static void weights(const uint8_t* const* shared, Index lines, uint8_t* target, Index stride) {
    const uint8_t* taps[9];
    std::copy_n(shared, 9, taps);
    for (Index at = 0; at < lines * kLineBytes; at += Isa::kBytes) {
      V columns[3][4];
      QT_UNROLL for (int j = 0; j < 3; ++j) {
        of_weights(load<V>(taps[j] + at), load<V>(taps[3 + j] + at), load<V>(taps[6 + j] + at),
                   columns[j]);
      }
      QT_UNROLL for (int i = 0; i < 4; ++i) {
        V row[4];
        of_weights(columns[0][i], columns[1][i], columns[2][i], row);
        QT_UNROLL for (int j = 0; j < 4; ++j) store(target + (4 * i + j) * stride + at, row[j]);
      }
    }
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

  // From rows of sums [16][kMaxTileRows] to rows [tiles][2][2].
  static void sums(const void* products, Index tiles, int blocks, void* sums) {
    constexpr Index kStride = kMaxTileRows * kSumsRowBytes;
    for (Index tile = 0; tile < tiles; ++tile) {
      for (Index at = 0; at < blocks * kLineBytes; at += Isa::kBytes) {
        const char* source = static_cast<const char*>(products) + tile * kSumsRowBytes + at;
        char* target = static_cast<char*>(sums) + 4 * tile * kSumsRowBytes + at;
        Sums rows[2][4];
        QT_UNROLL for (int j = 0; j < 4; ++j) {
          Sums m[4];
          QT_UNROLL for (int i = 0; i < 4; ++i) m[i] = load<Sums>(source + (4 * i + j) * kStride);
          rows[0][j] = m[0] + m[1] + m[2], rows[1][j] = m[1] - m[2] - m[3];
        }
        QT_UNROLL for (int i = 0; i < 2; ++i) {
          const Sums(&m)[4] = rows[i];
          store(target + 2 * i * kSumsRowBytes, quarter(m[0] + m[1] + m[2]));
          store(target + (2 * i + 1) * kSumsRowBytes, quarter(m[1] - m[2] - m[3]));
        }
      }
    }
  }

 private:
  // Unsigned, so that values on the way may wrap round.
  using V = Vector<std::conditional_t<kFloats, float, uint8_t>, Isa>;
  using Sums = Vector<std::conditional_t<kFloats, float, uint32_t>, Isa>;

  static QT_INLINE void of_weights(V g0, V g1, V g2, V (&u)[4]) {
    const V ends = g0 + g2;
    u[0] = g0 + g0, u[1] = ends + g1, u[2] = ends - g1, u[3] = g2 + g2;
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
