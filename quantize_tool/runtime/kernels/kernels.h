// What each instruction set implements, and the memory layouts that all of them share.
#pragma once

#include "spec.h"

namespace qt {

// ---- Sum tables: the product for a tile of many rows or pixels. See simd/sum_tables.h. ----

// A table entry is one cache line, with one lane for each row or pixel of the tile.
constexpr int kLineBytes = 64;

// A lane's type in the tables. Float lanes read floats and give float sums. The others read int8
// levels and give sums twice their own width.
enum class Lane { kFloat, kInt16, kInt8 };

constexpr int lanes_per_tile(Lane lane) { return 16 << static_cast<int>(lane); }
constexpr int bytes_per_sum(Lane lane) { return lane == Lane::kInt8 ? 2 : 4; }

// A weight is a digit in base 2 or 3. A table has 2^5 or 3^3 entries, so that an entry's offset
// divided by kIndexUnit fits a byte, and x86 multiplies it back for free in the address.
constexpr int inputs_per_table(int base) { return base == 2 ? 5 : 3; }
constexpr int kIndexUnit = 8;
// The tables of one pass share a 32 KiB level-1 cache with the sums that stream through it.
constexpr int tables_per_pass(int base) { return base == 2 ? 12 : 16; }
// The last pass is padded to a multiple of this many tables.
constexpr int kTableStep = 4;

struct TableJob {
  const void* inputs;    // lane i of input k is inputs[offsets[k] + i]
  const Index* offsets;  // [depth]
  Index depth;
  int base;
  float low;               // what digit 0 multiplies by; the top digit is 1, a middle digit 0
  const uint8_t* indices;  // [pass][total_outputs][table of the pass]
  Index total_outputs, first_output, outputs;
  void* sums;  // [outputs][lane], aligned to a line
};

// ---- Dot products: the product for a few rows of a Linear. See simd/dot_*. ----

// A block is a line of 16 words, one for each output. A word holds 16 fields of two bits, each a
// code plus 1. Shifting by 2f and masking with 0x03030303 leaves those of inputs 4f to 4f + 3.
constexpr int kBlockOutputs = 16, kBlockDepth = 16;
constexpr int field_shift(int k) { return 8 * (k % 4) + 2 * (k / 4); }
constexpr int kMaxDotRows = 4;

struct DotJob {
  const void* inputs;     // [rows][depth], floats or int8 levels
  const int32_t* totals;  // [rows], the sum of each row's levels
  Index rows, depth;      // depth is a multiple of kBlockDepth, padded with zeros
  float low;              // what field 0 multiplies a float by
  const uint32_t* words;  // [outputs / 16][depth / 16][16], aligned to a line
  Index outputs;          // a multiple of kBlockOutputs
  void* sums;             // [rows][outputs], float or int32
};

// ---- Before the product. See simd/quantize.h. ----

struct Quantizer {
  Input input;
  float step;  // unused where each row has its own
  int zero_point;
  const float *lower, *upper;  // thresholds by channel, padded; binary inputs use only `upper`
};

// ---- After the product. See simd/finish.h. ----

// Weights whose two scales do not factor out are two parts, with a sum and a scale for each.
constexpr int kMaxParts = 2;
// Bytes past the end of its data that a vector may touch in a scratch buffer.
constexpr int kSlack = 64;

// y = activation(sum over parts((sum - offset) * scale) * step + bias + residual)
struct FinishJob {
  int parts;
  const void* sums[kMaxParts];
  const int32_t* offsets[kMaxParts];  // offsets, scales and bias start at the job's first output
  const float* scales[kMaxParts];
  const float* bias;
  Activation activation;
  Index outputs;
  const float* residual;  // laid out like y, or null
  float* y;
  Index stride;  // in y, from one row of a Linear or one channel of a convolution to the next
};

// Adds the sums of a convolution's tile, less their offsets, to the totals of its outputs.
struct SpreadJob {
  const void* sums;        // [outputs][folds][lane]
  const int32_t* offsets;  // [outputs][folds]
  Index outputs, folds;
  void* totals;  // lane i of fold f goes to totals[output * stride + i - f * shift]
  Index stride, shift;
};

// Totals from `column` on go to `count` floats from `offset` on, in each output channel.
struct Piece {
  Index column, offset, count;
};

struct Kernels {
  int floats_per_vector;

  // Indexed by Lane.
  void (*sum_tables[3])(const TableJob&);
  void (*dot_floats)(const DotJob&);
  void (*dot_levels)(const DotJob&);

  // `count` values of one channel.
  void (*quantize_channel)(const Quantizer&, Index channel, const float* x, Index count,
                           int8_t* levels);
  // One row of a Linear. Returns its step.
  float (*quantize_row)(const Quantizer&, const float* x, Index depth, int8_t* levels);
  // Rows of a Linear to `tile[depth][lanes]`, as floats or levels, and their steps. The tile has
  // room for a depth rounded up to kBlockDepth.
  void (*quantize_tile)(const Quantizer&, const float* x, Index rows, Index depth, Index lanes,
                        void* tile, float* steps);

  // For the sums of a DotJob with `sums_stride` outputs.
  void (*finish_rows)(const FinishJob&, bool floats, Index rows, Index sums_stride,
                      const float* steps);
  // For the sums of a TableJob, indexed by Lane.
  void (*finish_linear_tile[3])(const FinishJob&, Index rows, const float* steps);
  void (*spread[3])(const SpreadJob&);
  // The job's sums are a SpreadJob's totals, so its offsets do not apply again.
  void (*finish_conv[3])(const FinishJob&, Index sums_stride, const Piece* pieces, Index count,
                         float step);
};

}  // namespace qt
