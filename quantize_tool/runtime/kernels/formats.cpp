#include "formats.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <iterator>

namespace qt {
namespace {

struct ByteTable {
  // The codes of each byte, were it the only plane.
  std::array<std::array<int8_t, 8>, 256> codes{};
  std::array<bool, 256> valid{};
};

constexpr ByteTable decode_every_byte(const WeightFormat& format) {
  ByteTable table;
  for (int byte = 0; byte < 256; ++byte) {
    int rest = byte;
    bool in_range = true;
    for (int place = 0; place < format.digits_per_byte; ++place, rest /= format.base) {
      const int code =
          format.base == 256 ? (byte ^ 128) - 128 : rest % format.base * format.step - format.top;
      in_range = in_range && -format.top <= code && code <= format.top;
      table.codes[byte][place] = static_cast<int8_t>(code);
    }
    table.valid[byte] = in_range && rest == 0;
  }
  return table;
}

constexpr auto kByteTables = [] {
  std::array<ByteTable, std::size(kWeightFormats)> tables{};
  for (size_t i = 0; i < tables.size(); ++i) tables[i] = decode_every_byte(kWeightFormats[i]);
  return tables;
}();

}  // namespace

bool WeightFormat::is_valid(uint8_t byte) const {
  return kByteTables[this - kWeightFormats].valid[byte];
}

void WeightFormat::pack(const int8_t* codes, Index length, uint8_t* row) const {
  if (base == 256) {
    std::memcpy(row, codes, length);
    return;
  }
  for (int plane = 0, unit = step; plane < planes; ++plane, unit *= base) {
    uint8_t digits[256];
    for (int code = -top; code <= top; ++code) digits[code + top] = (code + top) / unit % base;
    for (Index k = 0; k < length; k += digits_per_byte, ++row) {
      for (Index i = std::min<Index>(k + digits_per_byte, length) - 1; i >= k; --i) {
        *row = *row * base + digits[codes[i] + top];
      }
    }
  }
}

void WeightFormat::unpack(const uint8_t* row, Index length, int8_t* codes) const {
  const auto& table = kByteTables[this - kWeightFormats].codes;
  const Index per_byte = digits_per_byte;
  Index k = 0;
  // A fixed size copies fastest, and the next byte's codes overwrite the excess.
  for (; k + 8 <= length; k += per_byte) std::memcpy(codes + k, table[*row++].data(), 8);
  for (; k < length; k += per_byte) {
    std::memcpy(codes + k, table[*row++].data(), std::min(per_byte, length - k));
  }
  for (int plane = 1, place = base; plane < planes; ++plane, place *= base) {
    for (k = 0; k < length; k += per_byte, ++row) {
      for (Index i = 0; i < std::min(per_byte, length - k); ++i) {
        codes[k + i] += (table[*row][i] + top) * place;
      }
    }
  }
}

}  // namespace qt
