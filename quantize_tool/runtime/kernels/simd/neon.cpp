// NEON, as every 64-bit Arm processor has it, and the same with the dot product extension or i8mm.
#if defined(__aarch64__)

#include <arm_neon.h>

#include "arm_extensions.h"
#include "assemble.h"
#include "i8mm.h"

namespace qt {
namespace {

// avx2.cpp describes these operations.
struct Neon {
  static constexpr int kBytes = 16;
  using Floats = VectorOf<float, kBytes>::Type;
  using Words = VectorOf<uint32_t, kBytes>::Type;
  using Ints = VectorOf<int32_t, kBytes>::Type;
  using Shorts = VectorOf<int16_t, kBytes>::Type;
  using Bytes = VectorOf<int8_t, kBytes>::Type;

  template <class V>
  static QT_INLINE V pinned(V value) {
    asm("" : "+w"(value));
    return value;
  }

  static QT_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  static QT_INLINE Floats min(Floats a, Floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
  static QT_INLINE Floats max(Floats a, Floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
  static QT_INLINE Ints round(Floats x) { return vcvtnq_s32_f32(x); }
  // Looks up the four bytes 4 * field to 4 * field + 3.
  static QT_INLINE Floats pick(Floats values, Words fields) {
    const Words bytes = (fields & 3) * 0x04040404 + 0x03020100;
    return (Floats)vqtbl1q_u8((uint8x16_t)values, (uint8x16_t)bytes);
  }

  static QT_INLINE Floats pick_of_16(const float* values, Words fields) {
    const Words bytes = (fields & 15) * 0x04040404 + 0x03020100;
    return (Floats)vqtbl4q_u8(vld1q_u8_x4(reinterpret_cast<const uint8_t*>(values)),
                              (uint8x16_t)bytes);
  }
  static QT_INLINE Words look_up(Words table, Words indices) {
    return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
  }
  static QT_INLINE Words translate(const uint8_t* table, Words indices) {
    uint8x16_t found{};
    QT_UNROLL for (int first = 0; first < 256; first += 64) {
      found = vqtbx4q_u8(found, vld1q_u8_x4(table + first), (uint8x16_t)indices - uint8_t(first));
    }
    return (Words)found;
  }
  static QT_INLINE Words permute(Words values, Words order) {
    return (Words)pick((Floats)values, order);
  }
  static QT_INLINE Words repeat_quarter(const uint8_t* source) {
    return vdupq_n_u32(load<uint32_t>(source));
  }
  static QT_INLINE bool all_below(Floats x, Floats limit) {
    return vminvq_u32(vcltq_f32(x, limit)) != 0;
  }

  static QT_INLINE Shorts widen_low(Bytes x) { return vmovl_s8(vget_low_s8(x)); }
  static QT_INLINE Shorts widen_high(Bytes x) { return vmovl_high_s8(x); }
  static QT_INLINE Ints widen_low(Shorts x) { return vmovl_s16(vget_low_s16(x)); }
  static QT_INLINE Ints widen_high(Shorts x) { return vmovl_high_s16(x); }
  static QT_INLINE Shorts load_widened(const int8_t* source) { return vmovl_s8(vld1_s8(source)); }
  static QT_INLINE Ints load_widened(const int16_t* source) { return vmovl_s16(vld1_s16(source)); }
  static QT_INLINE Ints load_widened(const uint8_t* source) {
    return (Ints)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(source)))));
  }
  static QT_INLINE void store_narrowed(void* target, Ints x) {
    const int16x4_t shorts = vmovn_s32(x);
    const int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
    store(target, vget_lane_s32(vreinterpret_s32_s8(bytes), 0));
  }
  static QT_INLINE Words narrowed(Ints a, Ints b, Ints c, Ints d) {
    return (Words)vqmovun_high_s16(vqmovun_s16(vqmovn_high_s32(vqmovn_s32(a), b)),
                                   vqmovn_high_s32(vqmovn_s32(c), d));
  }
  static QT_INLINE void interleave(Words a, Words b, Words c, Words d, Words (&words)[4]) {
    const uint8x16x2_t ab = vzipq_u8((uint8x16_t)a, (uint8x16_t)b);
    const uint8x16x2_t cd = vzipq_u8((uint8x16_t)c, (uint8x16_t)d);
    QT_UNROLL for (int i = 0; i < 2; ++i) {
      const uint16x8x2_t all = vzipq_u16((uint16x8_t)ab.val[i], (uint16x8_t)cd.val[i]);
      words[2 * i] = (Words)all.val[0], words[2 * i + 1] = (Words)all.val[1];
    }
  }
  static QT_INLINE Words packed(Ints a, Ints b, Ints c, Ints d, Shorts zero) {
    return (Words)vqmovun_high_s16(vqmovun_s16(vqaddq_s16(vqmovn_high_s32(vqmovn_s32(a), b), zero)),
                                   vqaddq_s16(vqmovn_high_s32(vqmovn_s32(c), d), zero));
  }
  static QT_INLINE Words in_order(Words bytes) { return bytes; }

