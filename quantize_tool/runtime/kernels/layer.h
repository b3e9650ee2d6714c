// A layer that is ready to run. Nothing from here down knows about onnxruntime.
#pragma once

#include <memory>

#include "kernels.h"
#include "spec.h"
#include "threads.h"

namespace qt {

// A convolution's window along one axis.
struct Window {
  Index size = 1, stride = 1, dilation = 1, pad_before = 0, pad_after = 0;

  Index span() const { return (size - 1) * dilation + 1; }
  Index output_size(Index input_size) const {
    return (input_size + pad_before + pad_after - span()) / stride + 1;
  }
};

class Layer {
 public:
  virtual ~Layer() = default;

  // Throws std::invalid_argument if the layer cannot take an input of this shape.
  Shape output_shape(const Shape& input) const;

  // `x` has passed output_shape, with a result that is not empty. `residual` is null if the layer
  // has none. Any number of threads may call this at once.
  virtual void run(const Tensor<float>& x, const float* residual, float* y,
                   const Pool& pool) const = 0;

 protected:
  explicit Layer(const LayerSpec& spec);

  // Conv1d is Conv2d on an image one row high.
  Index height_of(const Shape& input) const { return variant_.spatial_axes == 2 ? input[2] : 1; }

  const Variant variant_;
  const Index outputs_, channels_, depth_, groups_;
  Window vertical_, horizontal_;
};

// Validates the spec. With null `kernels` the layer is the plain C++ reference.
std::unique_ptr<Layer> make_layer(const LayerSpec& spec, const Kernels* kernels);

std::unique_ptr<Layer> make_reference(const LayerSpec& spec);
std::unique_ptr<Layer> make_linear(const LayerSpec& spec, const Kernels& kernels);
std::unique_ptr<Layer> make_conv(const LayerSpec& spec, const Kernels& kernels);

}  // namespace qt
