#include "large_pages.h"

#include "buffer.h"

// AddressSanitizer sees past the end of a buffer only if that has its own allocation.
#if defined(__linux__) && !defined(__SANITIZE_ADDRESS__)
#include <sys/mman.h>

#include <mutex>

namespace qt {
namespace {

constexpr Index kPageBytes = 2 << 20, kRegionBytes = 16 << 20;

// Its pages take memory only once they are written.
struct Region {
  const Index size;
  void* const mapping;
  Index used = 0;

  explicit Region(Index bytes)
      : size(round_up(std::max(bytes, kRegionBytes), kPageBytes)),
        mapping(mmap(nullptr, size + kPageBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    madvise(start(), size, MADV_HUGEPAGE);  // where that is refused, small pages serve
  }
  Region(const Region&) = delete;
  ~Region() { munmap(mapping, size + kPageBytes); }

  uint8_t* start() const {
    return static_cast<uint8_t*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % kPageBytes;
  }
};

}  // namespace

std::shared_ptr<uint8_t> on_large_pages(Index bytes) {
  static std::mutex mutex;
  static std::weak_ptr<Region> latest;
  const std::lock_guard lock(mutex);
  std::shared_ptr<Region> region = latest.lock();
  bytes = round_up(bytes, kLineBytes);
  if (!region || region->used + bytes > region->size)
    latest = region = std::make_shared<Region>(bytes);
  region->used += bytes;
  return {region, region->start() + region->used - bytes};
}

}  // namespace qt
#else
std::shared_ptr<uint8_t> qt::on_large_pages(Index bytes) {
  const auto buffer = std::make_shared<Buffer>();
  return {buffer, buffer->reserve<uint8_t>(bytes)};
}
#endif
