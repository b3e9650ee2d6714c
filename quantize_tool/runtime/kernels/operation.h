// A node that is ready to run. Nothing from here down knows about onnxruntime.
#pragma once

#include <memory>

#include "kernels.h"
#include "spec.h"
#include "threads.h"

namespace qt {

// A window along one axis.
struct Window {
  Index size = 1, stride = 1, dilation = 1, pad_before = 0, pad_after = 0;

  Index span() const { return (size - 1) * dilation + 1; }
  Index output_size(Index input_size) const {
    return (input_size + pad_before + pad_after - span()) / stride + 1;
  }
  // The input that a tap of an output reads. It lies outside the input on padding.
  Index input_at(Index output, Index tap) const {
    return output * stride + tap * dilation - pad_before;
  }
};

enum class Residual { kNone, kFloats, kLevels };

// One run's tensors. Those that the node lacks are null.
struct Call {
  const void* x;  // floats or levels
  Shape shape;
  const float* residual;
  float* y;
  uint8_t* levels;
  Index first_pixel = 0;                     // of the output, where the last three hold only a part
  std::vector<Tensor<float>> operands = {};  // the inputs after x, of a node that is not a layer
  const uint8_t* residual_levels = nullptr;  // in place of `residual`
  float* caches[2] = {};                     // the outputs after y, of a node that has a cache
};

class Operation {
 public:
  virtual ~Operation() = default;

  // Throws std::invalid_argument if the node cannot take an input of this shape.
  virtual Shape output_shape(const Shape& input) const = 0;

  // Those of Call::caches, for a call that has its inputs. It throws likewise.
  virtual std::vector<Shape> cache_shapes(const Call&) const { return {}; }

  virtual Residual residual() const { return Residual::kNone; }

  // The shape has passed output_shape, and some output is not empty. Any number of threads may
  // call this at once.
  virtual void run(const Call& call, const ThreadPool& pool) const = 0;
};

// These two validate their spec. With null `kernels` the result is the plain C++ reference.

std::unique_ptr<Operation> make_layer(const LayerSpec& spec, const Kernels* kernels);

// Floats, with their channels first or last, to levels with their channels last.
std::unique_ptr<Operation> make_quantize(const LevelSpec& spec, Rule rule, bool channels_first,
                                         const Kernels* kernels);

// Floats [N, H, W, C] to their means [N, 1, 1, C].
std::unique_ptr<Operation> make_image_mean();

}  // namespace qt
