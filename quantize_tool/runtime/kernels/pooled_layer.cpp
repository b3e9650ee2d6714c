// A convolution that ends in max pooling. Its own output exists only a few rows at a time.
#include <cstring>

#include "buffer.h"
#include "layer.h"
#include "max_pool.h"

namespace qt {
namespace {

constexpr Index kBandBytes = 384 << 10;

class PooledLayer final : public Operation {
 public:
  PooledLayer(const LayerSpec& spec, const Kernels* kernels)
      : max_pool_(spec.pooling, kernels),
        pools_bytes_(spec.pooling.on_levels),
        cycles_per_output_(ceil_div(spec.depth(), 128)) {
    LayerSpec unpooled = spec;
    if (!pools_bytes_) {
      unpooled.variant.gives_floats = true, unpooled.variant.gives_levels = Rule::kNone;
      unpooled.output = {};
    }
    layer_ = kernels ? make_dot_layer(unpooled, *kernels) : make_reference(unpooled);
    if (pools_bytes_ || spec.variant.gives_levels == Rule::kNone) return;
    quantize_ = make_quantize(spec.output, spec.variant.gives_levels, false, kernels);
  }

  Shape output_shape(const Shape& input) const override {
    return max_pool_.output_shape(layer_->output_shape(input));
  }

  void run(const Call& call, const ThreadPool& pool) const override {
    const Shape wide = layer_->output_shape(call.shape), shape = max_pool_.output_shape(wide);
    const Index rows = shape[1], floats = max_pool_.vertical().stride * wide[2] * wide[3];
    const Index most =
        std::max<Index>(kBandBytes / (floats * (pools_bytes_ ? 1 : sizeof(float))), 4);
    const Window& window = max_pool_.vertical();
    const double halo = std::max<double>(window.size - window.stride, 0) / window.stride;
    const Workload work{1, shape[0] * rows, 1, halo, 0, floats * cycles_per_output_, kBlockOutputs};
    scheduler_.share(pool, work, [&](const Share& share) {
      const Index end = share.first_tile + share.tiles;
      for (Index strip = share.first_tile, count; strip < end; strip += count) {
        const Index left = std::min(end - strip, rows - strip % rows);
        count = ceil_div(left, ceil_div(left, most));
        run_band(call, wide, shape, strip / rows, {strip % rows, strip % rows + count});
      }
    });
  }

 private:
  void run_band(const Call& call, const Shape& wide, const Shape& shape, Index image,
                Range rows) const {
    Scratch& scratch = Scratch::of_this_thread();
    const Shape one_image{1, call.shape[1], call.shape[2], call.shape[3]};
    const uint8_t* x = static_cast<const uint8_t*>(call.x) + image * element_count(one_image);
    const Range needed{inputs_of(max_pool_.vertical(), rows.begin, wide[1]).begin,
                       inputs_of(max_pool_.vertical(), rows.end - 1, wide[1]).end};
    const Rows unpooled = layer_->run_rows(x, one_image, needed, scratch.unpooled);

    const Shape band{1, rows.end - rows.begin, shape[2], shape[3]};
    const Index row_size = shape[2] * shape[3], done = (image * shape[1] + rows.begin) * row_size;
    const auto pool_into = [&](auto* target) {
      for (Index row = rows.begin; row < rows.end; ++row, target += row_size) {
        max_pool_.pool_row(unpooled.data, unpooled.first, wide, row, target);
      }
    };
    if (pools_bytes_) return pool_into(call.levels + done);
    float* y = call.y ? call.y + done : scratch.outputs.reserve<float>(element_count(band));
    pool_into(y);
    if (quantize_) quantize_->run({y, band, nullptr, nullptr, call.levels + done}, SerialPool());
  }

  const MaxPool max_pool_;
  const bool pools_bytes_;
  const Index cycles_per_output_;
  std::unique_ptr<Layer> layer_;
  std::unique_ptr<Operation> quantize_;
  Scheduler scheduler_;
};

}  // namespace

std::unique_ptr<Operation> make_pooled_layer(const LayerSpec& spec, const Kernels* kernels) {
  return std::make_unique<PooledLayer>(spec, kernels);
}

}  // namespace qt
