// Some queries of one head of attention, as simd/attend.h takes them.
#pragma once

#include "kernels.h"

namespace qt {

// The scores of this many queries at a time stay in the cache.
constexpr Index kPieceQueries = 24;

// Rows of floats, `stride` apart.
template <class T>
struct Strided {
  T* data;
  Index stride;

  T* operator[](Index row) const { return data + row * stride; }
};

struct AttentionJob {
  Index queries, keys, size;
  Strided<const float> query, value, mask;  // the mask's data may be null
  bool mask_has_keys;                       // or else one value serves a whole row
  const float* key_lines;                   // [blocks of keys][size][kBlockOutputs]
  float scale;
  bool guards;  // a row of the softmax that would sum to NaN becomes 0
  Strided<float> y;
  // Scratch memory, in which `keys` is rounded up to kPanelOutputs and `size` to kBlockOutputs.
  float* scores;       // [kPieceQueries * keys]
  float* value_lines;  // [keys * size]
  // The query, key and value of the next head, to fetch meanwhile.
  Strided<const float> ahead[3];
};

}  // namespace qt
