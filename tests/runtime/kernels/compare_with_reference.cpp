// Runs every instruction set of this processor against the reference kernel, without onnxruntime,
// so that it also works under sanitizers and under an emulator. Tensors are allocated at their
// exact size, which lets AddressSanitizer see any access past one.
#include <cstdio>
#include <thread>

#include "max_pool.h"
#include "random_layers.h"
#include "transformer.h"

namespace {

using namespace qt;

int comparisons = 0, failures = 0;
// An argument N runs about one layer in N, for an emulator. Those at an overflow bound all run.
int sampling = 1;

struct ThreadedPool final : ThreadPool {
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

struct Outputs {
  std::vector<float> y;
  std::vector<uint8_t> levels;
};

// `call` has the inputs. Successive runs take turns at the two pools.
Outputs run(const Operation& operation, Call call, bool gives_floats, bool gives_levels) {
  const Index size = element_count(operation.output_shape(call.shape));
  Outputs outputs{std::vector<float>(gives_floats * size, 1e30f),
                  std::vector<uint8_t>(gives_levels * size, 99)};
  if (gives_floats) call.y = outputs.y.data();
  if (gives_levels) call.levels = outputs.levels.data();
  // onnxruntime may give a layer on levels one tensor for its residual and its floats.
  if (call.residual && gives_floats && gives_levels && between(0, 1)) {
    std::copy_n(call.residual, size, call.y);
    call.residual = call.y;
  }
  // A new thread starts without scratch memory, so no earlier case's surplus hides an overrun.
  std::thread([&] {
    between(0, 1) ? operation.run(call, ThreadedPool()) : operation.run(call, BackwardPool());
  }).join();
  return outputs;
}

// With a tolerance, a level may be one off, or two for binary levels.
void check(const std::string& what, const Outputs& found, const Outputs& expected,
           float tolerance) {
  ++comparisons;
  const auto fail = [&](const char* name, size_t at, double value, double wanted) {
    std::printf("FAILED %s: %s[%zu] is %.9g, not %.9g\n", what.c_str(), name, at, value, wanted);
    ++failures;
  };
  for (size_t i = 0; i < found.y.size(); ++i) {
    const float value = found.y[i], wanted = expected.y[i];
    if (std::isnan(value) && std::isnan(wanted)) continue;
    if (!(std::fabs(value - wanted) <= tolerance * (1 + std::fabs(wanted))))
      return fail("y", i, value, wanted);
  }
  size_t flips = 0;
  for (size_t i = 0; i < found.levels.size(); ++i) {
    const int gap = std::abs(found.levels[i] - expected.levels[i]);
    flips += gap > 0;
    if (gap > 2 || flips > (tolerance > 0 ? 1 + found.levels.size() / 1000 : 0)) {
      return fail("levels", i, found.levels[i], expected.levels[i]);
    }
  }
}

std::string describe(const Case& c) {
  std::string text = c.variant.op_type() + " " + format_of(c.variant.input).name;
  const Shape rest{c.group, static_cast<Index>(c.data), static_cast<Index>(c.scales)};
  for (const Shape& shape : {c.weight_shape, c.input_shape, c.strides, c.pads, c.dilations, rest}) {
    text += " |";
    for (const Index size : shape) text += " " + std::to_string(size);
  }
  return text;
}

// Compares both dot products and sum tables, whichever the library would choose.
void compare(Case c) {
  if (c.data == Data::kRandom && between(1, sampling) != 1) return;
  const Variant& variant = c.variant;
  if (c.scales == Scales::kEqual)
    c.scales = static_cast<Scales>(std::max<Index>(0, between(-2, 3)));
  if (c.has_equal_scales) c.scales = Scales::kEqual;
  if (c.data == Data::kRandom && between(0, 15) == 0) c.data = Data::kWithNan;
  const RandomLayer layer(c);
  const RandomInput x(c);
  const auto reference = make_layer(layer.spec, nullptr);
  const std::vector<float> added =
      random_floats(element_count(reference->output_shape(x.shape)), 2);
  std::vector<uint8_t> added_levels(added.size());
  for (uint8_t& byte : added_levels)
    byte = between(0, c.data == Data::kWithNan || variant.takes_bytes() ? 255 : 254);
  Call call{x.data(), x.shape, nullptr, nullptr, nullptr};
  if (reference->residual() == Residual::kFloats) call.residual = added.data();
  if (reference->residual() == Residual::kLevels) call.residual_levels = added_levels.data();
  const bool gives_levels = variant.gives_levels != Rule::kNone;
  const Outputs expected = run(*reference, call, variant.gives_floats, gives_levels);

  const bool approximates = !variant.gives_bytes() && (variant.activation == Activation::kGelu ||
                                                       variant.activation == Activation::kSilu);
  const float tolerance = variant.input == Input::kFloat ? 2e-5f : approximates * 4e-6f;
  for (const InstructionSet& set : supported_instruction_sets()) {
    if (!set.kernels) continue;
    const auto check_layer = [&](const char* method, const Operation& fast) {
      check(describe(c) + " on " + set.name + method,
            run(fast, call, variant.gives_floats, gives_levels), expected, tolerance);
    };
    if (variant.pools) {
      check_layer("", *make_layer(layer.spec, set.kernels));
      continue;
    }
    if (tight_can_run(layer.spec))
      check_layer(" tight", *make_tight_linear(layer.spec, *set.kernels));
    if (variant.format->top > 7 && variant.input == Input::kFloat) continue;
    check_layer(" dots", *make_dot_layer(layer.spec, *set.kernels));
    if (suits_depthwise(layer.spec, *set.kernels))
      check_layer(" depthwise", *make_depthwise(layer.spec, *set.kernels));
    if (suits_pointwise(layer.spec))
      check_layer(" pointwise", *make_pointwise(layer.spec, *set.kernels));
    if (tables_can_run(layer.spec))
      check_layer(" tables", *make_table_layer(layer.spec, *set.kernels));
  }
}

Variant with_random_ending(Variant variant) {
  const Index last =
      static_cast<Index>(variant.takes_levels ? Activation::kHardswish : Activation::kGelu);
  variant.activation = static_cast<Activation>(between(0, between(0, 1) ? last : 2));
  variant.has_residual = between(0, 2) == 0;
  if (variant.takes_bytes()) {
    if (between(0, 3) == 0) return variant;
    variant.gives_floats = false, variant.gives_levels = Rule::kRounded;
    variant.adds_levels = variant.has_residual &= variant.activation <= Activation::kRelu6;
  } else if (variant.takes_levels) {
    variant.adds_levels = variant.has_residual && between(0, 1);
    variant.gives_levels = static_cast<Rule>(between(0, 3) % 3 + (between(0, 1) ? 0 : 3));
    if (variant.gives_levels > Rule::kCompared) variant.gives_levels = Rule::kRounded;
    variant.gives_floats = variant.gives_levels == Rule::kNone || between(0, 2) == 0;
  }
  return variant;
}

// Pairs of weight format and input, each with a random ending: all of them, or a random share.
std::vector<Variant> products(int spatial_axes, int one_in = 1) {
  std::vector<Variant> found;
  for (const WeightFormat& format : kWeightFormats) {
    for (const Input input : {Input::kFloat, Input::kInt8, Input::kTernary, Input::kBinary,
                              Input::kInt6, Input::kGrid256, Input::kGrid64}) {
      for (const bool takes_levels : {false, true}) {
        const bool exists =
            takes_levels ? spatial_axes == 2 && input != Input::kFloat
                         : input < Input::kInt6 && (input != Input::kFloat || format.top <= 7);
        if (!exists || between(1, one_in) != 1) continue;
        found.push_back(with_random_ending(
            {spatial_axes, &format, input, Activation::kNone, false, takes_levels}));
      }
    }
  }
  return found;
}

std::vector<Index> around(std::initializer_list<Index> edges) {
  std::vector<Index> sizes;
  for (const Index edge : edges) sizes.insert(sizes.end(), {edge - 1, edge, edge + 1});
  return sizes;
}

void compare_linear(Index rows, Index depth, Index outputs, int one_in = 2) {
  for (const Variant& variant : products(0, one_in))
    compare({variant, {outputs, depth}, {rows, depth}});
}

Case same_size(const Variant& variant, Index outputs, const Shape& input,
               Data data = Data::kRandom) {
  return {variant, {outputs, input[1], 3, 3}, input, {1, 1}, {1, 1, 1, 1}, {1, 1}, 1, data};
}

void sweep_linear_edges() {
  for (Index rows = 1; rows <= 66; ++rows) compare_linear(rows, 37, 19);
  for (const Index rows : around({96, 128, 216})) compare_linear(rows, 21, 19);
  for (const Index rows : {1, 3, 33}) {
    for (const Index depth : around({2, 5, 8, 12, 16, 20, 24, 32, 36, 40, 48, 60, 96, 256, 384})) {
      compare_linear(rows, depth, 5);
    }
    for (const Index outputs : around({2, 4, 8, 16, 32, 48, 64, 128}))
      compare_linear(rows, 7, outputs);
  }
  for (const Index outputs : around({2048})) compare_linear(33, 7, outputs, 4);
  // Large enough to stay packed.
  for (const Index rows : {1, 2, 3, 4, 5, 7}) compare_linear(rows, 1533 + rows, 67, 1);
  compare_linear(217, 1601, 50, 6);
}

void sweep_extremes() {
  for (const Data data : {Data::kHighest, Data::kLowest}) {
    for (Variant variant : products(0)) {
      if (variant.input == Input::kFloat) continue;
      variant.activation = Activation::kNone;
      for (const Index depth : {16383, 16384}) {
        for (const Index rows : {1, 22})
          compare({variant, {2, depth}, {rows, depth}, {}, {}, {}, 1, data});
      }
      // The longest rows that 8-bit weights may have.
      if (variant.format->top == 127)
        compare({variant, {2, 65536}, {1, 65536}, {}, {}, {}, 1, data});
      variant.spatial_axes = 2;
      // 2 * 9 * channels straddles 32767.
      for (const Index channels : {1820, 1821})
        compare(same_size(variant, 2, {1, channels, 3, 3}, data));
    }
  }
  // Winograd at its bounds: the largest transformed inputs and weights, and the most channels.
  for (const Data data : {Data::kHighest, Data::kLowest, Data::kChecked, Data::kStriped}) {
    for (const WeightFormat& format : kWeightFormats) {
      for (const Input input : {Input::kInt6, Input::kGrid64}) {
        Case c = same_size({2, &format, input, Activation::kNone, false, true}, 2, {1, 1024, 6, 7},
                           data);
        if (format.top == 1) c.scales = Scales::kWholeRatio;
        compare(c);
      }
      // The byte 255 by the largest codes, directly and depthwise.
      const Variant variant{2, &format, Input::kGrid256, Activation::kNone, false, true};
      compare(same_size(variant, 2, {1, 260, 3, 3}, data));
      compare({variant, {18, 1, 7, 7}, {1, 18, 8, 8}, {1, 1}, {0, 0, 0, 0}, {1, 1}, 18, data});
    }
  }
}

void sweep_conv_edges() {
  for (Index width = 1; width <= 66; ++width) {
    for (const Variant& variant : products(2, 6)) {
      for (const Index channels : {7, 8}) {  // sum tables fold the window from 8 on
        compare(same_size(variant, 3, {2, channels, 3, width}));
      }
    }
  }
  for (const Variant& variant : products(2, 3)) {
    // Several panels, several chunks, one output channel, and several slabs and bands.
    compare(same_size(variant, 150, {1, 80, 3, 4}));
    compare({variant, {70, 8, 3, 3}, {2, 8, 21, 20}, {1, 1}, {2, 1, 5, 1}, {2, 1}});
    compare({variant, {1, 2, 1, 1}, {9, 2, 2, 3}, {1, 1}, {0, 0, 0, 0}, {1, 1}});
    compare({variant, {2, 3, 1, 1}, {3, 3, 180, 170}, {4, 4}, {0, 0, 0, 0}, {1, 1}});
  }
  for (const Index channels : around({4, 16, 32, 64})) {
    for (const Variant& variant : products(2, 3)) {
      const Index pad = between(0, 1), stride = between(1, 2), size = 2 * between(1, 2) + 1;
      const Shape input{between(1, 2), channels, between(5, 7), between(5, 9)};
      compare({variant,
               {channels, 1, size, size},
               input,
               {stride, stride},
               {pad, pad, pad, pad},
               {1, 1},
               channels});
      compare({variant, {channels, channels, 1, 1}, input, {stride, stride}, {0, 0, 0, 0}, {1, 1}});
    }
  }
}

void sweep_pointwise() {
  const auto compare_floats = [](Index outputs, const Shape& input) {
    for (const Variant& variant : products(2)) {
      if (variant.input != Input::kFloat || between(0, 1)) continue;
      compare({variant, {outputs, input[1], 1, 1}, input, {1, 1}, {0, 0, 0, 0}, {1, 1}});
    }
  };
  for (const Index width : around({2, 8, 16, 64, 80})) {
    compare_floats(between(1, 13), {between(1, 3), 5, 1, width});
  }
  for (const Index channels : around({16, 128, 256})) compare_floats(7, {2, channels, 3, 3});
  compare_floats(35, {3, 1030, 9, 11});  // Several chunks, which end within an image.
}

void sweep_winograd() {
  for (const Index channels : {16, 32, 48, 80}) {
    for (const Variant& variant : products(2)) {
      if (format_of(variant.input).count > 64) continue;
      Case c = same_size(variant, between(1, 20),
                         {between(1, 3), channels, between(3, 8), between(3, 9)});
      for (Index& pad : c.pads) pad = between(0, 2);
      compare(c);
    }
  }
  // Packed weights, two panels, and several bands.
  for (const Variant& variant : products(2, 8)) compare(same_size(variant, 66, {1, 144, 7, 6}));
  compare(same_size({2, &kWeightFormats[1], Input::kInt6, Activation::kRelu, true, true}, 2,
                    {3, 160, 17, 25}));
}

// Winograd on 8-bit levels, with few carries and with too many.
void sweep_carries() {
  for (const Index channels : {128, 144, 1024}) {
    for (const Variant& variant : products(2, channels > 144 ? 2 : 1)) {
      if (!variant.takes_levels || format_of(variant.input).count <= 64) continue;
      const Index outputs = channels > 144 ? 3 : between(0, 3) ? between(1, 33) : 66;
      Case c = same_size(variant, outputs, {between(1, 2), channels, 7, between(6, 9)},
                         between(0, 3) ? Data::kSparse : Data::kRandom);
      if (variant.format->top > 7) c.usual_code = 14, c.outliers = 5000;
      compare(c);
    }
  }
}

// Codes that stay packed with patches, and that leave Winograd with remainders.
void sweep_outliers() {
  for (const int usual : {1, 7}) {
    for (const Input input : {Input::kGrid64, Input::kGrid256}) {
      const Variant variant{2, &kWeightFormats[4], input, Activation::kNone, false, true};
      // Few tiles, many, and too few for Winograd.
      for (const Shape& x : {Shape{1, 176, 7, 7}, {1, 176, 9, 8}, {1, 176, 3, 3}}) {
        Case c = same_size(between(0, 1) ? variant : with_random_ending(variant), 66, x);
        c.usual_code = usual, c.outliers = 400;
        compare(c);
      }
      for (const int outliers : {300, 30}) {
        Case c = same_size(variant, 81, {2, 48, 5, 6});
        c.usual_code = 3 * usual, c.outliers = outliers;
        compare(c);
      }
    }
  }
}

// Each width of tight weights, full to its last code and with excesses, on both kinds of input.
void sweep_tight_layers() {
  for (const Input input : {Input::kInt8, Input::kFloat}) {
    const auto compare_tight = [&](Index rows, Index depth, Index outputs, int usual, Data data) {
      const Variant variant = with_random_ending({0, &kWeightFormats[4], input});
      const int outliers = data != Data::kRandom ? 0 : between(0, 3) ? 500 : INT32_MAX;
      compare({variant,
               {outputs, depth},
               {rows, depth},
               {},
               {},
               {},
               1,
               data,
               {},
               usual,
               outliers,
               true});
    };
    const auto any_usual = [] { return (1 << between(1, 7)) - 1; };
    for (const int usual : {0, 1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 32, 64, 127}) {
      for (const Index rows : {1, 2, 3, 4, 5, 17}) compare_tight(rows, 403, 67, usual, {});
    }
    for (const Index rows : {1, 7}) {
      for (const Index depth : around({2, 4, 16, 32, 64, 96, 192, 384, 768}))
        compare_tight(rows, depth, 19, any_usual(), {});
      for (const Index outputs : around({2, 16, 32, 48, 64, 128, 1024}))
        compare_tight(rows, 70, outputs, any_usual(), {});
      // Float sums of so many would be less exact than the reference's.
      const Index longest = input == Input::kInt8 || rows == 1 ? 65536 : 64;
      for (const Data data : {Data::kHighest, Data::kLowest})
        compare_tight(rows, longest, 2, 0, data);
    }
    for (const Index rows : around({48, 216}))
      compare_tight(rows, rows < 99 ? 2100 : 40, 17, 7, {});
    if (input == Input::kInt8) compare_tight(2, 65536, 3, 7, {});
  }
}

// Every width of the epilogue, with a residual of levels that holds NaN in half of the cases.
void sweep_shortcuts() {
  for (const Index outputs : around({4, 8, 16, 32, 48, 64, 96})) {
    for (const bool gives_floats : {false, true}) {
      Variant variant{2, &kWeightFormats[1], Input::kInt8, static_cast<Activation>(between(0, 2))};
      variant.takes_levels = variant.has_residual = variant.adds_levels = true;
      variant.gives_floats = gives_floats, variant.gives_levels = Rule::kRounded;
      for (const Data data : {Data::kRandom, Data::kWithNan}) {
        Case c = same_size(variant, outputs, {2, 5, 6, 7}, data);
        c.scales = Scales::kWholeRatio;
        compare(c);
      }
    }
  }
}

// Every width of the epilogue for bytes, with each ending.
void sweep_byte_endings() {
  for (const Index outputs : around({4, 8, 16, 24, 32, 48, 64, 96})) {
    for (const int ending : {0, 1, 2}) {
      const auto activation = static_cast<Activation>(between(0, 2) + (ending == 2 ? 3 : 0));
      const Variant variant{2,
                            &kWeightFormats[between(0, 4)],
                            Input::kGrid256,
                            activation,
                            ending == 1,
                            true,
                            false,
                            Rule::kRounded,
                            false,
                            ending == 1};
      compare(same_size(variant, outputs, {1, 5, between(4, 6), between(4, 7)}));
      const Index size = between(0, 1) ? 3 : 5, stride = between(1, 2);
      compare({variant,
               {outputs, 1, size, size},
               {2, outputs, between(5, 9), between(5, 12)},
               {stride, stride},
               {between(0, 3), between(0, 3), between(0, 3), between(0, 3)},
               {1, 1},
               outputs});
      if (outputs % 64 > 1) continue;
      Variant narrow = variant;
      narrow.input = Input::kGrid64;
      compare(same_size(narrow, outputs, {1, 32, between(7, 8), between(7, 10)}));
    }
  }
}

void sweep_pooled_layers() {
  for (Variant variant : products(2)) {
    if (!variant.takes_levels) continue;
    variant.pools = true, variant.activation = Activation::kRelu;
    variant.has_residual = variant.adds_levels = false;
    compare(same_size(variant, between(1, 20), {2, 32, between(3, 9), between(3, 9)}));
    // Several bands.
    if (between(0, 4) == 0)
      compare({variant,
               {70, 1, 1, 1},
               {1, 1, 41, 80},
               {1, 1},
               {0, 0, 0, 0},
               {1, 1},
               1,
               between(0, 1) ? Data::kRandom : Data::kWithNan});
  }
}

void sweep_conv_geometry() {
  for (int trial = 0; trial < 150; ++trial) {
    const int axes = trial % 4 == 0 ? 1 : 2;
    for (const Variant& variant : products(axes, 2 * axes)) {
      const Index group = between(1, 4), channels = between(0, 1) ? between(1, 6) : between(20, 40);
      Case c{variant, {group * between(1, 5), channels}, {between(1, 3), group * channels}};
      c.group = group;
      c.pads.resize(2 * axes);
      for (int axis = 0; axis < axes; ++axis) {
        const Index size = between(1, 5), dilation = std::max<Index>(1, between(-1, 3));
        const Index most = between(0, 3) ? 4 : 0;
        const Index padding =
            (c.pads[axis] = between(0, most)) + (c.pads[axes + axis] = between(0, most));
        const Index smallest = std::max<Index>(1, (size - 1) * dilation + 1 - padding);
        c.weight_shape.push_back(size);
        c.dilations.push_back(dilation);
        c.strides.push_back(std::max<Index>(1, between(-1, 4)));
        c.input_shape.push_back(smallest + between(0, axes == 1 ? 90 : 7));
      }
      compare(c);
    }
  }
}

template <class Make>
void compare_node(const std::string& name, const Make& make, const Call& call, bool gives_levels,
                  float tolerance = 0) {
  const Outputs expected = run(*make(nullptr), call, !gives_levels, gives_levels);
  for (const InstructionSet& set : supported_instruction_sets()) {
    if (!set.kernels) continue;
    check(name + " on " + set.name, run(*make(set.kernels), call, !gives_levels, gives_levels),
          expected, tolerance);
  }
}

Call call_on(const RandomInput& x) { return {x.data(), x.shape, nullptr, nullptr, nullptr}; }

void sweep_other_nodes() {
  for (const Index channels : around({2, 4, 8, 16, 32, 64, 300})) {
    for (const bool flag : {false, true}) {
      Case c{{2, nullptr, Input::kInt8}, {}, {2, between(3, 9), between(3, 9), between(3, 9)}};
      c.data = Data::kWithNan;
      c.input_shape[flag ? 1 : 3] = channels;
      for (const Input kind : {random_kind(Rule::kRounded), random_kind(Rule::kCompared),
                               random_kind(Rule::kRounded, true)}) {
        const Rule rule = format_of(kind).threshold_rows ? Rule::kCompared : Rule::kRounded;
        const RandomQuantizer quantizer(kind, channels);
        const auto make = [&](const Kernels* kernels) {
          return make_quantize(quantizer.spec, rule, flag, kernels);
        };
        compare_node("Quantize", make, call_on(RandomInput(c)), true);
      }
      c.variant.takes_levels = flag;
      const Index pad = between(0, 1);
      const PoolSpec pool{flag, {3, between(2, 3)}, {between(1, 3), 2}, {pad, pad, pad, pad}, !pad};
      const auto make = [&](const Kernels* kernels) {
        return std::make_unique<MaxPool>(pool, kernels);
      };
      compare_node("MaxPool", make, call_on(RandomInput(c)), flag);
    }
  }
}

void sweep_means() {
  for (const Index channels : around({2, 16, 256})) {
    const Shape shape{2, between(1, 5), between(1, 5), channels};
    const Index area = shape[1] * shape[2];
    const std::vector<float> x = random_floats(element_count(shape), 2);
    Outputs expected{std::vector<float>(2 * channels), {}};
    for (size_t i = 0; i < x.size(); ++i)
      expected.y[i / (area * channels) * channels + i % channels] += x[i] / area;
    const Call call{x.data(), shape, nullptr, nullptr, nullptr};
    check("ImageMean", run(*make_image_mean(), call, true, false), expected, 1e-5f);
  }
}

// The first tensor is x, and the others are its operands.
template <class Make>
void compare_on_floats(const std::string& name, const Make& make, const std::vector<Shape>& shapes,
                       float odd_value) {
  std::vector<std::vector<float>> tensors;
  for (const Shape& shape : shapes) tensors.push_back(random_floats(element_count(shape), 2));
  std::vector<float>& odd = std::isinf(odd_value)
                                ? tensors.back()
                                : tensors[between(0, std::min<Index>(2, shapes.size() - 1))];
  std::fill_n(odd.begin(), between(1, std::isinf(odd_value) ? odd.size() : 1), odd_value);
  Call call{tensors[0].data(), shapes[0], nullptr, nullptr, nullptr};
  for (size_t i = 1; i < shapes.size(); ++i)
    call.operands.push_back({tensors[i].data(), shapes[i]});
  compare_node(name, make, call, false, 2e-5f);
}

void compare_attention(Index queries, Index keys, Index size) {
  const Index batch = between(1, 2), heads = between(1, 2);
  const auto random_perm = [] {
    Shape perm{0, 1, 2, 3};
    std::shuffle(perm.begin(), perm.end() - 1, generator);
    return perm;
  };
  const auto or_one = [](Index length) { return between(0, 3) ? length : 1; };
  AttentionSpec spec{{}, random_perm(), 1 / std::sqrt(static_cast<float>(size)), !between(0, 1)};
  std::vector<Shape> shapes(3, Shape(4));
  for (int i = 0; i < 3; ++i) {
    const Index first = between(0, 2), end = first + (i ? or_one(heads) : heads);
    spec.operands[i] = {random_perm(), {first, end}};
    const Shape seen{i ? or_one(batch) : batch, end + between(0, 1), i ? keys : queries, size};
    for (int axis = 0; axis < 4; ++axis) shapes[i][spec.operands[i].perm[axis]] = seen[axis];
  }
  const bool masked = between(0, 2);
  if (masked) shapes.push_back({or_one(heads), or_one(queries), or_one(keys)});
  const float odd_values[] = {0, NAN, masked ? -INFINITY : 0};
  const auto make = [&](const Kernels* kernels) { return make_attention(spec, kernels); };
  compare_on_floats("Attention " + std::to_string(queries) + " " + std::to_string(keys) + " " +
                        std::to_string(size),
                    make, shapes, odd_values[between(0, 2)]);
}

void sweep_transformer_nodes() {
  for (const Index size : around({2, 4, 6, 8, 16, 24, 32, 64, 128, 256})) {
    compare_attention(size, 9, 5), compare_attention(7, size, 17), compare_attention(5, 19, size);
    const auto make = [](const Kernels* kernels) { return make_layer_norm(1e-5f, kernels); };
    compare_on_floats("LayerNorm " + std::to_string(size), make,
                      {{2, between(1, 200), size}, {size}, {size}}, between(0, 1) ? NAN : 0);
  }
  compare_attention(300, 130, 64);
  // Those with their heads first read the keys in place.
  for (int trial = 0; trial < 60; ++trial) compare_attention(between(1, 5), between(15, 70), 32);
}

// The result, and then the keys and values of each head. With `room` the cache is kept in place.
Outputs run_cached(const Operation& node, const std::vector<std::vector<float>>& tensors,
                   std::vector<Shape> shapes, Index room) {
  const Index past = shapes[3][2] * shapes[3][3], heads = shapes[3][0] * shapes[3][1];
  const Index total = past + shapes[1][1] * shapes[3][3], pitch = total + room * shapes[3][3];
  std::vector<float> caches[2];
  Call call{tensors[0].data(), shapes[0], nullptr, nullptr, nullptr};
  for (size_t i = 1; i < shapes.size(); ++i)
    call.operands.push_back({tensors[i].data(), shapes[i]});
  for (const int i : {0, 1}) {
    caches[i].assign(heads * pitch, NAN), call.caches[i] = caches[i].data();
    if (!room) continue;
    for (Index head = 0; head < heads; ++head)
      std::copy_n(tensors[3 + i].data() + head * past, past, call.caches[i] + head * pitch);
    call.operands[2 + i].data = call.caches[i];
    call.operands[2 + i].shape[2] = pitch / shapes[3][3];
  }
  for (const Shape& shape : node.cache_shapes(call))
    failures += element_count(shape) != heads * pitch;
  Outputs outputs = run(node, call, true, false);
  for (const std::vector<float>& cache : caches) {
    for (Index head = 0; head < heads; ++head)
      outputs.y.insert(outputs.y.end(), &cache[head * pitch], &cache[head * pitch] + total);
  }
  return outputs;
}

void compare_cached_attention(Index queries, Index past, Index size) {
  const Index batch = between(1, 2), key_heads = between(1, 3), heads = key_heads * between(1, 4);
  CachedAttentionSpec spec{{heads, key_heads}, {between(0, 9), between(0, 9), between(0, 9)}, size};
  spec.scale = 1 / std::sqrt(static_cast<float>(size)), spec.guards = between(0, 1);
  spec.is_masked = between(0, 3), spec.rotates = size % 2 == 0 && between(0, 1);
  const Index fresh = spec.rotates || past == 0 || between(0, 2) ? queries : between(0, 1) * 5;
  const auto or_one = [](Index length) { return between(0, 1) ? length : 1; };
  std::vector<Shape> shapes{{batch, queries, spec.starts[0] + heads * size}};
  for (const int i : {1, 2}) shapes.push_back({batch, fresh, spec.starts[i] + key_heads * size});
  shapes.insert(shapes.end(), 2, {batch, key_heads, past, size});
  if (spec.is_masked)
    shapes.push_back({or_one(batch), or_one(heads), or_one(queries), past + fresh});
  if (spec.rotates) shapes.insert(shapes.end(), 2, {or_one(batch), 1, queries, size});
  std::vector<std::vector<float>> tensors;
  for (const Shape& shape : shapes) tensors.push_back(random_floats(element_count(shape), 1.5f));
  if (between(0, 3) == 0) tensors[0].back() = NAN;
  if (spec.is_masked) std::fill_n(tensors[5].begin(), between(0, tensors[5].size()), -INFINITY);
  const Outputs expected = run_cached(*make_cached_attention(spec, nullptr), tensors, shapes, 0);
  for (const InstructionSet& set : supported_instruction_sets()) {
    const Index room = spec.is_masked * between(0, 2);
    check("CachedAttention " + std::to_string(queries) + " " + std::to_string(past) + " " +
              std::to_string(size) + " on " + set.name,
          run_cached(*make_cached_attention(spec, set.kernels), tensors, shapes, room), expected,
          2e-5f);
  }
}

void sweep_decoder_nodes() {
  for (const Index size : around({1, 4, 8, 16, 32, 64, 80, 128, 256})) {
    for (const Index queries : {1, 2, 5}) compare_cached_attention(queries, size, 16);
    if (size == 0) continue;
    compare_cached_attention(1, 37, size), compare_cached_attention(size, between(0, 20), 16);
    const auto norm = [](const Kernels* kernels) { return make_rms_norm(1e-5f, kernels); };
    compare_on_floats("RmsNorm " + std::to_string(size), norm, {{2, between(1, 99), size}, {size}},
                      between(0, 1) ? NAN : 0);
    for (const Gating gating : {Gating::kSilu, Gating::kGeluTanh}) {
      const auto gate = [&](const Kernels* kernels) { return make_gate(gating, kernels); };
      const float odd_values[] = {NAN, -1e4f, 1e4f};
      compare_on_floats("Gate " + std::to_string(size), gate, {{between(1, 99), 2 * size}},
                        odd_values[between(0, 2)]);
    }
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count > 1) sampling = std::max(1, std::atoi(arguments[1]));
  for (const InstructionSet& set : supported_instruction_sets()) std::printf("%s\n", set.name);
  sweep_linear_edges();
  sweep_extremes();
  sweep_conv_edges();
  sweep_pointwise();
  sweep_winograd();
  sweep_carries();
  sweep_outliers();
  sweep_tight_layers();
  sweep_shortcuts();
  sweep_byte_endings();
  sweep_pooled_layers();
  sweep_conv_geometry();
  sweep_other_nodes();
  sweep_means();
  sweep_transformer_nodes();
  sweep_decoder_nodes();
  std::printf("%d comparisons, %d failed\n", comparisons, failures);
  return failures > 0 || comparisons == 0;
}
