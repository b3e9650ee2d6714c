#include "winograd_tiles.h"

namespace qt {
namespace {

// A band of no more tiles is one group. Its weights are transformed a chunk at a time, and never
// leave the level-1 cache.
constexpr Index kMaxStreamedTiles = 18, kStreamedWords = 32;
// Other groups are small, so that their products are still cached when they are transformed.
constexpr Index kGroupTiles = 12;
// The tiles between two epilogues.
constexpr Index kFinishedTiles = 3;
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

  // `job` has the lines of the chunk at `word`, and the sums of the whole group.
  void add(const Kernels& kernels, Index group, Index word, int position,
           const ProductJob& job) const {
    const Index list =
        (group * chunks_ + static_cast<uint32_t>(word) / static_cast<uint32_t>(chunk_)) *
            kPositions +
        position;
    kernels.add_carries(entries_ + list * capacity_, ends_[list], job);
  }

 private:
  const Index groups_, words_, chunk_, chunks_, capacity_;
  uint32_t *entries_ = nullptr, **ends_ = nullptr;
};

// A tile on an odd edge lacks its right or its lower outputs, and needs no product of the last
// column or row of positions. Tiles are sorted so that those which need one follow each other.
struct WinogradTiles::Tiles {
  const uint8_t** corners;
  Index* destinations;  // of each tile's four outputs among `pixels`, or -1
  Range pixels, with_right, with_lower;

