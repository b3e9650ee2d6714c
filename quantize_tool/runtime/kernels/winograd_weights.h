// A layer's weights at Winograd's 16 positions. They are transformed as they are used.
#pragma once

#include "dot_weights.h"

namespace qt {

constexpr int kPositions = 16;

// Weights stay within a byte. What a few have beyond that is a remainder: further lines, for just
// the words of a block that need them.
class WinogradWeights {
 public:
  // `zero` is the input's byte for 0.0.
  WinogradWeights(const DotWeights& weights, const Product& product, int zero);

  // The largest magnitude in the lines of a layer.
  static int top(const DotWeights& weights) { return std::min(9 * weights.top(), INT8_MAX); }
  // False if the remainders would cost what the transform saves.
  bool pays() const { return pays_; }

  bool has_remainders() const { return !offsets_.empty(); }

  // Writes some words of one row of positions, as lines [4][kPanelBlocks] that are `stride` apart.
  void transform(int part, Index panel, int row, Range words, uint8_t* target, Index stride) const {
    weights_.transform(part, weights_.panels()[panel], row, words, target, stride);
    patches_[part].apply(4 * panel + row, words, target, stride);
  }
  // What makes a position's sums those of levels less their zero point.
  const int32_t* initial_sums(int part, int position, const Panel& panel) const {
    return &initial_[part][position * weights_.padded_outputs() + panel.first_output];
  }
  // The job lacks its tiles.
  RemainderJob remainders(int part, Index panel) const {
    const std::vector<Remainder>& list = remainders_[part][panel];
    return {list.data(),
            list.data() + list.size(),
            offsets_.data(),
            lines_.data<uint8_t>(),
            nullptr,
            0,
            0,
            0,
            nullptr,
            0};
  }

 private:
  void set_initial_sums(int part, int shift, int zero);
  void correct(int part, Index panel, std::vector<int8_t>& lines);
  void add_remainder(int16_t* rest, Index word, std::vector<int8_t>& lines);

  const DotWeights& weights_;
  bool pays_ = true;
  std::vector<int32_t> initial_[kMaxParts];
  Patches patches_[kMaxParts];
  std::vector<std::vector<Remainder>> remainders_[kMaxParts];
  std::vector<Index> offsets_;
  Buffer lines_;
};

}  // namespace qt
