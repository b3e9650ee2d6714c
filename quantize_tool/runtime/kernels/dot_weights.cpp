#include "dot_weights.h"

#include <algorithm>
#include <cstring>

#include "layer.h"
#include "quantizer.h"

namespace qt {
namespace {

// Weights that take no more than this are unpacked once, at load.
constexpr Index kMaxUnpackedBytes = 96 << 10;
// At most one weight in so many may need a patch. Under Winograd's transform each makes about
// seven.
constexpr Index kWeightsPerPatch = 64, kWinogradWeightsPerPatch = 200;

}  // namespace

bool counts_bits(const LayerSpec& spec) {
  const std::optional<WholeScales> whole = spec.whole_scales();
  return spec.variant.format->base == 2 && spec.variant.input == Input::kBinary && whole &&
         whole->positive * whole->negative == 1 && spec.group == 1 &&
         spec.channels() >= kBitChannels;
}

DotWeights::DotWeights(const LayerSpec& spec, const Window& vertical, const Window& horizontal,
                       const Kernels& kernels)
    : kernels_(kernels),
      vertical_(vertical),
      horizontal_(horizontal),
      channels_(spec.channels()),
      taps_(vertical.size * horizontal.size),
      padded_outputs_(round_up(spec.outputs(), kBlockOutputs) + kBlockOutputs) {
  choose_values(spec);
  choose_layout(spec);
  store(spec);
  if (field_bits_ && parts_ * blocks_ * words_ * kLineBytes <= kMaxUnpackedBytes) expand_for_good();
}

void DotWeights::choose_values(const LayerSpec& spec) {
  const WeightFormat& format = *spec.variant.format;
  scales_[0] = padded(spec.positive_scale.data, spec.outputs());
  top_ = format.base == 256 ? std::max(spec.largest_code(), 1) : format.top;
  const bool floats = spec.variant.input == Input::kFloat;
  if (const std::optional<WholeScales> whole = spec.whole_scales()) {
    above_[0] = whole->positive, below_[0] = whole->negative;
    top_ *= std::max(whole->positive, whole->negative);
    for (float& scale : scales_[0]) scale /= whole->positive;
    // Product::to_bytes takes any weight and cannot shift. Winograd is better off with small ones.
    if (spec.variant.gives_bytes() && kernels_.level_products[0].to_bytes &&
        !may_use_winograd(spec, kernels_)) {
      shift_ = __builtin_ctz(spec.factors[0] | spec.factors[1]);
      above_[0] *= 1 << shift_, below_[0] *= 1 << shift_, top_ <<= shift_;
    }
  } else if (const std::optional<float> ratio = spec.common_ratio(); ratio && floats) {
    below_[0] = *ratio;
  } else {
    parts_ = 2, below_[0] = 0, below_[1] = 1;
    scales_[1] = padded(spec.negative_scale.data, spec.outputs());
  }
  kind_ = floats ? WordKind::kFloat : counts_bits(spec) ? WordKind::kBits : WordKind::kLevels;
}

void DotWeights::choose_layout(const LayerSpec& spec) {
  const Index group_outputs = spec.outputs() / spec.group, group_channels = spec.weight_shape[1];
  is_depthwise_ =
      kind_ == WordKind::kLevels && spec.group > 1 && group_outputs * group_channels == 1;
  if (is_depthwise_) {
    merged_groups_ = spec.group;
    segment_codes_ = 1, words_ = taps_;
    overreads_ = channels_ % kBlockOutputs != 0;
  } else {
    // A float weight of 0 would still let a NaN into the other group.
    for (Index count = 2; kind_ != WordKind::kFloat && count * group_outputs <= kBlockOutputs;
         ++count) {
      if (spec.group % count == 0) merged_groups_ = count;
    }
    const Index channels = merged_groups_ * group_channels;
    const bool adjoin = channels == channels_ && horizontal_.dilation == 1;
    segment_taps_ = adjoin && kind_ != WordKind::kBits ? horizontal_.size : 1;
    const Index unit = kind_ == WordKind::kFloat  ? 1
                       : kind_ == WordKind::kBits ? kBitChannels
                                                  : kWordBytes;
    segment_codes_ = round_up(segment_taps_ * channels, unit);
    overreads_ = segment_codes_ != segment_taps_ * channels;
    words_ = taps_ / segment_taps_ * bytes_of(segment_codes_) / kWordBytes;
    if (kind_ != WordKind::kBits) choose_fields(spec);
  }
  block_bytes_ = (field_bits_ ? ceil_div(words_, words_per_line()) : words_) * kLineBytes;
  const Index outputs = merged_groups_ * group_outputs;
  for (Index group = 0; group < spec.group / merged_groups_; ++group) {
    for (Index first = 0; first < outputs; first += kPanelOutputs) {
      panels_.push_back({group * outputs + first, std::min<Index>(kPanelOutputs, outputs - first),
                         blocks_, is_depthwise_ ? first : group * merged_groups_ * group_channels});
      blocks_ += panels_.back().blocks();
    }
  }
  for (int part = 0; field_bits_ && part < parts_; ++part) {
    const auto weight = [&](int field) {
      return value(part, std::min(field % (1 << field_bits_) + lowest_code_, -lowest_code_));
    };
    for (int i = 0; i < 16; ++i) codebooks_[part].floats[i] = weight(i);
    for (int i = 0; kind_ == WordKind::kLevels && i < kLineBytes; ++i) {
      codebooks_[part].lower[i] = static_cast<int8_t>(static_cast<int>(weight(i % 16)));
      codebooks_[part].upper[i] = static_cast<int8_t>(static_cast<int>(weight(i % 16 / 4)));
    }
  }
}

// A large convolution of 8-bit codes takes narrower fields, if few of its codes need a patch there.
void DotWeights::choose_fields(const LayerSpec& spec) {
  int top = spec.variant.format->top;
  const Index count = spec.outputs() * spec.depth();
  const bool is_large_conv = spec.variant.spatial_axes > 0 && count > kMaxUnpackedBytes;
  if (top > 7 && parts_ == 1 && is_large_conv && words_ <= Patches::kMaxWords) {
    const Index most =
        count / (may_use_winograd(spec, kernels_) ? kWinogradWeightsPerPatch : kWeightsPerPatch);
    for (const int narrower : {7, 1}) {
      const auto is_beyond = [&](uint8_t code) {
        return static_cast<uint8_t>(code + narrower) > 2 * narrower;
      };
      if (std::count_if(spec.packed.data, spec.packed.data + count, is_beyond) > most) break;
      top = narrower;
    }
  }
  if (top <= 7) field_bits_ = top == 1 ? 2 : 4, lowest_code_ = -top;
}

void DotWeights::clip_to_fields(Index panel, Index lane, std::vector<int8_t>& codes) {
  const int top = -lowest_code_;
  for (Index k = 0, size = codes.size(); k < size; ++k) {
    if (std::abs(codes[k]) <= top) continue;
    const Index byte =
        k / kWordBytes * kLineBytes + lane % kBlockOutputs * kWordBytes + k % kWordBytes;
    patches_.add(panel, lane / kBlockOutputs, byte, static_cast<int8_t>(value(0, codes[k])));
    codes[k] = std::clamp<int>(codes[k], -top, top);
  }
}

Index DotWeights::bytes_of(Index channels) const {
  if (kind_ == WordKind::kBits) return round_up(channels, kBitChannels) / kernels_.bits_per_byte;
  return kind_ == WordKind::kFloat ? channels * kWordBytes : channels;
}

void DotWeights::store(const LayerSpec& spec) {
  const Index group_outputs = spec.outputs() / spec.group, group_channels = spec.weight_shape[1];
  const Index merged = is_depthwise_ ? 1 : merged_groups_;
  uint8_t* lines[kMaxParts] = {};
  for (int part = 0; part < parts_; ++part) {
    if (part == 0 || !field_bits_)
      lines[part] = lines_[part].reserve<uint8_t>(blocks_ * block_bytes_);
    if (kind_ != WordKind::kFloat) tap_totals_[part].resize(taps_ * padded_outputs_);
  }
  std::vector<int8_t> row(spec.depth());
  std::vector<int8_t> codes(round_up(taps_ / segment_taps_ * segment_codes_, 16));
  const bool clips = field_bits_ && spec.variant.format->top > -lowest_code_;
  if (clips) patches_ = Patches(panels_.size(), words_);
  for (const Panel& panel : panels_) {
    for (Index i = 0; i < panel.outputs; ++i) {
      const Index output = panel.first_output + i;
      spec.unpack_row(output, row.data());
      if (merged > 1) std::fill(codes.begin(), codes.end(), 0);
      for (Index tap = 0; tap < taps_; ++tap) {
        int8_t* target = &codes[tap / segment_taps_ * segment_codes_ +
                                (tap % segment_taps_ * merged + output / group_outputs % merged) *
                                    group_channels];
        if (taps_ == 1) std::copy(row.begin(), row.end(), target);
        for (Index c = 0; taps_ > 1 && c < group_channels; ++c) target[c] = row[c * taps_ + tap];
        int32_t above = 0, total = 0;
        for (Index c = 0; c < group_channels; ++c)
          above += std::max<int8_t>(target[c], 0), total += target[c];
        for (int part = 0; kind_ != WordKind::kFloat && part < parts_; ++part) {
          tap_totals_[part][tap * padded_outputs_ + output] =
              static_cast<int>(above_[part]) * above +
              static_cast<int>(below_[part]) * (total - above);
        }
      }
      const Index block = (panel.first_block + i / kBlockOutputs) * block_bytes_;
      if (clips) clip_to_fields(&panel - panels_.data(), i, codes);
      if (field_bits_)
        store_fields(codes.data(), lines[0] + block + i % kBlockOutputs * kWordBytes);
      for (int part = 0; !field_bits_ && part < parts_; ++part) {
        store_values(part, codes.data(), i % kBlockOutputs, lines[part] + block);
      }
    }
  }
  patches_.close();
}

void DotWeights::store_fields(const int8_t* codes, uint8_t* lane) const {
  const int bits = field_bits_, count = words_per_line(), lowest = lowest_code_;
  const bool floats = kind_ == WordKind::kFloat;
  for (const uint8_t* end = lane + block_bytes_; lane != end; lane += kLineBytes) {
    uint32_t word = 0;
    for (int i = 0; i < count; ++i, codes += floats ? 1 : kWordBytes) {
      uint32_t fields = *codes - lowest;
      if (!floats) {  // four bytes at once; clearing each top bit stops a carry
        std::memcpy(&fields, codes, kWordBytes);
        fields = ((fields & 0x7f7f7f7f) + 0x01010101u * -lowest) & 0x0f0f0f0f;
      }
      word |= fields << bits * i;
    }
    std::memcpy(lane, &word, kWordBytes);
  }
}

void DotWeights::store_values(int part, const int8_t* codes, int lane, uint8_t* block) const {
  std::vector<uint8_t> words(words_ * kWordBytes);
  const auto byte_of = [&](int8_t code) { return static_cast<int8_t>(value(part, code)); };
  if (kind_ == WordKind::kBits) {
    std::vector<uint8_t> levels(taps_ * segment_codes_);
    std::transform(codes, codes + levels.size(), levels.begin(),
                   [](int8_t code) { return code > 0 ? 2 : 0; });
    kernels_.pack_bits(levels.data(), levels.size(), words.data());
  } else if (is_depthwise_) {
    for (Index tap = 0; tap < taps_; ++tap)
      words[tap * kWordBytes + lane % 4] = byte_of(codes[tap]);
    const int channel = lane % kernels_.lanes;
    lane -= channel;
    while (depthwise_channel(lane % kernels_.lanes, kernels_.lanes) != channel) ++lane;
  } else {
    std::transform(codes, codes + words.size(), words.begin(), byte_of);
  }
  for (Index k = 0; k < words_; ++k) {
    std::memcpy(block + k * kLineBytes + lane * kWordBytes, &words[k * kWordBytes], kWordBytes);
  }
}

void DotWeights::expand_for_good() {
  Buffer expanded[kMaxParts];
  Index block_bytes = 0;
  for (int part = 0; part < parts_; ++part) {
    uint8_t* lines = expanded[part].reserve<uint8_t>(blocks_ * round_up(words_, 16) * kLineBytes);
    for (size_t panel = 0; panel < panels_.size(); ++panel) {
      block_bytes = unpacked(part, panel, {0, words_}, lines).block_bytes;
      lines += panels_[panel].blocks() * block_bytes;
    }
  }
  std::move(expanded, expanded + kMaxParts, lines_);
  field_bits_ = 0, block_bytes_ = block_bytes;
}

void DotWeights::write_offsets(Index pitch, Index* offsets) const {
  const Index segment_words = words_ / (taps_ / segment_taps_), pixel_bytes = bytes_of(channels_);
  for (Index row = 0; row < vertical_.size; ++row) {
    for (Index column = 0; column < horizontal_.size; column += segment_taps_) {
      const Index start =
          row * vertical_.dilation * pitch + column * horizontal_.dilation * pixel_bytes;
      for (Index k = 0; k < segment_words; ++k) *offsets++ = start + k * kWordBytes;
    }
  }
}

void DotWeights::transform(int part, const Panel& panel, int row, Range words, uint8_t* target,
                           Index stride) const {
  const WordKernels& kernels = kind_ == WordKind::kFloat ? kernels_.on_floats : kernels_.on_levels;
  const Index per_line = field_bits_ ? words_per_line() : 1, count = words.end - words.begin;
  const uint8_t* source = lines_[field_bits_ ? 0 : part].data<uint8_t>() +
                          panel.first_block * block_bytes_ + words.begin / per_line * kLineBytes;
  WeightsTransformJob job{source,
                          block_bytes_ / 9,
                          to_next_panel(panel.first_block + panel.blocks()),
                          &codebooks_[part],
                          count,
                          row,
                          target,
                          kPanelBlocks * stride};
  for (int block = 0; block < panel.blocks(); ++block) {
    kernels.transform_weights[field_bits_ / 2](job);
    job.first_tap += block_bytes_, job.target += stride;
  }
}

Upcoming DotWeights::after(Index panel, Range panels) const {
  if (panel + 1 == panels.end) return {};
  const Panel& next = panels_[panel + 1];
  const auto first = reinterpret_cast<uintptr_t>(packed(next).data);
  return {first, first + next.blocks() * block_bytes_};
}

Lines DotWeights::packed(const Panel& panel) const {
  return {lines_[0].data<uint8_t>() + panel.first_block * block_bytes_, block_bytes_};
}

Lines DotWeights::unpacked(int part, Index number, Range words, uint8_t* scratch) const {
  const Panel& panel = panels_[number];
  const Index start = panel.first_block * block_bytes_, length = words.end - words.begin;
  const Index ahead = to_next_panel(panel.first_block + panel.blocks());
  if (!field_bits_)
    return {lines_[part].data<uint8_t>() + start + words.begin * kLineBytes, block_bytes_};
  const WordKernels& kernels = kind_ == WordKind::kFloat ? kernels_.on_floats : kernels_.on_levels;
  const Index per_line = words_per_line(), count = ceil_div(length, per_line);
  const uint8_t* source = lines_[0].data<uint8_t>() + start + words.begin / per_line * kLineBytes;
  const Index block_bytes = count * per_line * kLineBytes;
  for (int block = 0; block < panel.blocks(); ++block) {
    kernels.expand[field_bits_ / 4](codebooks_[part], source + block * block_bytes_, count, ahead,
                                    scratch + block * block_bytes);
  }
  patches_.apply(number, words, scratch, block_bytes);
  return {scratch, block_bytes};
}

}  // namespace qt
