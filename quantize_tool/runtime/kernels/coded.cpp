#include "coded.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace qt {
namespace {

constexpr int kWidest = 8, kLongestTuple = 64;

void expect(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(std::string("the coded stream ") + problem);
}

struct Bytes {
  const uint8_t* data = nullptr;
  Index size = 0;

  // Removes the first `count` bytes, and gives them.
  Bytes take(Index count) {
    expect(count <= size, "is cut short");
    data += count, size -= count;
    return {data - count, count};
  }

  Index take_number(int count) {
    const Bytes digits = take(count);
    Index number = 0;
    while (count--) number = number * 256 + digits.data[count];
    return number;
  }
};

// Reads a run of bit fields, lowest bit first.
class Fields {
 public:
  explicit Fields(Bytes run = {}) : run_(run) {}

  int next(int width) {
    if (held_ < width) bits_ |= *run_.take(1).data << held_, held_ += 8;
    const int field = bits_ & ((1 << width) - 1);
    bits_ >>= width, held_ -= width;
    return field;
  }
  bool is_spent() const { return run_.size == 0; }

 private:
  Bytes run_;
  int bits_ = 0, held_ = 0;
};

struct Tier {
  Index length = 0;
  Bytes widths, table;
  Fields places;
  Index starts[256] = {};

  void read(Bytes& body, const Index* sizes) {
    widths = body.take(sizes[0]), table = body.take(sizes[1]), places = Fields(body.take(sizes[2]));
    expect(1 <= length && length <= kLongestTuple && table.size % length == 0,
           "has a damaged table");
    for (Index i = 0; i < widths.size; ++i) {
      expect(widths.data[i] <= kWidest, "has a damaged table");
      starts[i + 1] = starts[i] + (Index{1} << widths.data[i]);
    }
  }

  const uint8_t* next_tuple(int bucket) {
    expect(bucket < widths.size, "names a bucket that it lacks");
    const Index start = (starts[bucket] + places.next(widths.data[bucket])) * length;
    expect(start < table.size, "names a tuple that it lacks");
    return table.data + start;
  }
};

class Stream {
 public:
  Stream(Bytes bytes, Index total) : total_(bytes.take_number(4)), groups_(bytes.take_number(4)) {
    width_ = static_cast<int>(bytes.take_number(1));
    of_buckets_.length = bytes.take_number(1), of_codes_.length = bytes.take_number(1);
    Index sizes[7], *size = sizes;
    for (const int count : {4, 1, 3, 4, 1, 3, 4}) *size++ = bytes.take_number(count);
    heads_ = Fields(bytes.take(sizes[0]));
    of_buckets_.read(bytes, sizes + 1), of_codes_.read(bytes, sizes + 4);
    expect(bytes.size == 0, "has bytes to spare");
    expect(total_ == total, "holds another number of codes than weight_shape");
    const Index groups = std::max<Index>(ceil_div(total, of_buckets_.length * of_codes_.length), 1);
    expect(groups_ == groups && 1 <= width_ && width_ <= kWidest &&
               sizes[0] == ceil_div(groups * width_, 8),
           "has a damaged header");
    const Bytes& table = of_codes_.table;
    expect(!std::count(table.data, table.data + table.size, 128), "holds the code -128");
  }

  // Calls `take` with each code in turn.
  template <class Take>
  void read(Take take) const {
    Fields heads = heads_;
    Tier of_buckets = of_buckets_, of_codes = of_codes_;
    for (Index group = 0, left = total_; group < groups_; ++group) {
      const uint8_t* buckets = of_buckets.next_tuple(heads.next(width_));
      for (Index i = 0; i < of_buckets.length; ++i) {
        const uint8_t* codes = of_codes.next_tuple(buckets[i]);
        const Index count = std::min(of_codes.length, left);
        for (Index k = 0; k < count; ++k) take(static_cast<int8_t>(codes[k]));
        left -= count;
      }
    }
    expect(of_buckets.places.is_spent() && of_codes.places.is_spent(), "has bits to spare");
  }

 private:
  const Index total_, groups_;
  int width_;
  Fields heads_;
  Tier of_buckets_, of_codes_;
};

}  // namespace

FixedWeight decode_coded(const uint8_t* data, Index size, Index rows, Index length) {
  const Stream stream({data, size}, rows * length);
  int top = 0;
  bool has_zero = false;
  stream.read([&](int code) { top = std::max(top, std::abs(code)), has_zero |= code == 0; });
  const WeightFormat* format = kWeightFormats;
  while (format->top < top || (has_zero && format->step > 1)) ++format;

  FixedWeight weight{format, std::vector<uint8_t>(rows * format->row_bytes(length))};
  std::vector<int8_t> row(rows ? length : 0);
  uint8_t* target = weight.packed.data();
  Index filled = 0;
  stream.read([&](int8_t code) {
    row[filled++] = code;
    if (filled < length) return;
    format->pack(row.data(), length, target);
    filled = 0, target += format->row_bytes(length);
  });
  return weight;
}

}  // namespace qt
