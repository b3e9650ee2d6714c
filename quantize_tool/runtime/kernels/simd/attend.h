// Attention, for a piece of the queries at a time, in three passes over their scores:
//   score        query * key, scaled and masked, and each row's largest
//   exponentiate the weights, and each row's sum
//   mix          weights * value, over that sum
// Both products broadcast one float of each row, and keep a tile of sums in registers.
#pragma once

#include "../attention_job.h"
#include "activations.h"
#include "lanes.h"

namespace qt {
namespace {

template <class Isa>
class Attend {
 public:
  static void run(const AttentionJob& job) {
    Attend piece(job);
    piece.lay_out_values();
    for (; piece.first_ < job.queries; piece.first_ += kPieceQueries) piece.attend();
  }

 private:
  using Floats = Vector<float, Isa>;
  static constexpr int kWidth = Isa::kBytes / sizeof(float), kPerBlock = kBlockOutputs / kWidth;
  // AVX2 has half the registers of the others.
  static constexpr int kTileRows = 6, kTileVectors = Isa::kBytes == 32 ? 2 : 4;
  static constexpr int kTileColumns = kTileVectors * kWidth;
  static_assert(kPieceQueries % kTileRows == 0);
  // The scores are [panels of keys][kPieceQueries][kPanelOutputs].
  static constexpr Index kPanelStride = kPieceQueries * kPanelOutputs;

  explicit Attend(const AttentionJob& job) : job_(job) {}

  static QT_INLINE Floats lowest() { return splat<Floats>(-__builtin_inff()); }

  // As [tiles of columns][keys][a tile's vectors], to be read in order.
  void lay_out_values() const {
    const Index keys = job_.keys, size = job_.size;
    float* target = job_.value_lines;
    for (Index first = 0; first < size; first += kTileColumns) {
      const Index end = std::min(size, first + kTileColumns);
      const Strided<const float> value = job_.value;
      for (Index key = 0; key < keys; ++key) {
        for (Index i = first; i < end; i += kWidth, target += kWidth) {
          store(target, load_up_to<Floats>(value[key] + i, end - i));
        }
      }
    }
  }

  // A mask without keys, or none, stands as a tile's width of one value.
  const float* mask_of(Index query, Index row) {
    static constexpr float kZeros[kTileColumns] = {};
    if (!job_.mask.data) return kZeros;
    if (job_.mask_has_keys) return job_.mask[query];
    std::fill_n(even_masks_[row], kTileColumns, *job_.mask[query]);
    return even_masks_[row];
  }

  void attend() {
    rows_ = std::min(kPieceQueries, job_.queries - first_);
    for (Index row = 0; row < round_up(rows_, kTileRows); ++row) {
      const Index query = first_ + std::min(row, rows_ - 1);  // spare rows repeat the last
      queries_[row] = job_.query[query], masks_[row] = mask_of(query, row), peaks_[row] = lowest();
    }
    for (Index key = 0; key < job_.keys; key += kTileColumns) {
      tiles<true, kTileVectors>(key, job_.keys - key);
    }
    exponentiate();
    for (Index column = 0; column < job_.size; column += kTileColumns) {
      tiles<false, kTileVectors>(column, job_.size - column);
    }
  }

  // One column of tiles of either product. The last tile may have spare rows.
  template <bool kScores, int kVectors>
  QT_INLINE void tiles(Index first_column, Index columns) {
    if constexpr (kVectors > 1) {
      if (columns <= (kVectors - 1) * kWidth)
        return tiles<kScores, kVectors - 1>(first_column, columns);
    }
    Index row = 0;
    for (; row + 2 < rows_; row += kTileRows) {
      kScores ? score<kTileRows, kVectors>(row, first_column)
              : mix<kTileRows, kVectors>(row, first_column);
    }
    if (row >= rows_) return;
    kScores ? score<2, kVectors>(row, first_column) : mix<2, kVectors>(row, first_column);
  }

  template <int kRows, int kVectors, class Factor>
  static QT_INLINE void add_products(Floats (&sums)[kRows][kVectors], const float* line,
                                     Index block_stride, const Factor& factor) {
    Floats columns[kVectors];
    QT_UNROLL for (int v = 0; v < kVectors; ++v) {
      columns[v] =
          Isa::pinned(load<Floats>(line + v / kPerBlock * block_stride + v % kPerBlock * kWidth));
    }
    QT_UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats x = splat<Floats>(factor(r));
      QT_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = Isa::fma(x, columns[v], sums[r][v]);
      }
    }
  }

