// Conv1d and Conv2d: quantize the input into planes, then run sum tables over tiles of pixels.
//
// With stride 1, every row of the window reads the same inputs, only for different outputs. So the
// window is folded: each of its rows acts as an output channel of its own, which lets one set of
// tables serve them all, and their sums are then spread to the pixels that they belong to. That
// cuts the table building of a 3 x 3 convolution to a third. A window one row high folds by column.
#include <algorithm>
#include <cstring>

#include "layer.h"
#include "planes.h"
#include "table_weights.h"

namespace qt {
namespace {

// A batch is cut into slabs of about this many input elements, to stay in the cache.
constexpr Index kSlabElements = Index{1} << 18;
// Input elements that one task quantizes.
constexpr Index kTaskElements = Index{1} << 13;
// Workload::setup: building the tables.
constexpr Index kTileSetup = 64;
// Totals are kept for about this many outputs at a time, to stay in the level-2 cache.
constexpr Index kChunkTotals = Index{1} << 15;

class TableConv final : public Layer {
 public:
  TableConv(const LayerSpec& spec, const Kernels& kernels)
      : Layer(spec),
        kernels_(kernels.tables),
        folding_(folding_of(spec)),
        weights_(spec),
        lanes_(lanes_per_tile(weights_.lane())) {}

  void run(const Call& call, const ThreadPool& pool) const override {
    const auto [batch, height, width] = images_of(call.shape);
    const PlaneAxis vertical(vertical_, height), horizontal(horizontal_, width);
    const Index area = height * width;
    std::atomic<bool> has_nan{false};
    const Index output_area = vertical.outputs * horizontal.outputs;
    const Index slab_images = ceil_div(batch, ceil_div(batch * channels_ * area, kSlabElements));
    for (Index first = 0; first < batch; first += slab_images) {
      const Index images = std::min(slab_images, batch - first);
      const Index done = first * outputs_ * output_area;
      const Slab slab{Planes(vertical, horizontal, images),
                      images,
                      area,
                      output_area,
                      static_cast<const float*>(call.x) + first * channels_ * area,
                      call.residual ? call.residual + done : nullptr,
                      call.y + done,
                      has_nan};
      if (weights_.lane() == Lane::kFloat) {
        multiply(slab, fill_planes<float>(slab, pool), pool);
      } else {
        multiply(slab, fill_planes<int8_t>(slab, pool), pool);
      }
    }
    if (has_nan) spread_nans(call);
  }

 private:
  struct Slab {
    Planes planes;
    Index images, area, output_area;
    const float *x, *residual;
    float* y;
    std::atomic<bool>& has_nan;
  };

  // How a slab's tiles reach its outputs: fold f at position p belongs to output p - f * shift.
  struct Walk {
    std::vector<Index> offsets;
    Index shift, reach;  // reach is the shift of the last fold
    Range inputs;        // outside these positions every sum is 0
  };

  template <class T>
  const T* fill_planes(const Slab& slab, const ThreadPool& pool) const {
    const Index channel_size = slab.planes.channel_size(), tail = slab.planes.tail(lanes_);
    const Index size = element_count({channels_, channel_size});
    require_modest_padding(size, slab.images * channels_ * (slab.area + slab.output_area));
    T* planes = Scratch::of_this_thread().inputs.reserve<T>(size + tail);
    const T padding = static_cast<T>(weights_.quantizer().zero);
    std::fill_n(planes + size, tail, padding);

    const Index per_task = ceil_div(kTaskElements, slab.images * slab.area);
    scheduler_.for_each(pool, ceil_div(channels_, per_task), size / 2, [&](Index task) {
      for (Index c = task * per_task; c < std::min(channels_, (task + 1) * per_task); ++c) {
        std::fill_n(planes + c * channel_size, channel_size, padding);
        for (Index image = 0; image < slab.images; ++image) {
          const float* x = slab.x + (image * channels_ + c) * slab.area;
          slab.planes.scatter(quantized<T>(x, c, slab), image, planes + c * channel_size);
        }
      }
    });
    return planes;
  }

  template <class T>
  const T* quantized(const float* x, Index channel, const Slab& slab) const {
    if constexpr (std::is_same_v<T, float>) {
      return x;
    } else {
      int8_t* levels = Scratch::of_this_thread().channel.reserve<int8_t>(slab.area);
      if (kernels_.quantize_channel(weights_.quantizer(), channel, x, slab.area, levels)) {
        slab.has_nan = true;
      }
      return levels;
    }
  }

