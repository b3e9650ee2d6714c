// docs/formats.md in plain loops. The vector kernels are tested against this: with a quantized
// input they must give the same bits, except after a GELU.
#include <algorithm>
#include <cmath>

#include "layer.h"

namespace qt {
namespace {

std::vector<float> copy_of(const Tensor<float>& tensor) {
  if (!tensor.data) return {};
  return {tensor.data, tensor.data + element_count(tensor.shape)};
}

class Reference final : public Layer {
 public:
  explicit Reference(const LayerSpec& spec)
      : Layer(spec),
        codes_(outputs_ * depth_),
        positive_(copy_of(spec.positive_scale)),
        negative_(copy_of(spec.negative_scale)),
        bias_(copy_of(spec.bias)),
        thresholds_(copy_of(spec.thresholds)),
        input_scale_(variant_.has_input_scale() ? *spec.input_scale.data : 1.0f),
        zero_point_(static_cast<float>(spec.zero_point)),
        symmetric_(positive_ == negative_) {
    for (Index output = 0; output < outputs_; ++output) {
      spec.unpack_row(output, &codes_[output * depth_]);
    }
  }

  // A row of a Linear is an image of one pixel.
  void run(const Tensor<float>& x, const float* residual, float* y, const Pool&) const override {
    const Index height = height_of(x.shape), width = variant_.spatial_axes ? x.shape.back() : 1;
    const Index size = channels_ * height * width;
    const Index rows = vertical_.output_size(height), columns = horizontal_.output_size(width);
    std::vector<float> levels(size);
    for (const float* image = x.data; image != x.data + element_count(x.shape); image += size) {
      const float step = variant_.scales_each_row() ? row_step(image) : input_scale_;
      for (Index i = 0; i < size; ++i) levels[i] = level(image[i], i / (height * width), step);
      for (Index output = 0; output < outputs_; ++output) {
        for (Index pixel = 0; pixel < rows * columns; ++pixel) {
          const float sum =
              product(levels, height, width, output, pixel / columns, pixel % columns);
          const float biased = sum * step + bias_[output];
          *y++ = activate(residual ? biased + *residual++ : biased);
        }
      }
    }
  }

 private:
  float row_step(const float* row) const {
    float peak = 1e-20f;
    for (Index c = 0; c < channels_; ++c) {
      if (std::isnan(row[c])) return row[c];
      peak = std::max(peak, std::fabs(row[c]));
    }
    return peak / 127.0f;
  }

  // The level less the zero point.
  float level(float x, Index channel, float step) const {
    switch (variant_.input) {
      case Input::kInt8:
        return std::fmin(std::fmax(std::nearbyint(x / step), -127 - zero_point_),
                         127 - zero_point_);
      case Input::kTernary:
        if (!(x < thresholds_[channels_ + channel])) return 1 - zero_point_;
        return (x < thresholds_[channel] ? -1 : 0) - zero_point_;
      case Input::kBinary: return (x < thresholds_[channel] ? -1 : 1) - zero_point_;
      default: return x;
    }
  }

  float product(const std::vector<float>& levels, Index height, Index width, Index output,
                Index row, Index column) const {
    const Index group_channels = channels_ / groups_;
    const Index first_channel = output / (outputs_ / groups_) * group_channels;
    const int8_t* code = &codes_[output * depth_];
    double above = 0, below = 0;  // a double holds any sum of levels exactly
    for (Index c = first_channel; c < first_channel + group_channels; ++c) {
      for (Index i = 0; i < vertical_.size; ++i) {
        for (Index j = 0; j < horizontal_.size; ++j, ++code) {
          const Index v = row * vertical_.stride + i * vertical_.dilation - vertical_.pad_before;
          const Index h =
              column * horizontal_.stride + j * horizontal_.dilation - horizontal_.pad_before;
          if (v < 0 || v >= height || h < 0 || h >= width) continue;
          const double value = levels[(c * height + v) * width + h];
          above += *code > 0 ? value : 0;
          below += *code < 0 ? value : 0;
        }
      }
    }
    if (symmetric_) return static_cast<float>(above - below) * positive_[output];
    return static_cast<float>(above) * positive_[output] -
           static_cast<float>(below) * negative_[output];
  }

  float activate(float value) const {
    switch (variant_.activation) {
      case Activation::kRelu: return std::max(value, 0.0f);
      case Activation::kRelu6: return std::clamp(value, 0.0f, 6.0f);
      case Activation::kGelu: return 0.5f * value * std::erfc(-value / std::sqrt(2.0f));
      default: return value;
    }
  }

  std::vector<int8_t> codes_;
  const std::vector<float> positive_, negative_, bias_, thresholds_;
  const float input_scale_, zero_point_;
  const bool symmetric_;
};

}  // namespace

std::unique_ptr<Layer> make_reference(const LayerSpec& spec) {
  return std::make_unique<Reference>(spec);
}

}  // namespace qt
