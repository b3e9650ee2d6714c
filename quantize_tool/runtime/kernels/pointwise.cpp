// A 1 x 1 convolution of floats with their channels first.
//
// It uses the dot products with their roles swapped: a weight is broadcast, and each lane is a
// pixel. Neither the input nor the output then has to be transposed.
#include <algorithm>
#include <cstring>

#include "layer.h"

namespace qt {
namespace {

// Inputs are gathered about this many at a time, to stay in the level-2 cache.
constexpr Index kChunkInputs = Index{1} << 17;
// Workload::setup: gathering the inputs.
constexpr Index kGatherSetup = 24;

class Pointwise final : public Layer {
 public:
  Pointwise(const LayerSpec& spec, const Kernels& kernels)
      : Layer(spec),
        kernels_(kernels),
        field_bits_(variant_.format->top > 1 ? 4 : 2),
        row_lines_(ceil_div(depth_ * field_bits_, 8 * kLineBytes)),
        positive_(spec.positive_scale.data, spec.positive_scale.data + outputs_),
        negative_(spec.negative_scale.data, spec.negative_scale.data + outputs_),
        bias_(spec.bias.data, spec.bias.data + outputs_),
        offsets_(depth_) {
    for (Index k = 0; k < depth_; ++k) offsets_[k] = k * kWordBytes;
    for (int field = 0; field < 16; ++field) {
      const int code = field % (1 << field_bits_) - variant_.format->top;
      above_[field] = std::max(code, 0), below_[field] = std::min(code, 0);
    }
    const Index fields = 32 / field_bits_, row_words = row_lines_ * kBlockOutputs;
    uint32_t* words = packed_.reserve<uint32_t>(outputs_ * row_words);
    std::vector<int8_t> codes(depth_);
    for (Index output = 0; output < outputs_; ++output, words += row_words) {
      spec.unpack_row(output, codes.data());
      for (Index k = 0; k < depth_; ++k) {
        const Index line = k / kBlockOutputs;
        words[line / fields * kBlockOutputs + k % kBlockOutputs] |=
            static_cast<uint32_t>(codes[k] + variant_.format->top) << line % fields * field_bits_;
      }
    }
  }

  void run(const Call& call, const ThreadPool& pool) const override {
    const auto [batch, height, width] = images_of(call.shape);
    const Index area = height * width, positions = batch * area;
    const Index most_blocks = std::max<Index>(kChunkInputs / depth_ / kBlockOutputs, kPanelBlocks);
    const Workload work{1,          ceil_div(positions, kBlockOutputs), outputs_, 0, kGatherSetup,
                        depth_ / 2, round_up(outputs_, kBlockOutputs)};
    scheduler_.share(pool, work, [&](const Share& share) {
      const Index chunks = ceil_div(share.tiles, most_blocks);
      const auto start = [&](Index chunk) {
        return std::min(positions,
                        (share.first_tile + share.tiles * chunk / chunks) * kBlockOutputs);
      };
      for (Index chunk = 0; chunk < chunks; ++chunk) {
        run_chunk(call, area, {start(chunk), start(chunk + 1)},
                  {share.first_output, share.first_output + share.outputs});
      }
    });
  }

 private:
  struct PixelPanel {
    Index first_block, blocks;
    std::vector<Piece> pieces;
  };

  // Positions run through the images in turn. No piece crosses an image or a multiple of `width`.
  static std::vector<Piece> pieces_of(Range positions, Index width, Index area, Index channels) {
    std::vector<Piece> pieces;
    for (Index at = positions.begin; at < positions.end; at += pieces.back().count) {
      const Index count = std::min({width - at % width, area - at % area, positions.end - at});
      pieces.push_back({at - positions.begin, at / area * channels * area + at % area, count});
    }
    return pieces;
  }

  // An odd number of cache lines, so that the blocks fall in different cache sets.
  Index block_bytes() const { return (depth_ | 1) * kLineBytes; }

  // Gives `[blocks][channels]` lines of pixels.
  const uint8_t* gather(const float* x, Index area, Range positions, Index blocks) const {
    const Index block_floats = block_bytes() / kWordBytes;
    float* lines = Scratch::of_this_thread().inputs.reserve<float>(blocks * block_floats);
    // Spare lanes could otherwise hold subnormal numbers, which are slow to multiply.
    std::fill_n(lines + (blocks - 1) * block_floats, block_floats, 0.0f);
    const std::vector<Piece> pieces = pieces_of(positions, kBlockOutputs, area, channels_);
    for (Index channel = 0; channel < channels_; ++channel, x += area) {
      for (const auto [column, offset, count] : pieces) {
        float* target = lines + column / kBlockOutputs * block_floats + channel * kBlockOutputs;
        __builtin_prefetch(x + offset + (channel + 2 < channels_ ? 2 * area : 0));
        if (count == kBlockOutputs) {
          std::memcpy(target, x + offset, kLineBytes);
        } else {
          std::copy_n(x + offset, count, target + column % kBlockOutputs);
        }
      }
    }
    return reinterpret_cast<const uint8_t*>(lines);
  }

