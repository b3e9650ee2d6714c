// Times single layers on one thread, as Markdown: the best of several runs, with warm caches.
//
//     time_kernels [WORD]    only the rows whose title holds WORD
//
// The peak is the same product kernel on a tile that stays in the level-1 cache.
#include <chrono>
#include <cstdio>
#include <cstring>
#include <numeric>

#include "buffer.h"
#include "random_layers.h"

namespace {

using namespace qt;

template <class Action>
double best_seconds(const Action& action) {
  using Clock = std::chrono::steady_clock;
  std::chrono::duration<double> best{1e9};
  const auto deadline = Clock::now() + std::chrono::milliseconds(40);
  for (int runs = 0; runs < 4 || Clock::now() < deadline; ++runs) {
    const auto start = Clock::now();
    action();
    best = std::min<decltype(best)>(best, Clock::now() - start);
  }
  return best.count();
}

// Multiply-adds a second, where a word holds `inputs` of them.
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
  return kRows * kWords * kPanelOutputs * inputs / best_seconds([&] { product.expanded(job); });
}

Case linear(int format, Input input, Index rows, Index depth, Index outputs) {
  return {{0, &kWeightFormats[format], input}, {outputs, depth}, {rows, depth}};
}

// With `levels` it takes and gives levels, and else floats with their channels first.
Case conv(int format, Input input, bool levels, Index size, Index channels, Index outputs,
          Index window, Index stride = 1, Index group = 1) {
  const Rule rule = !levels                           ? Rule::kNone
                    : format_of(input).threshold_rows ? Rule::kCompared
                                                      : Rule::kRounded;
  const Index pad = window / 2;
  return {{2, &kWeightFormats[format], input, Activation::kRelu, false, levels, !levels, rule},
          {outputs, channels / group, window, window},
          {1, channels, size, size},
          {stride, stride},
          {pad, pad, pad, pad},
          {1, 1},
          group};
}

std::vector<Case> cases() {
  constexpr int kBinary = 0, kTernary = 1, kInt4 = 3, kInt8 = 4;
  std::vector<Case> found;
  for (const auto& [format, input] :
       {std::pair{kTernary, Input::kInt8}, {kTernary, Input::kInt6}, {kBinary, Input::kBinary}}) {
    for (const Index size : {56, 28, 14, 7})
      found.push_back(conv(format, input, true, size, 3584 / size, 3584 / size, 3));
  }
  found.push_back(conv(kInt8, Input::kInt8, true, 224, 3, 64, 7, 2));
  found.push_back(conv(kTernary, Input::kInt8, true, 14, 1024, 256, 1));
  found.push_back(conv(kTernary, Input::kInt8, true, 112, 16, 96, 1));
  found.push_back(conv(kTernary, Input::kInt8, true, 56, 144, 24, 1));
  found.push_back(conv(kTernary, Input::kInt8, true, 56, 144, 144, 3, 1, 144));
  for (const int format : {kBinary, kTernary, kInt4}) {
    for (const Input input : {Input::kFloat, Input::kInt8, Input::kTernary, Input::kBinary}) {
      if (format == kInt4 && format_of(input).threshold_rows) continue;
      found.push_back(linear(format, input, 128, 768, 768));
      found.push_back(linear(format, input, 1, 4096, 4096));
      found.push_back(conv(format, input, false, 28, 32, 32, 3));
      found.push_back(conv(format, input, false, 56, 64, 64, 3));
      found.push_back(conv(format, input, false, 14, 256, 256, 3));
      found.push_back(conv(format, input, false, 7, 512, 512, 3));
      found.push_back(conv(format, input, false, 28, 128, 256, 3, 2));
      found.push_back(conv(format, input, false, 14, 1024, 256, 1));
    }
  }
  return found;
}

std::string title_of(const Case& c) {
  std::string title = std::string(c.variant.format->name) + " x " + format_of(c.variant.input).name;
  title += c.variant.takes_levels ? " levels | " : " | ";
  for (const Shape* shape : {&c.weight_shape, &c.input_shape}) {
    for (const Index& size : *shape)
      title += (&size == shape->data() ? "" : "x") + std::to_string(size);
    if (shape == &c.weight_shape) title += " | ";
  }
  return title;
}

void time_case(const Case& c, const Kernels& kernels) {
  const RandomLayer layer(c);
  const RandomInput x(c);
  const auto dots = make_dot_layer(layer.spec, kernels);
  const Index size = element_count(dots->output_shape(x.shape));
  Buffer outputs;
  float* y = outputs.reserve<float>(size);
  const bool levels = c.variant.takes_levels;
  const Call call{x.data(), x.shape, nullptr, levels ? nullptr : y,
                  levels ? reinterpret_cast<uint8_t*>(y) : nullptr};
  const auto seconds_of = [&](const Operation& operation) {
    return best_seconds([&] { operation.run(call, BackwardPool()); });
  };
  const bool bits = c.variant.input == Input::kBinary && c.variant.format->base == 2;
  const double peak = c.variant.input == Input::kFloat ? peak_of(kernels.float_product, 1)
                      : bits ? peak_of(kernels.bit_product, 4 * kernels.bits_per_byte)
                             : peak_of(kernels.level_products[0], 4);
  const double seconds = seconds_of(*dots), rate = size * layer.spec.depth() / seconds;
  std::printf("| %s | %.3f | %.0f | %.0f%% |", title_of(c).c_str(), seconds * 1e3, rate / 1e9,
              100 * rate / peak);
  if (tables_can_run(layer.spec))
    std::printf(" %.3f", seconds_of(*make_table_layer(layer.spec, kernels)) * 1e3);
  std::printf(" |\n");
}

}  // namespace

int main(int count, char** arguments) {
  const InstructionSet& set = chosen_instruction_set();
  if (!set.kernels) return 1;
  std::printf(
      "%s\n\n| Weights x inputs | Weight shape | Input shape | Dot products, ms | Billion "
      "multiply-adds a second | Share of peak | Sum tables, ms |\n| --- | --- | --- | --- | --- | "
      "--- | --- |\n",
      set.name);
  for (const Case& c : cases()) {
    if (count < 2 || title_of(c).find(arguments[1]) != std::string::npos)
      time_case(c, *set.kernels);
  }
}
