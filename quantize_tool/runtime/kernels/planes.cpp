#include "planes.h"

#include <algorithm>

namespace qt {
namespace {

template <class T>
void gather(const T* __restrict source, Index stride, Index count, T* __restrict target) {
  if (stride == 1) {
    std::copy_n(source, count, target);
  } else if (stride == 2) {  // a constant stride lets the compiler vectorise
    for (Index i = 0; i < count; ++i) target[i] = source[2 * i];
  } else {
    for (Index i = 0; i < count; ++i) target[i] = source[stride * i];
  }
}

}  // namespace

PlaneAxis::PlaneAxis(const Window& window, Index input_size)
    : inputs(input_size),
      outputs(window.output_size(input_size)),
      stride(window.stride),
      max_shift((window.span() - 1) / stride) {
  extent = outputs + max_shift;
  // Padding at the end of a row can double as that at the start of the next; likewise for images.
  Index shared = max_shift;
  for (Index tap = 0; tap < window.size; ++tap) {
    const Index phase = tap * window.dilation % stride;
    // Phases repeat in a cycle, which is complete once 0 has come round again.
    if (tap == static_cast<Index>(phases.size()) && (tap == 0 || phase != 0)) {
      const auto first_at = [&](Index input) {
        return std::clamp<Index>(ceil_div(input + window.pad_before - phase, stride), 0, extent);
      };
      const Index begin = first_at(0), end = first_at(inputs);
      phases.push_back({phase, begin, end, begin * stride + phase - window.pad_before});
      shared = std::min({shared, begin, extent - end});
    }
    taps.push_back({tap % static_cast<Index>(phases.size()), tap * window.dilation / stride});
  }
  extent -= shared;
}

Planes::Planes(const PlaneAxis& vertical, const PlaneAxis& horizontal, Index images)
    : vertical_(vertical),
      horizontal_(horizontal),
      images_(images),
      plane_size_(element_count({images, vertical.extent, horizontal.extent})),
      channel_size_(element_count(
          {plane_size_, static_cast<Index>(vertical.phases.size() * horizontal.phases.size())})) {}

Index Planes::tail(Index lanes) const {
  return vertical_.max_shift * horizontal_.extent + horizontal_.max_shift + lanes;
}

Index Planes::positions() const {
  const Index last_row = (images_ - 1) * vertical_.extent + vertical_.outputs - 1;
  return last_row * horizontal_.extent + horizontal_.outputs;
}

Range Planes::input_rows() const {
  const PlaneAxis::Phase& rows = vertical_.phases[0];
  const Index last_row = (images_ - 1) * vertical_.extent + rows.end - 1;
  return {rows.begin * pitch(), last_row * pitch() + horizontal_.outputs};
}

std::vector<Index> Planes::offsets(Index channels, Index rows, Index columns) const {
  const Index taps = rows * columns;
  std::vector<Index> found(channels * taps);
  Index k = 0;
  for (; k < taps; ++k) {
    const PlaneAxis::Tap v = vertical_.taps[k / columns], h = horizontal_.taps[k % columns];
    const Index plane = v.plane * horizontal_.phases.size() + h.plane;
    found[k] = plane * plane_size_ + v.shift * pitch() + h.shift;
  }
  for (; k < channels * taps; ++k) found[k] = found[k - taps] + channel_size_;
  return found;
}

template <class T>
void Planes::scatter(const T* source, Index image, T* planes) const {
  const Index pitch = horizontal_.extent, source_pitch = vertical_.stride * horizontal_.inputs;
  Index corner = image * vertical_.extent * pitch;
  for (const PlaneAxis::Phase v : vertical_.phases) {
    for (const PlaneAxis::Phase h : horizontal_.phases) {
      const Index rows = h.begin < h.end ? v.end - v.begin : 0;
      const Index from = v.source * horizontal_.inputs + h.source;
      const Index to = corner + v.begin * pitch + h.begin;
      for (Index row = 0; row < rows; ++row) {
        gather(source + from + row * source_pitch, horizontal_.stride, h.end - h.begin,
               planes + to + row * pitch);
      }
      corner += plane_size_;
    }
  }
}

template void Planes::scatter(const float*, Index, float*) const;
template void Planes::scatter(const int8_t*, Index, int8_t*) const;

std::vector<Piece> Planes::pieces(Range range, Index width, Index image_stride) const {
  const auto [position, end] = range;
  const Index pitch = horizontal_.extent;
  std::vector<Piece> pieces;
  pieces.reserve((end - position) / width + (end - position) / pitch + 2);
  for (Index line = position / pitch; line * pitch < end; ++line) {
    const Index image = line / vertical_.extent, row = line % vertical_.extent;
    if (row >= vertical_.outputs) continue;
    const Index first = std::max(position, line * pitch);
    const Index last = std::min(end, line * pitch + horizontal_.outputs);
    const Index to_offset = image * image_stride + row * horizontal_.outputs - line * pitch;
    for (Index at = first; at < last; at += width) {
      // A short last piece moves back to overlap the one before, where the row is long enough.
      const Index start = std::max(first, std::min(at, last - width));
      pieces.push_back({start - position, start + to_offset, std::min(width, last - start)});
    }
  }
  const Index count = pieces.size();
  // Any other short piece may store a whole vector if later pieces overwrite the excess.
  for (Index index = count - 1, covered_from = 0, covered_to = 0; index >= 0; --index) {
    Piece& piece = pieces[index];
    if (piece.offset + piece.count < covered_from || index == count - 1) {
      covered_to = piece.offset + piece.count;
    }
    covered_from = piece.offset;
    if (piece.offset + width <= covered_to) piece.count = width;
  }
  return pieces;
}

}  // namespace qt
