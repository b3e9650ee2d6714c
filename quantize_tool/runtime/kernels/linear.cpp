// Linear: whole tiles of rows go through sum tables, and a few left over through dot products.
#include <algorithm>
#include <numeric>

#include "layer.h"
#include "weights.h"

namespace qt {
namespace {

// By Lane: the fewest rows for which a tile, though partly empty, beats dot products.
constexpr Index kMinTileRows[] = {5, 22, 18};
constexpr Index kMaxRows = lanes_per_tile(Lane::kInt8);
// Workload::setup: quantizing the rows and, for a tile, building the tables.
constexpr Index kTileSetup = 128, kDotSetup = 24;

class Linear final : public Layer {
 public:
  Linear(const LayerSpec& spec, const Kernels& kernels)
      : Layer(spec),
        kernels_(kernels),
        weights_(spec, Folding{}),
        lanes_(lanes_per_tile(weights_.lane())),
        offsets_(depth_) {
    for (Index k = 0; k < depth_; ++k) offsets_[k] = k * lanes_;
  }

  void run(const Tensor<float>& x, const float* residual, float* y,
           const Pool& pool) const override {
    const Call call{x.data, residual, y};
    const Index rows = element_count(x.shape) / depth_, spare = rows % lanes_;
    const Index tiled =
        spare < kMinTileRows[static_cast<int>(weights_.lane())] ? rows - spare : rows;
    if (tiled > 0) {
      const Workload work{1, ceil_div(tiled, lanes_), outputs_, 0, kTileSetup, weights_.lookups()};
      scheduler_.share(pool, work, [&](const Share& share) {
        for (Index tile = share.first_tile; tile < share.first_tile + share.tiles; ++tile) {
          const Index row = tile * lanes_;
          run_tile(call, {row, std::min(lanes_, tiled - row), share.first_output, share.outputs});
        }
      });
    }
    if (tiled < rows) {
      const Index cycles = ceil_div(spare * depth_ * weights_.parts(), has_floats() ? 8 : 32);
      scheduler_.share(pool, {1, 1, outputs_, 0, kDotSetup, cycles}, [&](const Share& share) {
        run_dots(call, {tiled, spare, share.first_output, share.outputs});
      });
    }
  }

 private:
  struct Call {
    const float *x, *residual;
    float* y;
  };

  struct Block {
    Index first_row, rows, first_output, outputs;
  };

  bool has_floats() const { return weights_.lane() == Lane::kFloat; }

  FinishJob aimed_at(const Call& call, const Block& block, FinishJob job) const {
    const Index corner = block.first_row * outputs_ + block.first_output;
    job.residual = call.residual ? call.residual + corner : nullptr;
    job.y = call.y + corner;
    job.stride = outputs_;
    return job;
  }

  void run_tile(const Call& call, const Block& block) const {
    const Index bytes = round_up(depth_, kBlockDepth) * lanes_ * (has_floats() ? sizeof(float) : 1);
    char* tile = Scratch::of_this_thread().inputs.reserve<char>(bytes);
    if (block.rows < lanes_) std::fill_n(tile, bytes, 0);
    float steps[kMaxRows];
    kernels_.quantize_tile(weights_.quantizer(), call.x + block.first_row * depth_, block.rows,
                           depth_, lanes_, tile, steps);
    const FinishJob job =
        weights_.sum_tile(kernels_, tile, offsets_.data(), block.first_output, block.outputs);
    kernels_.finish_linear_tile[static_cast<int>(weights_.lane())](aimed_at(call, block, job),
                                                                   block.rows, steps);
  }

  void run_dots(const Call& call, const Block& block) const {
    const Index depth = round_up(depth_, kBlockDepth);
    float* inputs = Scratch::of_this_thread().inputs.reserve<float>(block.rows * depth);
    float steps[kMaxRows];
    int32_t totals[kMaxRows];
    for (Index row = 0; row < block.rows; ++row) {
      const float* x = call.x + (block.first_row + row) * depth_;
      if (has_floats()) {
        std::fill_n(std::copy_n(x, depth_, inputs + row * depth), depth - depth_, 0.0f);
        steps[row] = 1;
      } else {
        int8_t* levels = reinterpret_cast<int8_t*>(inputs) + row * depth;
        steps[row] = kernels_.quantize_row(weights_.quantizer(), x, depth_, levels);
        std::fill(levels + depth_, levels + depth, 0);
        totals[row] = std::accumulate(levels, levels + depth, 0);
      }
    }
    DotJob rows{};
    rows.inputs = inputs, rows.totals = totals, rows.rows = block.rows, rows.depth = depth;
    const FinishJob job = weights_.dot_rows(kernels_, rows, block.first_output, block.outputs);
    kernels_.finish_rows(aimed_at(call, block, job), has_floats(), block.rows,
                         round_up(block.outputs, kBlockOutputs), steps);
  }

  const Kernels& kernels_;
  const Weights weights_;
  const Index lanes_;
  std::vector<Index> offsets_;
  Scheduler scheduler_;
};

}  // namespace

std::unique_ptr<Layer> make_linear(const LayerSpec& spec, const Kernels& kernels) {
  return std::make_unique<Linear>(spec, kernels);
}

}  // namespace qt
