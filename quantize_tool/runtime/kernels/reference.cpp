// docs/formats.md in plain loops. The vector kernels are tested against this: with a quantized
// input they must give the same bits, except after a GELU or a SiLU.
#include <algorithm>
#include <cmath>

#include "byte_rounding.h"
#include "layer.h"
#include "quantizer.h"

namespace qt {
namespace {

class Reference final : public Layer {
 public:
  explicit Reference(const LayerSpec& spec)
      : Layer(spec),
        codes_(outputs_ * depth_),
        positive_(padded(spec.positive_scale.data, outputs_)),
        negative_(padded(spec.negative_scale.data, outputs_)),
        bias_(padded(spec.bias.data, outputs_)),
        input_(spec, StoredQuantizer::kBytes),
        output_(spec.output),
        residual_step_(variant_.adds_levels ? spec.residual_scale : 0),
        residual_zero_(spec.residual_zero()),
        whole_(spec.whole_scales()),
        rounds_sums_(spec.rounds_sums()) {
    if (variant_.gives_bytes()) rounding_.emplace(spec);
    for (Index output = 0; output < outputs_; ++output) {
      spec.unpack_row(output, &codes_[output * depth_]);
    }
  }

  void run(const Call& call, const ThreadPool&) const override {
    variant_.input == Input::kFloat ? run_as<double>(call) : run_as<int64_t>(call);
  }

 private:
  // Over the positive and the negative codes. A double holds any sum of levels exactly.
  struct Sums {
    double above, below;
  };

  // Stands for NaN among levels.
  static constexpr int64_t kLost = 1000;

  template <class T>
  void run_as(const Call& call) const {
    const auto [images, height, width] = images_of(call.shape);
    const Index area = height * width;
    const Index rows = vertical_.output_size(height), columns = horizontal_.output_size(width);
    std::vector<T> values(channels_ * area);
    for (Index image = 0; image < images; ++image) {
      const float step = variant_.scales_each_row() ? row_step(call, image) : input_.step;
      for (Index i = 0; i < channels_ * area; ++i) {
        values[i] =
            value<T>(call, position(image, i / area, i % area, channels_, area), i / area, step);
      }
      for (Index output = 0; output < outputs_; ++output) {
        for (Index pixel = 0; pixel < rows * columns; ++pixel) {
          const Sums sums =
              product(values, height, width, output, pixel / columns, pixel % columns);
          write(call, position(image, output, pixel, outputs_, rows * columns), output, sums, step);
        }
      }
    }
  }

  float row_step(const Call& call, Index number) const {
    const float* row = static_cast<const float*>(call.x) + number * channels_;
    float peak = 1e-20f;
    for (Index c = 0; c < channels_; ++c) {
      if (std::isnan(row[c])) return row[c];
      peak = std::max(peak, std::fabs(row[c]));
    }
    return peak / 127.0f;
  }

  // A float input as it is; else the level less the zero point.
  template <class T>
  T value(const Call& call, Index at, Index channel, float step) const {
    if (variant_.input == Input::kFloat) return static_cast<const float*>(call.x)[at];
    const int byte = variant_.takes_levels
                         ? static_cast<const uint8_t*>(call.x)[at]
                         : input_.level(static_cast<const float*>(call.x)[at], channel, step);
    return byte == kNanByte && !variant_.takes_bytes() ? kLost : byte - input_.zero;
  }

  template <class T>
  Sums product(const std::vector<T>& values, Index height, Index width, Index output, Index row,
               Index column) const {
    const Index group_channels = channels_ / groups_;
    const Index first_channel = output / (outputs_ / groups_) * group_channels;
    const int8_t* code = &codes_[output * depth_];
    T above = 0, below = 0;
    for (Index c = first_channel; c < first_channel + group_channels; ++c) {
      for (Index i = 0; i < vertical_.size; ++i) {
        for (Index j = 0; j < horizontal_.size; ++j, ++code) {
          const Index v = vertical_.input_at(row, i), h = horizontal_.input_at(column, j);
          if (v < 0 || v >= height || h < 0 || h >= width) continue;
          const T x = values[(c * height + v) * width + h];
          if (std::is_integral_v<T> ? x == kLost : x != x) return {NAN, NAN};
          (*code < 0 ? below : above) += x * std::abs(*code);
        }
      }
    }
    return {static_cast<double>(above), static_cast<double>(below)};
  }

  void write(const Call& call, Index at, Index output, Sums sums, float step) const {
    if (rounding_) {
      call.levels[at] = round_to_byte(
          *rounding_,
          static_cast<int64_t>(whole_->positive * sums.above - whole_->negative * sums.below),
          output, call.residual_levels ? call.residual_levels + at : nullptr);
      if (rounding_->table()) call.levels[at] = rounding_->table()[call.levels[at]];
      return;
    }
    const int byte = call.residual_levels ? call.residual_levels[at] : 0;
    if (byte == kNanByte) sums = {NAN, NAN};
    float y = static_cast<float>(sums.above) * positive_[output] -
              static_cast<float>(sums.below) * negative_[output];
    if (whole_) {
      const float sum = whole_->positive * sums.above - whole_->negative * sums.below;
      const float scale = positive_[output] / whole_->positive;
      if (rounds_sums_) {
        call.levels[at] = rounded(sum, scale * step, bias_[output], byte);
        return;
      }
      y = sum * scale;
    }
    y = y * step + bias_[output];
    if (call.residual_levels) y += (byte - residual_zero_) * residual_step_;
    y = activate(call.residual ? y + call.residual[at] : y);
    if (call.y) call.y[at] = y;
    if (call.levels) call.levels[at] = output_.lower ? output_.level(y, output, 1) : rounded(y);
  }

  uint8_t rounded(float y) const {
    const float level = std::fma(y, 1 / output_.step, static_cast<float>(output_.zero));
    if (std::isnan(level)) return kNanByte;
    return std::nearbyint(std::clamp<float>(level, 0, output_.zero + output_.most));
  }

  uint8_t rounded(float sum, float scale, float bias, float residual_byte) const {
    if (std::isnan(sum)) return kNanByte;
    const float gain = residual_step_ / output_.step;
    const float shift = bias / output_.step + output_.zero - residual_zero_ * gain;
    const float level = std::fma(residual_byte, gain, std::fma(sum, scale / output_.step, shift));
    const float least = output_.level(activate(-INFINITY), 0, output_.step);
    const float most = output_.level(activate(INFINITY), 0, output_.step);
    return static_cast<uint8_t>(std::nearbyint(std::fmax(std::fmin(level, most), least)));
  }

  float activate(float value) const {
    switch (variant_.activation) {
      case Activation::kRelu: return std::max(value, 0.0f);
      case Activation::kRelu6: return std::clamp(value, 0.0f, 6.0f);
      case Activation::kGelu: return 0.5f * value * std::erfc(-value / std::sqrt(2.0f));
      case Activation::kSilu: return value / (1 + std::exp(-value));
      case Activation::kHardswish: return value * std::clamp(value * (1.0f / 6) + 0.5f, 0.0f, 1.0f);
      default: return value;
    }
  }

  std::vector<int8_t> codes_;
  const std::vector<float> positive_, negative_, bias_;
  const StoredQuantizer input_, output_;
  const float residual_step_, residual_zero_;
  const std::optional<WholeScales> whole_;
  const bool rounds_sums_;
  std::optional<StoredByteRounding> rounding_;
};

}  // namespace

std::unique_ptr<Layer> make_reference(const LayerSpec& spec) {
  return std::make_unique<Reference>(spec);
}

}  // namespace qt
