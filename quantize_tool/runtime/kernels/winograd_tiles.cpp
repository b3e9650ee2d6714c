#include "winograd_tiles.h"

namespace qt {
namespace {

// A band of no more tiles is one group. Its weights are transformed a chunk at a time, and never
// leave the level-1 cache.
constexpr Index kMaxStreamedTiles = 18, kStreamedWords = 32;
// Other groups are small, so that their products are still cached when they are transformed.
constexpr Index kGroupTiles = 12;
// The tiles between two epilogues.
constexpr Index kFinishedTiles = 3, kFinishedBytes = 4 * kFinishedTiles * kSumsRowBytes;
// With carries in more than one word in so many, the direct products are as fast.
constexpr Index kWordsPerCarry = 8;
static_assert(kMaxStreamedTiles <= kMaxCarryTiles && kGroupTiles <= kMaxCarryTiles);

// The tiles of one of a band's groups, which differ in size by at most one.
Range group_of(Index group, Index groups, Index tiles) {
  return {ceil_div(group * tiles, groups), ceil_div((group + 1) * tiles, groups)};
}

}  // namespace

// A band's carries, in a list for each group, chunk of words and position.
class WinogradTiles::CarryLists {
 public:
  CarryLists(Index groups, Index group_tiles, Index words, Index chunk)
      : groups_(groups),
        words_(words),
        chunk_(chunk),
        chunks_(ceil_div(words, chunk)),
        capacity_(group_tiles * chunk + kBlockOutputs) {}

  // Stops and returns false once there are too many.
  bool find(const Kernels& kernels, const uint8_t* const* corners, Index tiles, Index pitch) {
    Scratch& scratch = Scratch::of_this_thread();
    const Index lists = groups_ * chunks_ * kPositions;
    entries_ = scratch.carries.reserve<uint32_t>(lists * capacity_);
    uint32_t** ends = ends_ = scratch.carry_ends.reserve<uint32_t*>(lists);
    for (Index list = 0; list < lists; ++list) ends[list] = entries_ + list * capacity_;
    Index left = tiles * kPositions * words_ / kWordsPerCarry;
    for (Index group = 0; group < groups_ && left >= 0; ++group) {
      const Range own = group_of(group, groups_, tiles);
      for (Index word = 0; word < words_; word += chunk_, ends += kPositions) {
        for (Index tile = own.begin; tile < own.end; ++tile) {
          kernels.find_carries(corners[tile], words_ * kWordBytes, pitch, tile - own.begin,
                               {word, std::min(words_, word + chunk_)}, ends);
        }
        for (int i = 0; i < kPositions; ++i)
          left -= ends[i] - (entries_ + (ends + i - ends_) * capacity_);
      }
    }
    return left >= 0;
  }

  // `job` has the chunk's lines, and the sums of the whole group.
  void add(const Kernels& kernels, Index group, Index chunk, int position,
           const ProductJob& job) const {
    const Index list = (group * chunks_ + chunk) * kPositions + position;
    kernels.add_carries(entries_ + list * capacity_, ends_[list], job);
  }

 private:
  const Index groups_, words_, chunk_, chunks_, capacity_;
  uint32_t *entries_ = nullptr, **ends_ = nullptr;
};

// A tile on an odd edge lacks its right or its lower outputs, and needs no product of the last
// column or row of positions. Tiles are sorted so that those which need one follow each other.
struct WinogradTiles::Tiles {
  const uint8_t** corners;  // each is replaced by the tile's transformed input
  Index* destinations;      // of each tile's four outputs among `pixels`, or -1
  Range pixels, with_right, with_lower;

  Range needing(int position, Range group) const {
    if (position % 4 == 3) group = overlap(group, with_right);
    return position / 4 == 3 ? overlap(group, with_lower) : group;
  }
  static Range overlap(Range a, Range b) {
    return {std::max(a.begin, b.begin), std::min(a.end, b.end)};
  }
};

// How a band is cut, and its scratch memory. Strides are odd numbers of lines, to spread over the
// cache's sets.
struct WinogradTiles::Layout {
  bool streams;
  Index groups, group_tiles, chunk;
  Index tile_bytes, lines_stride, products_stride;
  uint8_t* inputs;  // [tiles][positions]
  uint8_t* lines;   // [parts][positions][kPanelBlocks], or one row of positions if it streams
  char* products;   // [parts][positions][tiles of a group]
  char* sums;       // [parts][kFinishedTiles][4]

