// One node of an exported file, as docs/formats.md defines it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace qt {

using Index = int64_t;
using Shape = std::vector<Index>;

constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index unit) { return ceil_div(value, unit) * unit; }

// These three throw std::invalid_argument.
void require(bool condition, const std::string& problem);
void require_shape(const Shape& found, const Shape& expected, const std::string& name);
Index element_count(const Shape& shape);

template <class T>
struct Tensor {
  const T* data = nullptr;
  Shape shape;
};

enum class Encoding { kBinary, kTernary };
enum class Input { kFloat, kInt8, kTernary, kBinary };
enum class Activation { kNone, kRelu, kRelu6, kGelu };

// What a node's op_type says.
struct Variant {
  int spatial_axes = 0;  // 0 for Linear
  Encoding encoding = Encoding::kTernary;
  Input input = Input::kFloat;
  Activation activation = Activation::kNone;
  bool has_residual = false;

  std::string op_type() const;
  int threshold_rows() const { return input == Input::kTernary ? 2 : input == Input::kBinary; }
  bool scales_each_row() const { return input == Input::kInt8 && spatial_axes == 0; }
  bool has_input_scale() const { return input != Input::kFloat && !scales_each_row(); }
};

std::vector<Variant> all_variants();

// The tensors are borrowed, and need only last until the layer is made.
struct LayerSpec {
  Variant variant;
  Shape weight_shape;
  Tensor<uint8_t> packed;
  Tensor<float> positive_scale, negative_scale, bias, input_scale, thresholds;
  Index zero_point = 0;
  Shape strides, pads, dilations;
  Index group = 1;

  // Throws std::invalid_argument. Every other member assumes that this has passed.
  void validate() const;

  Index outputs() const { return weight_shape[0]; }
  Index channels() const { return weight_shape[1] * group; }
  // Weights per output channel.
  Index depth() const { return element_count(weight_shape) / outputs(); }
  // Writes the depth() codes of one output channel.
  void unpack_row(Index output, int8_t* codes) const;
};

}  // namespace qt
