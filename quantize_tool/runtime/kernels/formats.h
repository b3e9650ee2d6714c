// The formats of weights and of layer inputs. quantize_tool/formats/ has the same two tables.
#pragma once

#include <cstdint>

namespace qt {

using Index = int64_t;

constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index unit) { return ceil_div(value, unit) * unit; }

// Codes run from -top to top in steps of `step`. A code's position among them is written as
// `planes` digits in `base`. Base 256 is the exception: it holds the code in two's complement.
struct WeightFormat {
  const char* name;
  int top, step, base, digits_per_byte, planes, version;

  Index row_bytes(Index length) const { return planes * ceil_div(length, digits_per_byte); }
  bool is_valid(uint8_t byte) const;
  // `row` must be zeroed.
  void pack(const int8_t* codes, Index length, uint8_t* row) const;
  void unpack(const uint8_t* row, Index length, int8_t* codes) const;
};

// From narrow to wide.
inline constexpr WeightFormat kWeightFormats[] = {
    {"binary", 1, 2, 2, 8, 1, 1},    //
    {"ternary", 1, 1, 3, 5, 1, 1},   //
    {"ternary2", 4, 1, 3, 5, 2, 2},  //
    {"int4", 7, 1, 16, 2, 1, 2},     //
    {"int8", 127, 1, 256, 1, 1, 1},
};

enum class Input { kFloat, kInt8, kTernary, kBinary, kInt6, kGrid256, kGrid64 };

// Levels are rounded to if there are no thresholds. Between layers a level is one byte, its
// distance from `lowest`.
struct InputFormat {
  const char* name;
  int count, lowest, highest, threshold_rows;
};

// Indexed by Input.
inline constexpr InputFormat kInputFormats[] = {
    {"float", 0, 0, 0, 0},        //
    {"int8", 255, -127, 127, 0},  //
    {"ternary", 3, -1, 1, 2},     //
    {"binary", 2, -1, 1, 1},      //
    {"int6", 64, -32, 31, 0},     //
    {"256 bytes", 256, 0, 255, 0}, {"64 bytes", 64, 0, 63, 0},
};

constexpr const InputFormat& format_of(Input input) {
  return kInputFormats[static_cast<int>(input)];
}

// On a byte grid any level may be the zero point, and none stands for NaN.
constexpr bool is_byte_grid(Input input) { return input >= Input::kGrid256; }

// The byte that NaN is rounded to among other levels. It is above them all, so a maximum keeps it.
constexpr uint8_t kNanByte = 255;

}  // namespace qt