  Walk walk_of(const Planes& planes) const {
    const Index channels = channels_ / groups_, last_fold = folding_.folds - 1;
    if (last_fold > 0 && vertical_.size > 1) {
      const Index shift = vertical_.dilation * planes.pitch();
      return {planes.offsets(channels, 1, horizontal_.size), shift, last_fold * shift,
              planes.input_rows()};
    }
    const Index reach = last_fold * horizontal_.dilation;
    return {planes.offsets(channels, vertical_.size, horizontal_.size / folding_.folds),
            horizontal_.dilation,
            reach,
            {0, planes.positions() + reach}};
  }

  template <class T>
  void multiply(const Slab& slab, const T* planes, const ThreadPool& pool) const {
    const Walk walk = walk_of(slab.planes);
    const Index positions = slab.planes.positions();
    const Workload work{groups_,
                        ceil_div(positions, lanes_),
                        outputs_ / groups_,
                        static_cast<double>(ceil_div(walk.reach, lanes_)),
                        kTileSetup / folding_.folds,
                        weights_.lookups(),
                        kMaxTableOutputs};
    scheduler_.share(pool, work, [&](const Share& share) {
      const Index begin = share.first_tile * lanes_;
      run_band(slab, walk,
               planes + share.group * (channels_ / groups_) * slab.planes.channel_size(),
               {begin, std::min(positions, begin + share.tiles * lanes_)},
               share.group * work.outputs + share.first_output, share.outputs);
    });
  }

  // Computes the positions `band` of some output channels. Their totals slide along the band, a
  // chunk at a time: column 0 is the position `origin`, and the columns after the chunk hold what
  // its tiles have already added to the next one.
  template <class T>
  void run_band(const Slab& slab, const Walk& walk, const T* planes, Range band, Index first_output,
                Index outputs) const {
    const int lane = static_cast<int>(weights_.lane());
    const Index wanted = std::max({kChunkTotals / outputs, 2 * walk.reach, 2 * lanes_});
    const Index chunk = std::min(round_up(wanted, lanes_), band.end - band.begin + walk.reach);
    const Index carried = walk.reach + lanes_, size = bytes_per_sum(weights_.lane());
    // An odd number of cache lines, so that the rows fall in different cache sets.
    const Index row_bytes = (ceil_div((chunk + carried) * size, kLineBytes) | 1) * kLineBytes;
    const Index rows = weights_.parts() * outputs, part_bytes = outputs * row_bytes;
    char* totals = Scratch::of_this_thread().totals.reserve<char>(element_count({rows, row_bytes}));
    std::memset(totals, 0, rows * row_bytes);

    TableFinishJob finish = weights_.finish_job(first_output, outputs);
    finish.residual = slab.residual ? slab.residual + first_output * slab.output_area : nullptr;
    finish.y = slab.y + first_output * slab.output_area;
    finish.stride = slab.output_area;

    Index position = std::max(band.begin, walk.inputs.begin);
    for (Index origin = band.begin - walk.reach;; origin += chunk) {
      const Range done{std::max(origin, band.begin), std::min(origin + chunk, band.end)};
      for (; position < std::min(done.end + walk.reach, walk.inputs.end); position += lanes_) {
        const TableFinishJob tile = weights_.sum_tile(kernels_, planes + position,
                                                      walk.offsets.data(), first_output, outputs);
        for (int part = 0; part < tile.parts; ++part) {
          kernels_.add_to_totals[lane]({tile.sums[part], tile.offsets[part], outputs,
                                        folding_.folds,
                                        totals + part * part_bytes + (position - origin) * size,
                                        row_bytes / size, walk.shift});
        }
      }
      for (int part = 0; part < finish.parts; ++part) {
        finish.sums[part] = totals + part * part_bytes + (done.begin - origin) * size;
      }
      const std::vector<Piece> pieces =
          slab.planes.pieces(done, kernels_.floats_per_vector, outputs_ * slab.output_area);
      kernels_.finish_conv[lane](finish, row_bytes / size, pieces.data(), pieces.size(),
                                 weights_.quantizer().step);
      if (done.end == band.end) return;
      for (char* row = totals; row != totals + rows * row_bytes; row += row_bytes) {
        std::memmove(row, row + chunk * size, carried * size);
        std::memset(row + carried * size, 0, chunk * size);
      }
    }
  }

  const TableKernels& kernels_;
  const Folding folding_;
  const TableWeights weights_;
  const Index lanes_;
  Scheduler scheduler_;
};

}  // namespace

std::unique_ptr<Layer> make_table_conv(const LayerSpec& spec, const Kernels& kernels) {
  return std::make_unique<TableConv>(spec, kernels);
}

}  // namespace qt
