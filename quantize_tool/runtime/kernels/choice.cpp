// Chooses how a layer runs. Large Linear layers of 8-bit codes take tight weights. Dot products can
// run any other, and sum tables get only those on which they are faster by a fifth.
// `time_kernels engines` in benchmarks/kernels/ measures that.
#include "dot_weights.h"
#include "layer.h"
#include "table_weights.h"

namespace qt {
namespace {

// The fewest lookups in each table that repay building it, measured with AVX2. Tables pay sooner
// where one lookup stands for more instructions: five binary weights, or levels that take two
// products or lack a byte multiply-add.
struct MinLookups {
  Index usual, sooner;
};
constexpr MinLookups kForFloats{64, 32}, kForWinograd{768, 192};
constexpr MinLookups kForInt8{384, 128}, kForInt8Conv2d{INT64_MAX, 128}, kForCompared{48, 32};
// With fewer weights for each output, transposing the sums costs what the lookups save.
constexpr Index kMinTableDepth = 24;
// Beyond this, a 1 x 1 layer has enough outputs and depth to pay for its tables.
constexpr Index kMaxPointwiseWeights = Index{1} << 17;

bool is_avx512(const Kernels& kernels) { return kernels.lanes == kBlockOutputs; }

// Sum tables cannot fold such a window, so they build a table for every tap.
bool has_strided_window(const LayerSpec& spec) {
  return spec.variant.spatial_axes == 2 && spec.group == 1 && spec.weight_shape[2] > 1 &&
         spec.strides[0] > 1;
}

// Whether this processor's dot products keep up with tables of any size.
bool products_keep_up(const LayerSpec& spec, const Kernels& kernels) {
  const bool is_ternary = spec.variant.format->base == 3, is_wide = is_avx512(kernels);
  const bool fills_matrix_unit =
      kernels.level_products[0].on_matrix_unit && spec.depth() >= kMatrixWords * kWordBytes;
  if (fills_matrix_unit && spec.variant.input != Input::kFloat) return true;
  switch (spec.variant.input) {
    case Input::kFloat:
      return is_wide && is_ternary && (suits_winograd(spec) || has_strided_window(spec));
    case Input::kInt8:
      return kernels.level_products[0].cost == 1 && (is_wide || is_ternary) && spec.whole_scales();
    // Without VPOPCNTDQ, AVX-512 counts bits in vectors half as wide as its tables.
    default: return counts_bits(spec) && (!is_wide || kernels.bits_per_byte == 8);
  }
}

MinLookups min_lookups(const LayerSpec& spec) {
  switch (spec.variant.input) {
    case Input::kFloat: return suits_winograd(spec) ? kForWinograd : kForFloats;
    case Input::kInt8: return spec.variant.spatial_axes == 2 ? kForInt8Conv2d : kForInt8;
    default: return kForCompared;
  }
}

}  // namespace

bool tables_can_run(const LayerSpec& spec) {
  const Variant& variant = spec.variant;
  if (variant.takes_levels || variant.format->top > 1) return false;
  // Integer tables hold only the values -1, 0 and 1.
  return variant.input == Input::kFloat || !spec.whole_scales() || spec.has_equal_scales();
}

bool tables_win(const LayerSpec& spec, const Kernels& kernels) {
  if (!tables_can_run(spec) || spec.depth() < kMinTableDepth) return false;
  if (products_keep_up(spec, kernels)) return false;
  const bool has_costly_levels = spec.variant.input != Input::kFloat &&
                                 (!spec.whole_scales() || kernels.level_products[0].cost > 2);
  const auto [usual, sooner] = min_lookups(spec);
  const Index least = spec.variant.format->base == 2 || has_costly_levels ? sooner : usual;
  return spec.outputs() / spec.group * folding_of(spec).folds >= least;
}

std::unique_ptr<Layer> make_table_layer(const LayerSpec& spec, const Kernels& kernels) {
  return (spec.variant.spatial_axes == 0 ? make_table_linear : make_table_conv)(spec, kernels);
}

std::unique_ptr<Operation> make_layer(const LayerSpec& spec, const Kernels* kernels) {
  spec.validate();
  if (spec.variant.pools) return make_pooled_layer(spec, kernels);
  if (!kernels) return make_reference(spec);
  if (tight_wins(spec)) return make_tight_linear(spec, *kernels);
  if (suits_depthwise(spec, *kernels)) return make_depthwise(spec, *kernels);
  if (is_avx512(*kernels) && suits_pointwise(spec) &&
      spec.outputs() * spec.depth() <= kMaxPointwiseWeights) {
    return make_pointwise(spec, *kernels);
  }
  return (tables_win(spec, *kernels) ? make_table_layer : make_dot_layer)(spec, *kernels);
}

}  // namespace qt
