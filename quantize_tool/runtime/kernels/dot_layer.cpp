// A Linear or a convolution as dot products, directly or through Winograd's transforms.
//
// A task stages a band of the input, which stays in the level-2 cache. For each panel of outputs it
// then unpacks a chunk of weights into the level-1 cache, and runs the band's pixels past them.
#include <algorithm>

#include "winograd_tiles.h"

namespace qt {
namespace {

constexpr Index kBandBytes = 192 << 10;
// The words of a chunk: a whole number of packed lines, and 24 KiB for a panel.
constexpr Index kChunkWords = 96;
// The pixels between two epilogues. More of them repay unpacking, and fewer keep their sums cached.
constexpr Index kPackedPixels = 216, kUnpackedPixels = 96;
static_assert(kPackedPixels <= kPixelsInOrder.size());

// Winograd's bound, which simd/winograd.h derives.
constexpr int kMaxWinogradByte = 63;
// With more, a panel's weights would not stay cached. Four times a sum stays far inside 32 bits.
constexpr Index kMaxWinogradWords = 256;
// With fewer, the transforms cost more than the products that they save.
constexpr Index kMinWinogradWords = 8, kMinWinogradTiles = 12;
// A band has at least this many tiles if it can, since it transforms the weights anew.
constexpr Index kBandTiles = 96;

// With fewer, finding the carries of 8-bit inputs costs what Winograd saves.
constexpr Index kMinCarryChannels = 128;
// After an input with too many carries, this many calls do not try Winograd.
constexpr int kRestingCalls = 32;

bool has_carries(Input input) {
  return format_of(input).highest - format_of(input).lowest > kMaxWinogradByte;
}

class DotLayer final : public Layer {
 public:
  DotLayer(const LayerSpec& spec, const Kernels& kernels)
      : Layer(spec),
        kernels_(kernels),
        // A Conv1d runs down a single column, so that it too can be cut into bands.
        down_(variant_.spatial_axes == 1 ? horizontal_ : vertical_),
        across_(variant_.spatial_axes == 1 ? vertical_ : horizontal_),
        weights_(spec, down_, across_, kernels),
        stager_(spec, weights_, kernels),
        finisher_(spec, weights_, kernels),
        product_(product_for(weights_.top())),
        // A matrix unit is faster even with a pass for the bytes, once it has enough words.
        fuses_(product_.to_bytes && finisher_.rounding() && finisher_.rounding()->shift == 0 &&
               !weights_.is_depthwise() &&
               !(product_.on_matrix_unit && weights_.words() >= kMatrixWords)) {
    choose_winograd(spec);
    for (int part = 0; part < weights_.parts(); ++part) set_initial_sums(part);
  }

  void run(const Call& call, const ThreadPool& pool) const override {
    if (resting_ > 0) --resting_;
    const Plan plan = plan_for(call.shape);
    const Index columns = plan.places.columns, outputs = panel_count() * kBlockOutputs;
    const Index cycles =
        columns * (plan.winograd ? 2 : 1) * weights_.parts() * (weights_.words() + 8);
    // A few rows of floats are one tile, since their sums' order depends on how many go together.
    const Index tile_strips = has_floats() && is_few(plan.pixels) ? plan.places.strips() : 1;
    // A share counts a panel as one block. It unpacks its own weights and stages its own strips.
    const Workload work{1,
                        plan.places.strips() / tile_strips,
                        outputs,
                        (plan.winograd           ? 4.0
                         : weights_.field_bits() ? 3.0
                                                 : 1.5) /
                            columns,
                        staging_cost(plan),
                        ceil_div(cycles, 8) * tile_strips,
                        outputs};
    std::atomic<bool> has_nan{false};
    scheduler_.share(pool, work, [&](const Share& share) {
      const Range panels{share.first_output / kBlockOutputs,
                         (share.first_output + share.outputs) / kBlockOutputs};
      const Range strips{share.first_tile, share.first_tile + share.tiles * tile_strips};
      if (run_strips(call, plan, strips, panels)) has_nan = true;
    });
    if (has_nan) spread_nans(call);
  }

