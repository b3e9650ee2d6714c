// A Linear or a convolution as dot products, directly or through Winograd's transforms.
//
// A task stages a band of the input, which stays in the level-2 cache. For each panel of outputs it
// then unpacks a chunk of weights into the level-1 cache, and runs the band's pixels past them.
#include <algorithm>

#include "finishing.h"
#include "staging.h"

namespace qt {
namespace {

constexpr Index kBandBytes = 192 << 10;
// The words of a chunk: a whole number of packed lines, and 24 KiB for a panel.
constexpr Index kChunkWords = 96;
// The pixels between two epilogues. More of them repay unpacking, and fewer keep their sums cached.
constexpr Index kPackedPixels = 216, kUnpackedPixels = 96;
static_assert(kPackedPixels <= kPixelsInOrder.size());

// Winograd's bounds, which simd/winograd.h derives.
constexpr int kMaxWinogradWeight = 14, kMaxWinogradByte = 63, kWeightGrowth = 9, kPositions = 16;
// With more, a panel's weights would not stay cached. Four times a sum stays far inside 32 bits.
constexpr Index kMaxWinogradWords = 256;
// With fewer, the transforms cost more than the products that they save.
constexpr Index kMinWinogradWords = 8, kMinWinogradTiles = 12;
// A band has at least this many tiles if it can, since it transforms the weights anew.
constexpr Index kBandTiles = 96;
// What keeps the products of one row of positions, and its weights, in the level-1 cache.
constexpr Index kGroupTiles = 12, kStreamedWords = 48;

// Calls visit(range) for the fewest pieces of about equal size that are no longer than `most`.
template <class Visit>
void for_each_piece(Range whole, Index most, Index unit, const Visit& visit) {
  const Index length = whole.end - whole.begin;
  const Index size = round_up(ceil_div(length, ceil_div(length, most)), unit);
  for (Index at = whole.begin; at < whole.end; at += size) {
    visit(Range{at, std::min(whole.end, at + size)});
  }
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
        winograd_product_(choose_winograd(spec)) {
    for (int part = 0; part < weights_.parts(); ++part) set_initial_sums(part);
  }

  void run(const Call& call, const ThreadPool& pool) const override {
    const Plan plan = plan_for(call.shape);
    const Index columns = plan.places.columns, outputs = panel_count() * kBlockOutputs;
    const Index cycles =
        columns * (plan.winograd ? 2 : 1) * weights_.parts() * (weights_.words() + 8);
    // A share counts a panel as one block. It unpacks its own weights and stages its own strips.
    const Workload work{1,
                        plan.places.strips(),
                        outputs,
                        ceil_div(plan.winograd ? 8 : 3, columns),
                        staging_cost(plan),
                        ceil_div(cycles, 8),
                        outputs};
    std::atomic<bool> has_nan{false};
    scheduler_.share(pool, work, [&](const Share& share) {
      const Range panels{share.first_output / kBlockOutputs,
                         (share.first_output + share.outputs) / kBlockOutputs};
      if (run_strips(call, plan, {share.first_tile, share.first_tile + share.tiles}, panels))
        has_nan = true;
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

  struct Task {
    const Call& call;
    const WindowGrid& pixels;
    const Band& band;
    Range strips, panels;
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
    const bool winograd = winograd_product_ && tiles.strips() * tiles.columns >= kMinWinogradTiles;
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
      const Task task{call, plan.pixels, band, strips, panels};
      plan.winograd ? run_winograd(task, plan.places) : run_direct(task);
    });
    return has_nan;
  }

  bool has_floats() const { return weights_.kind() == WordKind::kFloat; }

  const Product& product_for(int top) const {
    if (has_floats()) return kernels_.float_product;
    if (weights_.kind() == WordKind::kBits) return kernels_.bit_product;
    const Index run = weights_.is_depthwise() ? weights_.words() : 1;
    const Product* product = kernels_.level_products;
    while (top > product->max_weight || run * top > product->capacity) ++product;
    return *product;
  }

  const Product* choose_winograd(const LayerSpec& spec) const {
    const InputFormat& input = format_of(variant_.input);
    const bool is_exact = has_floats() || (weights_.kind() == WordKind::kLevels &&
                                           weights_.top() <= kMaxWinogradWeight &&
                                           input.highest - input.lowest <= kMaxWinogradByte);
    if (!is_exact || !suits_winograd(spec) || product_.on_matrix_unit) return nullptr;
    const Product& product = product_for(kWeightGrowth * weights_.top());
    return product.cost < 2 * product_.cost ? &product : nullptr;
  }

  // Sums start from what makes them those of levels less their zero point.
  void set_initial_sums(int part) {
    const Index size = weights_.padded_outputs(), taps = down_.size * across_.size;
    int32_t* initial =
        initial_[part].reserve<int32_t>((winograd_product_ ? 1 + kPositions : 1) * size);
    if (has_floats()) return;
    constexpr int kTransform[4][3] = {{2, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 2}};
    for (Index output = 0; output < outputs_; ++output) {
      Index total = 0;
      for (Index tap = 0; tap < taps; ++tap) total += weights_.tap_totals(part, tap)[output];
      // Bits stand for levels of -1 and +1, which are bytes less 1.
      initial[output] = weights_.kind() == WordKind::kBits
                            ? depth_ + (1 - stager_.zero()) * total
                            : (product_.shift - stager_.zero()) * total;
      for (int position = 0; winograd_product_ && position < kPositions; ++position) {
        Index transformed = 0;
        for (int tap = 0; tap < 9; ++tap) {
          transformed += kTransform[position / 4][tap / 3] * kTransform[position % 4][tap % 3] *
                         weights_.tap_totals(part, tap)[output];
        }
        // Position (1, 1) is the sum of four bytes, and the others are differences plus 128.
        const int zero = position == 5 ? 4 * stager_.zero() : 128;
        initial[(1 + position) * size + output] = (winograd_product_->shift - zero) * transformed;
      }
    }
  }

  const int32_t* initial_sums(int part, int row, const Panel& panel) const {
    return initial_[part].data<int32_t>() + row * weights_.padded_outputs() + panel.first_output;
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

  void run_direct(const Task& task) const {
    Scratch& scratch = Scratch::of_this_thread();
    const Index words = weights_.words(), first_pixel = task.strips.begin * task.pixels.columns;
    Index* offsets = scratch.offsets.reserve<Index>(words);
    weights_.write_offsets(task.band.pitch, offsets);
    constexpr Index kPartBytes = (kPackedPixels + kMaxTileRows) * kSumsRowBytes;
    char* sums = scratch.sums.reserve<char>(weights_.parts() * kPartBytes);
    uint8_t* lines = scratch.lines.reserve<uint8_t>(kPanelBlocks * kChunkWords * kLineBytes);
    const bool is_large = weights_.field_bits() || words > kChunkWords;
    const Index unit = product_.on_matrix_unit ? kMatrixRows : kMaxTileRows;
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
            for (int part = 0; part < weights_.parts(); ++part) {
              epilogue.sums[part] = job.sums = sums + part * kPartBytes;
              multiply(job, part, panel, lines);
            }
            if (weights_.kind() == WordKind::kBits && stager_.zero() == 1) {
              correct_borders(task.pixels, pixels, panel, reinterpret_cast<int32_t*>(sums));
            }
            epilogue.count = job.count, epilogue.pixels = kPixelsInOrder.data();
            if (task.band.steps) epilogue.steps = task.band.steps + piece.begin;
            finisher_.finish(epilogue);
            finisher_.close(patch, epilogue);
          }
        });
  }

