// A depthwise 3 x 3 or 5 x 5 convolution from bytes to bytes. It reads the input where it lies.
#include <cstring>

#include "byte_rounding.h"
#include "layer.h"

namespace qt {
namespace {

// The input of a band stays in the level-1 cache while each vector of channels passes over it.
constexpr Index kBandBytes = 24 << 10, kMaxBandRows = 16;
constexpr int kMaxSize = 5, kMaxStride = 2;

class DepthwiseLayer final : public Layer {
 public:
  DepthwiseLayer(const LayerSpec& spec, const Kernels& kernels)
      : Layer(spec), kernels_(kernels), rounding_(spec), zero_(spec.zero_point) {
    const int top = spec.largest_code() * std::max(spec.factors[0], spec.factors[1]);
    const Product* product = kernels.level_products;
    while (top > product->max_weight || !product->depthwise_bytes[0][0]) ++product;
    kernel_ = product->depthwise_bytes[vertical_.size == kMaxSize][vertical_.stride - 1];
    store_constants(spec, kernels.lanes, product->shift);
  }

  void run(const Call& call, const ThreadPool& pool) const override {
    const Images images = images_of(call.shape);
    const Index rows = vertical_.output_size(images.height);
    const Index columns = horizontal_.output_size(images.width), pitch = images.width * channels_;
    const Index most =
        std::clamp<Index>(kBandBytes / (vertical_.stride * pitch) / 2 * 2, 2, kMaxBandRows);
    const Index cycles = ceil_div(columns * channels_ * depth_, 32 * kBlockOutputs);
    const Workload work{1, images.count * rows, kBlockOutputs, 0, 0, cycles, kBlockOutputs};
    scheduler_.share(pool, work, [&](const Share& share) {
      uint8_t* padding = Scratch::of_this_thread().inputs.reserve<uint8_t>(pitch);
      std::memset(padding, zero_, pitch);
      const uint8_t* inputs[kMaxBandRows * kMaxStride + kMaxSize];
      DepthwiseJob job{inputs,
                       0,
                       columns,
                       images.width,
                       horizontal_.pad_before,
                       channels_,
                       zero_,
                       constants_.data<uint8_t>(),
                       nullptr,
                       rounding_};
      const Index end = share.first_tile + share.tiles;
      for (Index strip = share.first_tile; strip < end; strip += job.count) {
        const uint8_t* x =
            static_cast<const uint8_t*>(call.x) + strip / rows * images.height * pitch;
        job.count = std::min({most, end - strip, rows - strip % rows});
        job.target = call.levels + strip * columns * channels_;
        Index row = vertical_.input_at(strip % rows, 0);
        for (Index i = 0; i < (job.count - 1) * vertical_.stride + vertical_.size; ++i, ++row) {
          inputs[i] = row >= 0 && row < images.height ? x + row * pitch : padding;
        }
        kernel_(job);
        if (rounding_.table())
          kernels_.translate(rounding_.table(), job.target, job.count * columns, channels_,
                             channels_);
      }
    });
  }

 private:
  // In the layout that DepthwiseJob describes. `shift` is Product::shift.
  void store_constants(const LayerSpec& spec, Index lanes, int shift) {
    const Index width = lanes * kWordBytes;
    const Index size = vertical_.size, words = ceil_div(size, kWordBytes);
    const Index step = depthwise_vectors(size) * width;
    uint8_t* constants = constants_.reserve<uint8_t>(ceil_div(channels_, width) * step);
    for (Index next = 0; next < channels_; next += width, constants += step) {
      const ChannelSpan span(next, channels_, width);
      for (Index i = 0; i < width; ++i) {
        const Index place = span.has_two_rows ? i % (width / 2) : i, channel = span.first + place;
        if (place >= span.count) continue;
        uint8_t* lane = constants + i % 16 / 4 * width + (i / 16 * 4 + i % 4) * kWordBytes;
        int8_t codes[kMaxSize * kMaxSize];
        spec.unpack_row(channel, codes);
        int32_t initial = rounding_.whole_bias[channel];
        for (Index tap = 0; tap < depth_; ++tap) {
          const int weight = codes[tap] * spec.factors[codes[tap] < 0];
          const Index row = tap / size, column = tap % size;
          lane[(2 + column * words + row / kWordBytes) * 4 * width + row % kWordBytes] = weight;
          initial += (shift - zero_) * weight;
        }
        std::memcpy(lane, rounding_.multipliers + channel, kWordBytes);
        std::memcpy(lane + 4 * width, &initial, kWordBytes);
      }
    }
  }

  const Kernels& kernels_;
  const StoredByteRounding rounding_;
  const uint8_t zero_;
  void (*kernel_)(const DepthwiseJob&);
  Buffer constants_;
  Scheduler scheduler_;
};

}  // namespace

bool suits_depthwise(const LayerSpec& spec, const Kernels& kernels) {
  const Variant& variant = spec.variant;
  if (!variant.gives_bytes() || variant.has_residual) return false;
  // Only AVX-512 can load less than a vector.
  if (kernels.lanes < kBlockOutputs && spec.channels() < kernels.lanes * kWordBytes) return false;
  const Index size = spec.weight_shape[2], stride = spec.strides[0];
  return spec.weight_shape == Shape{spec.group, 1, size, size} && (size == 3 || size == kMaxSize) &&
         spec.strides[1] == stride && stride <= kMaxStride && spec.dilations == Shape{1, 1} &&
         StoredByteRounding(spec).suits_vectors();
}

std::unique_ptr<Layer> make_depthwise(const LayerSpec& spec, const Kernels& kernels) {
  return std::make_unique<DepthwiseLayer>(spec, kernels);
}

}  // namespace qt