  Rows run_rows(const void* x, const Shape& shape, Range rows, Buffer& target) const override {
    const Plan plan = plan_for(shape);
    const Index per_strip = plan.winograd ? 2 : 1, columns = plan.pixels.columns;
    const Range strips{rows.begin / per_strip, ceil_div(rows.end, per_strip)};
    const Index size = element_count({strips.end - strips.begin, per_strip, columns, outputs_});
    const Index first = strips.begin * per_strip;
    Call call = call_into(target, size, x, shape);
    call.first_pixel = first * columns;
    const bool has_nan = run_strips(call, plan, strips, {0, panel_count()});
    return has_nan ? Layer::run_rows(x, shape, rows, target) : Rows{target.data<void>(), first};
  }

 private:
  // The places are the output's pixels, or Winograd's tiles of 2 x 2 of them.
  struct Plan {
    WindowGrid pixels, places;
    bool winograd;
  };

  Index panel_count() const { return weights_.panels().size(); }

  Plan plan_for(const Shape& shape) const {
    Images images = images_of(shape);
    if (variant_.spatial_axes == 0) images = {1, images.count, 1};
    if (variant_.spatial_axes == 1) std::swap(images.height, images.width);
    const WindowGrid pixels{images, down_, across_, down_.output_size(images.height),
                            across_.output_size(images.width)};
    const WindowGrid tiles{images,
                           {4, 2, 1, down_.pad_before, 1},
                           {4, 2, 1, across_.pad_before, 1},
                           ceil_div(pixels.rows, 2),
                           ceil_div(pixels.columns, 2)};
    const bool winograd =
        winograd_ && resting_ <= 0 && tiles.strips() * tiles.columns >= kMinWinogradTiles;
    return {pixels, winograd ? tiles : pixels, winograd};
  }

  // Workload::setup, with a panel's product as 16. Quantizing a word takes about as long as
  // multiplying it by one and a half panels.
  Index staging_cost(const Plan& plan) const {
    const Index once = variant_.takes_levels || has_floats() ? 6 : 24;
    return ceil_div(once, down_.size * across_.size) + (plan.winograd ? 6 : 2);
  }

  // Returns whether the input held a NaN that the outputs lack.
  bool run_strips(const Call& call, const Plan& plan, Range all, Range panels) const {
    bool has_nan = false;
    for_each_piece(all, band_strips(plan.places, plan.winograd), 1, [&](Range strips) {
      const Band band =
          stager_.stage(call.x, plan.places, strips, !plan.winograd && !weights_.overreads());
      has_nan |= band.has_nan;
      const BandTask task{call, plan.pixels, band, strips, panels};
      if (!plan.winograd) return run_direct(task);
      if (winograd_->run(task, plan.places)) return;
      resting_ = kRestingCalls;
      const auto top_row = [&](Index strip) {
        return strip / plan.places.rows * plan.pixels.rows + strip % plan.places.rows * 2;
      };
      run_strips(call, {plan.pixels, plan.pixels, false},
                 {top_row(strips.begin), top_row(strips.end)}, panels);
    });
    return has_nan;
  }

  bool has_floats() const { return weights_.kind() == WordKind::kFloat; }

  bool is_few(const WindowGrid& pixels) const {
    return variant_.spatial_axes == 0 && pixels.strips() <= kMaxPackedRows;
  }

  const Product& product_for(int top) const {
    if (has_floats()) return kernels_.float_product;
    if (weights_.kind() == WordKind::kBits) return kernels_.bit_product;
    const Index run = weights_.is_depthwise() ? weights_.words() : 1;
    const Product* product = kernels_.level_products;
    while (top > product->max_weight || run * top > product->capacity) ++product;
    return *product;
  }

  void choose_winograd(const LayerSpec& spec) {
    if (!may_use_winograd(spec, kernels_) || weights_.kind() == WordKind::kBits ||
        product_.on_matrix_unit)
      return;
    const Product& product = product_for(WinogradWeights::top(weights_));
    if (product.cost >= 2 * product_.cost) return;
    if (!winograd_
             .emplace(weights_, product, stager_, finisher_, kernels_, has_carries(variant_.input))
             .pays())
      winograd_.reset();
  }