  uint8_t* lines_of(int part, int position) const {
    return lines +
           (streams ? position % 4 : kPositions * part + position) * kPanelBlocks * lines_stride;
  }
  char* products_of(int part, int position) const {
    return products + (kPositions * part + position) * products_stride;
  }
};

// What multiplying a group by a panel needs.
struct WinogradTiles::Pass {
  const Tiles& tiles;
  const Layout& layout;
  const CarryLists& carries;
  Index panel;
  Upcoming upcoming;
};

WinogradTiles::WinogradTiles(const DotWeights& weights, const Product& product,
                             const Stager& stager, const Finisher& finisher, const Kernels& kernels,
                             bool carries)
    : weights_(weights),
      product_(product),
      finisher_(finisher),
      kernels_(weights.kind() == WordKind::kFloat ? kernels.on_floats : kernels.on_levels),
      carries_(carries ? &kernels : nullptr),
      to_bytes_(finisher.rounding() ? kernels.transform_to_bytes : nullptr),
      transformed_(weights, product, stager.zero()),
      step_(stager.step()),
      words_(weights.words() / 9),
      input_stride_(round_up(words_ * kWordBytes, kLineBytes)) {
  for (Index k = 0; k < words_; ++k) offsets_.push_back(k * kWordBytes);
}

WinogradTiles::Tiles WinogradTiles::place_tiles(const BandTask& task, const WindowGrid& grid) {
  Scratch& scratch = Scratch::of_this_thread();
  const Index rows = task.pixels.rows, columns = task.pixels.columns, count = task.band.places;
  const auto first_pixel = [&](Index strip) {
    return (strip / grid.rows * rows + strip % grid.rows * 2) * columns;
  };
  Tiles tiles{scratch.steps.reserve<const uint8_t*>(count),
              scratch.offsets.reserve<Index>(4 * count),
              {first_pixel(task.strips.begin), first_pixel(task.strips.end)},
              {},
              {}};
  Index placed = 0;
  const auto place = [&](bool has_right, bool has_lower) {
    const Range across = has_right ? Range{0, columns / 2} : Range{columns / 2, grid.columns};
    for (Index strip = task.strips.begin; across.begin < across.end && strip < task.strips.end;
         ++strip) {
      if (has_lower != (strip % grid.rows * 2 + 1 < rows)) continue;
      const Index top = first_pixel(strip) - tiles.pixels.begin;
      for (Index column = across.begin; column < across.end; ++column, ++placed) {
        tiles.corners[placed] =
            task.band.corners[(strip - task.strips.begin) * grid.columns + column];
        Index* pixels = tiles.destinations + 4 * placed;
        const Index corner = top + 2 * column;
        pixels[0] = corner, pixels[1] = has_right ? corner + 1 : -1;
        pixels[2] = has_lower ? corner + columns : -1;
        pixels[3] = has_lower && has_right ? corner + columns + 1 : -1;
      }
    }
    return placed;
  };
  tiles.with_right.begin = place(false, true);
  tiles.with_lower.end = place(true, true);
  tiles.with_right.end = place(true, false);
  place(false, false);
  return tiles;
}

WinogradTiles::Layout WinogradTiles::lay_out(Index tiles, bool keeps_inputs) const {
  Scratch& scratch = Scratch::of_this_thread();
  Layout layout{};
  layout.streams = tiles <= kMaxStreamedTiles;
  layout.group_tiles = round_up(layout.streams ? tiles : kGroupTiles, kRemainderTiles);
  layout.groups = ceil_div(tiles, layout.group_tiles);
  layout.chunk = layout.streams ? std::min(words_, kStreamedWords) : words_;
  layout.tile_bytes = kPositions * input_stride_ + kLineBytes;
  layout.lines_stride = (layout.chunk + 1) * kLineBytes;
  layout.products_stride = layout.group_tiles * kSumsRowBytes + kLineBytes;
  const Index positions = kPositions * weights_.parts();
  layout.inputs = scratch.tiles.reserve<uint8_t>(
      (keeps_inputs ? tiles + kRemainderTiles : layout.group_tiles) * layout.tile_bytes);
  layout.lines = scratch.totals.reserve<uint8_t>((layout.streams ? 4 : positions) * kPanelBlocks *
                                                 layout.lines_stride);
  layout.sums =
      scratch.sums.reserve<char>(kMaxParts * kFinishedBytes + positions * layout.products_stride);
  layout.products = layout.sums + kMaxParts * kFinishedBytes;
  return layout;
}

bool WinogradTiles::run(const BandTask& task, const WindowGrid& grid) const {
  const Tiles tiles = place_tiles(task, grid);
  const Index count = task.band.places;
  // With one panel, a group's transformed inputs need not outlast it.
  const bool keeps_inputs = task.panels.end - task.panels.begin > 1;
  const Layout layout = lay_out(count, keeps_inputs);
  CarryLists carries(layout.groups, layout.group_tiles, words_, layout.chunk);
  if (carries_ && !carries.find(*carries_, tiles.corners, count, task.band.pitch)) return false;

  for (Index number = task.panels.begin; number < task.panels.end; ++number) {
    for (int row = 0; !layout.streams && row < 4 * weights_.parts(); ++row) {
      transformed_.transform(row / 4, number, row % 4, {0, words_},
                             layout.lines_of(row / 4, row % 4 * 4), layout.lines_stride);
    }
    const Finisher::Patch patch{task.call, task.pixels.rows * task.pixels.columns,
                                weights_.panels()[number], tiles.pixels};
    EpilogueJob epilogue = finisher_.open(patch, step_);
    Pass pass{tiles, layout, carries, number, weights_.after(number, task.panels)};
    for (Index group = 0; group < layout.groups; ++group) {
      const Range own = group_of(group, layout.groups, count);
      for (Index tile = own.begin; number == task.panels.begin && tile < own.end; ++tile) {
        uint8_t* target =
            layout.inputs + (keeps_inputs ? tile : tile - own.begin) * layout.tile_bytes;
        kernels_.transform_input(tiles.corners[tile], words_ * kWordBytes, task.band.pitch, target,
                                 input_stride_);
        tiles.corners[tile] = target;
      }
      for (int part = 0; part < weights_.parts(); ++part) multiply(pass, group, own, part);
      finish(pass, own, epilogue);
    }
    finisher_.close(patch, epilogue);
  }
  return true;
}

void WinogradTiles::multiply(Pass& pass, Index group, Range own, int part) const {
  const Layout& layout = pass.layout;
  const Panel& panel = weights_.panels()[pass.panel];
  ProductJob job{};
  job.run = product_.capacity / WinogradWeights::top(weights_), job.upcoming = &pass.upcoming;
  job.blocks = panel.blocks(), job.block_bytes = layout.lines_stride;
  for (int row = 0; row < 4; ++row) {
    for (Index chunk = 0, word = 0; word < words_; ++chunk, word += layout.chunk) {
      job.offsets = &offsets_[word], job.words = std::min(layout.chunk, words_ - word);
      if (layout.streams) {
        transformed_.transform(part, pass.panel, row, {word, word + job.words}, layout.lines,
                               layout.lines_stride);
      }
      for (int position = 4 * row; position < 4 * row + 4; ++position) {
        const Range needed = pass.tiles.needing(position, own);
        if (needed.begin >= needed.end) continue;
        char* const products = layout.products_of(part, position);
        job.rows = pass.tiles.corners + needed.begin, job.count = needed.end - needed.begin;
        job.shift = position * input_stride_, job.lines = layout.lines_of(part, position);
        job.initial = word ? nullptr : transformed_.initial_sums(part, position, panel);
        job.sums = products + (needed.begin - own.begin) * kSumsRowBytes;
        product_.expanded(job);
        job.sums = products;
        if (carries_) pass.carries.add(*carries_, group, chunk, position, job);
      }
    }
  }
  RemainderJob remainders = transformed_.remainders(part, pass.panel);
  if (remainders.begin == remainders.end) return;
  remainders.inputs = pass.tiles.corners[own.begin], remainders.tiles = own.end - own.begin;
  remainders.tile_bytes = layout.tile_bytes, remainders.input_stride = input_stride_;
  remainders.products = layout.products_of(part, 0),
  remainders.products_stride = layout.products_stride;
  product_.add_remainders(remainders);
}

void WinogradTiles::finish(const Pass& pass, Range own, EpilogueJob& epilogue) const {
  const Layout& layout = pass.layout;
  const Panel& panel = weights_.panels()[pass.panel];
  if (to_bytes_ && panel.outputs == kPanelOutputs) {
    epilogue.count = 4 * (own.end - own.begin),
    epilogue.pixels = pass.tiles.destinations + 4 * own.begin;
    return to_bytes_(layout.products, layout.products_stride, epilogue);
  }
  for (Index tile = own.begin; tile < own.end; tile += kFinishedTiles) {
    const Index count = std::min(kFinishedTiles, own.end - tile);
    for (int part = 0; part < weights_.parts(); ++part) {
      char* sums = layout.sums + part * kFinishedBytes;
      kernels_.transform_sums(layout.products_of(part, 0) + (tile - own.begin) * kSumsRowBytes,
                              layout.products_stride, count, panel.blocks(), sums);
      epilogue.sums[part] = sums;
    }
    epilogue.count = 4 * count, epilogue.pixels = pass.tiles.destinations + 4 * tile;
    finisher_.finish(epilogue);
  }
}

}  // namespace qt
