#include "byte_rounding.h"

#include <algorithm>
#include <cmath>

namespace qt {
namespace {

constexpr float kMaxWholeBias = 1 << 30;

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
  for (Index output = 0; output < spec.outputs(); ++output) {
    const float step = spec.positive_scale.data[output] / spec.factors[0] * spec.step();
    const float bias = std::nearbyint(spec.bias.data[output] / step);
    multipliers_[output] = step / scale;
    if (step == 0 || !std::isfinite(multipliers_[output]))
      throw std::invalid_argument("positive_scale must be finite and not 0");
    if (!(std::fabs(bias) <= kMaxWholeBias))
      throw std::invalid_argument("bias is more than 2^30 steps of the sum");
    whole_bias_[output] = static_cast<int32_t>(bias);
  }
  whole_bias = whole_bias_.data(), multipliers = multipliers_.data();

  if (variant.has_residual) {
    sum_gain = scale / output_scale, residual_gain = spec.residual_scale / output_scale;
    require(std::isfinite(256 * (sum_gain + residual_gain)), "output_scale is too small");
    offset = output_zero -
             std::fma(sum_gain, static_cast<float>(zero), residual_gain * spec.residual_zero());
  } else if (variant.has_sum_grid()) {
    require(std::isfinite(256 * scale), "sum_scale is too large");
    for (int level = 0; level < 256; ++level) {
      const float y = static_cast<float>(activate((level - zero) * scale, variant.activation));
      table_[level] = to_byte(y / output_scale, output_zero);
    }
    table = table_.data();
  }
  const bool is_relu6 = variant.activation == Activation::kRelu6;
  least = is_relu6 || variant.activation == Activation::kRelu ? output_zero : 0;
  most = format_of(spec.output.kind).highest;
  if (is_relu6) most = std::min(most, to_byte(6 / output_scale, output_zero));
}

uint8_t StoredByteRounding::byte(int64_t sum, Index output, const uint8_t* residual) const {
  const auto whole = static_cast<int32_t>(sum * (1 << shift) + whole_bias[output]);
  uint8_t level = to_byte(whole * multipliers[output], zero);
  if (residual) {
    level = to_byte(std::fmaf(level, sum_gain, std::fmaf(*residual, residual_gain, offset)), 0);
  }
  return std::clamp(table ? table[level] : level, least, most);
}

}  // namespace qt