  static QT_INLINE void transpose(Floats (&rows)[4]) {
    QT_UNROLL for (int round = 0; round < 2; ++round) {
      const Floats a = rows[0], b = rows[1], c = rows[2], d = rows[3];
      rows[0] = vzip1q_f32(a, c), rows[1] = vzip2q_f32(a, c);
      rows[2] = vzip1q_f32(b, d), rows[3] = vzip2q_f32(b, d);
    }
  }
};

using Words = Neon::Words;

// Arm multiplies signed by signed bytes, so levels lose 128 first.
template <int kRows>
struct MultiplySigned : MultiplyBase<Neon, kRows, 1> {
  static constexpr int kShift = 128;

  static QT_INLINE Words input(Words x) { return x ^ 0x80808080u; }
};

// A pair of products is within 2 * 128 * 127, and so fits 16 bits.
struct MultiplyWidening : MultiplySigned<5> {
  static constexpr int kCost = 4;

  static QT_INLINE Words step(Words sums, Words x, Words w) {
    const int8x16_t a = (int8x16_t)x, b = (int8x16_t)w;
    const int16x8_t pairs =
        vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return (Words)vpadalq_s16((int32x4_t)sums, pairs);
  }
};

struct MultiplyDot : MultiplySigned<6> {
  static QT_INLINE Words step(Words sums, Words x, Words w) {
    return accumulate<kSdot>(sums, x, w);
  }
};

// A word adds at most 8 to each byte.
struct CountBits : MultiplyBase<Neon, 6, 1> {
  static constexpr bool kNarrow = true;
  static constexpr Index kCapacity = UINT8_MAX / 8;

  static QT_INLINE Words step(Words sums, Words x, Words w) {
    return sums + (Words)vcntq_u8((uint8x16_t)(x ^ w));
  }
  static QT_INLINE Words widen(Words sums) {
    const Words count = vpaddlq_u16(vpaddlq_u8((uint8x16_t)sums));
    return -(count + count);
  }
};

template <class MultiplyLevels>
constexpr Kernels kKernels = [] {
  Kernels kernels = common_kernels<Neon>();
  kernels.float_product = product_of<Operands::kFloats, MultiplyFloats<Neon, 6, 1>>();
  kernels.level_products[0] = product_of<Operands::kLevels, MultiplyLevels>();
  kernels.bit_product = product_of<Operands::kBits, CountBits>();
  kernels.bits_per_byte = 8, kernels.pack_bits = pack_in_words<8>;
  return kernels;
}();

constexpr Kernels kI8mmKernels = [] {
  Kernels kernels = kKernels<MultiplyMixedSigns<Neon>>;
  kernels.level_products[0].expanded = PairedProducts<Neon>::expanded;
  return kernels;
}();

}  // namespace

const Kernels& neon_kernels() { return kKernels<MultiplyWidening>; }
const Kernels& neon_dot_kernels() { return kKernels<MultiplyDot>; }
const Kernels& i8mm_kernels() { return kI8mmKernels; }

}  // namespace qt

#endif
