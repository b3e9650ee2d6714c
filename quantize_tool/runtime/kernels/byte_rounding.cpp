#include "byte_rounding.h"

#include <algorithm>
#include <cmath>

namespace qt {
namespace {

constexpr float kMaxWholeBias = 1 << 30, kMaxVectorRatio = 1 << 30;

uint8_t to_byte(float ratio, int zero) {
  return static_cast<uint8_t>(std::clamp<float>(std::nearbyint(ratio) + zero, 0, UINT8_MAX));
}

double activate(double x, Activation activation) {
  if (activation == Activation::kGelu) return x * std::erfc(-x / std::sqrt(2.0)) / 2;
  if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
  return x * std::clamp(x / 6 + 0.5, 0.0, 1.0);
}

}  // namespace

StoredByteRounding::StoredByteRounding(const LayerSpec& spec)
    : ByteRounding{},
      whole_bias_(spec.outputs() + kPanelOutputs),
      multipliers_(spec.outputs() + kPanelOutputs) {
  const Variant& variant = spec.variant;
  const float output_scale = *spec.output.scale.data;
  const float scale = variant.has_sum_grid() ? spec.sum_scale : output_scale;
  const int output_zero = spec.output.zero_point;
  zero = variant.has_sum_grid() ? spec.sum_zero_point : output_zero;
  shift = __builtin_ctz(spec.factors[0] | spec.factors[1]);
  const Index top =
      std::min<Index>(variant.format->top * std::max(spec.factors[0], spec.factors[1]), INT8_MAX);
  const float largest_sum = spec.depth() * float{UINT8_MAX} * top;
  for (Index output = 0; output < spec.outputs(); ++output) {
    const float step = spec.positive_scale.data[output] / spec.factors[0] * spec.step();
    const float bias = std::nearbyint(spec.bias.data[output] / step);
    multipliers_[output] = step / scale;
    if (step == 0 || !std::isfinite(multipliers_[output]))
      throw std::invalid_argument("positive_scale must be finite and not 0");
    if (!(std::fabs(bias) <= kMaxWholeBias))
      throw std::invalid_argument("bias is more than 2^30 steps of the sum");
    whole_bias_[output] = static_cast<int32_t>(bias);
    suits_vectors_ &=
        (largest_sum + std::fabs(bias)) * std::fabs(multipliers_[output]) < kMaxVectorRatio;
  }
  whole_bias = whole_bias_.data(), multipliers = multipliers_.data();

  const bool is_relu6 = variant.activation == Activation::kRelu6;
  least = is_relu6 || variant.activation == Activation::kRelu ? output_zero : 0;
  most = format_of(spec.output.kind).highest;
  if (is_relu6) most = std::min(most, to_byte(6 / output_scale, output_zero));
  if (variant.has_residual) {
    sum_gain = scale / output_scale, residual_gain = spec.residual_scale / output_scale;
    require(std::isfinite(256 * (sum_gain + residual_gain)), "output_scale is too small");
    suits_vectors_ &= 256 * (sum_gain + residual_gain) < kMaxVectorRatio;
    offset = output_zero -
             std::fma(sum_gain, static_cast<float>(zero), residual_gain * spec.residual_zero());
  } else if (variant.has_sum_grid()) {
    require(std::isfinite(256 * scale), "sum_scale is too large");
    for (int level = 0; level < 256; ++level) {
      const float y = static_cast<float>(activate((level - zero) * scale, variant.activation));
      table_.push_back(std::min(most, to_byte(y / output_scale, output_zero)));
    }
    most = UINT8_MAX;
  }
}

void StoredByteRounding::requantize(const EpilogueJob& job) {
  const int32_t* sums = static_cast<const int32_t*>(job.sums[0]);
  for (Index row = 0; row < job.count; ++row, sums += kPanelOutputs) {
    for (Index output = 0; job.pixels[row] >= 0 && output < job.outputs; ++output) {
      const Index at = job.pixels[row] * job.stride + output;
      job.levels[at] = round_to_byte(job.rounding, sums[output], output,
                                     job.residual_levels ? job.residual_levels + at : nullptr);
    }
  }
}

uint8_t round_to_byte(const ByteRounding& r, int64_t sum, Index output, const uint8_t* residual) {
  const auto whole = static_cast<int32_t>(sum * (1 << r.shift) + r.whole_bias[output]);
  uint8_t level = to_byte(whole * r.multipliers[output], r.zero);
  if (residual) {
    const float added = std::fmaf(*residual, r.residual_gain, r.offset);
    level = to_byte(std::fmaf(level, r.sum_gain, added), 0);
  }
  return std::clamp(level, r.least, r.most);
}

}  // namespace qt
