// Weights in as few bits as each block of outputs needs, as simd/tight.h takes them.
#pragma once

#include "formats.h"

namespace qt {

// A group is the weights of 32 inputs for a block of outputs: 8 lines of bytes. At a width of w
// bits it takes w lines.
constexpr int kGroupWords = 8, kGroupInputs = 32;
constexpr int kTightWidths[] = {2, 3, 4, 5, 6, 8}, kTightWidthCount = 6;

// A field is its code plus `lift`. Below 8 bits it is cut into parts of 4, 2 and 1 bits, from its
// lowest bit up, and each part has as many lines as bits. A byte of those holds the part for 2, 4
// or 8 successive words, the first in its lowest bits.
constexpr int tight_lift(int width) { return width == 8 ? 0 : 1 << (width - 1); }
// A part's first line, which is also its place in the field.
constexpr int tight_start(int width, int part) { return width & ~(2 * part - 1); }

// A float is this many bytes of a whole number, the highest first, each with 128 for 0.
constexpr int kFloatDigits = 3;

// How far ahead of its use a line is fetched from memory.
constexpr Index kTightAhead = 12 << 10;

// What a code has beyond the field that its block can hold.
struct Excess {
  uint16_t input;
  uint8_t lane;
  int8_t amount;
};

// A block of outputs. Its lines follow it in memory, and then its excesses in order of input.
struct alignas(64) TightBlock {
  float scales[16], bias[16];
  int32_t totals[16];  // of each output's fields

  const uint8_t* lines() const { return reinterpret_cast<const uint8_t*>(this + 1); }
};

// A block's fields, less their lift, by a few rows of bytes, less `zero`.
struct TightJob {
  const TightBlock* block;
  Index groups;
  const uint8_t* rows;
  Index pitch, count;
  int zero;
  const int32_t* row_totals;  // of the bytes less `zero`, over whole groups
  // The rows are the digits of one, whose sums are joined into floats.
  bool has_digits;
  void* sums;  // [count][kPanelOutputs]
};

using TightProduct = void (*)(const TightJob&);

struct TightKernels {
  // By width: groups to lines of bytes. It prefetches what lies `ahead` bytes on.
  void (*expand[kTightWidthCount])(const uint8_t* source, Index groups, Index ahead,
                                   uint8_t* lines);
  // Each line of bytes to four of floats.
  void (*to_floats)(const uint8_t* lines, Index count, uint8_t* floats);
  // Of a whole number of groups of bytes.
  int32_t (*total)(const uint8_t* row, Index count);
  // A row to kFloatDigits rows of bytes. Returns what 1 in the last stands for.
  float (*to_digits)(const float* x, Index count, uint8_t* digits, Index pitch);
};

}  // namespace qt
