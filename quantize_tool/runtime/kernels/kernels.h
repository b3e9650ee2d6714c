// What each instruction set implements, and the memory layouts that all of them share.
#pragma once

#include <array>

#include "spec.h"
#include "tight_job.h"

namespace qt {

constexpr int kLineBytes = 64;
// Bytes past the end of its data that a vector may touch in a scratch buffer.
constexpr int kSlack = 64;
// Weights whose two scales do not factor out are two parts, with a sum and a scale for each.
constexpr int kMaxParts = 2;

// Asks for the line `offset` bytes on, which need not exist. A lower level is a farther cache.
template <int kLevel>
inline __attribute__((always_inline)) void prefetch(const void* start, Index offset) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(start) + offset), 0,
                     kLevel);
}

// ---- Floats to levels. See simd/quantize.h. ----

struct Quantizer {
  Input input;
  float step;       // unused where each row has its own
  int least, most;  // of the level less its zero point
  int zero;         // what is stored for the zero point
  // Thresholds by channel, padded, or null. For binary levels the two are equal.
  const float *lower, *upper;

  int nan_byte() const { return is_byte_grid(input) ? 0 : kNanByte; }
};

// ---- Sums to bytes. See simd/requantize.h. ----

// How a layer that gives bytes ends: onnxruntime's QLinearConv, and then any QLinearAdd.
//
//     a = clamp(round(((sum << shift) + whole_bias) * multiplier) + zero, 0, 255)
//     b = round(a * sum_gain + (residual * residual_gain + offset)), or a
//     byte = clamp(b, least, most)
struct ByteRounding {
  const int32_t* whole_bias;  // these two are by output, and padded
  const float* multipliers;
  int shift, zero;
  float sum_gain, residual_gain, offset;
  uint8_t least, most;
};

// ---- Dot products. See simd/products.h. ----

// A word is four bytes of one row's input: a float, four levels, or the bits of 16 or 32 levels.
// A line of weights is the word that each output of a block multiplies it by.
constexpr int kWordBytes = 4, kBlockOutputs = kLineBytes / kWordBytes;
// A row of sums covers a panel of outputs.
constexpr int kPanelBlocks = 4, kPanelOutputs = kPanelBlocks * kBlockOutputs;
constexpr int kSumsRowBytes = kPanelOutputs * kWordBytes;
constexpr int kMaxTileRows = 6, kMaxPackedRows = 4;
// A matrix unit (AMX) multiplies this many rows by this many words at once. It leaves a job with
// fewer to the vector kernels.
constexpr int kMatrixRows = 16, kMatrixWords = 16;
// Bits are packed this many at a time. With fewer channels, bytes are as fast.
constexpr int kBitChannels = 32;

// A packed line holds several lines of weights as fields of 2 or 4 bits, the first in the lowest
// bits of each byte, or of each word for floats. A codebook gives each field's weight.
struct alignas(kLineBytes) Codebook {
  // By four bits, and repeated to fill a vector. With 2-bit fields, `upper` is for the second.
  int8_t lower[kLineBytes], upper[kLineBytes];
  float floats[16];
};

// Weights that are needed next. A kernel prefetches a few as it works, and moves `next` past them.
struct Upcoming {
  uintptr_t next, end;
};

struct ProductJob {
  const uint8_t* const* rows;
  Index count;
  Index shift;           // word k of a row is at rows[row] + shift + offsets[k]
  const Index* offsets;  // [words]
  Index words;
  const uint8_t* lines;  // [blocks][words], aligned to a line
  Index block_bytes;
  int blocks;
  Index run;            // words after which narrow sums must be widened
  const void* initial;  // what every row's sums start from, or null to add to `sums`
  void* sums;           // [count][kPanelOutputs], float or int32
  const Codebook* codebook;
  Upcoming* upcoming = nullptr;
};

// Rows of one image's output. See simd/depthwise.h.
struct DepthwiseJob {
  const uint8_t* const* rows;  // of the input, from the first window's top, with those of padding
  Index count, columns;        // of the output
  Index width, pad, channels;
  uint8_t zero;
  // For each ChannelSpan: multipliers, initial sums, and then the weights of each word of each
  // column of the window. Each of those is four vectors, in the order of Isa::interleave.
  const uint8_t* constants;
  uint8_t* target;
  ByteRounding rounding;
};

// The channels in a vector of `width` bytes, for those from `next` on. The last vector moves back
// to be whole, or with AVX-512 holds two rows if they fit its halves.
struct ChannelSpan {
  Index first, count;
  bool has_two_rows;

  constexpr ChannelSpan(Index next, Index channels, Index width)
      : first(next), count(channels - next), has_two_rows(width == 64 && count <= 32) {
    if (has_two_rows) return;
    count = width == 64 && channels < 64 ? channels : width;
    if (next + count > channels) first = channels - count;
  }
};

constexpr Index depthwise_vectors(Index size) {
  return 4 * (2 + size * ceil_div(size, kWordBytes));
}

