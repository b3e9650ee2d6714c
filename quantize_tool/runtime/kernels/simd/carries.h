// Winograd on more than 64 levels, for AVX-512.
//
// A transformed input is then its byte plus 256 times a carry from -2 to 3. Most activations are
// small, so most carries are 0, and the products of the others are added one word at a time.
// An entry is a word of carries plus 2. The spare bits of its bytes say which word it is.
#pragma once

#include "vectors.h"

namespace qt {
namespace {

template <class Multiply>
class Carries {
 public:
  static void find(const uint8_t* corner, Index pixel_bytes, Index pitch, Index tile, Range words,
                   uint32_t** ends) {
    Words lanes{};
    QT_UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane << kWordShift;
    for (Index word = words.begin; word < words.end; word += kLanes) {
      const Words place =
          lanes |
          static_cast<uint32_t>(tile << kTileShift | (word - words.begin) / kLanes << kVectorShift);
      const uint32_t present = (1 << std::min<Index>(words.end - word, kLanes)) - 1;
      QT_UNROLL for (int i = 0; i < 4; ++i) {
        // The two rows of simd/winograd.h's sums and differences.
        constexpr int kFirst[] = {0, 1, 2, 1}, kSecond[] = {2, 2, 1, 3};
        const uint8_t* first = corner + kFirst[i] * pitch + word * kWordBytes;
        const uint8_t* second = corner + kSecond[i] * pitch + word * kWordBytes;
        Shorts even[4], odd[4];
        QT_UNROLL for (int j = 0; j < 4; ++j) {
          const Shorts a = load<Shorts>(first + j * pixel_bytes),
                       b = load<Shorts>(second + j * pixel_bytes);
          even[j] = combine(i, a & 255, b & 255), odd[j] = combine(i, a >> 8, b >> 8);
        }
        QT_UNROLL for (int j = 0; j < 4; ++j) {
          const uint16_t offset = i == 1 && j == 1 ? 512 : 512 + 128;
          const Shorts low = combine(j, even[kFirst[j]], even[kSecond[j]]) + offset;
          const Shorts high = combine(j, odd[kFirst[j]], odd[kSecond[j]]) + offset;
          const Words carries = (Words)(low >> 8 | (high & 0xff00));
          ends[4 * i + j] = Isa::append_unequal(ends[4 * i + j], carries | place, carries,
                                                splat<Words>(kNone), present);
        }
      }
    }
  }

  static void add(const uint32_t* entry, const uint32_t* end, const ProductJob& job) {
    job.blocks == kPanelBlocks ? add_to(entry, end, job, kPanelBlocks)
                               : add_to(entry, end, job, job.blocks);
  }

 private:
  using Isa = typename Multiply::Isa;
  using Words = Vector<uint32_t, Isa>;
  using Shorts = Vector<uint16_t, Isa>;
  static constexpr int kLanes = kBlockOutputs, kTileShift = 3, kWordShift = 12, kVectorShift = 20;
  static constexpr uint32_t kNone = 0x02020202, kCarryBits = 0x07070707;

  static QT_INLINE Shorts combine(int position, Shorts a, Shorts b) {
    return position == 1 ? a + b : a - b;
  }

  static QT_INLINE void add_to(const uint32_t* entry, const uint32_t* end, const ProductJob& job,
                               int blocks) {
    const uint8_t* const lines = job.lines;
    char* const sums = static_cast<char*>(job.sums);
    const Index block_bytes = job.block_bytes;
    for (; entry != end; ++entry) {
      const uint32_t bits = *entry;
      const uint8_t* line =
          lines +
          ((bits >> kVectorShift & 15) * kLanes + (bits >> kWordShift & (kLanes - 1))) * kLineBytes;
      char* row = sums + (bits >> kTileShift & (kMaxCarryTiles - 1)) * kSumsRowBytes;
      const Words carries = splat<Words>(load<uint32_t>(entry)) & kCarryBits;
      QT_PRAGMA(GCC unroll 4) for (int block = 0; block < blocks; ++block) {
        const Words w = load<Words>(line + block * block_bytes);
        const Words product =
            Multiply::step(Words{}, carries, w) - Multiply::step(Words{}, splat<Words>(kNone), w);
        store(row + block * kLineBytes, load<Words>(row + block * kLineBytes) + (product << 8));
      }
    }
  }
};

}  // namespace
}  // namespace qt
