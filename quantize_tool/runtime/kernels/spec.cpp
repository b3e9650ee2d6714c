#include "spec.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace qt {
namespace {

constexpr Index kMaxElements = Index{1} << 48;
// Folding a gain into two scales rounds each a few times, by 6e-8 at most.
constexpr double kRatioTolerance = 1e-6;
// Nine times this fits a byte, as Winograd's transform needs.
constexpr int kMaxWholeScale = 14;

// Keeps a sum of bytes times weights of up to `top` inside 32 bits.
constexpr Index max_depth(int top) { return std::min<Index>(1 << 21, (1 << 23) / (top + 1)); }

std::string describe(const Shape& shape) {
  std::string text;
  for (const Index size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

void require_scale(const Tensor<float>& scale, const std::string& name) {
  require_shape(scale.shape, {}, name);
  require(*scale.data > 0 && std::isfinite(*scale.data), name + " must be finite and above 0");
}

void require_zero_point(Index zero_point, Input kind, const std::string& name) {
  const InputFormat& format = format_of(kind);
  require(is_byte_grid(kind) ? 0 <= zero_point && zero_point <= format.highest
                             : zero_point == 0 || zero_point == format.lowest,
          name + " cannot be " + std::to_string(zero_point));
}

void validate_quantizer(const LayerSpec& spec) {
  const Variant& variant = spec.variant;
  const bool has_scale = variant.has_input_scale();
  require_zero_point(spec.zero_point, has_scale ? variant.input : Input::kFloat, "zero_point");
  if (has_scale) require_scale(spec.input_scale, "input_scale");
  if (variant.threshold_rows()) {
    require_shape(spec.thresholds.shape, {variant.threshold_rows(), spec.channels()}, "thresholds");
  }
}

void validate_codes(const LayerSpec& spec) {
  const WeightFormat& format = *spec.variant.format;
  require_shape(spec.packed.shape, {spec.outputs(), format.row_bytes(spec.depth())}, "packed");
  bool present[256] = {};
  std::for_each_n(spec.packed.data, element_count(spec.packed.shape),
                  [&](uint8_t byte) { present[byte] = true; });
  for (int byte = 0; byte < 256; ++byte) {
    if (!present[byte] || format.is_valid(byte)) continue;
    throw std::invalid_argument("packed holds the byte " + std::to_string(byte) +
                                ", which is not made of " + format.name + " codes");
  }
}

void validate_factors(const LayerSpec& spec) {
  require_list(spec.factors, 2, 1, INT8_MAX, "factors");
  const Index larger = std::max(spec.factors[0], spec.factors[1]);
  const Index common = std::gcd(spec.factors[0], spec.factors[1]);
  const int top = spec.variant.format->top;
  require((common & (common - 1)) == 0, "the common divisor of factors must be a power of two");
  require(larger / common <= (top == 1 ? kMaxWholeScale : 1),
          "factors must be equal, or for ternary and binary codes in a ratio of numbers up to 14");
  require(top * larger <= INT8_MAX || spec.largest_code() * larger <= INT8_MAX,
          "factors take a code beyond 127");
}

// `variant` is a Conv2d on levels that gives floats.
void add_byte_variants(Variant variant, std::vector<Variant>& variants) {
  const bool clamps = variant.activation <= Activation::kRelu6;
  variant.input = Input::kGrid256;
  for (const bool gives_bytes : {false, true}) {
    if (gives_bytes && variant.has_residual && !clamps) continue;
    variant.gives_floats = !gives_bytes, variant.adds_levels = gives_bytes && variant.has_residual;
    variant.gives_levels = gives_bytes ? Rule::kRounded : Rule::kNone;
    for (const bool pools : {false, true}) {
      variant.pools = pools;
      if (!pools || (clamps && !variant.has_residual)) variants.push_back(variant);
    }
  }
}

}  // namespace

void require(bool condition, std::string_view problem) {
  if (!condition) throw std::invalid_argument(std::string(problem));
}

void require_shape(const Shape& found, const Shape& expected, const std::string& name) {
  if (found == expected) return;
  throw std::invalid_argument(name + " has shape " + describe(found) + ", but must have " +
                              describe(expected));
}

void require_rank(const Shape& input, size_t least, size_t most) {
  if (least <= input.size() && input.size() <= most) return;
  throw std::invalid_argument("x cannot have " + std::to_string(input.size()) + " dimensions");
}

void require_list(const Shape& values, int count, Index least, Index most, const char* name) {
  const auto in_range = [&](Index value) { return least <= value && value <= most; };
  require(values.size() == static_cast<size_t>(count) &&
              std::all_of(values.begin(), values.end(), in_range),
          std::string(name) + " is " + describe(values) + ", but must be " + std::to_string(count) +
              " numbers from " + std::to_string(least) + " to " + std::to_string(most));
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
  static const char* const kinds[] = {"Linear_", "Conv1d_", "Conv2d_"};
  static const char* const activations[] = {"_none", "_relu", "_relu6",
                                            "_gelu", "_silu", "_hardswish"};
  static const char* const rules[] = {"", "_rounded", "_compared"};
  return std::string(kinds[spatial_axes]) + format->name + "_" +
         (takes_bytes()  ? "bytes"
          : takes_levels ? "levels"
                         : format_of(input).name) +
         activations[static_cast<int>(activation)] + (has_residual ? "_add" : "") +
         (adds_levels && !takes_bytes() ? "int8" : "") + (pools ? "_pool" : "") +
         (takes_levels && gives_floats ? "_float" : "") +
         (gives_bytes() ? "_bytes" : rules[static_cast<int>(gives_levels)]);
}

std::vector<Variant> all_variants() {
  std::vector<Variant> variants;
  for (const WeightFormat& format : kWeightFormats) {
    for (int number = 0; number <= static_cast<int>(Activation::kHardswish); ++number) {
      const auto activation = static_cast<Activation>(number);
      for (const bool add : {false, true}) {
        for (const Rule rule : {Rule::kNone, Rule::kRounded, Rule::kCompared}) {
          for (const bool floats : {true, false}) {
            if (!floats && rule == Rule::kNone) continue;
            Variant variant{2, &format, Input::kInt8, activation, add, true, floats, rule};
            variants.push_back(variant);
            (add ? variant.adds_levels : variant.pools) = true;
            if (add || activation <= Activation::kRelu6) variants.push_back(variant);
          }
        }
        add_byte_variants({2, &format, Input::kInt8, activation, add, true}, variants);
        if (activation > Activation::kGelu) continue;
        for (const Input input : {Input::kFloat, Input::kInt8, Input::kTernary, Input::kBinary}) {
          for (const int axes : {0, 1, 2}) {
            if (format.base < 256 || input == Input::kInt8 || (input == Input::kFloat && axes == 0))
              variants.push_back({axes, &format, input, activation, add});
          }
        }
      }
    }
  }
  return variants;
}

void LevelSpec::validate(Rule rule, Index channels) const {
  const InputFormat& format = format_of(kind);
  require((format.threshold_rows > 0) == (rule == Rule::kCompared),
          "output_levels cannot be " + std::to_string(format.count));
  require_zero_point(zero_point, kind, "output_zero_point");
  if (rule == Rule::kRounded) return require_scale(scale, "output_scale");
  require_shape(thresholds.shape, {format.threshold_rows, channels}, "output_thresholds");
}

void LayerSpec::validate_size() const {
  require_list(weight_shape, 2 + variant.spatial_axes, 1, INT32_MAX, "weight_shape");
  const Index most = max_depth(variant.format->top);
  require(depth() <= most,
          "weight_shape has more than " + std::to_string(most) + " weights per output");
  require_shape(positive_scale.shape, {outputs()}, "positive_scale");
  require_shape(negative_scale.shape, {outputs()}, "negative_scale");
  require_shape(bias.shape, {outputs()}, "bias");
}

void LayerSpec::validate() const {
  const int axes = variant.spatial_axes;
  validate_size();
  require_list(strides, axes, 1, kMaxSpacing, "strides");
  require_list(dilations, axes, 1, kMaxSpacing, "dilations");
  require_list(pads, 2 * axes, 0, kMaxSpacing, "pads");
  require(group >= 1 && outputs() % group == 0, "group must divide the output channels");
  validate_codes(*this);
  require(variant.format->base < 256 || variant.input != Input::kFloat || has_equal_scales(),
          "codes beyond 7 on float inputs need equal scales");
  validate_quantizer(*this);
  require_scale({&residual_scale, {}}, "residual_scale");
  require_zero_point(residual_zero_point, residual_kind(), "residual_zero_point");
  require_scale({&sum_scale, {}}, "sum_scale");
  require_zero_point(sum_zero_point, Input::kGrid256, "sum_zero_point");
  if (variant.gives_bytes()) validate_factors(*this);
  if (variant.gives_levels != Rule::kNone) output.validate(variant.gives_levels, outputs());
}

int LayerSpec::largest_code() const {
  std::vector<int8_t> codes(depth());
  int8_t least = 0, most = 0;
  for (Index output = 0; output < outputs(); ++output) {
    unpack_row(output, codes.data());
    for (const int8_t code : codes) least = std::min(least, code), most = std::max(most, code);
  }
  return std::max<int>(-least, most);
}

bool LayerSpec::has_equal_scales() const {
  return std::equal(positive_scale.data, positive_scale.data + outputs(), negative_scale.data);
}

std::optional<float> LayerSpec::common_ratio() const {
  if (has_equal_scales()) return 1.0f;
  const float *positive = positive_scale.data, *negative = negative_scale.data;
  const auto smaller = [](float a, float b) { return std::fabs(a) < std::fabs(b); };
  const Index largest = std::max_element(positive, positive + outputs(), smaller) - positive;
  if (positive[largest] == 0) return std::nullopt;
  const float ratio = negative[largest] / positive[largest];
  for (Index row = 0; row < outputs(); ++row) {
    const double error = std::fabs(double{ratio} * positive[row] - negative[row]);
    if (!(error <= kRatioTolerance * std::fabs(negative[row]))) return std::nullopt;
  }
  return ratio;
}

std::optional<WholeScales> LayerSpec::whole_scales() const {
  if (variant.gives_bytes()) {
    const int positive = factors[0], negative = factors[1], common = std::gcd(positive, negative);
    return WholeScales{positive / common, negative / common};
  }
  if (has_equal_scales()) return WholeScales{1, 1};
  const std::optional<float> ratio = common_ratio();
  if (!ratio || variant.format->top > 1 || depth() > max_depth(kMaxWholeScale)) return std::nullopt;
  for (int positive = 1; positive <= kMaxWholeScale; ++positive) {
    const double exact = double{*ratio} * positive, negative = std::round(exact);
    if (negative >= 1 && negative <= kMaxWholeScale &&
        std::fabs(exact - negative) <= kRatioTolerance * negative) {
      return WholeScales{positive, static_cast<int>(negative)};
    }
  }
  return std::nullopt;
}

bool LayerSpec::sums_give_levels(Rule rule) const {
  const bool folds = !variant.has_residual || (variant.adds_levels && rule == Rule::kRounded);
  return variant.gives_levels == rule && !variant.gives_floats && !variant.takes_bytes() && folds &&
         variant.activation <= Activation::kRelu6 && whole_scales();
}

}  // namespace qt
