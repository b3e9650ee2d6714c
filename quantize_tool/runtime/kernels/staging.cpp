#include "staging.h"

#include <cstring>

namespace qt {
namespace {

// Floats with their channels first are transposed about this many at a time.
constexpr Index kTransposedFloats = 8192, kMinTransposedPixels = 32;

}  // namespace

Stager::Stager(const LayerSpec& spec, const DotWeights& weights, const Kernels& kernels)
    : kernels_(kernels),
      variant_(spec.variant),
      kind_(weights.kind()),
      channels_(spec.channels()),
      pixel_bytes_(weights.bytes_of(channels_)),
      quantizer_(spec, StoredQuantizer::kBytes) {}

Index Stager::pitch(const WindowGrid& grid) const {
  // Whole packed lines of words, and an odd number of cache lines to spread rows over the sets.
  if (variant_.spatial_axes == 0) return (ceil_div(pixel_bytes_, kLineBytes) | 1) * kLineBytes;
  const Window& window = grid.horizontal;
  const Index reach = (grid.columns - 1) * window.stride + window.span();
  return element_count({std::max(reach, window.pad_before + grid.images.width), pixel_bytes_});
}

Band Stager::stage(const void* x, const WindowGrid& grid, Range strips, bool may_borrow) const {
  Scratch& scratch = Scratch::of_this_thread();
  const Window &vertical = grid.vertical, &horizontal = grid.horizontal;
  const Index count = strips.end - strips.begin, height = grid.images.height;
  const Index first_image = strips.begin / grid.rows, last_image = (strips.end - 1) / grid.rows;
  const bool borrows =
      may_borrow && variant_.takes_levels && kind_ == WordKind::kLevels &&
      vertical.pad_before + vertical.pad_after + horizontal.pad_before + horizontal.pad_after == 0;
  const uint8_t** corners = scratch.corners.reserve<const uint8_t*>(count * grid.columns);
  float* steps = variant_.scales_each_row() ? scratch.steps.reserve<float>(count) : nullptr;
  Band band{corners, count * grid.columns, pitch(grid), steps, false};
  const Index images = last_image - first_image + 1;
  const Index rows = (count - images) * vertical.stride + images * vertical.span();
  uint8_t* target =
      borrows ? nullptr : scratch.inputs.reserve<uint8_t>(element_count({rows, band.pitch}));

  for (Index image = first_image; image <= last_image; ++image) {
    const Index first = std::max<Index>(strips.begin - image * grid.rows, 0);
    const Index end = std::min(strips.end - image * grid.rows, grid.rows);
    const Range read{vertical.input_at(first, 0),
                     vertical.input_at(end - 1, vertical.size - 1) + 1};
    const Index bytes = (read.end - read.begin) * band.pitch;
    const uint8_t* top = target;
    if (borrows) {
      top = static_cast<const uint8_t*>(x) + (image * height + read.begin) * band.pitch;
      band.has_nan |= !variant_.takes_bytes() && kernels_.has_nan(top, bytes);
    } else {
      band.has_nan |= stage_rows(x, grid, image, read, target, steps);
      target += bytes;
    }
    const Index step = horizontal.stride * pixel_bytes_, columns = grid.columns;
    for (Index row = 0; row < end - first; ++row) {
      const uint8_t* left = top + row * vertical.stride * band.pitch;
      for (Index column = 0; column < columns; ++column, left += step) *corners++ = left;
    }
  }
  return band;
}

bool Stager::stage_rows(const void* x, const WindowGrid& grid, Index image, Range rows,
                        uint8_t* target, float* steps) const {
  const Index height = grid.images.height, width = grid.images.width, pitch = this->pitch(grid);
  if (steps) {  // What lies past a row's end meets only weights of 0.
    kernels_.quantize_rows(quantizer_, static_cast<const float*>(x) + rows.begin * channels_,
                           rows.end - rows.begin, channels_, target, pitch, steps);
    return false;
  }
  const Index begin = std::clamp<Index>(0, rows.begin, rows.end),
              end = std::clamp(height, begin, rows.end);
  const Index left = grid.horizontal.pad_before * pixel_bytes_, used = width * pixel_bytes_;
  const int padding = kind_ == WordKind::kLevels ? zero() : 0;
  std::memset(target, padding, (begin - rows.begin) * pitch);
  std::memset(target + (end - rows.begin) * pitch, padding, (rows.end - end) * pitch);
  target += (begin - rows.begin) * pitch;

  const bool channels_first = variant_.spatial_axes > 0 && !variant_.takes_levels;
  const Index row_bytes = width * channels_ * (variant_.takes_levels ? 1 : sizeof(float));
  const Index batch =
      channels_first
          ? ceil_div(std::max(kTransposedFloats / channels_, kMinTransposedPixels), width)
          : end - begin;
  bool has_nan = false;
  for (Index row = begin; row < end; row += batch) {
    const Index count = std::min(batch, end - row);
    const char* source = static_cast<const char*>(x) + (image * height + row) * row_bytes;
    if (channels_first) {
      float* pixels =
          Scratch::of_this_thread().transposed.reserve<float>(count * width * channels_);
      kernels_.transpose(static_cast<const float*>(x) + (image * channels_ * height + row) * width,
                         height * width, channels_, count * width, pixels, channels_);
      source = reinterpret_cast<const char*>(pixels);
    }
    if (used == pitch) {
      has_nan |= convert(source, count * width, target);
      target += count * pitch;
      continue;
    }
    for (Index i = 0; i < count; ++i, source += row_bytes, target += pitch) {
      std::memset(target, padding, left);
      has_nan |= convert(source, width, target + left);
      std::memset(target + left + used, padding, pitch - left - used);
    }
  }
  return has_nan;
}

// Pixels with their channels last to words. Returns whether a NaN was lost among the levels.
bool Stager::convert(const void* source, Index pixels, uint8_t* target) const {
  const float* floats = static_cast<const float*>(source);
  const uint8_t* levels = static_cast<const uint8_t*>(source);
  if (kind_ == WordKind::kBits) {
    if (!variant_.takes_levels) {
      uint8_t* compared = Scratch::of_this_thread().channel.reserve<uint8_t>(pixels * channels_);
      kernels_.quantize(quantizer_, floats, pixels, channels_, compared);
      levels = compared;
    }
    pack_pixels(levels, pixels, target);
    return false;
  }
  if (kind_ == WordKind::kFloat || variant_.takes_levels) {
    std::memcpy(target, source, pixels * pixel_bytes_);
    return variant_.takes_levels && !variant_.takes_bytes() &&
           kernels_.has_nan(levels, pixels * channels_);
  }
  return kernels_.quantize(quantizer_, floats, pixels, channels_, target);
}

void Stager::pack_pixels(const uint8_t* levels, Index pixels, uint8_t* target) const {
  // Pixels of whole words can be packed as one.
  const Index run = channels_ % kBitChannels ? 1 : pixels;
  for (Index pixel = 0; pixel < pixels; pixel += run) {
    kernels_.pack_bits(levels + pixel * channels_, run * channels_, target + pixel * pixel_bytes_);
  }
}

}  // namespace qt
