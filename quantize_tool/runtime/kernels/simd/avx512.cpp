// AVX-512 with VNNI, and VPOPCNTDQ where present. Transposing is left to the AVX2 kernels.
#if defined(__x86_64__)

#include <immintrin.h>

#include "target.h"

QT_TARGET_BEGIN("avx2,fma,avx512f,avx512bw,avx512vnni")

#include "assemble.h"
#include "carries.h"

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

  // The forms with a full mask compile to the plain instructions. The plain intrinsics make GCC 12
  // warn about its own header.
  static QT_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static QT_INLINE Floats pick(Floats values, Words fields) {
    return _mm512_maskz_permutevar_ps(0xffff, values, (__m512i)fields);
  }

  static QT_INLINE Floats pick_of_16(const float* values, Words fields) {
    return (Floats)permute(load<Words>(values), fields);
  }
  static QT_INLINE Floats min(Floats a, Floats b) { return _mm512_maskz_min_ps(0xffff, a, b); }
  static QT_INLINE Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
  static QT_INLINE Ints round(Floats x) { return (Ints)_mm512_maskz_cvtps_epi32(0xffff, x); }
  static QT_INLINE Words look_up(Words table, Words indices) {
    return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
  }
  // Looks up pairs of bytes, which needs no VBMI, and then takes one of each pair.
  static QT_INLINE Words translate(const uint8_t* table, Words indices) {
    const auto part = [&](int number)
                          QT_INLINE_LAMBDA { return load<__m512i>(table + 64 * number); };
    const auto pairs = [&](int top_bit) QT_INLINE_LAMBDA {
      const __m512i halved = _mm512_srli_epi16((__m512i)indices, top_bit - 6);
      return _mm512_mask_blend_epi16(
          _mm512_test_epi16_mask((__m512i)indices, _mm512_set1_epi16(1 << top_bit)),
          _mm512_permutex2var_epi16(part(0), halved, part(1)),
          _mm512_permutex2var_epi16(part(2), halved, part(3)));
    };
    const Words order = (indices & 0x01010101u) +
                        (Words)_mm512_set4_epi32(0x0e0e0c0c, 0x0a0a0808, 0x06060404, 0x02020000);
    return (Words)_mm512_mask_shuffle_epi8((__m512i)look_up((Words)pairs(7), order),
                                           0xaaaaaaaaaaaaaaaa, pairs(15), (__m512i)order);
  }
  static QT_INLINE Words permute(Words values, Words order) {
    return (Words)_mm512_maskz_permutexvar_epi32(0xffff, (__m512i)order, (__m512i)values);
  }
  static QT_INLINE Words repeat_quarter(const uint8_t* source) {
    return (Words)_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(source));
  }
  static QT_INLINE bool all_below(Floats x, Floats limit) {
    return _mm512_cmp_ps_mask(x, limit, _CMP_NLT_UQ) == 0;
  }
  static QT_INLINE void store_narrowed(void* target, Ints x) {
    store(target, _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)x));
  }
  static QT_INLINE Words narrowed(Ints a, Ints b, Ints c, Ints d) {
    const __m512i bytes = _mm512_packus_epi16(_mm512_packs_epi32((__m512i)a, (__m512i)b),
                                              _mm512_packs_epi32((__m512i)c, (__m512i)d));
    return in_order((Words)bytes);
  }
  static QT_INLINE void interleave(Words a, Words b, Words c, Words d, Words (&words)[4]) {
    const __m512i ab[] = {_mm512_unpacklo_epi8((__m512i)a, (__m512i)b),
                          _mm512_unpackhi_epi8((__m512i)a, (__m512i)b)};
    const __m512i cd[] = {_mm512_unpacklo_epi8((__m512i)c, (__m512i)d),
                          _mm512_unpackhi_epi8((__m512i)c, (__m512i)d)};
    QT_UNROLL for (int i = 0; i < 2; ++i) {
      words[2 * i] = (Words)_mm512_unpacklo_epi16(ab[i], cd[i]);
      words[2 * i + 1] = (Words)_mm512_unpackhi_epi16(ab[i], cd[i]);
    }
  }
  static QT_INLINE Words packed(Ints a, Ints b, Ints c, Ints d, Shorts zero) {
    return (Words)_mm512_packus_epi16(
        _mm512_adds_epi16(_mm512_packs_epi32((__m512i)a, (__m512i)b), (__m512i)zero),
        _mm512_adds_epi16(_mm512_packs_epi32((__m512i)c, (__m512i)d), (__m512i)zero));
  }
  static QT_INLINE Words in_order(Words bytes) {
    return permute(bytes, Words{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15});
  }
  static QT_INLINE Words load_masked(const uint8_t* source, uint64_t mask) {
    return (Words)_mm512_maskz_loadu_epi8(mask, source);
  }
  // Appends the `present` lanes of `values` in which a and b differ. It may write a whole vector.
  static QT_INLINE uint32_t* append_unequal(uint32_t* end, Words values, Words a, Words b,
                                            uint32_t present) {
    const __mmask16 lanes = _mm512_mask_cmpneq_epi32_mask(present, (__m512i)a, (__m512i)b);
    store(end, _mm512_mask_compress_epi32((__m512i)values, lanes, (__m512i)values));
    return end + __builtin_popcount(lanes);
  }
  static QT_INLINE void store_masked(uint8_t* target, Words bytes, uint64_t mask) {
    _mm512_mask_storeu_epi8(target, mask, (__m512i)bytes);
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
  static QT_INLINE Ints load_widened(const uint8_t* source) {
    return (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(source));
  }
};