// Further lines for one block at one of Winograd's positions.
struct Remainder {
  int position, block;
  Index first, count;  // among the job's offsets and lines
};

// Adds remainders to the products of some tiles, which have room up to a multiple of
// kRemainderTiles.
struct RemainderJob {
  const Remainder *begin, *end;
  const Index* offsets;
  const uint8_t *lines, *inputs;
  Index tiles, tile_bytes, input_stride;  // the strides are from one position to the next
  char* products;
  Index products_stride;
};

constexpr int kRemainderTiles = 4;

struct EpilogueJob;
// From this many on, any number of rows is whole tiles of the two largest sizes.
constexpr int kMinRowsToBytes = (kMaxTileRows - 1) * (kMaxTileRows - 2);

using ProductKernel = void (*)(const ProductJob&);

// One way to multiply words by lines.
struct Product {
  int max_weight;  // the largest magnitude for which it is exact
  Index capacity;  // ProductJob::run times the largest magnitude can be this much
  int cost;        // instructions for each word and vector of outputs
  int shift;       // what it subtracts from each byte of the input
  ProductKernel expanded;
  // For at most kMaxPackedRows rows whose words follow each other, with 2-bit or 4-bit fields.
  ProductKernel packed[2];
  // Each output multiplies its own channel. A word of `offsets` is a tap, and in a line the lane i
  // of each vector has the weight of depthwise_channel(i), in that channel's byte.
  ProductKernel depthwise;
  // Then `expanded` outruns Winograd and sum tables, and is best given whole kMatrixRows.
  bool on_matrix_unit = false;
  bool prefetches = false;  // whether it heeds ProductJob::upcoming
  // `expanded` and then Kernels::requantize, with the sums kept in registers. They must hold the
  // bias and need no shift, and the pixels must be in order. It may be null.
  void (*to_bytes)(const ProductJob&, const EpilogueJob&) = nullptr;
  // These two are null if the sums are narrow. The second is for windows of 3 and 5, and strides of
  // 1 and 2.
  void (*add_remainders)(const RemainderJob&) = nullptr;
  void (*depthwise_bytes[2][2])(const DepthwiseJob&) = {};
  TightProduct tight[kTightWidthCount] = {};  // by width; null where it would not be exact
};

constexpr int depthwise_channel(int lane, int lanes) {
  return lane % (lanes / 4) * 4 + lane / (lanes / 4);
}

// Transforms some words of a block's 3 x 3 weights, for one row of Winograd's 4 x 4 positions.
struct WeightsTransformJob {
  const uint8_t* first_tap;
  Index tap_bytes, ahead;  // as in `expand`
  const Codebook* codebook;
  Index words;
  int row;
  uint8_t* target;
  Index stride;  // from one position's lines to the next's
};

constexpr int kMaxCarryTiles = 32;

// The kernels that exist both for floats and for levels.
struct WordKernels {
  // Unpacks `count` packed lines of 2-bit or 4-bit fields, and prefetches those `ahead` bytes on.
  void (*expand[2])(const Codebook&, const uint8_t* packed, Index count, Index ahead,
                    uint8_t* lines);
  // Winograd's transforms: see simd/winograd.h.
  void (*transform_weights[3])(const WeightsTransformJob&);  // by the bits of a field, halved
  void (*transform_input)(const uint8_t* corner, Index pixel_bytes, Index pitch, uint8_t* target,
                          Index stride);
  void (*transform_sums)(const void* products, Index stride, Index tiles, int blocks, void* sums);
};

// A block's thresholds as integers: with s = sum ^ flip, the level is s > upper ? 2 : s > lower.
struct SumEdges {
  int32_t flip[kBlockOutputs], lower[kBlockOutputs], upper[kBlockOutputs];
};

// Rows of a panel's sums to outputs with their channels last. See simd/epilogue.h.
struct EpilogueJob {
  int parts;
  const void* sums[kMaxParts];
  const float *scales[kMaxParts], *bias;  // these and the tensors start at the panel's first output
  Index count, outputs;
  const Index* pixels;  // where each row goes; a negative one is dropped
  const float* steps;   // by pixel, or null if `step` serves all
  float step;
  Activation activation;
  const float* residual;  // each of these four may be null
  const uint8_t* residual_levels;
  float* y;
  uint8_t* levels;
  Index stride;  // from one pixel to the next
  float residual_step, residual_zero;
  Quantizer quantizer;
  const SumEdges* edges;  // for compare_sums, in place of the scales, the bias and the quantizer
  ByteRounding rounding;  // for requantize, likewise
};

// EpilogueJob::pixels, for rows that all go to their own place.
inline constexpr auto kPixelsInOrder = [] {
  std::array<Index, 216> pixels{};
  for (size_t i = 0; i < pixels.size(); ++i) pixels[i] = i;
  return pixels;
}();

// The maximum of a window of pixels, for each of `count` windows in a row.
struct PoolJob {
  const uint8_t* corner;
  Index rows, columns, pitch, pixel_bytes;
  Index count, step;  // `step` is in bytes, from one window to the next
  uint8_t* target;
};