  void multiply(ProductJob job, int part, const Panel& panel, uint8_t* scratch) const {
    job.blocks = panel.blocks(), job.words = weights_.words();
    job.run = product_.capacity / weights_.top();
    job.initial = initial_sums(part, 0, panel);
    if (weights_.field_bits() && variant_.spatial_axes == 0 && job.count <= kMaxPackedRows) {
      const Lines lines = weights_.packed(panel);
      job.lines = lines.data, job.block_bytes = lines.block_bytes;
      job.codebook = &weights_.codebook(part);
      return product_.packed[weights_.field_bits() / 4](job);
    }
    const bool depthwise = weights_.is_depthwise();
    const Index* offsets = job.offsets;
    for_each_piece({0, job.words}, depthwise ? job.words : kChunkWords, 16, [&](Range chunk) {
      job.offsets = offsets + chunk.begin, job.words = chunk.end - chunk.begin;
      const Lines lines =
          weights_.unpacked(part, panel.first_block, job.blocks, chunk.begin, job.words, scratch);
      job.lines = lines.data, job.block_bytes = lines.block_bytes;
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

  void run_winograd(const Task& task, const WindowGrid& grid) const {
    Scratch& scratch = Scratch::of_this_thread();
    const WordKernels& kernels = has_floats() ? kernels_.on_floats : kernels_.on_levels;
    const Index words = weights_.words() / 9, tiles = task.band.places;
    const Index stride = round_up(words * kWordBytes, kLineBytes);
    const Index tile_bytes =
        kPositions * stride + kLineBytes;  // odd, to spread over the cache sets
    uint8_t* inputs = scratch.tiles.reserve<uint8_t>(tiles * tile_bytes);
    Index* offsets = scratch.offsets.reserve<Index>(words + 4 * tiles);
    for (Index k = 0; k < words; ++k) offsets[k] = k * kWordBytes;
    Index* destinations = offsets + words;
    const Range pixels = place_tiles(task, grid, destinations);

    // Weights that few tiles use are transformed a chunk at a time, and never leave the level-1
    // cache.
    const bool streams = tiles <= kMaxWinogradTiles;
    const Index chunk = streams ? std::min(words, kStreamedWords) : words;
    const Index position_bytes = (kPanelBlocks * chunk + 1) * kLineBytes,
                row_bytes = 4 * position_bytes;
    uint8_t* lines =
        scratch.totals.reserve<uint8_t>((streams ? 1 : 4 * weights_.parts()) * row_bytes);
    constexpr Index kGroupBytes = kMaxWinogradTiles * kSumsRowBytes;
    char* products = scratch.sums.reserve<char>(4 * (1 + kMaxParts) * kGroupBytes);
    for (Index number = task.panels.begin; number < task.panels.end; ++number) {
      const Panel& panel = weights_.panels()[number];
      for (int row = 0; !streams && row < 4 * weights_.parts(); ++row) {
        weights_.transform(row / 4, panel, row % 4, {0, words}, lines + row * row_bytes,
                           position_bytes);
      }
      const Finisher::Patch patch{task.call, task.pixels.rows * task.pixels.columns, panel, pixels};
      EpilogueJob epilogue = finisher_.open(patch, stager_.step());
      const uint8_t* rows[kMaxWinogradTiles];
      ProductJob job{};
      job.rows = rows, job.offsets = offsets, job.blocks = panel.blocks();
      job.run = winograd_product_->capacity / (kWeightGrowth * weights_.top());
      for (Index first = 0, groups = streams ? 1 : ceil_div(tiles, kGroupTiles); groups > 0;
           first += job.count, --groups) {
        job.count = ceil_div(tiles - first, groups);
        for (Index i = 0; i < job.count; ++i) {
          // With one panel, a group's inputs need not outlast it.
          uint8_t* tile =
              inputs + (task.panels.end - task.panels.begin > 1 ? first + i : i) * tile_bytes;
          rows[i] = tile;
          if (number > task.panels.begin) continue;
          kernels.transform_input(task.band.corners[first + i], words * kWordBytes, task.band.pitch,
                                  tile, stride);
        }
        for (int part = 0; part < weights_.parts(); ++part) {
          char* sums = products + 4 * (1 + part) * kGroupBytes;
          epilogue.sums[part] = sums;
          for (int row = 0; row < 4; ++row) {
            for (Index word = 0; word < words; word += chunk) {
              job.words = std::min(chunk, words - word), job.block_bytes = job.words * kLineBytes;
              if (streams)
                weights_.transform(part, panel, row, {word, word + job.words}, lines,
                                   position_bytes);
              for (int column = 0; column < 4; ++column) {
                const int position = 4 * row + column;
                job.shift = position * stride + word * kWordBytes;
                job.lines =
                    lines + (streams ? column : kPositions * part + position) * position_bytes;
                job.sums = products + column * kGroupBytes;
                job.initial = word ? nullptr : initial_sums(part, 1 + position, panel);
                winograd_product_->expanded(job);
              }
            }
            kernels.transform_sums(products, row, job.count, job.blocks, sums);
          }
        }
        epilogue.count = 4 * job.count, epilogue.pixels = destinations + 4 * first;
        finisher_.finish(epilogue);
      }
      finisher_.close(patch, epilogue);
    }
  }

  // Writes where each of a tile's four outputs goes among the pixels that it returns.
  static Range place_tiles(const Task& task, const WindowGrid& tiles, Index* destinations) {
    const Index rows = task.pixels.rows, columns = task.pixels.columns;
    const auto first_pixel = [&](Index strip) {
      return (strip / tiles.rows * rows + strip % tiles.rows * 2) * columns;
    };
    const Range pixels{first_pixel(task.strips.begin), first_pixel(task.strips.end)};
    for (Index strip = task.strips.begin; strip < task.strips.end; ++strip) {
      const Index top = first_pixel(strip) - pixels.begin;
      const bool has_lower = strip % tiles.rows * 2 + 1 < rows;
      for (Index column = 0; column < columns; column += 2) {
        for (int i = 0; i < 4; ++i) {
          const bool exists = (i < 2 || has_lower) && column + i % 2 < columns;
          *destinations++ = exists ? top + i / 2 * columns + column + i % 2 : -1;
        }
      }
    }
    return pixels;
  }

  const Kernels& kernels_;
  const Window down_, across_;
  const DotWeights weights_;
  const Stager stager_;
  const Finisher finisher_;
  const Product& product_;
  const Product* const winograd_product_;  // null where Winograd cannot run, or would not pay
  // For the direct product, and then for each of Winograd's positions.
  Buffer initial_[kMaxParts];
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

std::unique_ptr<Layer> make_dot_layer(const LayerSpec& spec, const Kernels& kernels) {
  return std::make_unique<DotLayer>(spec, kernels);
}

}  // namespace qt
