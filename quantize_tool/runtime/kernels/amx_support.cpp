#include "amx_support.h"

#include "dispatch.h"

#if QT_HAS_AMX

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <random>

#include "buffer.h"

namespace qt {
namespace {

bool processor_has_amx() {
#ifdef QT_TEST_AMX_ON_MODEL
  return true;
#else
  constexpr unsigned kTilesAndInt8 = 3 << 24;
  unsigned a, b, c, d = 0;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kTilesAndInt8) == kTilesAndInt8;
#endif
}

// Linux refuses before 5.16, and if some thread's signal stack is too small to hold the tiles.
bool linux_grants_tiles() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// The sizes take in overlapping tiles of rows and of words, rows read in place and gathered, and
// tiles in pairs and alone. The second pass adds to the first one's sums.
std::vector<int32_t> trial_sums(const Kernels& kernels) {
  constexpr Index kRows = 2 * kMatrixRows + 5, kWords = 2 * kMatrixWords + 3, kBlocks = 3;
  constexpr Index kBlockBytes = kWords * kLineBytes, kBytes = kBlocks * kBlockBytes;
  Buffer noise;
  uint8_t* bytes = noise.reserve<uint8_t>(kBytes);
  std::generate_n(bytes, kBytes, std::minstd_rand());
  const uint8_t* rows[kRows];
  for (Index row = 0; row < kRows; ++row) rows[row] = bytes + (row + (row > 0)) * 100;
  Index offsets[kWords];
  for (Index word = 0; word < kWords; ++word) offsets[word] = word * kWordBytes;
  std::vector<int32_t> sums(kRows * kPanelOutputs);
  ProductJob job{};
  job.rows = rows, job.count = kRows, job.offsets = offsets, job.words = kWords;
  job.lines = bytes, job.block_bytes = kBlockBytes, job.blocks = kBlocks;
  job.initial = bytes, job.sums = sums.data();
  kernels.level_products[0].expanded(job);
  job.initial = nullptr;
  kernels.level_products[0].expanded(job);
  return sums;
}

}  // namespace

bool enable_amx() {
  return processor_has_amx() && linux_grants_tiles() &&
         trial_sums(amx_kernels()) == trial_sums(avx512_kernels());
}

}  // namespace qt

#endif
