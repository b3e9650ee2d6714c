#include "winograd_weights.h"

#include <algorithm>
#include <cstring>

namespace qt {
namespace {

// A line of a remainder takes about twice as long as another.
constexpr Index kLinesPerRemainder = 2;

// What a tap counts for at a position. See simd/winograd.h.
int coefficient(int position, int tap) {
  constexpr int kTransform[4][3] = {{1, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 1}};
  return kTransform[position / 4][tap / 3] * kTransform[position % 4][tap % 3];
}

int8_t clamped(int weight) { return static_cast<int8_t>(std::clamp(weight, -INT8_MAX, INT8_MAX)); }

// One position's weights, from the nine taps of a block.
void transform_exactly(const uint8_t* taps, int position, std::vector<int16_t>& exact) {
  std::fill(exact.begin(), exact.end(), 0);
  const size_t size = exact.size();
  for (int tap = 0; tap < 9; ++tap, taps += size) {
    const int16_t sign = coefficient(position, tap);
    int16_t* sums = exact.data();
    for (size_t i = 0; sign && i < size; ++i) sums[i] += sign * static_cast<int8_t>(taps[i]);
  }
}

}  // namespace

WinogradWeights::WinogradWeights(const DotWeights& weights, const Product& product, int zero)
    : weights_(weights) {
  const Index panels = weights.panels().size(), words = weights.words() / 9;
  const Index blocks = weights.panels().back().first_block + weights.panels().back().blocks();
  const size_t most = weights.parts() * blocks * kPositions * words / kLinesPerRemainder;
  std::vector<int8_t> lines;
  for (int part = 0; part < weights.parts(); ++part) {
    initial_[part].resize(kPositions * weights.padded_outputs());
    remainders_[part].resize(panels);
    if (weights.kind() == WordKind::kFloat) continue;
    set_initial_sums(part, product.shift, zero);
    if (9 * weights.top() <= INT8_MAX && !weights.has_patches()) continue;
    patches_[part] = Patches(4 * panels, words);
    for (Index panel = 0; pays_ && panel < panels; ++panel) {
      correct(part, panel, lines);
      pays_ = offsets_.size() <= most;
    }
    patches_[part].close();
  }
  std::copy(lines.begin(), lines.end(), lines_.reserve<int8_t>(lines.size()));
}

void WinogradWeights::set_initial_sums(int part, int shift, int zero) {
  const Index size = weights_.padded_outputs();
  for (int position = 0; position < kPositions; ++position) {
    // Position (1, 1) is the sum of four bytes, and the others are differences plus 128.
    const int gain = shift - (position == 5 ? 4 * zero : 128);
    for (int tap = 0; tap < 9; ++tap) {
      for (Index output = 0; output < size; ++output) {
        initial_[part][position * size + output] +=
            gain * coefficient(position, tap) * weights_.tap_totals(part, tap)[output];
      }
    }
  }
}

// Finds where the transform's kernel misses a weight, as it sees no patches and wraps round.
void WinogradWeights::correct(int part, Index number, std::vector<int8_t>& lines) {
  const Panel& panel = weights_.panels()[number];
  const Index words = weights_.words() / 9, stride = words * kLineBytes;
  Buffer unpacked, transformed;
  const Lines taps = weights_.unpacked(
      part, number, {0, weights_.words()},
      unpacked.reserve<uint8_t>(kPanelBlocks * round_up(weights_.words(), 16) * kLineBytes));
  int8_t* found = transformed.reserve<int8_t>(Patches::kRuns * stride);
  std::vector<int16_t> exact(stride);
  for (int row = 0; row < 4; ++row) {
    weights_.transform(part, panel, row, {0, words}, reinterpret_cast<uint8_t*>(found), stride);
    for (int run = 0; run < Patches::kRuns; ++run) {
      const int position = 4 * row + run / kPanelBlocks, block = run % kPanelBlocks;
      if (block >= panel.blocks()) continue;
      transform_exactly(taps.data + block * taps.block_bytes, position, exact);
      const Index first = offsets_.size();
      for (Index word = 0; word < words; ++word) {
        int16_t* wanted = &exact[word * kLineBytes];
        const int8_t* given = found + run * stride + word * kLineBytes;
        int16_t differences = 0;
        for (int i = 0; i < kLineBytes; ++i)
          differences |= (wanted[i] ^ given[i]) | (given[i] == INT8_MIN);
        if (!differences) continue;
        for (int i = 0; i < kLineBytes; ++i) {
          const int8_t held = clamped(wanted[i]);
          if (held != given[i])
            patches_[part].add(4 * number + row, run, word * kLineBytes + i, held);
          wanted[i] -= held;
        }
        add_remainder(wanted, word, lines);
      }
      const Index count = offsets_.size() - first;
      if (count) remainders_[part][number].push_back({position, block, first, count});
    }
  }
}

// Appends lines for one word until nothing is left of `rest`.
void WinogradWeights::add_remainder(int16_t* rest, Index word, std::vector<int8_t>& lines) {
  while (std::any_of(rest, rest + kLineBytes, [](int16_t weight) { return weight != 0; })) {
    offsets_.push_back(word * kWordBytes);
    for (int i = 0; i < kLineBytes; ++i) rest[i] -= lines.emplace_back(clamped(rest[i]));
  }
}

}  // namespace qt
