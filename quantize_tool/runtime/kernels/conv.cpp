// Conv1d and Conv2d: quantize the input into planes, then run sum tables over tiles of pixels.
#include <algorithm>

#include "layer.h"
#include "planes.h"
#include "weights.h"

namespace qt {
namespace {

// A batch is cut into slabs of about this many input elements, to stay in the cache.
constexpr Index kSlabElements = Index{1} << 18;
// Input elements that one task quantizes.
constexpr Index kTaskElements = Index{1} << 13;
// Workload::setup: building the tables.
constexpr Index kTileSetup = 64;

class Conv final : public Layer {
 public:
  Conv(const LayerSpec& spec, const Kernels& kernels)
      : Layer(spec), kernels_(kernels), weights_(spec), lanes_(lanes_per_tile(weights_.lane())) {}

  void run(const Tensor<float>& x, const float* residual, float* y,
           const Pool& pool) const override {
    const PlaneAxis vertical(vertical_, height_of(x.shape)), horizontal(horizontal_, x.shape.back());
    const Index batch = x.shape[0], area = vertical.inputs * horizontal.inputs;
    const Index output_area = vertical.outputs * horizontal.outputs;
    const Index slab_images = ceil_div(batch, ceil_div(batch * channels_ * area, kSlabElements));
    for (Index first = 0; first < batch; first += slab_images) {
      const Index images = std::min(slab_images, batch - first);
      const Index done = first * outputs_ * output_area;
      const Slab slab{Planes(vertical, horizontal, images),
                      images,
                      area,
                      output_area,
                      x.data + first * channels_ * area,
                      residual ? residual + done : nullptr,
                      y + done};
      if (weights_.lane() == Lane::kFloat) {
        multiply(slab, fill_planes<float>(slab, pool), pool);
      } else {
        multiply(slab, fill_planes<int8_t>(slab, pool), pool);
      }
    }
  }

 private:
  struct Slab {
    Planes planes;
    Index images, area, output_area;
    const float *x, *residual;
    float* y;
  };

  template <class T>
  const T* fill_planes(const Slab& slab, const Pool& pool) const {
    const Index channel_size = slab.planes.channel_size(), tail = slab.planes.tail(lanes_);
    const Index size = element_count({channels_, channel_size});
    T* planes = Scratch::of_this_thread().inputs.reserve<T>(size + tail);
    const T padding = static_cast<T>(weights_.quantizer().zero_point);
    std::fill_n(planes + size, tail, padding);

    const Index per_task = ceil_div(kTaskElements, slab.images * slab.area);
    scheduler_.for_each(pool, ceil_div(channels_, per_task), size / 2, [&](Index task) {
      for (Index c = task * per_task; c < std::min(channels_, (task + 1) * per_task); ++c) {
        std::fill_n(planes + c * channel_size, channel_size, padding);
        for (Index image = 0; image < slab.images; ++image) {
          const float* x = slab.x + (image * channels_ + c) * slab.area;
          slab.planes.scatter(quantized<T>(x, c, slab.area), image, planes + c * channel_size);
        }
      }
    });
    return planes;
  }

  template <class T>
  const T* quantized(const float* x, Index channel, Index count) const {
    if constexpr (std::is_same_v<T, float>) {
      return x;
    } else {
      int8_t* levels = Scratch::of_this_thread().channel.reserve<int8_t>(count);
      kernels_.quantize_channel(weights_.quantizer(), channel, x, count, levels);
      return levels;
    }
  }

  template <class T>
  void multiply(const Slab& slab, const T* planes, const Pool& pool) const {
    const Index group_channels = channels_ / groups_, group_outputs = outputs_ / groups_;
    const std::vector<Index> offsets = slab.planes.offsets(group_channels);
    const Index tiles = ceil_div(slab.planes.positions(), lanes_);
    const Workload work{groups_ * tiles, group_outputs, kTileSetup, weights_.lookups()};
    scheduler_.for_each_block(pool, work, [&](Index tile, Index first, Index outputs) {
      const Index group = tile / tiles, position = tile % tiles * lanes_;
      Piece pieces[lanes_per_tile(Lane::kInt8)];
      const Index count = slab.planes.pieces(position, lanes_, kernels_.floats_per_vector,
                                             outputs_ * slab.output_area, pieces);
      if (count == 0) return;
      const T* inputs = planes + group * group_channels * slab.planes.channel_size() + position;
      const Index output = group * group_outputs + first;
      FinishJob job = weights_.sum_tile(kernels_, inputs, offsets.data(), output, outputs);
      job.residual = slab.residual ? slab.residual + output * slab.output_area : nullptr;
      job.y = slab.y + output * slab.output_area;
      job.stride = slab.output_area;
      kernels_.finish_conv_tile[static_cast<int>(weights_.lane())](job, pieces, count,
                                                                   weights_.quantizer().step);
    });
  }

  const Kernels& kernels_;
  const Weights weights_;
  const Index lanes_;
  Scheduler scheduler_;
};

}  // namespace

std::unique_ptr<Layer> make_conv(const LayerSpec& spec, const Kernels& kernels) {
  return std::make_unique<Conv>(spec, kernels);
}

}  // namespace qt
