// Some queries of one head of attention, as simd/attend.h takes them.
#pragma once

#include "kernels.h"

namespace qt {

// The scores of this many queries at a time stay in the cache.
constexpr Index kPieceQueries = 24;

// Laying out a head's keys and values takes as long as this many queries.
constexpr Index kLayoutQueries = 12;
// Up to this many queries read the keys and values as they lie.
constexpr Index kFewQueries = 16;

// Rows of floats, `stride` apart.
template <class T>
struct Strided {
  T* data;
  Index stride;

  T* operator[](Index row) const { return data + row * stride; }
};

struct AttentionJob {
  Index queries, keys, size;
  Strided<const float> query, key, value, mask;  // the mask's data may be null
  bool mask_has_keys;                            // or else one value serves a whole row
  float scale;
  bool guards;  // a row of the softmax that would sum to NaN becomes 0
  Strided<float> y;
  // Scratch memory, in which `keys` is rounded up to kPanelOutputs and `size` to kBlockOutputs.
  const float* key_lines;  // [blocks of keys][size][kBlockOutputs]
  float* scores;           // [kPieceQueries * keys]
  float* value_lines;      // [keys * size]
  // The query, key and value of the next head, to fetch meanwhile.
  Strided<const float> ahead[3];
};

// Provides the scratch memory. With null `kernels` it is the plain C++ reference. The kernels
// round differently, so the head's count of queries chooses one, and not a thread's share of them.
void attend_head(AttentionJob job, Index all_queries, const Kernels* kernels);

// See simd/attend_few.h.
struct FewQueriesJob {
  Index queries, keys, size;
  Strided<const float> query;
  const float *key, *value;
  const float* mask[kFewQueries];  // may be null
  float* y[kFewQueries];
  float scale;
  bool guards;
  float* scores;  // [queries][pitch], with a vector to spare after each row's keys
  Index pitch;
};

// Whether a FewQueriesJob can have these sizes.
bool reads_in_place(Index keys, Index size, const Kernels& kernels);
// Provides the scratch memory.
void attend_few_queries(FewQueriesJob& job, const Kernels& kernels);

}  // namespace qt
