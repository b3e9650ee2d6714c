// Times single layers on one thread with warm caches, as Markdown.
//
//     time_kernels engines   how many times as long dot products take as sum tables
//     time_kernels levels    convolutions on bytes or bits, against the peak rate of their product
//     kernel
#include <chrono>
#include <cstdio>
#include <functional>

#include "buffer.h"
#include "random_layers.h"

namespace {

using namespace qt;

constexpr int kBinary = 0, kTernary = 1, kInt8 = 4;  // in kWeightFormats

// The best seconds of each action. They take turns, at least 5 and for 50 ms.
std::vector<double> seconds_of(const std::vector<std::function<void()>>& actions) {
  using Clock = std::chrono::steady_clock;
  std::vector<double> best(actions.size(), 1e9);
  const auto deadline = Clock::now() + std::chrono::milliseconds(50);
  for (int turn = 0; turn < 5 || Clock::now() < deadline; ++turn) {
    for (size_t i = 0; i < actions.size(); ++i) {
      const auto start = Clock::now();
      actions[i]();
      best[i] = std::min(best[i], std::chrono::duration<double>(Clock::now() - start).count());
    }
  }
  return best;
}

// A layer that a network has `count` times. `size` is a Linear's rows, or each side of an input.
struct LayerShape {
  int count, axes;
  Index size, inputs, outputs, window = 1, stride = 1, group = 1;

  Case with(Variant variant, Scales scales = Scales::kEqual) const {
    variant.spatial_axes = axes, variant.activation = Activation::kRelu;
    Case c{variant, {outputs, inputs / group}, {axes ? 1 : size, inputs}};
    c.weight_shape.resize(2 + axes, window), c.input_shape.resize(2 + axes, size);
    c.strides.resize(axes, stride), c.pads.resize(2 * axes, window / 2);
    c.dilations.resize(axes, 1), c.group = group, c.scales = scales;
    return c;
  }
};

struct Timed {
  RandomLayer layer;
  RandomInput x;
  Buffer outputs;

  explicit Timed(const Case& c) : layer(c), x(c) {
    // Without the tests' many ties, which send rounding down its slow path.
    x.floats = random_floats(x.floats.size(), 3);
  }

  std::function<void()> run_of(const Operation& operation) {
    float* y = outputs.reserve<float>(element_count(operation.output_shape(x.shape)));
    Call call{x.data(), x.shape, nullptr, y, nullptr};
    if (layer.spec.variant.takes_levels) call.y = nullptr, call.levels = (uint8_t*)y;
    return [&operation, call] { operation.run(call, SerialPool()); };
  }
};

// ---- Dot products against sum tables. ----

// Stages of 3 x 3 layers. Each after the first starts with a stride and a 1 x 1 shortcut.
std::vector<LayerShape> resnet(Index size, Index width, int stages, int depth) {
  std::vector<LayerShape> layers{{depth, 2, size, width, width, 3}};
  for (; stages > 1; --stages, size /= 2, width *= 2) {
    layers.push_back({1, 2, size, width, 2 * width, 3, 2});
    layers.push_back({1, 2, size, width, 2 * width, 1, 2});
    layers.push_back({depth - 1, 2, size / 2, 2 * width, 2 * width, 3});
  }
  return layers;
}

std::vector<LayerShape> transformer_block(Index width) {
  return {{4, 0, 128, width, width}, {1, 0, 128, width, 4 * width}, {1, 0, 128, 4 * width, width}};
}

const std::pair<const char*, std::vector<LayerShape>> kNetworks[] = {
    {"ResNet-20", resnet(32, 16, 3, 6)},
    {"ResNet-18", resnet(56, 64, 4, 4)},
    {"ResNet-50, 1×1",
     {{4, 2, 56, 64, 256},
      {2, 2, 56, 256, 64},
      {4, 2, 28, 128, 512},
      {3, 2, 28, 512, 128},
      {6, 2, 14, 256, 1024},
      {5, 2, 14, 1024, 256},
      {3, 2, 7, 512, 2048},
      {2, 2, 7, 2048, 512}}},
    {"Whisper's Conv1d", {{1, 1, 3000, 80, 384, 3}, {1, 1, 3000, 384, 384, 3, 2}}},
    {"MiniLM", transformer_block(384)},
    {"BERT", transformer_block(768)},
};

struct Totals {
  double dots = 0, tables = 0;

