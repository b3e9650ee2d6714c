// Products that unpack the weights of tight_job.h in registers, so that a few rows take no longer
// than fetching those.
#pragma once

#include "quantize.h"

namespace qt {
namespace {

// The fields of one word of a group, for the vector of outputs at `group`.
template <class Isa, int kWidth, class Words = Vector<uint32_t, Isa>>
QT_INLINE Words tight_fields(const uint8_t* group, int word) {
  if constexpr (kWidth == 8) return load<Words>(group + word * kLineBytes);
  Words field{};
  QT_UNROLL for (int part = 4; part > 0; part /= 2) {
    if (!(kWidth & part)) continue;
    const int start = tight_start(kWidth, part), shift = word * part % 8 - start;
    const Words bits = load<Words>(group + (start + word * part / 8) * kLineBytes);
    field |= (shift < 0 ? bits << -shift : bits >> shift) & 0x01010101u * ((1 << part) - 1)
                                                                << start;
  }
  return field;
}

template <class Isa>
struct Tight {
  using Floats = Vector<float, Isa>;
  using Ints = Vector<int32_t, Isa>;
  using Words = Vector<uint32_t, Isa>;

  template <int kWidth>
  static void expand(const uint8_t* source, Index groups, Index ahead, uint8_t* lines) {
    for (; groups > 0; --groups, source += kWidth * kLineBytes, lines += kGroupWords * kLineBytes) {
      QT_UNROLL for (int i = 0; i < kWidth; ++i) prefetch<2>(source, ahead + i * kLineBytes);
      QT_UNROLL for (int at = 0; at < kLineBytes; at += Isa::kBytes) {
        Vector<uint8_t, Isa> codes[kGroupWords];
        QT_UNROLL for (int i = 0; i < kGroupWords; ++i) {
          codes[i] = (Vector<uint8_t, Isa>)tight_fields<Isa, kWidth>(source + at, i) -
                     static_cast<uint8_t>(tight_lift(kWidth));
        }
        QT_UNROLL for (int i = 0; i < kGroupWords; ++i)
            store(lines + i * kLineBytes + at, codes[i]);
      }
    }
  }

  static void to_floats(const uint8_t* lines, Index count, uint8_t* floats) {
    for (; count > 0; --count, lines += kLineBytes, floats += kWordBytes * kLineBytes) {
      QT_UNROLL for (int at = 0; at < kLineBytes; at += Isa::kBytes) {
        const Words codes = load<Words>(lines + at);
        QT_UNROLL for (int i = 0; i < kWordBytes; ++i) {
          store(floats + i * kLineBytes + at,
                __builtin_convertvector((Ints)(codes << (24 - 8 * i)) >> 24, Floats));
        }
      }
    }
  }

  static int32_t total(const uint8_t* row, Index count) {
    Ints sums{};
    for (Index i = 0; i < count; i += Isa::kBytes / kWordBytes) sums += Isa::load_widened(row + i);
    int32_t sum = 0;
    QT_UNROLL for (int lane = 0; lane < Isa::kBytes / kWordBytes; ++lane) sum += sums[lane];
    return sum;
  }

  static float to_digits(const float* x, Index count, uint8_t* digits, Index pitch) {
    const float step = Quantize<Isa>::row_step(x, count) / 65536;
    const Floats inverse = splat<Floats>(1 / step);
    for (Index i = 0; i < count; i += Isa::kBytes / kWordBytes) {
      const Words whole =
          (Words)Isa::round(load_up_to<Floats>(x + i, count - i) * inverse) + 0x808080u;
      QT_UNROLL for (int digit = 0; digit < kFloatDigits; ++digit) {
        Isa::store_narrowed(digits + digit * pitch + i, (Ints)(whole >> (16 - 8 * digit)));
      }
    }
    return step == __builtin_inff() ? __builtin_nanf("") : step;
  }

  static constexpr TightKernels kKernels{
      {expand<2>, expand<3>, expand<4>, expand<5>, expand<6>, expand<8>},
      to_floats,
      total,
      to_digits};
};

// For a `Multiply` of products.h whose sums are not narrow.
template <class Multiply, int kWidth>
class TightProducts {
 public:
  static void run(const TightJob& job) {
    static_assert(kMaxPackedRows == 4);
    switch (job.count) {
      case 1: return tile<1>(job);
      case 2: return tile<2>(job);
      case 3: return tile<3>(job);
      default: return tile<4>(job);
    }
  }

 private:
  using Isa = typename Multiply::Isa;
  using Words = Vector<uint32_t, Isa>;
  using Floats = Vector<float, Isa>;
  static constexpr int kPerBlock = kLineBytes / Isa::kBytes;

  template <int kRows>
  static __attribute__((noinline)) void tile(const TightJob& job) {
    // Enough separate sums to hide the latency of a multiply-add.
    constexpr int kChains = kRows * kPerBlock > 4 ? 1 : kRows * kPerBlock > 2 ? 2 : 4;
    Words sums[kRows][kPerBlock][kChains];
    clear(sums);
    const uint8_t *group = job.block->lines(), *row = job.rows;
    const Index pitch = job.pitch;
    for (Index left = job.groups; left > 0; --left) {
      QT_UNROLL for (int i = 0; i < kWidth; ++i) prefetch<3>(group, kTightAhead + i * kLineBytes);
      QT_UNROLL for (int i = 0; i < kGroupWords; ++i) {
        Words w[kPerBlock];
        QT_UNROLL for (int v = 0; v < kPerBlock; ++v) w[v] =
            tight_fields<Isa, kWidth>(group + v * Isa::kBytes, i);
        QT_UNROLL for (int r = 0; r < kRows; ++r) {
          const Words x =
              Multiply::input(splat<Words>(load<uint32_t>(row + r * pitch + i * kWordBytes)));
          QT_UNROLL for (int v = 0; v < kPerBlock; ++v) {
            sums[r][v][i % kChains] = Multiply::step(sums[r][v][i % kChains], x, w[v]);
          }
        }
      }
      group += kWidth * kLineBytes, row += kGroupInputs;
    }
    char* const target = static_cast<char*>(job.sums);
    QT_UNROLL for (int v = 0; v < kPerBlock; ++v) {
      const Words totals = load<Words>(job.block->totals + v * Isa::kBytes / kWordBytes);
      const Words start = totals * static_cast<uint32_t>(Multiply::kShift - job.zero);
      Floats joined{};
      QT_UNROLL for (int r = 0; r < kRows; ++r) {
        Words sum = start - static_cast<uint32_t>(tight_lift(kWidth) * job.row_totals[r]);
        QT_UNROLL for (const Words& chain : sums[r][v]) sum += chain;
        joined = joined * 256.0f + __builtin_convertvector((Vector<int32_t, Isa>)sum, Floats);
        if (!job.has_digits) store(target + r * kSumsRowBytes + v * Isa::kBytes, sum);
      }
      if (kRows == kFloatDigits && job.has_digits) store(target + v * Isa::kBytes, joined);
    }
  }
};

// Null unless the product is exact at that width.
template <class Multiply, int kWidth>
constexpr TightProduct tight_product() {
  if constexpr (Multiply::kMaxWeight < std::min((1 << kWidth) - 1, 127)) {
    return nullptr;
  } else {
    return TightProducts<Multiply, kWidth>::run;
  }
}

}  // namespace
}  // namespace qt
