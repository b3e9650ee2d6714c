// Lays out a band of a layer's input for the dot products: words, channels last, padding in place.
#pragma once

#include "dot_weights.h"
#include "layer.h"
#include "quantizer.h"

namespace qt {

// The places of a window over a batch of images. A strip is one row of places in one image, and
// strips are numbered through the batch.
struct WindowGrid {
  Images images;
  Window vertical, horizontal;
  Index rows, columns;

  Index strips() const { return images.count * rows; }
};

// Some strips, ready to multiply. It lies in the thread's scratch memory.
struct Band {
  const uint8_t* const* corners;  // of the window at each place
  Index places, pitch;
  const float* steps;  // by place, if each row of a Linear has its own
  bool has_nan;
};

class Stager {
 public:
  Stager(const LayerSpec& spec, const DotWeights& weights, const Kernels& kernels);

  float step() const { return quantizer_.step; }
  // The byte that stands for 0.0.
  int zero() const { return quantizer_.zero; }
  // The bytes from one row of a band to the next.
  Index pitch(const WindowGrid& grid) const;
  // With `may_borrow` the band may point into x itself, so its reader must stay inside the windows.
  Band stage(const void* x, const WindowGrid& grid, Range strips, bool may_borrow) const;

 private:
  bool stage_rows(const void* x, const WindowGrid& grid, Index image, Range rows, uint8_t* target,
                  float* steps) const;
  bool convert(const void* source, Index pixels, uint8_t* target) const;
  void pack_pixels(const uint8_t* levels, Index pixels, uint8_t* target) const;

  const Kernels& kernels_;
  const Variant variant_;
  const WordKind kind_;
  const Index channels_, pixel_bytes_;
  const StoredQuantizer quantizer_;
};

}  // namespace qt