  Range needing(int position, Range group) const {
    if (position % 4 == 3) group = overlap(group, with_right);
    return position / 4 == 3 ? overlap(group, with_lower) : group;
  }
  static Range overlap(Range a, Range b) {
    return {std::max(a.begin, b.begin), std::min(a.end, b.end)};
  }
};

struct WinogradTiles::Group {
  Range tiles;
  const uint8_t* const* inputs;  // by tile of the band
  char* products;                // [positions][tiles], `products_stride` apart
  Index products_stride;
  bool streams;
  uint8_t* lines;  // [rows][4][kPanelBlocks], `lines_stride` apart, with one row if it streams
  Index lines_stride;
  Upcoming* upcoming;
  const CarryLists& carries;
  Index number;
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

bool WinogradTiles::run(const BandTask& task, const WindowGrid& grid) const {
  Scratch& scratch = Scratch::of_this_thread();
  const Tiles tiles = place_tiles(task, grid);
  const Index count = task.band.places, parts = weights_.parts();
  const bool streams = count <= kMaxStreamedTiles,
             has_one_panel = task.panels.end - task.panels.begin == 1;
  const Index most = streams ? count : kGroupTiles;
  const Index groups = ceil_div(count, most);
  CarryLists carries(groups, most, words_, streams ? kStreamedWords : words_);
  if (carries_ && !carries.find(*carries_, tiles.corners, count, task.band.pitch)) return false;
  // Odd numbers of lines spread over the cache's sets.
  const Index tile_bytes = kPositions * input_stride_ + kLineBytes;
  const Index lines_stride =
      ((streams ? std::min(words_, kStreamedWords) : words_) + 1) * kLineBytes;
  const Index products_stride = most * kSumsRowBytes + kLineBytes,
              row_bytes = Patches::kRuns * lines_stride;
  const Index sums_bytes = 4 * kFinishedTiles * kSumsRowBytes,
              products_bytes = kPositions * products_stride;
  uint8_t* inputs = scratch.tiles.reserve<uint8_t>((has_one_panel ? most : count) * tile_bytes);
  uint8_t* lines = scratch.totals.reserve<uint8_t>((streams ? 1 : 4 * parts) * row_bytes);
  char* sums = scratch.sums.reserve<char>(parts * (sums_bytes + products_bytes));
  char* products = sums + parts * sums_bytes;

  for (Index number = task.panels.begin; number < task.panels.end; ++number) {
    const Panel& panel = weights_.panels()[number];
    for (int row = 0; !streams && row < 4 * parts; ++row) {
      transformed_.transform(row / 4, number, row % 4, {0, words_}, lines + row * row_bytes,
                             lines_stride);
    }
    const Finisher::Patch patch{task.call, task.pixels.rows * task.pixels.columns, panel,
                                tiles.pixels};
    Upcoming upcoming = weights_.after(number, task.panels);
    EpilogueJob epilogue = finisher_.open(patch, step_);
    for (Index group = 0; group < groups; ++group) {
      const auto [first, end] = group_of(group, groups, count);
      // A tile's transformed input takes its corner's place. With one panel it need not outlast its
      // group.
      for (Index tile = first; number == task.panels.begin && tile < end; ++tile) {
        uint8_t* target = inputs + (has_one_panel ? tile - first : tile) * tile_bytes;
        kernels_.transform_input(tiles.corners[tile], words_ * kWordBytes, task.band.pitch, target,
                                 input_stride_);
        tiles.corners[tile] = target;
      }
      for (int part = 0; part < parts; ++part) {
        multiply(tiles,
                 {{first, end},
                  tiles.corners,
                  products + part * products_bytes,
                  products_stride,
                  streams,
                  lines + (streams ? 0 : 4 * part * row_bytes),
                  lines_stride,
                  &upcoming,
                  carries,
                  group},
                 part, number);
      }
      if (to_bytes_ && panel.outputs == kPanelOutputs) {
        epilogue.count = 4 * (end - first), epilogue.pixels = tiles.destinations + 4 * first;
        to_bytes_(products, products_stride, epilogue);
        continue;
      }
      for (Index tile = first; tile < end; tile += kFinishedTiles) {
        const Index finished = std::min(kFinishedTiles, end - tile);
        for (int part = 0; part < parts; ++part) {
          epilogue.sums[part] = sums + part * sums_bytes;
          kernels_.transform_sums(products + part * products_bytes + (tile - first) * kSumsRowBytes,
                                  products_stride, finished, panel.blocks(),
                                  sums + part * sums_bytes);
        }
        epilogue.count = 4 * finished, epilogue.pixels = tiles.destinations + 4 * tile;
        finisher_.finish(epilogue);
      }
    }
    finisher_.close(patch, epilogue);
  }
  return true;
}

void WinogradTiles::multiply(const Tiles& tiles, const Group& group, int part, Index number) const {
  const Panel& panel = weights_.panels()[number];
  ProductJob job{};
  job.run = product_.capacity / WinogradWeights::top(weights_),
  job.block_bytes = group.lines_stride;
  const auto run_at = [&](int position, int block) {
    const Range needed = tiles.needing(position, group.tiles);
    if (needed.begin >= needed.end) return;
    job.rows = group.inputs + needed.begin, job.count = needed.end - needed.begin;
    job.shift = position * input_stride_;
    job.sums = group.products + position * group.products_stride +
               (needed.begin - group.tiles.begin) * kSumsRowBytes + block * kLineBytes;
    product_.expanded(job);
  };
  job.blocks = panel.blocks(), job.upcoming = group.upcoming;
  const Index chunk = group.streams ? kStreamedWords : words_;
  for (int row = 0; row < 4; ++row) {
    for (Index word = 0; word < words_; word += chunk) {
      job.offsets = &offsets_[word], job.words = std::min(chunk, words_ - word);
      if (group.streams) {
        transformed_.transform(part, number, row, {word, word + job.words}, group.lines,
                               group.lines_stride);
      }
      for (int position = 4 * row; position < 4 * row + 4; ++position) {
        job.lines = group.lines +
                    (group.streams ? position % 4 : position) * kPanelBlocks * group.lines_stride;
        job.initial = word ? nullptr : transformed_.initial_sums(part, position, panel);
        run_at(position, 0);
        if (!carries_) continue;
        job.sums = group.products + position * group.products_stride;
        group.carries.add(*carries_, group.number, word, position, job);
      }
    }
  }
  job.blocks = 1, job.initial = nullptr;
  for (const WinogradWeights::Remainder& remainder : transformed_.remainders(part, number)) {
    job.offsets = transformed_.remainder_offsets() + remainder.first, job.words = remainder.count;
    job.lines = transformed_.remainder_lines() + remainder.first * kLineBytes;
    run_at(remainder.position, remainder.block);
  }
}

}  // namespace qt
