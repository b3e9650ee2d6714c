// A layer's constants, repacked once for the sum tables.
#pragma once

#include "buffer.h"
#include "quantizer.h"

namespace qt {

// Workload::max_outputs: keeps a share's sums in the level-2 cache.
constexpr Index kMaxTableOutputs = 2048;

// Cuts each output's weights, seen as [outer][folds][inner], into `folds` rows of [outer][inner].
// table_conv.cpp says why.
struct Folding {
  Index folds = 1, inner = 1;
};

Folding folding_of(const LayerSpec& spec);

// The kernels need w[o][k] = scale[o] * value(code), with the same three values for every output.
//
//   equal scales                 value = -1, 0, 1
//   scales in a common ratio r   value = -r, 0, 1; only float lanes can hold this
//   anything else                two parts with values 0 and 1: one marks the codes +1 and has
//                                positive_scale, the other the codes -1 and has -negative_scale
class TableWeights {
 public:
  explicit TableWeights(const LayerSpec& spec);
  TableWeights(const TableWeights&) = delete;

  int parts() const { return parts_; }
  Lane lane() const { return lane_; }
  const Quantizer& quantizer() const { return quantizer_; }
  // Table lookups for one output of one tile.
  Index lookups() const { return parts_ * folding_.folds * tables_; }

  // Scales and bias for some outputs. The sums and `y` are left to the caller.
  TableFinishJob finish_job(Index first_output, Index outputs) const;
  // Runs the sum tables for some outputs of a tile, and gives their finish_job with its sums.
  TableFinishJob sum_tile(const TableKernels& kernels, const void* inputs, const Index* offsets,
                          Index first_output, Index outputs) const;

 private:
  struct Part {
    Buffer indices;
    std::vector<float> scales;
    std::vector<int32_t> offsets;  // zero_point * sum of values, which the sums of levels lack
  };

  void choose_form(const LayerSpec& spec);
  void repack(const LayerSpec& spec, int part);
  void store_indices(const int8_t* values, Index row, uint8_t* indices) const;

  const Folding folding_;
  const Index depth_, padded_rows_;  // of the rows after folding
  const Activation activation_;
  int parts_ = 1, base_ = 3;
  float low_ = -1;
  Lane lane_ = Lane::kFloat;
  Index tables_ = 0;
  Part part_[kMaxParts];
  std::vector<float> bias_;
  const StoredQuantizer quantizer_;
};

}  // namespace qt