  void print() const { tables ? std::printf(" %.2f |", dots / tables) : std::printf(" – |"); }
};

// A cell for each network covers the layers that the library gives to tables. The last cell covers
// all the others.
void time_engines_on(int format, Input input, Scales scales, const Kernels& kernels) {
  std::printf("| %s%s × %s |", kWeightFormats[format].name,
              scales == Scales::kEqual ? "" : " in two products", format_of(input).name);
  Totals others;
  for (const auto& [name, layers] : kNetworks) {
    Totals chosen;
    for (const LayerShape& shape : layers) {
      Timed timed(shape.with({0, &kWeightFormats[format], input}, scales));
      const LayerSpec& spec = timed.layer.spec;
      const auto dots = make_dot_layer(spec, kernels), tables = make_table_layer(spec, kernels);
      const std::vector<double> seconds = seconds_of({timed.run_of(*dots), timed.run_of(*tables)});
      Totals& totals = tables_win(spec, kernels) ? chosen : others;
      totals.dots += shape.count * seconds[0], totals.tables += shape.count * seconds[1];
    }
    chosen.print();
  }
  others.print();
  std::printf("\n");
}

void time_engines(const Kernels& kernels) {
  std::string rule = "| --- | --- |";
  std::printf("| Weights × inputs |");
  for (const auto& [name, layers] : kNetworks) std::printf(" %s |", name), rule += " --- |";
  std::printf(" Layers left to dot products |\n%s\n", rule.c_str());
  for (const Input input : {Input::kFloat, Input::kInt8, Input::kTernary, Input::kBinary}) {
    for (const int format : {kTernary, kBinary})
      time_engines_on(format, input, Scales::kEqual, kernels);
  }
  time_engines_on(kTernary, Input::kInt8, Scales::kCommonRatio, kernels);
}

// ---- Convolutions on levels. ----

// Multiply-adds a second on a tile that stays in the level-1 cache. A word holds `inputs` of them.
double peak_of(const Product& product, int inputs) {
  constexpr Index kWords = 96, kRows = 60;
  Buffer zeros, sums;
  const uint8_t* data = zeros.reserve<uint8_t>(kPanelBlocks * kWords * kLineBytes);
  const std::vector<const uint8_t*> rows(kRows, data);
  const std::vector<Index> offsets(kWords);
  const ProductJob job{rows.data(),
                       kRows,
                       0,
                       offsets.data(),
                       kWords,
                       data,
                       kWords * kLineBytes,
                       kPanelBlocks,
                       product.capacity,
                       data,
                       sums.reserve<char>(kRows * kSumsRowBytes),
                       nullptr};
  return kRows * kWords * kPanelOutputs * inputs / seconds_of({[&] { product.expanded(job); }})[0];
}

std::string text_of(const Shape& shape) {
  std::string text;
  for (const Index size : shape) text += (text.empty() ? "" : "x") + std::to_string(size);
  return text;
}

void time_on_levels(int format, Input input, const LayerShape& shape, const Kernels& kernels) {
  Variant variant{2, &kWeightFormats[format], input};
  variant.takes_levels = true, variant.gives_floats = false;
  variant.gives_levels = format_of(input).threshold_rows ? Rule::kCompared : Rule::kRounded;
  Case c = shape.with(variant);
  if (input == Input::kGrid256) c.data = Data::kSparse;  // as Winograd's time depends on it
  Timed timed(c);
  const auto layer = make_layer(timed.layer.spec, &kernels);
  const double seconds = seconds_of({timed.run_of(*layer)})[0];
  const double rate =
      element_count(layer->output_shape(timed.x.shape)) * timed.layer.spec.depth() / seconds;
  const double peak = format == kBinary ? peak_of(kernels.bit_product, 4 * kernels.bits_per_byte)
                                        : peak_of(kernels.level_products[0], 4);
  std::printf("| %s x %s | %s | %s | %.3f | %.0f | %.0f%% |\n", variant.format->name,
              format_of(input).name, text_of(c.weight_shape).c_str(),
              text_of(c.input_shape).c_str(), seconds * 1e3, rate / 1e9, 100 * rate / peak);
}

void time_levels(const Kernels& kernels) {
  std::printf(
      "| Weights x inputs | Weight shape | Input shape | Dot products, ms | Billion multiply-adds "
      "a second | Share of peak |\n| --- | --- | --- | --- | --- | --- |\n");
  for (const auto& [format, input] : {std::pair{kTernary, Input::kGrid256},
                                      {kTernary, Input::kGrid64},
                                      {kBinary, Input::kBinary}}) {
    for (const Index size : {56, 28, 14, 7})
      time_on_levels(format, input, {1, 2, size, 3584 / size, 3584 / size, 3}, kernels);
  }
  time_on_levels(kInt8, Input::kGrid256, {1, 2, 224, 3, 64, 7, 2}, kernels);
  for (const LayerShape& shape : {LayerShape{1, 2, 14, 1024, 256},
                                  {1, 2, 112, 16, 96},
                                  {1, 2, 56, 144, 24},
                                  {1, 2, 56, 144, 144, 3, 1, 144}}) {
    time_on_levels(kTernary, Input::kGrid256, shape, kernels);
  }
}

}  // namespace

int main(int count, char** arguments) {
  const InstructionSet& set = chosen_instruction_set();
  const std::string table = count == 2 ? arguments[1] : "";
  if (!set.kernels || (table != "engines" && table != "levels")) {
    std::fprintf(stderr,
                 "Run `time_kernels engines` or `time_kernels levels`, on vector kernels.\n");
    return 2;
  }
  std::printf("%s\n\n", set.name);
  (table == "engines" ? time_engines : time_levels)(*set.kernels);
}