  // One output's weights as floats, scales included.
  void expand(Index output, uint8_t* row) const {
    Codebook codebook{};
    for (int field = 0; field < 16; ++field) {
      codebook.floats[field] =
          above_[field] * positive_[output] + below_[field] * negative_[output];
    }
    const Index bytes = row_lines_ * kLineBytes;
    kernels_.on_floats.expand[field_bits_ / 4](codebook, packed_.data<uint8_t>() + output * bytes,
                                               row_lines_, 0, row);
  }

  void run_chunk(const Call& call, Index area, Range positions, Range outputs) const {
    const Index blocks = ceil_div(positions.end - positions.begin, kBlockOutputs);
    const uint8_t* lines = gather(static_cast<const float*>(call.x), area, positions, blocks);
    std::vector<PixelPanel> panels(ceil_div(blocks, kPanelBlocks));
    for (Index index = 0, count = panels.size(); index < count; ++index) {
      const Index first = blocks * index / count, end = blocks * (index + 1) / count;
      const Range part{positions.begin + first * kBlockOutputs,
                       std::min(positions.end, positions.begin + end * kBlockOutputs)};
      panels[index] = {first, end - first, pieces_of(part, kernels_.lanes, area, outputs_)};
    }

    Scratch& scratch = Scratch::of_this_thread();
    const Index row_bytes = (row_lines_ * 32 / field_bits_ + 1) * kLineBytes;
    uint8_t* weights = scratch.lines.reserve<uint8_t>(kMaxTileRows * row_bytes);
    float* sums = scratch.sums.reserve<float>(kMaxTileRows * kPanelOutputs);
    static constexpr float kZeros[kPanelOutputs] = {}, kOnes[kMaxTileRows] = {1, 1, 1, 1, 1, 1};
    const uint8_t* rows[kMaxTileRows];
    for (Index first = outputs.begin; first < outputs.end; first += kMaxTileRows) {
      const Index count = std::min<Index>(kMaxTileRows, outputs.end - first);
      for (Index row = 0; row < count; ++row) {
        expand(first + row, weights + row * row_bytes);
        rows[row] = weights + row * row_bytes;
      }
      const TableFinishJob finish{1,
                                  {sums},
                                  {},
                                  {kOnes},
                                  &bias_[first],
                                  variant_.activation,
                                  count,
                                  call.residual ? call.residual + first * area : nullptr,
                                  call.y + first * area,
                                  area};
      for (const PixelPanel& panel : panels) {
        for (Index row = 0; row < count; ++row) {
          for (const Piece& piece : panel.pieces) {
            const Index at = row * area + piece.offset;
            __builtin_prefetch(finish.y + at, 0, 2);
            if (finish.residual) __builtin_prefetch(finish.residual + at, 0, 2);
          }
        }
        kernels_.float_product.expanded(
            {rows, count, 0, offsets_.data(), depth_, lines + panel.first_block * block_bytes(),
             block_bytes(), static_cast<int>(panel.blocks), depth_, kZeros, sums, nullptr});
        kernels_.finish_pixels(finish, kPanelOutputs, panel.pieces.data(), panel.pieces.size(), 1);
      }
    }
  }

  const Kernels& kernels_;
  const int field_bits_;
  const Index row_lines_;  // packed lines for each output
  const std::vector<float> positive_, negative_, bias_;
  float above_[16], below_[16];  // by field: its code, where that is above or below zero
  std::vector<Index> offsets_;
  Buffer packed_;
  Scheduler scheduler_;
};

}  // namespace

bool suits_pointwise(const LayerSpec& spec) {
  const Variant& variant = spec.variant;
  if (variant.spatial_axes == 0 || variant.input != Input::kFloat || variant.takes_levels) {
    return false;
  }
  const auto is_one = [](Index value) { return value == 1; };
  return spec.group == 1 && variant.format->top < 8 && spec.depth() == spec.weight_shape[1] &&
         std::all_of(spec.strides.begin(), spec.strides.end(), is_one) &&
         std::all_of(spec.pads.begin(), spec.pads.end(), [](Index pad) { return pad == 0; });
}

std::unique_ptr<Layer> make_pointwise(const LayerSpec& spec, const Kernels& kernels) {
  return std::make_unique<Pointwise>(spec, kernels);
}

}  // namespace qt
