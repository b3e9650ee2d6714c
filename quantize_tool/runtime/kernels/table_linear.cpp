// Linear: whole tiles of rows go through sum tables, and a few left over through dot products.
#include <algorithm>

#include "layer.h"
#include "table_weights.h"

namespace qt {
namespace {

// By Lane: the fewest rows for which a tile, though partly empty, beats dot products.
constexpr Index kMinTileRows[] = {5, 22, 18};
constexpr Index kMaxRows = lanes_per_tile(Lane::kInt8);
// Workload::setup: quantizing the rows and building the tables.
constexpr Index kTileSetup = 128;

class TableLinear final : public Layer {
 public:
  TableLinear(const LayerSpec& spec, const Kernels& kernels)
      : Layer(spec),
        kernels_(kernels.tables),
        weights_(spec),
        few_rows_(make_dot_layer(spec, kernels)),
        lanes_(lanes_per_tile(weights_.lane())),
        offsets_(depth_) {
    for (Index k = 0; k < depth_; ++k) offsets_[k] = k * lanes_;
  }

  void run(const Call& call, const ThreadPool& pool) const override {
    const Index rows = images_of(call.shape).count, spare = rows % lanes_;
    const Index tiled =
        spare < kMinTileRows[static_cast<int>(weights_.lane())] ? rows - spare : rows;
    if (tiled > 0) {
      const Workload work{1,          ceil_div(tiled, lanes_), outputs_,        0,
                          kTileSetup, weights_.lookups(),      kMaxTableOutputs};
      scheduler_.share(pool, work, [&](const Share& share) {
        for (Index tile = share.first_tile; tile < share.first_tile + share.tiles; ++tile) {
          const Index row = tile * lanes_;
          run_tile(call, {row, std::min(lanes_, tiled - row), share.first_output, share.outputs});
        }
      });
    }
    if (tiled < rows) {
      const Index done = tiled * outputs_;
      few_rows_->run({row_of(call, tiled),
                      {spare, depth_},
                      call.residual ? call.residual + done : nullptr,
                      call.y + done,
                      nullptr},
                     pool);
    }
  }

 private:
  struct Block {
    Index first_row, rows, first_output, outputs;
  };

  const float* row_of(const Call& call, Index row) const {
    return static_cast<const float*>(call.x) + row * depth_;
  }

  void run_tile(const Call& call, const Block& block) const {
    const bool has_floats = weights_.lane() == Lane::kFloat;
    const Index bytes = round_up(depth_, kBlockOutputs) * lanes_ * (has_floats ? sizeof(float) : 1);
    char* tile = Scratch::of_this_thread().inputs.reserve<char>(bytes);
    if (block.rows < lanes_) std::fill_n(tile, bytes, 0);
    float steps[kMaxRows];
    kernels_.quantize_tile(weights_.quantizer(), row_of(call, block.first_row), block.rows, depth_,
                           lanes_, tile, steps);
    TableFinishJob job =
        weights_.sum_tile(kernels_, tile, offsets_.data(), block.first_output, block.outputs);
    const Index corner = block.first_row * outputs_ + block.first_output;
    job.residual = call.residual ? call.residual + corner : nullptr;
    job.y = call.y + corner, job.stride = outputs_;
    kernels_.finish_linear[static_cast<int>(weights_.lane())](job, block.rows, steps);
  }

  const TableKernels& kernels_;
  const TableWeights weights_;
  const std::unique_ptr<Layer> few_rows_;
  const Index lanes_;
  std::vector<Index> offsets_;
  Scheduler scheduler_;
};

}  // namespace

std::unique_ptr<Layer> make_table_linear(const LayerSpec& spec, const Kernels& kernels) {
  return std::make_unique<TableLinear>(spec, kernels);
}

}  // namespace qt
