// AMX's tile instructions. GCC's intrinsics for them do not say which memory they read, so the
// compiler may drop or delay the stores that they depend on.
#pragma once

#include "vectors.h"

namespace qt {
namespace {

template <int kTile>
QT_INLINE void load_tile(const void* first_row, Index stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(first_row), "r"(stride), "i"(kTile)
               : "memory");
}

template <int kTile>
QT_INLINE void store_tile(void* first_row, Index stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(first_row), "r"(stride), "i"(kTile)
               : "memory");
}

// sums[row][output] += the unsigned bytes of input[row][k] times the signed ones of
// weights[k][output], over the words k.
template <int kSums, int kInput, int kWeights>
QT_INLINE void multiply_tiles() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInput), "i"(kWeights));
}

struct alignas(kLineBytes) TileConfig {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

// While one exists, this thread's eight tiles have 16 rows of 64 bytes.
//
// Loading a configuration is slow, so ours stays in a thread that had none. Any other is put back,
// as its owner may load it only once: some releases of onnxruntime do, though theirs equals ours.
class WholeTiles {
 public:
  QT_INLINE WholeTiles() {
    asm volatile("sttilecfg %0" : "=m"(found_));
    const bool differs = std::memcmp(&found_, &kOurs, sizeof kOurs) != 0;
    if (differs) configure(kOurs);
    restores_ = differs && found_.palette != 0;
  }
  QT_INLINE ~WholeTiles() {
    if (restores_) configure(found_);
  }

 private:
  static constexpr TileConfig kOurs{
      1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

  static QT_INLINE void configure(const TileConfig& config) {
    asm volatile("ldtilecfg %0" ::"m"(config));
  }

  TileConfig found_;
  bool restores_;
};

}  // namespace
}  // namespace qt
