// AVX2 with FMA.
#if defined(__x86_64__)

#include <immintrin.h>

#include "target.h"

QT_TARGET_BEGIN("avx2,fma")

#include "assemble.h"

namespace qt {
namespace {

struct Avx2 {
  static constexpr int kBytes = 32;
  using Floats = VectorOf<float, kBytes>::Type;
  using Words = VectorOf<uint32_t, kBytes>::Type;
  using Ints = VectorOf<int32_t, kBytes>::Type;
  using Shorts = VectorOf<int16_t, kBytes>::Type;
  using Bytes = VectorOf<int8_t, kBytes>::Type;

  // Stops the compiler from reordering a chain of additions, which would spill registers.
  template <class V>
  static QT_INLINE V pinned(V value) {
    asm("" : "+x"(value));
    return value;
  }

  // Bits 16 to 31, in a register whose two low bytes each take one instruction to extract.
  static QT_INLINE size_t upper_half(size_t word) {
    word >>= 16;
    asm("" : "+Q"(word));
    return word;
  }

  static QT_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  // min and max give `b` if either is NaN.
  static QT_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
  static QT_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
  // Ties go to even.
  static QT_INLINE Ints round(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }
  // values[field & 3], where `values` repeats every four lanes.
  static QT_INLINE Floats pick(Floats values, Words fields) {
    return _mm256_permutevar_ps(values, (__m256i)fields);
  }

  static QT_INLINE __m128i low(__m256i x) { return _mm256_castsi256_si128(x); }
  static QT_INLINE __m128i high(__m256i x) { return _mm256_extracti128_si256(x, 1); }
  static QT_INLINE Shorts widen_low(Bytes x) {
    return (Shorts)_mm256_cvtepi8_epi16(low((__m256i)x));
  }
  static QT_INLINE Shorts widen_high(Bytes x) {
    return (Shorts)_mm256_cvtepi8_epi16(high((__m256i)x));
  }
  static QT_INLINE Ints widen_low(Shorts x) { return (Ints)_mm256_cvtepi16_epi32(low((__m256i)x)); }
  static QT_INLINE Ints widen_high(Shorts x) {
    return (Ints)_mm256_cvtepi16_epi32(high((__m256i)x));
  }
  static QT_INLINE Shorts load_widened(const int8_t* source) {
    return (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(source));
  }
  static QT_INLINE Ints load_widened(const int16_t* source) {
    return (Ints)_mm256_cvtepi16_epi32(load<__m128i>(source));
  }
  static QT_INLINE void store_narrowed(int8_t* target, Ints x) {
    const __m128i shorts = _mm_packs_epi32(low((__m256i)x), high((__m256i)x));
    store(target, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
  }

  // Two rounds of interleaving transpose each 4 x 4 quarter, and a third swaps two quarters.
  static QT_INLINE void transpose(Floats (&rows)[8]) {
    QT_UNROLL for (int round = 0; round < 2; ++round) {
      QT_UNROLL for (int i = 0; i < 8; i += 4) {
        const Floats a = rows[i], b = rows[i + 1], c = rows[i + 2], d = rows[i + 3];
        rows[i] = _mm256_unpacklo_ps(a, c), rows[i + 1] = _mm256_unpackhi_ps(a, c);
        rows[i + 2] = _mm256_unpacklo_ps(b, d), rows[i + 3] = _mm256_unpackhi_ps(b, d);
      }
    }
    QT_UNROLL for (int i = 0; i < 4; ++i) {
      const Floats a = rows[i], b = rows[i + 4];
      rows[i] = _mm256_permute2f128_ps(a, b, 0x20);
      rows[i + 4] = _mm256_permute2f128_ps(a, b, 0x31);
    }
  }
};

// maddubs multiplies unsigned fields by signed levels and adds pairs into 16 bits.
struct DotLevels {
  using Ints = Avx2::Ints;
  using Shorts = Avx2::Shorts;
  using Words = Avx2::Words;

  template <int kRows>
  static void run(const DotJob& job, Index row, Index output) {
    // With registers to spare, odd fields are masked where they lie, which saves their shifts. They
    // then count four times, in a sum of their own.
    constexpr bool kInPlace = kRows <= 2;
    // A block adds at most 2 * 2 * 8 * 127 to such a sum, and 4 * 2 * 2 * 127 to a plain one.
    constexpr Index kRun = (kInPlace ? 8 : 16) * kBlockDepth;
    const Index depth = job.depth;
    const int8_t* x = static_cast<const int8_t*>(job.inputs) + row * depth;
    const uint32_t* words = words_of(job, output);
    Ints sums[kRows][2];
    clear(sums);
    for (Index k = 0; k < depth;) {
      Shorts partial[kRows][2][2];
      clear(partial);
      for (const Index end = std::min(depth, k + kRun); k < end; k += kBlockDepth) {
        const Words block[2] = {load<Words>(words), load<Words>(words + 8)};
        words += kBlockOutputs;
        QT_UNROLL for (int f = 0; f < 4; ++f) {
          const int odd = kInPlace ? f % 2 : 0;
          __m256i fields[2];
          QT_UNROLL for (int v = 0; v < 2; ++v) {
            fields[v] = (__m256i)(block[v] >> 2 * (f - odd) & 0x03030303u << 2 * odd);
          }
          QT_UNROLL for (int r = 0; r < kRows; ++r) {
            const __m256i levels = _mm256_set1_epi32(load<int32_t>(x + r * depth + k + 4 * f));
            QT_UNROLL for (int v = 0; v < 2; ++v) {
              const Shorts products = (Shorts)_mm256_maddubs_epi16(fields[v], levels);
              partial[r][v][odd] = Avx2::pinned(partial[r][v][odd] + products);
            }
          }
        }
      }
      QT_UNROLL for (int r = 0; r < kRows; ++r) {
        QT_UNROLL for (int v = 0; v < 2; ++v) {
          const Shorts both = partial[r][v][0] + (partial[r][v][1] >> 2);
          sums[r][v] += (Ints)_mm256_madd_epi16((__m256i)both, _mm256_set1_epi16(1));
        }
      }
    }
    QT_UNROLL for (int r = 0; r < kRows; ++r) {
      QT_UNROLL for (int v = 0; v < 2; ++v)
          store_level_sums(job, row + r, output + 8 * v, sums[r][v]);
    }
  }
};

constexpr Kernels kKernels = assemble_kernels<Avx2, DotLevels>();

}  // namespace
}  // namespace qt

QT_TARGET_END

const qt::Kernels& qt::avx2_kernels() { return kKernels; }

#endif
