#include "tight_weights.h"

#include <algorithm>
#include <cstring>

#include "large_pages.h"

namespace qt {
namespace {

// An excess takes four bytes, and as long to multiply as it takes to fetch the rest of these.
constexpr Index kExcessBytes = 32;

// A block's codes as lines of bytes, with zeros past the layer's edges.
void lay_out(const LayerSpec& spec, Index first_output, std::vector<int8_t>& lines) {
  const Index depth = spec.depth(), whole = depth / kWordBytes * kWordBytes;
  std::fill(lines.begin(), lines.end(), 0);
  for (Index lane = 0; lane < kBlockOutputs && first_output + lane < spec.outputs(); ++lane) {
    const uint8_t* row = spec.packed.data + (first_output + lane) * depth;
    int8_t* target = &lines[lane * kWordBytes];
    for (Index k = 0; k < whole; k += kWordBytes)
      std::memcpy(target + k * kBlockOutputs, row + k, kWordBytes);
    if (whole < depth) std::memcpy(target + whole * kBlockOutputs, row + whole, depth - whole);
  }
}

// How many codes of a line are too large for the width.
uint8_t count_beyond(const int8_t* line, int width) {
  const uint8_t lift = tight_lift(width), last = 2 * lift - 1;
  uint8_t count = 0;
  for (int i = 0; i < kLineBytes; ++i) count += static_cast<uint8_t>(line[i] + lift) > last;
  return count;
}

TightWeights::Entry cheapest_width(const std::vector<int8_t>& lines) {
  const Index size = lines.size();
  int8_t least = 0, most = 0;
  for (const int8_t code : lines) least = std::min(least, code), most = std::max(most, code);
  const auto top = static_cast<uint8_t>(std::max<int>({1, most, -least}));
  TightWeights::Entry best{nullptr, 0, kTightWidthCount - 1, top};
  Index best_bytes = size;
  for (int kind = kTightWidthCount - 2; kind >= 0; --kind) {
    Index count = 0;
    for (Index at = 0; at < size; at += kLineBytes)
      count += count_beyond(&lines[at], kTightWidths[kind]);
    const Index bytes = size * kTightWidths[kind] / 8 + count * kExcessBytes;
    if (count * kExcessBytes > best_bytes) break;
    if (bytes < best_bytes) best.excesses = count, best.kind = kind, best_bytes = bytes;
  }
  return best;
}

void clip(std::vector<int8_t>& lines, int width, Excess* excess) {
  const int lift = tight_lift(width);
  for (Index word = 0; word < static_cast<Index>(lines.size()) / kLineBytes; ++word) {
    int8_t* line = &lines[word * kLineBytes];
    for (int i = 0, left = count_beyond(line, width); left > 0; ++i) {
      const int kept = std::clamp<int>(line[i], -lift, lift - 1);
      if (kept == line[i]) continue;
      *excess++ = {static_cast<uint16_t>(word * kWordBytes + i % kWordBytes),
                   static_cast<uint8_t>(i / kWordBytes), static_cast<int8_t>(line[i] - kept)};
      line[i] = kept, --left;
    }
  }
}

void add_up_fields(const std::vector<int8_t>& lines, int width, int32_t* totals) {
  int32_t sums[kLineBytes] = {};
  for (size_t at = 0; at < lines.size(); at += kLineBytes) {
    for (int i = 0; i < kLineBytes; ++i) sums[i] += lines[at + i];
  }
  const int32_t lifts = lines.size() / kLineBytes * tight_lift(width);
  for (int i = 0; i < kLineBytes; ++i) totals[i / kWordBytes] += sums[i] + lifts;
}

// `target` is zeroed.
void pack_group(const int8_t* codes, int width, uint8_t* target) {
  if (width == 8) return void(std::memcpy(target, codes, kGroupWords * kLineBytes));
  constexpr uint64_t kEach = 0x0101010101010101;
  for (int word = 0; word < kGroupWords; ++word) {
    uint64_t fields[kLineBytes / 8], packed[kLineBytes / 8];
    std::memcpy(fields, codes + word * kLineBytes, kLineBytes);
    for (uint64_t& field : fields) field ^= kEach * tight_lift(width);  // adds it, in `width` bits
    for (const int part : {4, 2, 1}) {
      if (!(width & part)) continue;
      const int start = tight_start(width, part);
      uint8_t* line = target + (start + word * part / 8) * kLineBytes;
      std::memcpy(packed, line, kLineBytes);
      for (int i = 0; i < kLineBytes / 8; ++i)
        packed[i] |= (fields[i] >> start & kEach * ((1 << part) - 1)) << word * part % 8;
      std::memcpy(line, packed, kLineBytes);
    }
  }
}

}  // namespace

TightWeights::TightWeights(const LayerSpec& spec) : groups_(ceil_div(spec.depth(), kGroupInputs)) {
  const Index outputs = spec.outputs();
  std::vector<int8_t> lines(groups_ * kGroupWords * kLineBytes);
  Index total_bytes = 0;
  for (Index first = 0; first < outputs; first += kBlockOutputs) {
    lay_out(spec, first, lines);
    total_bytes += bytes(entries_.emplace_back(cheapest_width(lines)));
  }
  memory_ = on_large_pages(total_bytes);
  uint8_t* next = memory_.get();
  for (Index first = 0; first < outputs; first += kBlockOutputs) {
    Entry& entry = entries_[first / kBlockOutputs];
    TightBlock* block = new (next) TightBlock{};
    entry.block = block;
    for (Index lane = 0; lane < kBlockOutputs && first + lane < outputs; ++lane) {
      block->scales[lane] = spec.positive_scale.data[first + lane];
      block->bias[lane] = spec.bias.data[first + lane];
    }
    lay_out(spec, first, lines);
    uint8_t* target = next + sizeof(TightBlock);
    if (entry.excesses)
      clip(lines, entry.width(), reinterpret_cast<Excess*>(target + line_bytes(entry)));
    add_up_fields(lines, entry.width(), block->totals);
    for (Index group = 0; group < groups_; ++group) {
      pack_group(&lines[group * kGroupWords * kLineBytes], entry.width(),
                 target + group * entry.width() * kLineBytes);
    }
    next += bytes(entry);
  }
}

void TightWeights::add_up_codes(const Entry& entry, int32_t* totals) const {
  const int32_t lifts = groups_ * kGroupInputs * tight_lift(entry.width());
  for (int lane = 0; lane < kBlockOutputs; ++lane) totals[lane] = entry.block->totals[lane] - lifts;
  std::for_each_n(excesses(entry), entry.excesses,
                  [=](const Excess& excess) { totals[excess.lane] += excess.amount; });
}

}  // namespace qt
