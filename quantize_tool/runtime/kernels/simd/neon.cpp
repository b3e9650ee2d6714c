// NEON, as every 64-bit Arm processor has it.
#if defined(__aarch64__)

#include <arm_neon.h>

#include "assemble.h"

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

  static QT_INLINE size_t upper_half(size_t word) { return word >> 16; }

  static QT_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  static QT_INLINE Floats min(Floats a, Floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
  static QT_INLINE Floats max(Floats a, Floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
  static QT_INLINE Ints round(Floats x) { return vcvtnq_s32_f32(x); }
  // Looks up the four bytes 4 * field to 4 * field + 3.
  static QT_INLINE Floats pick(Floats values, Words fields) {
    const Words bytes = (fields & 3) * 0x04040404 + 0x03020100;
    return (Floats)vqtbl1q_u8((uint8x16_t)values, (uint8x16_t)bytes);
  }

  static QT_INLINE Shorts widen_low(Bytes x) { return vmovl_s8(vget_low_s8(x)); }
  static QT_INLINE Shorts widen_high(Bytes x) { return vmovl_high_s8(x); }
  static QT_INLINE Ints widen_low(Shorts x) { return vmovl_s16(vget_low_s16(x)); }
  static QT_INLINE Ints widen_high(Shorts x) { return vmovl_high_s16(x); }
  static QT_INLINE Shorts load_widened(const int8_t* source) { return vmovl_s8(vld1_s8(source)); }
  static QT_INLINE Ints load_widened(const int16_t* source) { return vmovl_s16(vld1_s16(source)); }
  static QT_INLINE void store_narrowed(int8_t* target, Ints x) {
    const int16x4_t shorts = vmovn_s32(x);
    const int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
    store(target, vget_lane_s32(vreinterpret_s32_s8(bytes), 0));
  }

  static QT_INLINE void transpose(Floats (&rows)[4]) {
    QT_UNROLL for (int round = 0; round < 2; ++round) {
      const Floats a = rows[0], b = rows[1], c = rows[2], d = rows[3];
      rows[0] = vzip1q_f32(a, c), rows[1] = vzip2q_f32(a, c);
      rows[2] = vzip1q_f32(b, d), rows[3] = vzip2q_f32(b, d);
    }
  }
};

// A widening multiply-add keeps four 16-bit sums for each output, one for each byte of its word.
struct DotLevels {
  template <int kRows>
  static void run(const DotJob& job, Index row, Index output) {
    // A block adds at most 4 * 2 * 127 to a sum.
    constexpr Index kRun = 32 * kBlockDepth;
    const Index depth = job.depth;
    const int8_t* x = static_cast<const int8_t*>(job.inputs) + row * depth;
    // Eight outputs at a time, so that the sums of four rows fit in registers.
    for (int half = 0; half < kBlockOutputs; half += 8) {
      const uint32_t* words = words_of(job, output) + half;
      Neon::Ints sums[kRows][2];
      clear(sums);
      for (Index k = 0; k < depth;) {
        int16x8_t partial[kRows][2][2];
        clear(partial);
        for (const Index end = std::min(depth, k + kRun); k < end; k += kBlockDepth) {
          QT_UNROLL for (int f = 0; f < 4; ++f) {
            QT_UNROLL for (int v = 0; v < 2; ++v) {
              const Neon::Words block = load<Neon::Words>(words + k + 4 * v);
              const int8x16_t fields = (int8x16_t)(block >> 2 * f & 0x03030303u);
              QT_UNROLL for (int r = 0; r < kRows; ++r) {
                const auto levels =
                    (int8x16_t)vdupq_n_s32(load<int32_t>(x + r * depth + k + 4 * f));
                int16x8_t(&pair)[2] = partial[r][v];
                pair[0] = vmlal_s8(pair[0], vget_low_s8(fields), vget_low_s8(levels));
                pair[1] = vmlal_high_s8(pair[1], fields, levels);
              }
            }
          }
        }
        QT_UNROLL for (int r = 0; r < kRows; ++r) {
          QT_UNROLL for (int v = 0; v < 2; ++v) {
            sums[r][v] += vpaddq_s32(vpaddlq_s16(partial[r][v][0]), vpaddlq_s16(partial[r][v][1]));
          }
        }
      }
      QT_UNROLL for (int r = 0; r < kRows; ++r) {
        QT_UNROLL for (int v = 0; v < 2; ++v) {
          store_level_sums(job, row + r, output + half + 4 * v, sums[r][v]);
        }
      }
    }
  }
};

constexpr Kernels kKernels = assemble_kernels<Neon, DotLevels>();

}  // namespace

const Kernels& neon_kernels() { return kKernels; }

}  // namespace qt

#endif
