#include "table_weights.h"

#include <algorithm>
#include <optional>

namespace qt {
namespace {

// With fewer weights in a fold than this, spreading its sums costs more than folding saves.
constexpr Index kMinFoldDepth = 24;

Lane lane_for(Input input, Index depth) {
  if (input == Input::kFloat) return Lane::kFloat;
  // A level less its zero point is at most 2, so the 16-bit sums of 8-bit lanes reach 2 * depth.
  return input != Input::kInt8 && 2 * depth <= INT16_MAX ? Lane::kInt8 : Lane::kInt16;
}

uint8_t table_index(const int8_t* v, int base) {
  const int entry =
      base == 3 ? (v[0] + 1) + 3 * (v[1] + 1) + 9 * (v[2] + 1)
                : (v[0] > 0) + 2 * (v[1] > 0) + 4 * (v[2] > 0) + 8 * (v[3] > 0) + 16 * (v[4] > 0);
  return static_cast<uint8_t>(entry * (kLineBytes / kIndexUnit));
}

}  // namespace

Folding folding_of(const LayerSpec& spec) {
  const int axes = spec.variant.spatial_axes;
  if (axes == 0) return {};
  const int axis = spec.weight_shape[2] > 1 ? 0 : axes - 1;
  const Index folds = spec.weight_shape[2 + axis];
  if (spec.strides[axis] > 1 || spec.depth() / folds < kMinFoldDepth) return {};
  return {folds, axis + 1 < axes ? spec.weight_shape.back() : 1};
}

TableWeights::TableWeights(const LayerSpec& spec)
    : folding_(folding_of(spec)),
      depth_(spec.depth() / folding_.folds),
      padded_rows_(round_up(spec.outputs() * folding_.folds, kBlockOutputs)),
      activation_(spec.variant.activation),
      lane_(lane_for(spec.variant.input, spec.depth())),
      bias_(padded(spec.bias.data, spec.outputs())),
      quantizer_(spec, StoredQuantizer::kSigned) {
  choose_form(spec);
  tables_ = round_up(ceil_div(depth_, inputs_per_table(base_)), kTableStep);
  for (int part = 0; part < parts_; ++part) repack(spec, part);
}

void TableWeights::choose_form(const LayerSpec& spec) {
  base_ = spec.variant.format->base;
  if (spec.has_equal_scales()) return;
  const std::optional<float> ratio = spec.common_ratio();
  if (ratio && lane_ == Lane::kFloat) {
    low_ = -*ratio;
  } else {
    parts_ = 2, base_ = 2, low_ = 0;
  }
}

void TableWeights::repack(const LayerSpec& spec, int index) {
  Part& part = part_[index];
  part.scales =
      padded((index == 0 ? spec.positive_scale : spec.negative_scale).data, spec.outputs());
  if (index == 1) {
    for (float& scale : part.scales) scale = -scale;
  }
  part.offsets.resize(padded_rows_);
  uint8_t* indices = part.indices.reserve<uint8_t>(padded_rows_ * tables_);

  const auto [folds, inner] = folding_;
  std::vector<int8_t> codes(spec.depth());
  std::vector<int8_t> values(tables_ * inputs_per_table(base_));
  const int8_t marked = index == 0 ? 1 : -1;
  for (Index row = 0; row < spec.outputs() * folds; ++row) {
    if (folds == 1) {
      spec.unpack_row(row, values.data());
    } else {
      if (row % folds == 0) spec.unpack_row(row / folds, codes.data());
      for (Index k = 0; k < depth_; k += inner) {
        std::copy_n(&codes[k * folds + row % folds * inner], inner, &values[k]);
      }
    }
    if (parts_ == 2) {
      for (int8_t& value : values) value = value == marked;
    }
    int32_t total = 0;
    for (const int8_t value : values) total += value;
    part.offsets[row] = static_cast<int32_t>(spec.zero_point) * total;
    store_indices(values.data(), row, indices);
  }
}

void TableWeights::store_indices(const int8_t* values, Index row, uint8_t* indices) const {
  const int base = base_;
  for (Index first = 0; first < tables_; first += tables_per_pass(base)) {
    const Index count = std::min<Index>(tables_per_pass(base), tables_ - first);
    uint8_t* of_row = indices + first * padded_rows_ + row * count;
    for (Index table = 0; table < count; ++table, values += inputs_per_table(base)) {
      of_row[table] = table_index(values, base);
    }
  }
}

TableFinishJob TableWeights::finish_job(Index first_output, Index outputs) const {
  TableFinishJob job{};
  job.parts = parts_;
  for (int part = 0; part < parts_; ++part) {
    job.offsets[part] = &part_[part].offsets[first_output * folding_.folds];
    job.scales[part] = &part_[part].scales[first_output];
  }
  job.bias = &bias_[first_output];
  job.activation = activation_;
  job.outputs = outputs;
  return job;
}

TableFinishJob TableWeights::sum_tile(const TableKernels& kernels, const void* inputs,
                                      const Index* offsets, Index first_output,
                                      Index outputs) const {
  TableFinishJob finish = finish_job(first_output, outputs);
  const Index first_row = first_output * folding_.folds, rows = outputs * folding_.folds;
  const Index part_bytes =
      round_up(rows, kBlockOutputs) * lanes_per_tile(lane_) * bytes_per_sum(lane_);
  char* sums = Scratch::of_this_thread().sums.reserve<char>(parts_ * part_bytes);
  for (int part = 0; part < parts_; ++part, sums += part_bytes) {
    kernels.sum[static_cast<int>(lane_)]({inputs, offsets, depth_, base_, low_,
                                          part_[part].indices.data<uint8_t>(), padded_rows_,
                                          first_row, rows, sums});
    finish.sums[part] = sums;
  }
  return finish;
}

}  // namespace qt
