// Runs every instruction set of this processor against the reference kernel, without onnxruntime,
// so that it also works under sanitizers and under an emulator. Tensors are allocated at their
// exact size, which lets AddressSanitizer see any access past one.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <thread>

#include "dispatch.h"
#include "layer.h"

namespace {

using namespace qt;

enum class Scales { kEqual, kCommonRatio, kArbitrary };
// kHighest and kLowest give every weight and input its extreme, to overflow any narrow sum.
enum class Data { kRandom, kHighest, kLowest };

struct Case {
  Variant variant;
  Shape weight_shape, input_shape;
  Shape strides = {}, pads = {}, dilations = {};
  Index group = 1;
  Data data = Data::kRandom;
};

std::mt19937 generator(1);
int comparisons = 0, failures = 0;

Index between(Index least, Index most) { return least + generator() % (most - least + 1); }

std::vector<float> random_floats(Index count, float limit) {
  std::vector<float> values(count);
  for (float& value : values) value = limit * (between(-1'000'000, 1'000'000) / 1e6f);
  return values;
}

// Runs tasks last to first, so a tile that writes into the next one's outputs is found out.
struct BackwardPool final : Pool {
  void run(void (*task)(void*, size_t), void* state, size_t count) const override {
    while (count > 0) task(state, --count);
  }
};

struct ThreadedPool final : Pool {
  void run(void (*task)(void*, size_t), void* state, size_t count) const override {
    std::atomic<size_t> next{0};
    const auto work = [&] {
      for (size_t index; (index = next++) < count;) task(state, index);
    };
    std::thread second(work), third(work);
    work();
    second.join();
    third.join();
  }
};

// A spec with the arrays that it points to.
struct RandomLayer {
  std::vector<uint8_t> packed;
  std::vector<float> positive, negative, bias, thresholds;
  float input_scale = 1.0f / 64;
  LayerSpec spec;