using Words = Avx512::Words;

// Multiplies unsigned levels by signed weights, and adds fours into 32 bits. With the intrinsic,
// GCC copies each sum to another register and back.
struct MultiplyVnni : MultiplyBase<Avx512, 6, 4> {
  static constexpr bool kPrefetches = true;

  static QT_INLINE Words step(Words sums, Words x, Words w) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(w));
    return sums;
  }
};

struct CountBits : MultiplyBase<Avx512, 6, 4> {
  static constexpr bool kNarrow = true;

  static QT_INLINE Words step(Words sums, Words x, Words w) {
    Words count;
    asm("vpxord %3, %2, %1\n\tvpopcntd %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sums), "=&v"(count)
        : "v"(x), "v"(w));
    return sums;
  }
  static QT_INLINE Words widen(Words sums) { return -(sums + sums); }
};

void pack_bits(const uint8_t* levels, Index channels, uint8_t* bits) {
  const __m512i twos = _mm512_set1_epi8(2);
  for (; channels >= 64; channels -= 64, levels += 64, bits += 8) {
    store(bits, _mm512_test_epi8_mask(load<__m512i>(levels), twos));
  }
  if (channels == 0) return;
  const __m512i rest = _mm512_maskz_loadu_epi8((uint64_t{1} << channels) - 1, levels);
  const uint64_t last = _mm512_test_epi8_mask(rest, twos);
  channels > kBitChannels ? store(bits, last) : store(bits, static_cast<uint32_t>(last));
}

constexpr Product kFloatProduct = product_of<Operands::kFloats, MultiplyFloats<Avx512, 6, 4>>();
constexpr Product kLevelProduct = product_of<Operands::kLevels, MultiplyVnni>();
constexpr Product kBitProduct = product_of<Operands::kBits, CountBits>();

}  // namespace
}  // namespace qt

QT_TARGET_END

const qt::Kernels& qt::avx512_kernels() {
  static const Kernels kernels = [] {
    Kernels wide = with_wide_kernels<Avx512>(avx2_kernels());
    wide.float_product = kFloatProduct;
    wide.level_products[0] = kLevelProduct;
    wide.find_carries = Carries<MultiplyVnni>::find, wide.add_carries = Carries<MultiplyVnni>::add;
    if (__builtin_cpu_supports("avx512vpopcntdq")) {
      wide.bit_product = kBitProduct, wide.bits_per_byte = 8, wide.pack_bits = pack_bits;
    }
    return wide;
  }();
  return kernels;
}

#endif