  // Sums start from what makes them those of levels less their zero point.
  void set_initial_sums(int part) {
    const Index size = weights_.padded_outputs(), taps = down_.size * across_.size;
    int32_t* initial = initial_[part].reserve<int32_t>((1 + fuses_) * size);
    if (has_floats()) return;
    for (Index output = 0; output < outputs_; ++output) {
      Index total = 0;
      for (Index tap = 0; tap < taps; ++tap) total += weights_.tap_totals(part, tap)[output];
      // Bits stand for levels of -1 and +1, which are bytes less 1.
      const Index sum = weights_.kind() == WordKind::kBits
                            ? depth_ + (1 - stager_.zero()) * total
                            : (product_.shift - stager_.zero()) * total;
      initial[output] = sum;
      if (fuses_) initial[size + output] = sum + finisher_.rounding()->whole_bias[output];
    }
  }

  Index band_strips(const WindowGrid& grid, bool winograd) const {
    const Index pitch = stager_.pitch(grid);
    const Index strip_bytes = element_count(
        {std::max(grid.vertical.stride, ceil_div(grid.vertical.span(), grid.rows)), pitch});
    const Index own_bytes = weights_.bytes_of(channels_) *
                            (grid.images.height * grid.images.width + grid.rows * grid.columns);
    const Index window_bytes = std::max(strip_bytes, element_count({grid.vertical.span(), pitch}));
    require_modest_padding(window_bytes, own_bytes);
    const Index bytes =
        winograd ? grid.columns * kPositions * weights_.bytes_of(channels_) : strip_bytes;
    const Index least = ceil_div(winograd                ? kBandTiles
                                 : weights_.field_bits() ? kPackedPixels
                                                         : 1,
                                 grid.columns);
    return std::max(kBandBytes / bytes, std::min(least, ceil_div(4 * kBandBytes, bytes)));
  }

  void run_direct(const BandTask& task) const {
    Scratch& scratch = Scratch::of_this_thread();
    const Index words = weights_.words(), first_pixel = task.strips.begin * task.pixels.columns;
    Index* offsets = scratch.offsets.reserve<Index>(words);
    weights_.write_offsets(task.band.pitch, offsets);
    constexpr Index kPartBytes = (kPackedPixels + kMaxTileRows) * kSumsRowBytes;
    char* sums = scratch.sums.reserve<char>(weights_.parts() * kPartBytes);
    uint8_t* lines = scratch.lines.reserve<uint8_t>(kPanelBlocks * kChunkWords * kLineBytes);
    const bool is_large = fuses_ || weights_.field_bits() || words > kChunkWords;
    const Index unit = product_.on_matrix_unit ? kMatrixRows : kMaxTileRows;
    // Packed products round floats differently, so a cut must not choose them.
    const bool may_stay_packed = has_floats() ? is_few(task.pixels) : variant_.spatial_axes == 0;
    for_each_piece(
        {0, task.band.places}, (is_large ? kPackedPixels : kUnpackedPixels) / unit * unit, unit,
        [&](Range piece) {
          const Range pixels{first_pixel + piece.begin, first_pixel + piece.end};
          for (Index number = task.panels.begin; number < task.panels.end; ++number) {
            const Panel& panel = weights_.panels()[number];
            const Finisher::Patch patch{task.call, task.pixels.rows * task.pixels.columns, panel,
                                        pixels};
            EpilogueJob epilogue = finisher_.open(patch, stager_.step());
            ProductJob job{};
            job.rows = task.band.corners + piece.begin, job.count = piece.end - piece.begin;
            job.shift = weights_.bytes_of(panel.first_channel), job.offsets = offsets;
            Upcoming upcoming = piece.begin == 0 ? weights_.after(number, task.panels) : Upcoming{};
            job.upcoming = &upcoming;
            const bool fuses = fuses_ && job.count >= kMinRowsToBytes;
            for (int part = 0; part < weights_.parts(); ++part) {
              epilogue.sums[part] = job.sums = sums + part * kPartBytes;
              multiply(job, part, number, may_stay_packed, lines, fuses ? &epilogue : nullptr);
            }
            if (weights_.kind() == WordKind::kBits && stager_.zero() == 1) {
              correct_borders(task.pixels, pixels, panel, reinterpret_cast<int32_t*>(sums));
            }
            epilogue.count = job.count, epilogue.pixels = kPixelsInOrder.data();
            if (task.band.steps) epilogue.steps = task.band.steps + piece.begin;
            if (!fuses) finisher_.finish(epilogue);
            finisher_.close(patch, epilogue);
          }
        });
  }

