// AVX-512 with VNNI, for the products. Quantizing and finishing are left to the AVX2 kernels.
#if defined(__x86_64__)

#include <immintrin.h>

#include "target.h"

QT_TARGET_BEGIN("avx2,fma,avx512f,avx512bw,avx512vnni")

#include "dot.h"
#include "sum_tables.h"

namespace qt {
namespace {

// avx2.cpp describes these operations.
struct Avx512 {
  static constexpr int kBytes = 64;
  using Floats = VectorOf<float, kBytes>::Type;
  using Words = VectorOf<uint32_t, kBytes>::Type;
  using Ints = VectorOf<int32_t, kBytes>::Type;
  using Shorts = VectorOf<int16_t, kBytes>::Type;
  using Bytes = VectorOf<int8_t, kBytes>::Type;

  template <class V>
  static QT_INLINE V pinned(V value) {
    asm("" : "+v"(value));
    return value;
  }

  static QT_INLINE size_t upper_half(size_t word) {
    word >>= 16;
    asm("" : "+Q"(word));
    return word;
  }

  // The forms with a full mask compile to the plain instructions. The plain intrinsics make GCC 12
  // warn about its own header.
  static QT_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static QT_INLINE Floats pick(Floats values, Words fields) {
    return _mm512_maskz_permutevar_ps(0xffff, values, (__m512i)fields);
  }

  template <int kHalf, class V>
  static QT_INLINE __m256i half(V x) {
    return _mm512_maskz_extracti64x4_epi64(0xff, (__m512i)x, kHalf);
  }
  static QT_INLINE Shorts widen_low(Bytes x) { return (Shorts)_mm512_cvtepi8_epi16(half<0>(x)); }
  static QT_INLINE Shorts widen_high(Bytes x) { return (Shorts)_mm512_cvtepi8_epi16(half<1>(x)); }
  static QT_INLINE Ints widen_low(Shorts x) {
    return (Ints)_mm512_maskz_cvtepi16_epi32(0xffff, half<0>(x));
  }
  static QT_INLINE Ints widen_high(Shorts x) {
    return (Ints)_mm512_maskz_cvtepi16_epi32(0xffff, half<1>(x));
  }
  static QT_INLINE Shorts load_widened(const int8_t* source) {
    return (Shorts)_mm512_cvtepi8_epi16(load<__m256i>(source));
  }
};

// dpbusd multiplies unsigned fields by signed levels and adds fours into 32 bits. Odd fields are
// masked where they lie, which saves their shifts, and so count four times.
struct DotLevels {
  using Ints = Avx512::Ints;
  using Words = Avx512::Words;

  template <int kRows>
  static void run(const DotJob& job, Index row, Index output) {
    const Index depth = job.depth;
    const int8_t* x = static_cast<const int8_t*>(job.inputs) + row * depth;
    const uint32_t* words = words_of(job, output);
    Ints sums[kRows][4];
    clear(sums);
    for (Index k = 0; k < depth; k += kBlockDepth, words += kBlockOutputs) {
      const Words block = load<Words>(words);
      QT_UNROLL for (int f = 0; f < 4; ++f) {
        const __m512i fields = (__m512i)(block >> 4 * (f / 2) & 0x03030303u << 2 * (f % 2));
        QT_UNROLL for (int r = 0; r < kRows; ++r) {
          const __m512i levels = _mm512_set1_epi32(load<int32_t>(x + r * depth + k + 4 * f));
          sums[r][f] =
              Avx512::pinned((Ints)_mm512_dpbusd_epi32((__m512i)sums[r][f], fields, levels));
        }
      }
    }
    QT_UNROLL for (int r = 0; r < kRows; ++r) {
      const Ints sum = sums[r][0] + sums[r][2] + ((sums[r][1] + sums[r][3]) >> 2);
      store_level_sums(job, row + r, output, sum);
    }
  }
};

}  // namespace
}  // namespace qt

QT_TARGET_END

const qt::Kernels& qt::avx512_kernels() {
  static const Kernels kernels = [] {
    Kernels wide = avx2_kernels();
    wide.sum_tables[static_cast<int>(Lane::kFloat)] = sum_tables<Avx512, float>;
    wide.sum_tables[static_cast<int>(Lane::kInt16)] = sum_tables<Avx512, int16_t>;
    wide.sum_tables[static_cast<int>(Lane::kInt8)] = sum_tables<Avx512, int8_t>;
    wide.dot_floats = for_each_dot_block<DotFloats<Avx512>>;
    wide.dot_levels = for_each_dot_block<DotLevels>;
    return wide;
  }();
  return kernels;
}

#endif
