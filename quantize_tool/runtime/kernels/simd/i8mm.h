// Products of levels with Arm's i8mm extension, whose usmmla multiplies two rows of two words by
// two outputs: twice the work of a dot product instruction.
//
// It needs both operands in pairs of words. The weights are paired once for all rows of a job, and
// a tile's rows once for all blocks of outputs.
#pragma once

#include "arm_extensions.h"
#include "products.h"

namespace qt {
namespace {

// For jobs too small to repay pairing. Unlike sdot, usdot takes the levels as they are.
template <class Neon>
struct MultiplyMixedSigns : MultiplyBase<Neon, 6, 1> {
  static QT_INLINE uint32x4_t step(uint32x4_t sums, uint32x4_t x, uint32x4_t w) {
    return accumulate<kUsdot>(sums, x, w);
  }
};

template <class Neon>
class PairedProducts {
 public:
  static void expanded(const ProductJob& whole) {
    const Index rows = whole.words < kMinWords ? 0 : whole.count / kRows * kRows;
    ProductJob job = whole;
    job.count = rows;
    for (Index left = whole.words; rows > 0 && left > 0; left -= job.words) {
      job.words = std::min(left, 2 * kMaxPairs);
      multiply(job);
      job.offsets += job.words, job.lines += job.words * kLineBytes, job.initial = nullptr;
    }
    if (rows == whole.count) return;
    job = whole;
    job.rows += rows, job.count -= rows;
    job.sums = static_cast<char*>(job.sums) + rows * kSumsRowBytes;
    Products<MultiplyMixedSigns<Neon>>::expanded(job);
  }

 private:
  using Words = uint32x4_t;
  static constexpr int kRows = 6, kRowPairs = kRows / 2, kOutputPairs = kBlockOutputs / 2;
  static constexpr Index kMinWords = 8, kMaxPairs = 48;
  // A vector holds a pair of words for each of two rows, or of two outputs.
  using Inputs = Words[kMaxPairs][kRowPairs];
  using Weights = Words[kMaxPairs][kOutputPairs];

  static QT_INLINE Words low_halves(Words a, Words b) {
    return (Words)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b);
  }
  static QT_INLINE Words high_halves(Words a, Words b) {
    return (Words)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b);
  }

  static void multiply(const ProductJob& job) {
    Weights weights[kPanelBlocks];
    for (int block = 0; block < job.blocks; ++block) {
      pair_weights(job.lines + block * job.block_bytes, job.words, weights[block]);
    }
    for (Index row = 0; row < job.count; row += kRows) {
      Inputs inputs;
      pair_inputs(job, row, inputs);
      for (int block = 0; block < job.blocks; ++block) {
        tile(job, row, block, inputs, weights[block]);
      }
    }
  }

  // A last word on its own is paired with weights of 0.
  static void pair_weights(const uint8_t* lines, Index words, Weights& weights) {
    for (Index k = 0; k < words; k += 2, lines += 2 * kLineBytes) {
      QT_UNROLL for (int v = 0; v < kOutputPairs / 2; ++v) {
        const uint8_t* at = lines + v * sizeof(Words);
        const Words first = load<Words>(at);
        const Words second = k + 1 < words ? load<Words>(at + kLineBytes) : Words{};
        weights[k / 2][2 * v] = vzip1q_u32(first, second);
        weights[k / 2][2 * v + 1] = vzip2q_u32(first, second);
      }
    }
  }

  static void pair_inputs(const ProductJob& job, Index first_row, Inputs& inputs) {
    const uint8_t* rows[kRows];
    QT_UNROLL for (int r = 0; r < kRows; ++r) rows[r] = job.rows[first_row + r] + job.shift;
    const Index *offsets = job.offsets, words = job.words;
    for (Index k = 0; k < words;) {
      const Index at = offsets[k];
      const auto adjoins = [&](int i) { return offsets[k + i] == at + i * kWordBytes; };
      if (k + 3 < words && adjoins(1) && adjoins(2) && adjoins(3)) {
        QT_UNROLL for (int p = 0; p < kRowPairs; ++p) {
          const Words a = load<Words>(rows[2 * p] + at), b = load<Words>(rows[2 * p + 1] + at);
          inputs[k / 2][p] = low_halves(a, b), inputs[k / 2 + 1][p] = high_halves(a, b);
        }
        k += 4;
        continue;
      }
      const Index next = offsets[std::min(k + 1, words - 1)];
      QT_UNROLL for (int p = 0; p < kRowPairs; ++p) {
        const uint8_t *a = rows[2 * p], *b = rows[2 * p + 1];
        inputs[k / 2][p] = Words{load<uint32_t>(a + at), load<uint32_t>(a + next),
                                 load<uint32_t>(b + at), load<uint32_t>(b + next)};
      }
      k += 2;
    }
  }

  static __attribute__((noinline)) void tile(const ProductJob& job, Index row, int block,
                                             const Inputs& inputs, const Weights& weights) {
    Words sums[kRowPairs][kOutputPairs];  // each has two outputs of one row, then of the next
    clear(sums);
    const Index pairs = ceil_div(job.words, 2);
    Index k = 0;
    do {
      Words x[kRowPairs];
      QT_UNROLL for (int p = 0; p < kRowPairs; ++p) x[p] = inputs[k][p];
      QT_UNROLL for (int o = 0; o < kOutputPairs; ++o) {
        const Words w = weights[k][o];
        QT_UNROLL for (int p = 0; p < kRowPairs; ++p) {
          sums[p][o] = accumulate<kUsmmla>(sums[p][o], x[p], w);
        }
      }
    } while (++k < pairs);

    char* target = static_cast<char*>(job.sums) + row * kSumsRowBytes + block * kLineBytes;
    const char* earlier =
        job.initial ? static_cast<const char*>(job.initial) + block * kLineBytes : target;
    const Index stride = job.initial ? 0 : kSumsRowBytes;
    QT_UNROLL for (int r = 0; r < kRows; ++r) {
      QT_UNROLL for (int v = 0; v < kOutputPairs / 2; ++v) {
        const Words a = sums[r / 2][2 * v], b = sums[r / 2][2 * v + 1];
        store(target + r * kSumsRowBytes + v * sizeof(Words),
              (r % 2 ? high_halves(a, b) : low_halves(a, b)) +
                  load<Words>(earlier + r * stride + v * sizeof(Words)));
      }
    }
  }
};

}  // namespace
}  // namespace qt
