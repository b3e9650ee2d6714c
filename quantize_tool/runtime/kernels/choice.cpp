// Chooses between dot products and sum tables, from the processor and the layer's shape.
#include <algorithm>

#include "dot_weights.h"
#include "layer.h"

namespace qt {
namespace {

// With fewer outputs in a group, building a table costs more than its lookups save.
constexpr Index kMinTableOutputs = 16;
// Beyond this, a 1 x 1 layer has enough outputs and depth to pay for its tables.
constexpr Index kMaxPointwiseWeights = Index{1} << 17;

bool is_wide(const Kernels& kernels) { return kernels.lanes == kBlockOutputs; }

// Sum tables cannot fold such a window, so they build a table for every tap.
bool has_strided_window(const LayerSpec& spec) {
  return spec.variant.spatial_axes == 2 && spec.group == 1 && spec.weight_shape[2] > 1 &&
         spec.strides[0] > 1;
}

// From the times that tests/runtime/kernels/time_kernels.cpp gives for both.
bool tables_are_faster(const LayerSpec& spec, const Kernels& kernels) {
  if (spec.outputs() / spec.group < kMinTableOutputs) return false;
  const bool is_ternary = spec.variant.format->base == 3;
  const bool has_dot_instruction = kernels.level_products[0].cost == 1;
  switch (spec.variant.input) {
    case Input::kFloat:
      return !(is_wide(kernels) && is_ternary &&
               (suits_winograd(spec) || has_strided_window(spec)));
    case Input::kInt8:
      return !(has_dot_instruction && (is_wide(kernels) || is_ternary) && spec.whole_scales());
    default: return !(is_wide(kernels) && kernels.bits_per_byte == 8 && counts_bits(spec));
  }
}

}  // namespace

bool tables_can_run(const LayerSpec& spec) {
  const Variant& variant = spec.variant;
  if (variant.takes_levels || variant.format->top > 1) return false;
  // Integer tables hold only the values -1, 0 and 1.
  const std::optional<WholeScales> whole = spec.whole_scales();
  const float* scales = spec.positive_scale.data;
  return variant.input == Input::kFloat || !whole ||
         std::equal(scales, scales + spec.outputs(), spec.negative_scale.data);
}

std::unique_ptr<Layer> make_table_layer(const LayerSpec& spec, const Kernels& kernels) {
  return (spec.variant.spatial_axes == 0 ? make_table_linear : make_table_conv)(spec, kernels);
}

std::unique_ptr<Operation> make_layer(const LayerSpec& spec, const Kernels* kernels) {
  spec.validate();
  if (spec.variant.pools) return make_pooled_layer(spec, kernels);
  if (!kernels) return make_reference(spec);
  if (is_wide(*kernels) && suits_pointwise(spec) &&
      spec.outputs() * spec.depth() <= kMaxPointwiseWeights) {
    return make_pointwise(spec, *kernels);
  }
  const bool tables = tables_can_run(spec) && tables_are_faster(spec, *kernels);
  return (tables ? make_table_layer : make_dot_layer)(spec, *kernels);
}

}  // namespace qt
