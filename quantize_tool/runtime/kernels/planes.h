// A layout of a convolution's input in which every tap of the window is a constant offset.
//
// Output o of an axis reads padded input o * stride + tap * dilation. Write tap * dilation as
// shift * stride + phase: that is element o + shift of every stride-th input from `phase` on. So
// each channel is stored as one plane for each pair of phases, with the padding in place, and
// images follow each other within a plane. Output (image, row, column) is then at the position
//
//     (image * vertical.extent + row) * horizontal.extent + column
//
// and a run of positions reads a run of elements for every tap, with no im2col copy. Positions in
// the margins are computed and dropped.
#pragma once

#include "layer.h"

namespace qt {

struct PlaneAxis {
  // Elements `begin` to `end` of the plane are inputs, from `source` on. The rest is padding.
  struct Phase {
    Index phase, begin, end, source;
  };
  struct Tap {
    Index plane, shift;
  };

  PlaneAxis(const Window& window, Index input_size);

  Index inputs, outputs, stride, extent, max_shift;
  std::vector<Phase> phases;
  std::vector<Tap> taps;
};

class Planes {
 public:
  Planes(const PlaneAxis& vertical, const PlaneAxis& horizontal, Index images);

  // Elements in all planes of one channel.
  Index channel_size() const { return channel_size_; }
  // Elements of padding that must follow the last channel, for tiles of this many lanes.
  Index tail(Index lanes) const;
  // One past the last position that is an output.
  Index positions() const;
  // From a position to its input for each weight of an output, in the weights' order, with only
  // the first `rows` by `columns` taps of the window.
  std::vector<Index> offsets(Index channels, Index rows, Index columns) const;
  // Positions from one row to the next.
  Index pitch() const { return horizontal_.extent; }
  // The positions of the rows that are not all padding. The vertical stride must be 1.
  Range input_rows() const;

  // Copies one channel of one image into that channel's planes, which already hold the padding.
  template <class T>
  void scatter(const T* source, Index image, T* planes) const;

  // Where some positions go in a channel of y, in pieces of at most `width` floats that must be
  // stored in order. Columns count from the first position.
  std::vector<Piece> pieces(Range range, Index width, Index image_stride) const;

 private:
  const PlaneAxis &vertical_, &horizontal_;
  const Index images_, plane_size_, channel_size_;
};

}  // namespace qt