struct AttentionJob;
struct FewQueriesJob;

// The activation of a gate. GELU with tanh is x * sigmoid(kGeluSlope * (x + kGeluCube * x^3)).
enum class Gating { kSilu, kGeluTanh };
constexpr float kGeluSlope = 1.5957691216f, kGeluCube = 0.044715f;

// ---- Sum tables: a product for a tile of many rows or pixels. See simd/sum_tables.h. ----

// A table entry is one cache line, with one lane for each row or pixel of the tile.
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

// y = activation(sum over parts((sum - offset) * scale) * step + bias + residual)
// See simd/table_finish.h.
struct TableFinishJob {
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
struct TotalsJob {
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

struct TableKernels {
  int floats_per_vector;
  // The arrays are indexed by Lane.
  void (*sum[3])(const TableJob&);
  // `count` values of one channel. Returns whether any was rounded from NaN.
  bool (*quantize_channel)(const Quantizer&, Index channel, const float* x, Index count,
                           int8_t* levels);
  // Rows of a Linear to `tile[depth][lanes]`, as floats or levels, and their steps. The tile has
  // room for a depth rounded up to kBlockOutputs.
  void (*quantize_tile)(const Quantizer&, const float* x, Index rows, Index depth, Index lanes,
                        void* tile, float* steps);
  void (*finish_linear[3])(const TableFinishJob&, Index rows, const float* steps);
  void (*add_to_totals[3])(const TotalsJob&);
  // The job's sums are a TotalsJob's totals, so its offsets do not apply again.
  void (*finish_conv[3])(const TableFinishJob&, Index sums_stride, const Piece* pieces, Index count,
                         float step);
};

// ---- All kernels of one instruction set. ----

struct Kernels {
  int lanes;  // words in a vector

  Product float_product;
  Product level_products[3];  // fastest first; the last takes any weight
  // Gives -2 times the number of bits that differ.
  Product bit_product;
  int bits_per_byte;  // 8, or 4 with the upper half clear
  // Binary levels, as bytes of 0 or 2, to bits, padded to kBitChannels. Weights and inputs
  // both go through this, so the order of the bits does not matter.
  void (*pack_bits)(const uint8_t* levels, Index channels, uint8_t* bits);
  WordKernels on_floats, on_levels;
  // Winograd on more than 64 levels, or null: see simd/carries.h. The first extends a list for each
  // position by some words of a tile, and the second adds a list's products to a job's sums.
  void (*find_carries)(const uint8_t* corner, Index pixel_bytes, Index pitch, Index tile,
                       Range words, uint32_t** ends);
  void (*add_carries)(const uint32_t* begin, const uint32_t* end, const ProductJob&);

  // Returns whether any value was rounded from NaN.
  bool (*quantize)(const Quantizer&, const float* x, Index pixels, Index channels, uint8_t* levels);
  // The same for three planes of floats that are `stride` apart, with no thresholds.
  void (*quantize_colours)(const Quantizer&, const float* x, Index stride, Index pixels,
                           uint8_t* levels);
  // Rows of a Linear to int8 levels that are `pitch` bytes apart, each row with its own step.
  void (*quantize_rows)(const Quantizer&, const float* x, Index rows, Index count, uint8_t* levels,
                        Index pitch, float* steps);
  bool (*has_nan)(const uint8_t* levels, Index count);
  void (*transpose)(const float* source, Index source_stride, Index rows, Index columns,
                    float* target, Index target_stride);

  void (*finish_floats)(const EpilogueJob&);
  void (*finish_integers)(const EpilogueJob&);
  // As TableKernels::finish_conv on floats, for pieces of up to `lanes`.
  void (*finish_pixels)(const TableFinishJob&, Index sums_stride, const Piece* pieces, Index count,
                        float step);
  // levels = round(clamp(sum * scale + bias + residual byte * residual_step, least, most)), with
  // the quantizer's two bounds.
  void (*round_sums)(const EpilogueJob&);
  void (*compare_sums)(const EpilogueJob&);
  void (*requantize)(const EpilogueJob&);
  void (*transform_to_bytes)(const void* products, Index stride, const EpilogueJob&);
  // Replaces each of `count` bytes in each row by its entry among the table's 256.
  void (*translate)(const uint8_t* table, uint8_t* bytes, Index rows, Index count, Index stride);
  void (*pool_floats)(const PoolJob&);
  void (*pool_levels)(const PoolJob&);

  void (*attend)(const AttentionJob&);
  void (*layer_norm)(const float* x, const float* gain, const float* bias, Index rows, Index size,
                     float epsilon, float* y);
  void (*attend_few)(const FewQueriesJob&);
  // These two take one row. A gate's is `size` values to activate, and as many to multiply them by.
  void (*rms_norm)(const float* x, const float* gain, Index size, float epsilon, float* y);
  void (*gate)(const float* x, Index size, Gating, float* y);

  TightKernels tight;
  TableKernels tables;
};

}  // namespace qt
