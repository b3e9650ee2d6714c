#include "layer.h"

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
  if (axes == 0 ? input.empty() : input.size() != 2 + axes) {
    throw std::invalid_argument("x cannot have " + std::to_string(input.size()) + " dimensions");
  }
  const size_t channel_axis = axes == 0 ? input.size() - 1 : 1;
  Shape shape = input;
  shape[channel_axis] = channels_;
  require_shape(input, shape, "x");
  shape[channel_axis] = outputs_;
  for (size_t axis = 0; axis < axes; ++axis) {
    const Window& window = axis + 1 == axes ? horizontal_ : vertical_;
    Index& size = shape[2 + axis];
    if (size > INT32_MAX) throw std::invalid_argument("x is too large");
    if (size < 1 || size + window.pad_before + window.pad_after < window.span()) {
      throw std::invalid_argument("x is smaller than the convolution's window");
    }
    size = window.output_size(size);
  }
  element_count(shape);  // throws if the output is too large
  return shape;
}

std::unique_ptr<Layer> make_layer(const LayerSpec& spec, const Kernels* kernels) {
  spec.validate();
  if (!kernels) return make_reference(spec);
  return spec.variant.spatial_axes == 0 ? make_linear(spec, *kernels) : make_conv(spec, *kernels);
}

}  // namespace qt
