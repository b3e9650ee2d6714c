// The Quantize node, for levels that no layer can give as it finishes.
#include "buffer.h"
#include "operation.h"
#include "quantizer.h"

namespace qt {
namespace {

constexpr Index kTaskFloats = 8192, kMinTaskPixels = 32;

class QuantizeNode final : public Operation {
 public:
  QuantizeNode(const LevelSpec& spec, bool channels_first, const Kernels* kernels)
      : kernels_(kernels),
        quantizer_(spec),
        channels_first_(channels_first),
        channels_(quantizer_.lower ? spec.thresholds.shape[1] : -1) {}

  Shape output_shape(const Shape& input) const override {
    require_rank(input, 4, 4);
    Shape expected = input;
    if (channels_ >= 0) expected[channels_first_ ? 1 : 3] = channels_;
    require_shape(input, expected, "x");
    return channels_first_ ? Shape{input[0], input[2], input[3], input[1]} : input;
  }

  void run(const Call& call, const ThreadPool& pool) const override {
    const Shape shape = output_shape(call.shape);
    const Index area = shape[1] * shape[2], channels = shape[3];
    const Index size = std::max(kTaskFloats / channels, kMinTaskPixels),
                tasks = ceil_div(area, size);
    scheduler_.for_each(pool, shape[0] * tasks, element_count(shape) / 2, [&](Index task) {
      const Index first = task % tasks * size, pixels = std::min(size, area - first);
      const Index image = task / tasks * area * channels;
      const float* x =
          static_cast<const float*>(call.x) + image + first * (channels_first_ ? 1 : channels);
      uint8_t* levels = call.levels + image + first * channels;
      if (!kernels_) {
        for (Index i = 0; i < pixels * channels; ++i) {
          const Index c = i % channels;
          levels[i] = quantizer_.level(x[channels_first_ ? c * area + i / channels : i], c,
                                       quantizer_.step);
        }
        return;
      }
      if (channels_first_ && channels == 3 && !quantizer_.lower)
        return kernels_->quantize_colours(quantizer_, x, area, pixels, levels);
      if (channels_first_) {
        float* transposed = Scratch::of_this_thread().transposed.reserve<float>(pixels * channels);
        kernels_->transpose(x, area, channels, pixels, transposed, channels);
        x = transposed;
      }
      kernels_->quantize(quantizer_, x, pixels, channels, levels);
    });
  }

 private:
  const Kernels* kernels_;
  const StoredQuantizer quantizer_;
  const bool channels_first_;
  const Index channels_;  // -1 for any
  Scheduler scheduler_;
};

}  // namespace

std::unique_ptr<Operation> make_quantize(const LevelSpec& spec, Rule rule, bool channels_first,
                                         const Kernels* kernels) {
  spec.validate(rule, spec.thresholds.shape.empty() ? 0 : spec.thresholds.shape.back());
  return std::make_unique<QuantizeNode>(spec, channels_first, kernels);
}

}  // namespace qt
