#include "weights.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace qt {
namespace {

// Folding a gain into two scales rounds each a few times, by 6e-8 at most.
constexpr double kRatioTolerance = 1e-6;

// So that a whole vector can be read at the last element.
std::vector<float> padded(const float* values, Index count) {
  std::vector<float> copy(round_up(count, kBlockOutputs));
  std::copy_n(values, count, copy.begin());
  return copy;
}

// negative / positive, if that is the same for every output.
std::optional<float> common_ratio(const float* positive, const float* negative, Index count) {
  const auto smaller = [](float a, float b) { return std::fabs(a) < std::fabs(b); };
  const Index largest = std::max_element(positive, positive + count, smaller) - positive;
  if (positive[largest] == 0) return std::nullopt;
  const float ratio = negative[largest] / positive[largest];
  for (Index output = 0; output < count; ++output) {
    const double error = std::fabs(double{ratio} * positive[output] - negative[output]);
    if (!(error <= kRatioTolerance * std::fabs(negative[output]))) return std::nullopt;
  }
  return ratio;
}

Lane lane_for(Input input, Index depth) {
  if (input == Input::kFloat) return Lane::kFloat;
  // A level less its zero point is at most 2, so the 16-bit sums of 8-bit lanes reach 2 * depth.
  return input != Input::kInt8 && 2 * depth <= INT16_MAX ? Lane::kInt8 : Lane::kInt16;
}

void store_words(const int8_t* values, Index blocks, Index output, uint32_t* words) {
  words += output / kBlockOutputs * blocks * kBlockOutputs + output % kBlockOutputs;
  for (Index block = 0; block < blocks; ++block, values += kBlockDepth) {
    uint32_t word = 0;
    for (int k = 0; k < kBlockDepth; ++k) word |= uint32_t(values[k] + 1) << field_shift(k);
    words[block * kBlockOutputs] = word;
  }
}

uint8_t table_index(const int8_t* v, int base) {
  const int entry =
      base == 3 ? (v[0] + 1) + 3 * (v[1] + 1) + 9 * (v[2] + 1)
                : (v[0] > 0) + 2 * (v[1] > 0) + 4 * (v[2] > 0) + 8 * (v[3] > 0) + 16 * (v[4] > 0);
  return static_cast<uint8_t>(entry * (kLineBytes / kIndexUnit));
}

}  // namespace

Weights::Weights(const LayerSpec& spec, Folding folding)
    : folding_(folding),
      depth_(spec.depth() / folding.folds),
      padded_rows_(round_up(spec.outputs() * folding.folds, kBlockOutputs)),
      activation_(spec.variant.activation),
      lane_(lane_for(spec.variant.input, spec.depth())),
      bias_(padded(spec.bias.data, spec.outputs())) {
  choose_form(spec);
  tables_ = round_up(ceil_div(depth_, inputs_per_table(base_)), kTableStep);
  for (int part = 0; part < parts_; ++part) repack(spec, part);

  if (const int rows = spec.variant.threshold_rows()) {
    lower_ = padded(spec.thresholds.data, spec.channels());
    upper_ = padded(spec.thresholds.data + (rows - 1) * spec.channels(), spec.channels());
  }
  quantizer_ = {spec.variant.input, spec.variant.has_input_scale() ? *spec.input_scale.data : 1.0f,
                static_cast<int>(spec.zero_point), lower_.data(), upper_.data()};
}

void Weights::choose_form(const LayerSpec& spec) {
  const float *positive = spec.positive_scale.data, *negative = spec.negative_scale.data;
  base_ = spec.variant.encoding == Encoding::kBinary ? 2 : 3;
  if (std::equal(positive, positive + spec.outputs(), negative)) return;
  const std::optional<float> ratio = common_ratio(positive, negative, spec.outputs());
  if (ratio && lane_ == Lane::kFloat) {
    low_ = -*ratio;
  } else {
    parts_ = 2, base_ = 2, low_ = 0;
  }
}

void Weights::repack(const LayerSpec& spec, int index) {
  Part& part = part_[index];
  part.scales =
      padded((index == 0 ? spec.positive_scale : spec.negative_scale).data, spec.outputs());
  if (index == 1) {
    for (float& scale : part.scales) scale = -scale;
  }
  part.offsets.resize(padded_rows_);
  const Index blocks = spec.variant.spatial_axes == 0 ? ceil_div(depth_, kBlockDepth) : 0;
  uint8_t* indices = part.indices.reserve<uint8_t>(padded_rows_ * tables_);
  uint32_t* words = part.words.reserve<uint32_t>(padded_rows_ * blocks);

  const auto [folds, inner] = folding_;
  std::vector<int8_t> codes(spec.depth());
  std::vector<int8_t> values(std::max(tables_ * inputs_per_table(base_), blocks * kBlockDepth));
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
    store_words(values.data(), blocks, row, words);
  }
}

void Weights::store_indices(const int8_t* values, Index row, uint8_t* indices) const {
  const int base = base_;
  for (Index first = 0; first < tables_; first += tables_per_pass(base)) {
    const Index count = std::min<Index>(tables_per_pass(base), tables_ - first);
    uint8_t* of_row = indices + first * padded_rows_ + row * count;
    for (Index table = 0; table < count; ++table, values += inputs_per_table(base)) {
      of_row[table] = table_index(values, base);
    }
  }
}

FinishJob Weights::finish_job(Index first_output, Index outputs) const {
  FinishJob job{};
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

FinishJob Weights::sum_tile(const Kernels& kernels, const void* inputs, const Index* offsets,
                            Index first_output, Index outputs) const {
  FinishJob finish = finish_job(first_output, outputs);
  const Index first_row = first_output * folding_.folds, rows = outputs * folding_.folds;
  const Index part_bytes =
      round_up(rows, kBlockOutputs) * lanes_per_tile(lane_) * bytes_per_sum(lane_);
  char* sums = Scratch::of_this_thread().sums.reserve<char>(parts_ * part_bytes);
  for (int part = 0; part < parts_; ++part, sums += part_bytes) {
    kernels.sum_tables[static_cast<int>(lane_)]({inputs, offsets, depth_, base_, low_,
                                                 part_[part].indices.data<uint8_t>(), padded_rows_,
                                                 first_row, rows, sums});
    finish.sums[part] = sums;
  }
  return finish;
}

FinishJob Weights::dot_rows(const Kernels& kernels, DotJob job, Index first_output,
                            Index outputs) const {
  FinishJob finish = finish_job(first_output, outputs);
  job.low = low_;
  job.outputs = round_up(outputs, kBlockOutputs);
  const Index part_size = job.rows * job.outputs;
  int32_t* sums = Scratch::of_this_thread().sums.reserve<int32_t>(parts_ * part_size);
  for (int part = 0; part < parts_; ++part) {
    job.words = part_[part].words.data<uint32_t>() + first_output * (job.depth / kBlockDepth);
    finish.sums[part] = job.sums = sums + part * part_size;
    (lane_ == Lane::kFloat ? kernels.dot_floats : kernels.dot_levels)(job);
  }
  return finish;
}

}  // namespace qt
