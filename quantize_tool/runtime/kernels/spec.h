// One node of an exported file, as docs/formats.md defines it.
#pragma once

#include <cstddef>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "formats.h"

namespace qt {

using Shape = std::vector<Index>;

struct Range {
  Index begin, end;
};

// For strides, pads and dilations: keeps products of them far inside 64 bits.
constexpr Index kMaxSpacing = Index{1} << 20;

// These five throw std::invalid_argument.
void require(bool condition, std::string_view problem);
void require_shape(const Shape& found, const Shape& expected, const std::string& name);
void require_rank(const Shape& input, size_t least, size_t most);
void require_list(const Shape& values, int count, Index least, Index most, const char* name);
Index element_count(const Shape& shape);

template <class T>
struct Tensor {
  const T* data = nullptr;
  Shape shape;
};

enum class Activation { kNone, kRelu, kRelu6, kGelu, kSilu, kHardswish };
// How floats become levels.
enum class Rule { kNone, kRounded, kCompared };

// What a layer's op_type says.
struct Variant {
  int spatial_axes = 0;  // 0 for Linear
  const WeightFormat* format = nullptr;
  Input input = Input::kFloat;  // an attribute, where the layer takes levels
  Activation activation = Activation::kNone;
  bool has_residual = false;
  // x holds levels, and all tensors have their channels last. Only then can it give levels or pool.
  bool takes_levels = false;
  bool gives_floats = true;
  Rule gives_levels = Rule::kNone;
  bool pools = false;
  bool adds_levels = false;  // the residual is int8 levels, or bytes

  std::string op_type() const;
  int version() const { return takes_bytes() ? 3 : takes_levels ? 2 : format->version; }
  bool takes_bytes() const { return is_byte_grid(input); }
  // Then it computes as onnxruntime's QLinearConv does.
  bool gives_bytes() const { return takes_bytes() && !gives_floats; }
  // Whether the sums are rounded to a grid of their own, before the residual or the activation.
  bool has_sum_grid() const {
    return gives_bytes() && (has_residual || activation > Activation::kRelu6);
  }
  int threshold_rows() const { return format_of(input).threshold_rows; }
  bool scales_each_row() const { return input == Input::kInt8 && spatial_axes == 0; }
  bool has_input_scale() const { return input != Input::kFloat && !scales_each_row(); }
};

std::vector<Variant> all_variants();

// A quantizer that gives levels to a later layer.
struct LevelSpec {
  Input kind = Input::kFloat;
  Index zero_point = 0;
  Tensor<float> scale, thresholds;  // it has one of the two

  // Throws std::invalid_argument.
  void validate(Rule rule, Index channels) const;
};

struct PoolSpec {
  bool on_levels = false;
  Shape shape, strides, pads;
  bool ceil_mode = false;
};

// What the codes +1 and -1 count as, in a sum that then needs only one scale.
struct WholeScales {
  int positive, negative;
};

// The tensors are borrowed, and need only last until the layer is made.
struct LayerSpec {
  Variant variant;
  Shape weight_shape;
  Tensor<uint8_t> packed;
  Tensor<float> positive_scale, negative_scale, bias, input_scale, thresholds;
  Index zero_point = 0;
  Shape strides, pads, dilations;
  Index group = 1;
  float residual_scale = 1;
  Index residual_zero_point = 0;
  // These three are for a layer that gives bytes.
  Shape factors;
  float sum_scale = 1;
  Index sum_zero_point = 0;
  LevelSpec output;
  PoolSpec pooling;

  // Throws std::invalid_argument. Every other member assumes that this has passed.
  void validate() const;
  // The part of that which bounds the number of weights. It does not need them.
  void validate_size() const;

  Index outputs() const { return weight_shape[0]; }
  Index channels() const { return weight_shape[1] * group; }
  // Weights per output channel.
  Index depth() const { return element_count(weight_shape) / outputs(); }
  float step() const { return variant.has_input_scale() ? *input_scale.data : 1.0f; }
  // The byte that stands for 0 in a residual of levels.
  int residual_zero() const { return residual_zero_point - format_of(residual_kind()).lowest; }
  Input residual_kind() const { return variant.takes_bytes() ? Input::kGrid256 : Input::kInt8; }
  // Writes the depth() codes of one output channel.
  void unpack_row(Index output, int8_t* codes) const {
    variant.format->unpack(packed.data + output * packed.shape[1], depth(), codes);
  }

  // The largest magnitude among the codes. It reads them all.
  int largest_code() const;
  bool has_equal_scales() const;
  // negative_scale / positive_scale, if that is the same for every output.
  std::optional<float> common_ratio() const;
  // Exists if the two scales are equal, or if the codes are ternary or binary and the common ratio
  // is one of small whole numbers. A layer that gives bytes has its factors, in lowest terms.
  std::optional<WholeScales> whole_scales() const;
  // Whether each integer sum, with any residual of levels, is rounded straight to a level.
  bool rounds_sums() const { return sums_give_levels(Rule::kRounded); }
  // Whether its level follows from comparing it with integers.
  bool compares_sums() const { return sums_give_levels(Rule::kCompared); }
  bool sums_give_levels(Rule rule) const;
};

}  // namespace qt