  // With an `ending`, the last chunk's sums go straight to its bytes.
  void multiply(ProductJob job, int part, Index number, bool may_stay_packed, uint8_t* scratch,
                const EpilogueJob* ending) const {
    const Panel& panel = weights_.panels()[number];
    job.blocks = panel.blocks(), job.words = weights_.words();
    job.run = product_.capacity / weights_.top();
    job.initial = initial_[part].data<int32_t>() + (ending ? weights_.padded_outputs() : 0) +
                  panel.first_output;
    if (weights_.field_bits() && may_stay_packed && job.count <= kMaxPackedRows) {
      const Lines lines = weights_.packed(panel);
      job.lines = lines.data, job.block_bytes = lines.block_bytes;
      job.codebook = &weights_.codebook(part);
      return product_.packed[weights_.field_bits() / 4](job);
    }
    const bool depthwise = weights_.is_depthwise();
    const Index* offsets = job.offsets;
    for_each_piece({0, job.words}, depthwise ? job.words : kChunkWords, 16, [&](Range chunk) {
      job.offsets = offsets + chunk.begin, job.words = chunk.end - chunk.begin;
      const Lines lines = weights_.unpacked(part, number, chunk, scratch);
      job.lines = lines.data, job.block_bytes = lines.block_bytes;
      if (ending && chunk.end == weights_.words()) return product_.to_bytes(job, *ending);
      (depthwise ? product_.depthwise : product_.expanded)(job);
      job.initial = nullptr;
    });
  }

  // Padding should count as 0, but its bits stand for -1.
  void correct_borders(const WindowGrid& grid, Range pixels, const Panel& panel,
                       int32_t* sums) const {
    Index row = pixels.begin / grid.columns % grid.rows, column = pixels.begin % grid.columns;
    for (Index pixel = pixels.begin; pixel < pixels.end; ++pixel, sums += kPanelOutputs) {
      for (Index i = 0; i < down_.size; ++i) {
        for (Index j = 0; j < across_.size; ++j) {
          const Index v = down_.input_at(row, i), h = across_.input_at(column, j);
          if (v >= 0 && v < grid.images.height && h >= 0 && h < grid.images.width) continue;
          const int32_t* totals = weights_.tap_totals(0, i * across_.size + j) + panel.first_output;
          std::transform(totals, totals + panel.outputs, sums, sums, std::plus<>());
        }
      }
      if (++column == grid.columns) column = 0, row = (row + 1) % grid.rows;
    }
  }

  const Kernels& kernels_;
  const Window down_, across_;
  const DotWeights weights_;
  const Stager stager_;
  const Finisher finisher_;
  const Product& product_;
  const bool fuses_;                       // whether Product::to_bytes ends the layer
  std::optional<WinogradTiles> winograd_;  // absent where it cannot run, or would not pay
  Buffer initial_[kMaxParts];              // if it fuses, followed by the same plus the bias
  mutable std::atomic<int> resting_{0};
  Scheduler scheduler_;
};

}  // namespace

bool suits_winograd(const LayerSpec& spec) {
  const Shape ones{1, 1};
  const Index channels = spec.channels();
  const Index words = spec.variant.input == Input::kFloat ? channels : channels / kWordBytes;
  // Each tap must start on a packed line.
  return spec.strides == ones && spec.dilations == ones && spec.group == 1 &&
         spec.weight_shape[2] == 3 && spec.weight_shape[3] == 3 && channels % 16 == 0 &&
         words >= kMinWinogradWords && words <= kMaxWinogradWords;
}

bool may_use_winograd(const LayerSpec& spec, const Kernels& kernels) {
  return suits_winograd(spec) && (!has_carries(spec.variant.input) ||
                                  (kernels.find_carries && spec.channels() >= kMinCarryChannels));
}

std::unique_ptr<Layer> make_dot_layer(const LayerSpec& spec, const Kernels& kernels) {
  return std::make_unique<DotLayer>(spec, kernels);
}

}  // namespace qt
