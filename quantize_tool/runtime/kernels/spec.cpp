#include "spec.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

namespace qt {
namespace {

// Keeps every integer sum, and four times it, inside 32 bits.
constexpr Index kMaxDepth = Index{1} << 21;
// For strides, pads and dilations: keeps products of them far inside 64 bits.
constexpr Index kMaxSpacing = Index{1} << 20;
constexpr Index kMaxElements = Index{1} << 48;

constexpr int codes_per_byte(Encoding encoding) { return encoding == Encoding::kBinary ? 8 : 5; }

using ByteCodes = std::array<std::array<int8_t, 8>, 256>;

constexpr ByteCodes decode_every_byte(int base) {
  ByteCodes table{};
  for (int byte = 0; byte < 256; ++byte) {
    for (int place = 0, rest = byte; place < 8; ++place, rest /= base) {
      table[byte][place] = static_cast<int8_t>(rest % base * (base == 2 ? 2 : 1) - 1);
    }
  }
  return table;
}

constexpr ByteCodes kBinaryCodes = decode_every_byte(2), kTernaryCodes = decode_every_byte(3);

std::string describe(const Shape& shape) {
  std::string text;
  for (const Index size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

void require_list(const Shape& values, int count, Index least, Index most, const char* name) {
  const auto in_range = [&](Index value) { return least <= value && value <= most; };
  require(values.size() == static_cast<size_t>(count) &&
              std::all_of(values.begin(), values.end(), in_range),
          std::string(name) + " is " + describe(values) + ", but must be " + std::to_string(count) +
              " numbers from " + std::to_string(least) + " to " + std::to_string(most));
}

void validate_quantizer(const LayerSpec& spec) {
  const Variant& variant = spec.variant;
  const Index lowest = !variant.has_input_scale() ? 0 : variant.input == Input::kInt8 ? -127 : -1;
  require(spec.zero_point == 0 || spec.zero_point == lowest,
          "zero_point cannot be " + std::to_string(spec.zero_point));
  if (variant.has_input_scale()) {
    require_shape(spec.input_scale.shape, {}, "input_scale");
    const float scale = *spec.input_scale.data;
    require(scale > 0 && std::isfinite(scale), "input_scale must be finite and above 0");
  }
  if (variant.threshold_rows()) {
    require_shape(spec.thresholds.shape, {variant.threshold_rows(), spec.channels()}, "thresholds");
  }
}

}  // namespace

void require(bool condition, const std::string& problem) {
  if (!condition) throw std::invalid_argument(problem);
}

void require_shape(const Shape& found, const Shape& expected, const std::string& name) {
  if (found == expected) return;
  throw std::invalid_argument(name + " has shape " + describe(found) + ", but must have " +
                              describe(expected));
}

Index element_count(const Shape& shape) {
  if (std::count(shape.begin(), shape.end(), 0)) return 0;
  Index count = 1;
  for (const Index size : shape) {
    if (size > kMaxElements / count) throw std::invalid_argument(describe(shape) + " is too large");
    count *= size;
  }
  return count;
}

std::string Variant::op_type() const {
  static const char* const kinds[] = {"Linear", "Conv1d", "Conv2d"};
  static const char* const encodings[] = {"_binary", "_ternary"};
  static const char* const inputs[] = {"_float", "_int8", "_ternary", "_binary"};
  static const char* const activations[] = {"_none", "_relu", "_relu6", "_gelu"};
  return std::string(kinds[spatial_axes]) + encodings[static_cast<int>(encoding)] +
         inputs[static_cast<int>(input)] + activations[static_cast<int>(activation)] +
         (has_residual ? "_add" : "");
}

std::vector<Variant> all_variants() {
  std::vector<Variant> variants;
  for (const int axes : {0, 1, 2}) {
    for (const Encoding encoding : {Encoding::kBinary, Encoding::kTernary}) {
      for (const Input input : {Input::kFloat, Input::kInt8, Input::kTernary, Input::kBinary}) {
        for (const Activation activation :
             {Activation::kNone, Activation::kRelu, Activation::kRelu6, Activation::kGelu}) {
          variants.push_back({axes, encoding, input, activation, false});
          variants.push_back({axes, encoding, input, activation, true});
        }
      }
    }
  }
  return variants;
}

void LayerSpec::validate() const {
  const int axes = variant.spatial_axes;
  require_list(weight_shape, 2 + axes, 1, INT32_MAX, "weight_shape");
  require(depth() <= kMaxDepth,
          "weight_shape has more than " + std::to_string(kMaxDepth) + " weights per output");
  require_list(strides, axes, 1, kMaxSpacing, "strides");
  require_list(dilations, axes, 1, kMaxSpacing, "dilations");
  require_list(pads, 2 * axes, 0, kMaxSpacing, "pads");
  require(group >= 1 && outputs() % group == 0, "group must divide the output channels");

  const Index row_bytes = ceil_div(depth(), codes_per_byte(variant.encoding));
  require_shape(packed.shape, {outputs(), row_bytes}, "packed");
  if (variant.encoding == Encoding::kTernary) {
    const int largest = *std::max_element(packed.data, packed.data + outputs() * row_bytes);
    require(largest < 243, "packed holds the byte " + std::to_string(largest) +
                               ", which is not five ternary codes");
  }
  require_shape(positive_scale.shape, {outputs()}, "positive_scale");
  require_shape(negative_scale.shape, {outputs()}, "negative_scale");
  require_shape(bias.shape, {outputs()}, "bias");
  validate_quantizer(*this);
}

void LayerSpec::unpack_row(Index output, int8_t* codes) const {
  const ByteCodes& table = variant.encoding == Encoding::kBinary ? kBinaryCodes : kTernaryCodes;
  const Index per_byte = codes_per_byte(variant.encoding), count = depth();
  const uint8_t* byte = packed.data + output * packed.shape[1];
  Index k = 0;
  // A fixed size copies fastest, and the next byte's codes overwrite the excess.
  for (; k + 8 <= count; k += per_byte) std::memcpy(codes + k, table[*byte++].data(), 8);
  for (; k < count; k += per_byte) {
    std::memcpy(codes + k, table[*byte++].data(), std::min(per_byte, count - k));
  }
}

}  // namespace qt
