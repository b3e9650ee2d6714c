// Layers with random constants, for the C++ tests and the C++ benchmark.
#pragma once

#include <algorithm>
#include <cmath>
#include <random>

#include "dispatch.h"
#include "layer.h"

namespace qt {

enum class Scales { kEqual, kWholeRatio, kCommonRatio, kArbitrary };
// kHighest and kLowest give every weight and input its extreme, to overflow any narrow sum.
// kChecked does so in blocks of 2 x 2 pixels, and kStriped in single ones, for Winograd's
// differences. kSparse is random, with few inputs above the lowest, as a ReLU leaves them.
enum class Data { kRandom, kHighest, kLowest, kChecked, kStriped, kWithNan, kSparse };

struct Case {
  Variant variant;
  Shape weight_shape, input_shape;  // the input's channels come first, whatever the variant
  Shape strides = {}, pads = {}, dilations = {};
  Index group = 1;
  Data data = Data::kRandom;
  Scales scales = Scales::kEqual;
  // 8-bit codes stay within `usual_code`, but for one in `outliers`, as a fit for bits leaves them.
  int usual_code = 0, outliers = 0;
  bool has_equal_scales = false;  // or else kEqual stands for any kind
};

inline std::mt19937 generator(1);

inline Index between(Index least, Index most) { return least + generator() % (most - least + 1); }

inline std::vector<float> random_floats(Index count, float limit) {
  std::vector<float> values(count);
  for (float& value : values) value = limit * (between(-1'000'000, 1'000'000) / 1e6f);
  return values;
}

// Runs tasks last to first, so a tile that writes into the next one's outputs is found out.
struct BackwardPool final : ThreadPool {
  void run(void (*task)(void*, size_t), void* state, size_t count) const override {
    while (count > 0) task(state, --count);
  }
};

// Either end of a byte grid, or any byte between.
inline Index random_zero_point(Input grid) {
  const Index highest = format_of(grid).highest;
  return std::clamp<Index>(between(-highest / 2, highest * 3 / 2), 0, highest);
}

// A spec with the arrays that it points to.
struct RandomQuantizer {
  float scale = 1.0f / 64;
  std::vector<float> thresholds;
  LevelSpec spec;

  RandomQuantizer(Input kind, Index channels) {
    const InputFormat& format = format_of(kind);
    thresholds = random_floats(format.threshold_rows * channels, 1);
    spec = {kind,
            is_byte_grid(kind) ? random_zero_point(kind) : between(0, 1) * format.lowest,
            {&scale, {}},
            {thresholds.data(), {format.threshold_rows, channels}}};
  }
};

inline Input random_kind(Rule rule, bool on_grid = false) {
  if (rule == Rule::kNone) return Input::kFloat;
  if (on_grid) return between(0, 2) ? Input::kGrid256 : Input::kGrid64;
  if (rule == Rule::kRounded) return between(0, 1) ? Input::kInt8 : Input::kInt6;
  return between(0, 1) ? Input::kTernary : Input::kBinary;
}

struct RandomLayer {
  std::vector<uint8_t> packed;
  std::vector<float> positive, negative, bias;
  RandomQuantizer input, output;
  LayerSpec spec;

