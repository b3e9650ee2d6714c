// AVX2 with FMA, and the same with AVX-VNNI.
#if defined(__x86_64__)

#include <immintrin.h>

#include "target.h"

QT_TARGET_BEGIN("avx2,fma")

#include "assemble.h"

// AVX-VNNI is AVX-512 VNNI's instruction in another encoding, so the tests can run these kernels
// on a processor that has only the latter.
#ifdef QT_TEST_AVX_VNNI_AS_AVX512
#define QT_VNNI_ENCODING ""
#else
#define QT_VNNI_ENCODING "%{vex%} "
#endif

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

  // values[field & 15]
  static QT_INLINE Floats pick_of_16(const float* values, Words fields) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load<Floats>(values), (__m256i)fields),
                            _mm256_permutevar8x32_ps(load<Floats>(values + 8), (__m256i)fields),
                            (Floats)(fields << 28));
  }
  // table[index] for each byte, where `table` repeats every 16 bytes.
  static QT_INLINE Words look_up(Words table, Words indices) {
    return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
  }
  // table[index] for each byte, where `table` has 256.
  static QT_INLINE Words translate(const uint8_t* table, Words indices) {
    Words found{};
    QT_UNROLL for (int row = 0; row < 16; ++row) {
      // Only an index in this row stays below 128, and the others look up 0.
      const __m256i within =
          _mm256_adds_epu8((__m256i)(indices ^ 0x10101010u * row), _mm256_set1_epi8(0x70));
      found |= look_up((Words)_mm256_broadcastsi128_si256(load<__m128i>(table + 16 * row)),
                       (Words)within);
    }
    return found;
  }
  // values[order] for each word.
  static QT_INLINE Words permute(Words values, Words order) {
    return (Words)_mm256_permutevar8x32_epi32((__m256i)values, (__m256i)order);
  }
  // A quarter of a vector from memory, four times over.
  static QT_INLINE Words repeat_quarter(const uint8_t* source) {
    return (Words)_mm256_set1_epi64x(load<int64_t>(source));
  }
  // False for NaN.
  static QT_INLINE bool all_below(Floats x, Floats limit) {
    return _mm256_movemask_ps(_mm256_cmp_ps(x, limit, _CMP_NLT_UQ)) == 0;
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
  static QT_INLINE Ints load_widened(const uint8_t* source) {
    return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(source)));
  }
  // Stores the low byte of each lane.
  static QT_INLINE void store_narrowed(void* target, Ints x) {
    const __m256i bytes = (__m256i)look_up((Words)x, splat<Words>(0x0c080400u));
    store(target, _mm_cvtsi128_si64(_mm_unpacklo_epi32(low(bytes), high(bytes))));
  }
  // Four vectors as bytes, clamped to 0 and 255.
  static QT_INLINE Words narrowed(Ints a, Ints b, Ints c, Ints d) {
    const __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32((__m256i)a, (__m256i)b),
                                              _mm256_packs_epi32((__m256i)c, (__m256i)d));
    return in_order((Words)bytes);
  }
  // Byte i of a, b, c and d makes a word. Within each 16 bytes, words[v] has the bytes from 4 v on.
  static QT_INLINE void interleave(Words a, Words b, Words c, Words d, Words (&words)[4]) {
    const __m256i ab[] = {_mm256_unpacklo_epi8((__m256i)a, (__m256i)b),
                          _mm256_unpackhi_epi8((__m256i)a, (__m256i)b)};
    const __m256i cd[] = {_mm256_unpacklo_epi8((__m256i)c, (__m256i)d),
                          _mm256_unpackhi_epi8((__m256i)c, (__m256i)d)};
    QT_UNROLL for (int i = 0; i < 2; ++i) {
      words[2 * i] = (Words)_mm256_unpacklo_epi16(ab[i], cd[i]);
      words[2 * i + 1] = (Words)_mm256_unpackhi_epi16(ab[i], cd[i]);
    }
  }
  // Four vectors plus `zero` as bytes, clamped to 0 and 255. It undoes the order of `interleave`.
  static QT_INLINE Words packed(Ints a, Ints b, Ints c, Ints d, Shorts zero) {
    return (Words)_mm256_packus_epi16(
        _mm256_adds_epi16(_mm256_packs_epi32((__m256i)a, (__m256i)b), (__m256i)zero),
        _mm256_adds_epi16(_mm256_packs_epi32((__m256i)c, (__m256i)d), (__m256i)zero));
  }
  // Takes packed bytes to the order of their four vectors.
  static QT_INLINE Words in_order(Words bytes) {
    return permute(bytes, Words{0, 4, 1, 5, 2, 6, 3, 7});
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

using Words = Avx2::Words;

// Multiplies unsigned levels by signed weights, and adds pairs into 16 bits. It saturates, so a
// pair must stay within 32767: with levels up to 255, for weights up to 64.
QT_INLINE Words pair_sums(Words x, Words w) {
  return (Words)_mm256_maddubs_epi16((__m256i)x, (__m256i)w);
}

QT_INLINE Words word_sums(Words pairs) {
  return (Words)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}

// Sums stay in 16 bits. A word adds at most 2 * 255 times the largest weight, and 64 of those fit.
struct MultiplySmall : MultiplyBase<Avx2, 6, 1> {
  static constexpr bool kNarrow = true;
  static constexpr int kMaxWeight = 16, kCost = 2;
  static constexpr Index kCapacity = INT16_MAX / (2 * 255);

  static QT_INLINE Words step(Words sums, Words x, Words w) {
    return Avx2::pinned((Words)_mm256_add_epi16((__m256i)sums, (__m256i)pair_sums(x, w)));
  }
  static QT_INLINE Words widen(Words sums) { return word_sums(sums); }
};

struct MultiplyMedium : MultiplyBase<Avx2, 5, 1> {
  static constexpr int kMaxWeight = INT16_MAX / (2 * 255), kCost = 3;

  static QT_INLINE Words step(Words sums, Words x, Words w) {
    return Avx2::pinned(sums + word_sums(pair_sums(x, w)));
  }
};

// Levels less 128 give their sign to the weights, and a pair is then within 2 * 128 * 127.
struct MultiplyLarge : MultiplyBase<Avx2, 4, 1> {
  static constexpr int kCost = 4, kShift = 128;

  static QT_INLINE Words input(Words x) { return x ^ 0x80808080u; }
  static QT_INLINE Words step(Words sums, Words x, Words w) {
    return MultiplyMedium::step(sums, (Words)_mm256_abs_epi8((__m256i)x),
                                (Words)_mm256_sign_epi8((__m256i)w, (__m256i)x));
  }
};

// Counts differing bits, four to a byte, by table. A word adds at most 4 to each byte.
struct CountNibbles : MultiplyBase<Avx2, 5, 1> {
  static constexpr bool kNarrow = true;
  static constexpr Index kCapacity = UINT8_MAX / 4;

  static QT_INLINE Words step(Words sums, Words x, Words w) {
    const Words counts{0x02010100, 0x03020201, 0x03020201, 0x04030302,
                       0x02010100, 0x03020201, 0x03020201, 0x04030302};
    return Avx2::pinned(sums + Avx2::look_up(counts, x ^ w));
  }
  static QT_INLINE Words widen(Words sums) {
    return word_sums(pair_sums(sums, (Words)_mm256_set1_epi8(-2)));
  }
};

constexpr Kernels kKernels = [] {
  Kernels kernels = common_kernels<Avx2>();
  kernels.float_product = product_of<Operands::kFloats, MultiplyFloats<Avx2, 6, 1>>();
  kernels.level_products[0] = product_of<Operands::kLevels, MultiplySmall>();
  kernels.level_products[1] = product_of<Operands::kLevels, MultiplyMedium>();
  kernels.level_products[2] = product_of<Operands::kLevels, MultiplyLarge>();
  kernels.bit_product = product_of<Operands::kBits, CountNibbles>();
  kernels.bits_per_byte = 4, kernels.pack_bits = pack_in_words<4>;
  return kernels;
}();

#if QT_HAS_AVX_VNNI
struct MultiplyVnni : MultiplyBase<Avx2, 6, 1> {
  static QT_INLINE Words step(Words sums, Words x, Words w) {
    asm(QT_VNNI_ENCODING "vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(x), "x"(w));
    return sums;
  }
};

constexpr Kernels kVnniKernels = [] {
  Kernels kernels = kKernels;
  kernels.level_products[0] = product_of<Operands::kLevels, MultiplyVnni>();
  return kernels;
}();
#endif

}  // namespace
}  // namespace qt

QT_TARGET_END

const qt::Kernels& qt::avx2_kernels() { return kKernels; }
#if QT_HAS_AVX_VNNI
const qt::Kernels& qt::avx_vnni_kernels() { return kVnniKernels; }
#endif

#endif
