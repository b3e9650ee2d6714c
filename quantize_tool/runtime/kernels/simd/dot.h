// Dot products of a few rows with two-bit weights. Each lane is one output, so no sum across a
// vector is needed, and weights that have been unpacked serve up to kMaxDotRows rows.
#pragma once

#include "vectors.h"

namespace qt {
namespace {

// Calls Block::run<rows>(job, first row, first output) until the job is covered.
template <class Block>
void for_each_dot_block(const DotJob& job) {
  static_assert(kMaxDotRows == 4);
  for (Index output = 0; output < job.outputs; output += kBlockOutputs) {
    for (Index row = 0; row < job.rows; row += kMaxDotRows) {
      switch (job.rows - row) {
        case 1: Block::template run<1>(job, row, output); break;
        case 2: Block::template run<2>(job, row, output); break;
        case 3: Block::template run<3>(job, row, output); break;
        default: Block::template run<4>(job, row, output);
      }
    }
  }
}

QT_INLINE const uint32_t* words_of(const DotJob& job, Index output) {
  return job.words + output * (job.depth / kBlockDepth);
}

// A field is its code plus 1, so a sum over fields is too large by the sum of the row's levels.
template <class Ints>
QT_INLINE void store_level_sums(const DotJob& job, Index row, Index output, Ints field_sums) {
  store(static_cast<int32_t*>(job.sums) + row * job.outputs + output, field_sums - job.totals[row]);
}

template <class Isa>
struct DotFloats {
  using Floats = Vector<float, Isa>;
  using Words = Vector<uint32_t, Isa>;
  static constexpr int kWidth = Isa::kBytes / sizeof(float), kVectors = kBlockOutputs / kWidth;

  template <int kRows>
  static void run(const DotJob& job, Index row, Index output) {
    // Enough separate sums to hide the latency of a multiply-add.
    constexpr int kChains = kRows * kVectors > 4 ? 1 : kRows * kVectors > 2 ? 2 : 4;
    Floats values{};
    for (int i = 0; i < kWidth; i += 4) values[i] = job.low, values[i + 2] = 1;
    const float* x = static_cast<const float*>(job.inputs) + row * job.depth;
    const uint32_t* words = words_of(job, output);
    Floats sums[kRows][kVectors][kChains];
    clear(sums);
    for (Index first = 0; first < job.depth; first += kBlockDepth, words += kBlockOutputs) {
      Words fields[kVectors];
      QT_UNROLL for (int v = 0; v < kVectors; ++v) fields[v] = load<Words>(words + v * kWidth);
      // Fields in the order of their bits: see field_shift.
      for (int byte = 0; byte < 4; ++byte) {
        QT_UNROLL for (int f = 0; f < 4; ++f) {
          QT_UNROLL for (int v = 0; v < kVectors; ++v) {
            const Floats weight = Isa::pick(values, fields[v]);
            fields[v] >>= 2;
            QT_UNROLL for (int r = 0; r < kRows; ++r) {
              Floats& sum = sums[r][v][f % kChains];
              sum = Isa::fma(weight, splat<Floats>(x[r * job.depth + first + 4 * f + byte]), sum);
            }
          }
        }
      }
    }
    QT_UNROLL for (int r = 0; r < kRows; ++r) {
      QT_UNROLL for (int v = 0; v < kVectors; ++v) {
        Floats sum = sums[r][v][0];
        QT_UNROLL for (int chain = 1; chain < kChains; ++chain) sum += sums[r][v][chain];
        store(static_cast<float*>(job.sums) + (row + r) * job.outputs + output + v * kWidth, sum);
      }
    }
  }
};

}  // namespace
}  // namespace qt
