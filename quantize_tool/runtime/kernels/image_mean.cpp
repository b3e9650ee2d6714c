// The mean of each channel of an image with its channels last, where onnxruntime's own is slow.
#include <algorithm>

#include "operation.h"

namespace qt {
namespace {

constexpr Index kTaskChannels = 256;

class ImageMean final : public Operation {
 public:
  Shape output_shape(const Shape& input) const override {
    require_rank(input, 4, 4);
    require(input[1] > 0 && input[2] > 0, "x has no pixels");
    return {input[0], 1, 1, input[3]};
  }

  void run(const Call& call, const ThreadPool& pool) const override {
    const Index rows = call.shape[1], columns = call.shape[2], channels = call.shape[3];
    const Index parts = ceil_div(channels, kTaskChannels);
    const Index cycles = element_count(call.shape) / 4;
    scheduler_.for_each(pool, call.shape[0] * parts, cycles, [&](Index task) {
      const Index image = task / parts, first = task % parts * kTaskChannels;
      const Index count = std::min(kTaskChannels, channels - first);
      const float* x = static_cast<const float*>(call.x) + image * rows * columns * channels;
      float total[kTaskChannels] = {};
      // Each row has its own sum, so that a large image loses few digits.
      for (Index row = 0; row < rows; ++row) {
        float sum[kTaskChannels] = {};
        for (Index column = 0; column < columns; ++column, x += channels) {
          for (Index c = 0; c < count; ++c) sum[c] += x[first + c];
        }
        for (Index c = 0; c < count; ++c) total[c] += sum[c];
      }
      float* y = call.y + image * channels + first;
      for (Index c = 0; c < count; ++c) y[c] = total[c] / static_cast<float>(rows * columns);
    });
  }

 private:
  Scheduler scheduler_;
};

}  // namespace

std::unique_ptr<Operation> make_image_mean() { return std::make_unique<ImageMean>(); }

}  // namespace qt
