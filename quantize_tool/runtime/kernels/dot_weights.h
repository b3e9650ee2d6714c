// A layer's weights, repacked once for the dot products.
#pragma once

#include "buffer.h"
#include "operation.h"
#include "patches.h"

namespace qt {

// What a word of input holds.
enum class WordKind { kFloat, kLevels, kBits };

// Up to kPanelOutputs outputs that read the same channels.
struct Panel {
  Index first_output, outputs, first_block, first_channel;

  int blocks() const { return static_cast<int>(ceil_div(outputs, kBlockOutputs)); }
};

// Some words of a panel's weights, unpacked.
struct Lines {
  const uint8_t* data;
  Index block_bytes;
};

// Whether the layer's words can be bits: binary weights and inputs, and enough channels.
bool counts_bits(const LayerSpec& spec);

// A window is read in segments, each a run of whole words with weights of 0 past its end: a row of
// the window where its pixels adjoin, and else one tap.
//
// The products need w[o][k] = scale[o] * value(code), with the same values for every output. Where
// no values do that, there are two parts: one of the positive codes, and one of the negative.
class DotWeights {
 public:
  DotWeights(const LayerSpec& spec, const Window& vertical, const Window& horizontal,
             const Kernels& kernels);

  WordKind kind() const { return kind_; }
  bool is_depthwise() const { return is_depthwise_; }
  int parts() const { return parts_; }
  // The largest magnitude of a value.
  int top() const { return top_; }
  // The values are already this many bits left of the layer's whole scales.
  int shift() const { return shift_; }
  Index words() const { return words_; }
  const std::vector<Panel>& panels() const { return panels_; }
  // The bytes of this many channels of input.
  Index bytes_of(Index channels) const;
  // Whether a window's last word can reach past the window.
  bool overreads() const { return overreads_; }
  // From a window's corner to each of its words.
  void write_offsets(Index pitch, Index* offsets) const;

  // Large layers stay packed in fields of 2 or 4 bits, and the others have 0 here.
  int field_bits() const { return field_bits_; }
  // Whether some codes are too large for their fields. `packed` and `transform` then clip them.
  bool has_patches() const { return !patches_.empty(); }
  const Codebook& codebook(int part) const { return codebooks_[part]; }
  Lines packed(const Panel& panel) const;
  // `words` must start at a multiple of 16. `scratch` is used if the layer is
  // packed, and has room for the blocks' words, rounded up to 16.
  Lines unpacked(int part, Index panel, Range words, uint8_t* scratch) const;

  // The weights of the next of these panels, if there is one.
  Upcoming after(Index panel, Range panels) const;

  // Writes some words of one row of Winograd's positions, as lines [4][kPanelBlocks] that
  // are `stride` bytes apart.
  void transform(int part, const Panel& panel, int row, Range words, uint8_t* target,
                 Index stride) const;

  // By output, and padded to be read a vector at a time.
  const std::vector<float>& scales(int part) const { return scales_[part]; }
  // The sum of the values at one tap. Empty for floats.
  const int32_t* tap_totals(int part, Index tap) const {
    return &tap_totals_[part][tap * padded_outputs_];
  }
  Index padded_outputs() const { return padded_outputs_; }

 private:
  void choose_values(const LayerSpec& spec);
  void choose_layout(const LayerSpec& spec);
  void choose_fields(const LayerSpec& spec);
  void clip_to_fields(Index panel, Index lane, std::vector<int8_t>& codes);
  void store(const LayerSpec& spec);
  void store_fields(const int8_t* codes, uint8_t* lane) const;
  void store_values(int part, const int8_t* codes, int lane, uint8_t* block) const;
  void expand_for_good();

  // How far ahead to prefetch, given the block after a panel, unless the products do it.
  Index to_next_panel(Index end_block) const {
    if (kind_ == WordKind::kLevels && kernels_.level_products[0].prefetches) return 0;
    return end_block + kPanelBlocks <= blocks_ ? kPanelBlocks * block_bytes_ : 0;
  }
  float value(int part, int code) const { return code * (code > 0 ? above_ : below_)[part]; }
  int words_per_line() const { return (kind_ == WordKind::kFloat ? 32 : 8) / field_bits_; }

  const Kernels& kernels_;
  const Window vertical_, horizontal_;
  const Index channels_, taps_, padded_outputs_;
  WordKind kind_ = WordKind::kLevels;
  bool is_depthwise_ = false, overreads_ = false;
  int parts_ = 1, top_ = 1, shift_ = 0, field_bits_ = 0, lowest_code_ = 0;
  float above_[kMaxParts] = {1, 0}, below_[kMaxParts] = {1, 0};
  // Narrow groups are merged, with weights of 0 between them, until they fill a block.
  Index merged_groups_ = 1;
  Index segment_taps_ = 1, segment_codes_ = 0, words_ = 0, blocks_ = 0, block_bytes_ = 0;
  std::vector<Panel> panels_;
  Codebook codebooks_[kMaxParts] = {};
  Buffer lines_[kMaxParts];  // while packed, the first serves both parts
  Patches patches_;
  std::vector<float> scales_[kMaxParts];
  std::vector<int32_t> tap_totals_[kMaxParts];
};

}  // namespace qt