  template <int kRows, int kVectors>
  __attribute__((noinline)) void score(Index row, Index key) {
    const Index size = job_.size;
    const float* queries[kRows];
    QT_UNROLL for (int r = 0; r < kRows; ++r) queries[r] = queries_[row + r];
    const float* line = job_.key_lines + key * size;
    Floats sums[kRows][kVectors];
    clear(sums);
    Index i = 0;
    do {
      add_products(sums, line, size * kBlockOutputs,
                   [&](int r) QT_INLINE_LAMBDA { return queries[r][i]; });
      line += kBlockOutputs;
    } while (++i < size);

    const Floats scale = splat<Floats>(job_.scale);
    const Index mask_column = job_.mask_has_keys ? key : 0;
    float* scores = scores_of(row) + key / kPanelOutputs * kPanelStride + key % kPanelOutputs;
    const auto finish = [&](Index last_lanes) QT_INLINE_LAMBDA {
      QT_UNROLL for (int r = 0; r < kRows; ++r) {
        const float* mask = masks_[row + r] + mask_column;
        Floats peak = peaks_[row + r];
        QT_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Index lanes = v == kVectors - 1 ? last_lanes : kWidth;
          Floats value = Isa::fma(sums[r][v], scale, load_up_to<Floats>(mask + v * kWidth, lanes));
          if (lanes < kWidth) value = first_lanes<Isa>(value, lanes, lowest());
          store(scores + r * kPanelOutputs + v * kWidth, value);
          peak = Isa::max(value, peak);
        }
        peaks_[row + r] = peak;
      }
    };
    const Index left = job_.keys - key - (kVectors - 1) * kWidth;
    __builtin_expect(left >= kWidth, 1) ? finish(kWidth) : finish(left);
  }

  QT_INLINE float* scores_of(Index row) const { return job_.scores + row * kPanelOutputs; }

  template <int kVectors>
  static QT_INLINE Floats weigh(float* scores, Floats peak) {
    Floats x[kVectors];
    QT_UNROLL for (int v = 0; v < kVectors; ++v) x[v] = load<Floats>(scores + v * kWidth) - peak;
    exponential<Isa>(x);
    QT_UNROLL for (int v = 0; v < kVectors; ++v) store(scores + v * kWidth, x[v]);
    QT_UNROLL for (int v = 1; v < kVectors; ++v) x[0] += x[v];
    return x[0];
  }

  // A row's steps wait for each other, so each step covers all rows, which can overlap.
  __attribute__((noinline)) void exponentiate() {
    for (Index row = 0; row < rows_; ++row) peaks_[row] = lane_max<Isa>(peaks_[row]);
    for (Index row = 0; row < rows_; ++row) {
      const Floats peak = peaks_[row];
      Floats sums{};
      float* scores = scores_of(row);
      for (Index left = job_.keys; left > 0; left -= kPanelOutputs, scores += kPanelStride) {
        const Index count = std::min<Index>(left, kPanelOutputs);
        Index i = 0;
        for (; i + 3 * kWidth < count; i += 4 * kWidth) sums += weigh<4>(scores + i, peak);
        for (; i < count; i += kWidth) sums += weigh<1>(scores + i, peak);
      }
      shares_[row] = sums;
      fetch_ahead(first_ + row);
    }
    for (Index row = 0; row < rows_; ++row) shares_[row] = 1 / lane_sum<Isa>(shares_[row]);
    for (Index row = 0; job_.guards && row < rows_; ++row) {
      if (__builtin_isnan(shares_[row][0])) drop(row);
    }
  }

  void drop(Index row) {
    for (Index panel = 0; panel < ceil_div(job_.keys, kPanelOutputs); ++panel) {
      std::fill_n(scores_of(row) + panel * kPanelStride, kPanelOutputs, 0.0f);
    }
    shares_[row] = Floats{};
  }

  // A head's rows lie too far apart for the processor to foresee them.
  QT_INLINE void fetch_ahead(Index token) const {
    for (Index i = 0; i < job_.size; i += kBlockOutputs) {
      QT_UNROLL for (const auto& operand : job_.ahead) __builtin_prefetch(operand[token] + i, 0, 2);
      __builtin_prefetch(job_.y[token] + i, 0, 2);
    }
  }

  template <int kRows, int kVectors>
  __attribute__((noinline)) void mix(Index row, Index column) const {
    const float* line = job_.value_lines + column * job_.keys;
    const float* panel = scores_of(row);
    Floats sums[kRows][kVectors];
    clear(sums);
    Index left = job_.keys;
    do {
      const float *weights = panel, *const end = panel + std::min<Index>(left, kPanelOutputs);
      do {
        add_products(sums, line, kBlockOutputs,
                     [&](int r) QT_INLINE_LAMBDA { return weights[r * kPanelOutputs]; });
        line += kVectors * kWidth;
      } while (++weights != end);
      panel += kPanelStride, left -= kPanelOutputs;
    } while (left > 0);

    const Index last_lanes = job_.size - column - (kVectors - 1) * kWidth, rows = rows_ - row;
    const Strided<float> y{job_.y[first_ + row] + column, job_.y.stride};
    QT_UNROLL for (int r = 0; r < kRows; ++r) {
      if (r >= rows) break;
      const Floats share = shares_[row + r];
      QT_UNROLL for (int v = 0; v < kVectors; ++v) {
        store_up_to(y[r] + v * kWidth, sums[r][v] * share, v == kVectors - 1 ? last_lanes : kWidth);
      }
    }
  }

  const AttentionJob job_;
  Index first_ = 0, rows_ = 0;  // the piece's queries
  const float *queries_[kPieceQueries], *masks_[kPieceQueries];
  Floats peaks_[kPieceQueries], shares_[kPieceQueries];
  float even_masks_[kPieceQueries][kTileColumns];
};

}  // namespace
}  // namespace qt