  explicit RandomLayer(const Case& c) {
    spec.variant = c.variant;
    spec.weight_shape = c.weight_shape;
    spec.strides = c.strides, spec.pads = c.pads, spec.dilations = c.dilations;
    spec.group = c.group;
    const Index outputs = spec.outputs();
    const bool binary = c.variant.encoding == Encoding::kBinary;
    const Index row_bytes = ceil_div(spec.depth(), binary ? 8 : 5), top = binary ? 255 : 242;
    for (Index i = 0; i < outputs * row_bytes; ++i) {
      packed.push_back(c.data == Data::kRandom ? between(0, top) : i / row_bytes % 2 * top);
    }
    negative = positive = random_floats(outputs, 1);
    const Scales scales = static_cast<Scales>(std::max<Index>(0, between(-1, 2)));
    if (scales == Scales::kArbitrary) negative = random_floats(outputs, 1);
    if (scales == Scales::kCommonRatio) {
      for (float& scale : negative) scale *= 1.37f;
    }
    bias = random_floats(outputs, 1);
    thresholds = random_floats(c.variant.threshold_rows() * spec.channels(), 1);
    if (c.variant.has_input_scale() && between(0, 1)) {
      spec.zero_point = c.variant.input == Input::kInt8 ? -127 : -1;
    }
    spec.packed = {packed.data(), {outputs, row_bytes}};
    spec.positive_scale = {positive.data(), {outputs}};
    spec.negative_scale = {negative.data(), {outputs}};
    spec.bias = {bias.data(), {outputs}};
    spec.input_scale = {&input_scale, {}};
    spec.thresholds = {thresholds.data(), {c.variant.threshold_rows(), spec.channels()}};
  }
};

std::vector<float> input_for(const Case& c) {
  std::vector<float> x = random_floats(element_count(c.input_shape), 3);
  for (float& value : x) {
    if (c.data != Data::kRandom) value = c.data == Data::kHighest ? 8 : -8;
    // Halfway between two int8 levels of a convolution.
    if (c.data == Data::kRandom && between(0, 7) == 0) value = (between(-130, 130) + 0.5f) / 64;
  }
  return x;
}

void report(const Case& c, const char* instruction_set, size_t at, float found, float expected) {
  ++failures;
  std::printf("FAILED %s on %s: y[%zu] is %.9g, not %.9g; group %d", c.variant.op_type().c_str(),
              instruction_set, at, found, expected, static_cast<int>(c.group));
  for (const Shape& shape : {c.weight_shape, c.input_shape, c.strides, c.pads, c.dilations}) {
    std::printf(" |");
    for (const Index size : shape) std::printf(" %d", static_cast<int>(size));
  }
  std::printf("\n");
}

void compare(const Case& c) {
  const RandomLayer layer(c);
  const auto reference = make_layer(layer.spec, nullptr);
  const std::vector<float> values = input_for(c);
  const Tensor<float> x{values.data(), c.input_shape};
  const Index size = element_count(reference->output_shape(x.shape));
  const std::vector<float> added = random_floats(size, 2);
  const float* residual = c.variant.has_residual ? added.data() : nullptr;
  std::vector<float> expected(size);
  reference->run(x, residual, expected.data(), BackwardPool());

  const bool gelu = c.variant.activation == Activation::kGelu;
  const float rounding = c.variant.input == Input::kFloat ? 2e-6f * layer.spec.depth() : 0;
  for (const InstructionSet& set : supported_instruction_sets()) {
    if (!set.kernels) continue;
    const auto fast = make_layer(layer.spec, set.kernels);
    for (const bool threaded : {true, false}) {
      std::vector<float> found(size, NAN);
      // A new thread starts without scratch memory, so no earlier case's surplus hides an overrun.
      std::thread([&] {
        threaded ? fast->run(x, residual, found.data(), ThreadedPool())
                 : fast->run(x, residual, found.data(), BackwardPool());
      }).join();
      ++comparisons;
      for (size_t i = 0; i < found.size(); ++i) {
        const float inexact = (gelu || rounding > 0) * 4e-6f * (1 + std::fabs(expected[i]));
        if (std::fabs(found[i] - expected[i]) <= rounding + inexact) continue;
        report(c, set.name, i, found[i], expected[i]);
        break;
      }
    }
  }
}

// Every pair of weight encoding and input kind, with a random activation and residual.
std::vector<Variant> products(int spatial_axes) {
  std::vector<Variant> found;
  for (const Encoding encoding : {Encoding::kBinary, Encoding::kTernary}) {
    for (const Input input : {Input::kFloat, Input::kInt8, Input::kTernary, Input::kBinary}) {
      const auto activation = static_cast<Activation>(std::max<Index>(0, between(-2, 3)));
      found.push_back({spatial_axes, encoding, input, activation, between(0, 1) == 1});
    }
  }
  return found;
}

std::vector<Index> around(std::initializer_list<Index> edges) {
  std::vector<Index> sizes;
  for (const Index edge : edges) sizes.insert(sizes.end(), {edge - 1, edge, edge + 1});
  return sizes;
}

void compare_linear(Index rows, Index depth, Index outputs) {
  for (const Variant& variant : products(0)) compare({variant, {outputs, depth}, {rows, depth}});
}

void sweep_linear_edges() {
  for (Index rows = 1; rows <= 66; ++rows) compare_linear(rows, 21, 19);
  for (const Index rows : around({96, 128})) compare_linear(rows, 21, 19);
  for (const Index rows : {1, 2, 3, 33}) {
    for (const Index depth : around({2, 5, 8, 12, 16, 20, 24, 36, 40, 48, 60, 128, 256, 512})) {
      compare_linear(rows, depth, 5);
    }
    for (const Index outputs : around({2, 4, 8, 16, 32, 128, 2048}))
      compare_linear(rows, 7, outputs);
  }
  compare_linear(70, 300, 200);
  compare_linear(3, 1000, 700);
}

void sweep_extremes() {
  for (const Data data : {Data::kHighest, Data::kLowest}) {
    for (Variant variant : products(0)) {
      if (variant.input == Input::kFloat) continue;
      variant.activation = Activation::kNone;
      for (const Index depth : {16383, 16384}) {
        for (const Index rows : {1, 3, 22}) {
          compare({variant, {2, depth}, {rows, depth}, {}, {}, {}, 1, data});
        }
      }
      variant.spatial_axes = 2;
      for (const Index channels : {1820, 1821}) {  // 2 * 9 * channels straddles 32767
        compare({variant,
                 {2, channels, 3, 3},
                 {1, channels, 3, 3},
                 {1, 1},
                 {1, 1, 1, 1},
                 {1, 1},
                 1,
                 data});
      }
    }
  }
}

void sweep_conv_edges() {
  for (Index width = 1; width <= 66; ++width) {
    for (const Variant& variant : products(2)) {
      for (const Index channels : {7, 8}) {  // the window is folded from 8 on
        compare(
            {variant, {3, channels, 3, 3}, {2, channels, 3, width}, {1, 1}, {1, 1, 1, 1}, {1, 1}});
      }
    }
  }
  for (const Variant& variant : products(2)) {
    // Several blocks of outputs, several chunks, one output channel, and several slabs.
    compare({variant, {150, 40, 3, 3}, {1, 40, 4, 4}, {1, 1}, {1, 1, 1, 1}, {1, 1}});
    compare({variant, {130, 8, 3, 3}, {2, 8, 21, 20}, {1, 1}, {2, 1, 5, 1}, {2, 1}});
    compare({variant, {1, 2, 1, 1}, {9, 2, 2, 3}, {1, 1}, {0, 0, 0, 0}, {1, 1}});
    compare({variant, {2, 3, 1, 1}, {3, 3, 180, 170}, {4, 4}, {0, 0, 0, 0}, {1, 1}});
  }
}

void sweep_conv_geometry() {
  for (int trial = 0; trial < 150; ++trial) {
    const int axes = trial % 4 == 0 ? 1 : 2;
    for (const Variant& variant : products(axes)) {
      const Index group = between(1, 3), channels = between(0, 1) ? between(1, 6) : between(20, 30);
      Case c{variant, {group * between(1, 5), channels}, {between(1, 3), group * channels}};
      c.group = group;
      c.pads.resize(2 * axes);
      for (int axis = 0; axis < axes; ++axis) {
        const Index size = between(1, 5), dilation = between(1, 3);
        const Index padding =
            (c.pads[axis] = between(0, 4)) + (c.pads[axes + axis] = between(0, 4));
        const Index smallest = std::max<Index>(1, (size - 1) * dilation + 1 - padding);
        c.weight_shape.push_back(size);
        c.dilations.push_back(dilation);
        c.strides.push_back(std::max<Index>(1, between(-1, 4)));
        c.input_shape.push_back(smallest + between(0, axes == 1 ? 90 : 10));
      }
      compare(c);
    }
  }
}

}  // namespace

int main() {
  for (const InstructionSet& set : supported_instruction_sets()) std::printf("%s\n", set.name);
  sweep_linear_edges();
  sweep_extremes();
  sweep_conv_edges();
  sweep_conv_geometry();
  std::printf("%d comparisons, %d failed\n", comparisons, failures);
  return failures > 0 || comparisons == 0;
}
