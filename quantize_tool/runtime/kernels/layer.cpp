#include "layer.h"

#include <algorithm>
#include <cmath>

namespace qt {
namespace {

Window window_of(const LayerSpec& spec, int axis) {
  return {spec.weight_shape[2 + axis], spec.strides[axis], spec.dilations[axis], spec.pads[axis],
          spec.pads[spec.variant.spatial_axes + axis]};
}

}  // namespace

Layer::Layer(const LayerSpec& spec)
    : variant_(spec.variant),
      outputs_(spec.outputs()),
      channels_(spec.channels()),
      depth_(spec.depth()),
      groups_(spec.group) {
  const int axes = variant_.spatial_axes;
  if (axes == 2) vertical_ = window_of(spec, 0);
  if (axes >= 1) horizontal_ = window_of(spec, axes - 1);
}

Shape Layer::output_shape(const Shape& input) const {
  const size_t axes = variant_.spatial_axes;
  require_rank(input, axes ? 2 + axes : 1, axes ? 2 + axes : SIZE_MAX);
  const size_t channel_axis = axes == 0 || variant_.takes_levels ? input.size() - 1 : 1;
  Shape shape = input;
  shape[channel_axis] = channels_;
  require_shape(input, shape, "x");
  shape[channel_axis] = outputs_;
  for (size_t axis = 0; axis < axes; ++axis) {
    const Window& window = axis + 1 == axes ? horizontal_ : vertical_;
    Index& size = shape[(variant_.takes_levels ? 1 : 2) + axis];
    if (size > INT32_MAX) throw std::invalid_argument("x is too large");
    if (size < 1 || size + window.pad_before + window.pad_after < window.span()) {
      throw std::invalid_argument("x is smaller than the convolution's window");
    }
    size = window.output_size(size);
  }
  element_count(shape);  // throws if the output is too large
  return shape;
}

Rows Layer::run_rows(const void* x, const Shape& shape, Range, Buffer& target) const {
  run(call_into(target, element_count(output_shape(shape)), x, shape), SerialPool());
  return {target.data<void>(), 0};
}

Call Layer::call_into(Buffer& target, Index size, const void* x, const Shape& shape) const {
  if (variant_.gives_floats) return {x, shape, nullptr, target.reserve<float>(size), nullptr};
  return {x, shape, nullptr, nullptr, target.reserve<uint8_t>(size)};
}

Images Layer::images_of(const Shape& input) const {
  if (variant_.spatial_axes == 0) return {element_count(input) / channels_, 1, 1};
  if (variant_.takes_levels) return {input[0], input[1], input[2]};
  return {input[0], variant_.spatial_axes == 2 ? input[2] : 1, input.back()};
}

void Layer::spread_nans(const Call& call) const {
  const auto [images, height, width] = images_of(call.shape);
  const Index rows = vertical_.output_size(height), columns = horizontal_.output_size(width);
  const Index group_channels = channels_ / groups_, group_outputs = outputs_ / groups_;
  // No threshold is above NaN, so comparing gives the highest level.
  const uint8_t level = variant_.gives_levels == Rule::kRounded ? kNanByte : 2;
  std::vector<char> has_nan(height * width);
  for (Index part = 0; part < images * groups_; ++part) {
    const Index image = part / groups_, group = part % groups_;
    std::fill(has_nan.begin(), has_nan.end(), 0);
    for (Index c = group * group_channels; c < (group + 1) * group_channels; ++c) {
      for (Index pixel = 0; pixel < height * width; ++pixel) {
        const Index at = position(image, c, pixel, channels_, height * width);
        has_nan[pixel] |= variant_.takes_levels
                              ? static_cast<const uint8_t*>(call.x)[at] == kNanByte
                              : std::isnan(static_cast<const float*>(call.x)[at]);
      }
    }
    for (Index pixel = 0; pixel < rows * columns; ++pixel) {
      bool reached = false;
      for (Index tap = 0; tap < vertical_.size * horizontal_.size; ++tap) {
        const Index v = vertical_.input_at(pixel / columns, tap / horizontal_.size);
        const Index h = horizontal_.input_at(pixel % columns, tap % horizontal_.size);
        reached |= v >= 0 && v < height && h >= 0 && h < width && has_nan[v * width + h];
      }
      for (Index o = group * group_outputs; reached && o < (group + 1) * group_outputs; ++o) {
        const Index at = position(image, o, pixel, outputs_, rows * columns);
        if (call.y) call.y[at] = NAN;
        if (call.levels) call.levels[at] = level;
      }
    }
  }
}

}  // namespace qt