  explicit RandomLayer(const Case& c)
      : input(c.variant.input, c.weight_shape[1] * c.group),
        output(random_kind(c.variant.gives_levels, c.variant.takes_bytes()), c.weight_shape[0]) {
    spec.variant = c.variant;
    spec.weight_shape = c.weight_shape;
    spec.strides = c.strides, spec.pads = c.pads, spec.dilations = c.dilations;
    spec.group = c.group;
    const WeightFormat& format = *c.variant.format;
    std::vector<uint8_t> valid;
    for (int byte = 0; byte < 256; ++byte) {
      if (format.is_valid(byte)) valid.push_back(byte);
    }
    const uint8_t extremes[] = {format.base == 256 ? uint8_t{129} : valid.front(),
                                format.base == 256 ? uint8_t{127} : valid.back()};
    const Index outputs = spec.outputs(), row_bytes = format.row_bytes(spec.depth());
    const bool is_random = c.data == Data::kRandom || c.data >= Data::kWithNan;
    for (Index i = 0; i < outputs * row_bytes; ++i) {
      packed.push_back(is_random ? valid[between(0, valid.size() - 1)]
                                 : extremes[i / row_bytes % 2]);
    }
    for (Index i = 0; c.outliers && i < outputs * row_bytes; ++i) {
      if (between(1, c.outliers) > 1) packed[i] = between(-c.usual_code, c.usual_code);
    }
    // Outputs of about 1, so that their levels are not all clamped.
    const float gain =
        1 / ((c.outliers ? 8 : format.top) * std::sqrt(static_cast<float>(spec.depth())));
    negative = positive = random_floats(outputs, gain);
    if (c.scales == Scales::kArbitrary) negative = random_floats(outputs, gain);
    for (float& scale : negative) {
      scale *= c.scales == Scales::kCommonRatio  ? 1.37f
               : c.scales == Scales::kWholeRatio ? 14.0f / 13
                                                 : 1;
    }
    bias = random_floats(outputs, 1);
    if (c.variant.has_input_scale()) spec.zero_point = input.spec.zero_point;
    spec.packed = {packed.data(), {outputs, row_bytes}};
    spec.positive_scale = {positive.data(), {outputs}};
    spec.negative_scale = {negative.data(), {outputs}};
    spec.bias = {bias.data(), {outputs}};
    spec.input_scale = input.spec.scale, spec.thresholds = input.spec.thresholds;
    spec.output = output.spec;
    spec.residual_scale = 0.011f, spec.residual_zero_point = -127 * between(0, 1);
    const Index pad = between(0, 1);
    spec.pooling = {false, {3, 2}, {between(1, 3), 2}, {pad, pad, pad, pad}, !pad};
    if (c.variant.takes_bytes()) spec.residual_zero_point = random_zero_point(Input::kGrid256);
    if (c.variant.gives_bytes()) give_bytes(c.scales == Scales::kWholeRatio, gain);
  }

  void give_bytes(bool unequal, float gain) {
    const int top = spec.variant.format->top;
    spec.factors = unequal && top == 1 ? Shape{13, 14} : Shape{1, 1};
    const int shift = between(0, std::ilogb(INT8_MAX / (top * spec.factors[1])));
    for (Index& factor : spec.factors) factor <<= shift;
    // Far enough from 0 for the bias to be a whole number of steps.
    for (float& scale : positive) scale += std::copysign(gain / 8, scale);
    spec.sum_scale = 0.019f, spec.sum_zero_point = random_zero_point(Input::kGrid256);
    // Now and then a ratio of scales that is too large for the vector kernels.
    if (between(0, 30) == 0) positive[0] = 1e12f;
    spec.pooling.on_levels = true;
  }
};

// An input, as floats with their channels first or as levels with them last.
struct RandomInput {
  std::vector<float> floats;
  std::vector<uint8_t> levels;
  Shape shape;

  explicit RandomInput(const Case& c) : shape(c.input_shape) {
    const bool takes_levels = c.variant.takes_levels;
    if (takes_levels) std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
    const InputFormat& format = format_of(c.variant.input);
    const int top = format.highest - format.lowest;
    floats = random_floats(element_count(shape), 3);
    for (size_t i = 0; i < floats.size(); ++i) {
      int level = c.variant.input == Input::kBinary ? 2 * between(0, 1) : between(0, top);
      if (c.data == Data::kSparse) {
        // The first channel has the largest carries.
        const Index pixel = i / shape.back();
        if (i % shape.back() == 0) level = (pixel / shape[2] / 2 + pixel % shape[2] / 2) % 2 * top;
        if (i % shape.back() && between(0, 400)) level /= 16;
      } else if (c.data == Data::kRandom || c.data == Data::kWithNan) {
        // Halfway between two int8 levels of a convolution.
        if (between(0, 7) == 0) floats[i] = (between(-130, 130) + 0.5f) / 64;
      } else {
        const Index pixel = i / shape.back(), width = takes_levels ? shape[2] : 1;
        const Index size = c.data == Data::kChecked ? 2 : 1;
        const bool is_odd = (pixel / width / size + pixel % width / size) % 2;
        const bool is_high = c.data == Data::kHighest || (c.data != Data::kLowest && is_odd);
        floats[i] = is_high ? 8 : -8, level = is_high * top;
      }
      if (takes_levels) levels.push_back(level);
    }
    levels.shrink_to_fit();
    if (c.data != Data::kWithNan) return;
    const Index at = between(0, floats.size() - 1);
    floats[at] = NAN;
    if (takes_levels && !format.threshold_rows && !c.variant.takes_bytes()) levels[at] = kNanByte;
  }

  const void* data() const {
    return levels.empty() ? static_cast<const void*>(floats.data()) : levels.data();
  }
};

}  // namespace qt
