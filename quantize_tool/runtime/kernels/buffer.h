// Memory aligned to a cache line.
#pragma once

#include <memory>
#include <new>

#include "kernels.h"

namespace qt {

class Buffer {
 public:
  // Room for `count` values and kSlack more bytes. Growing discards the contents, and gives zeros.
  template <class T>
  T* reserve(Index count) {
    const size_t bytes = count * sizeof(T) + kSlack;
    if (bytes > capacity_) {
      capacity_ = 0;
      lines_.reset();
      lines_.reset(new Line[ceil_div(bytes, kLineBytes)]());
      capacity_ = bytes;
    }
    return reinterpret_cast<T*>(lines_.get());
  }

  template <class T>
  const T* data() const {
    return reinterpret_cast<const T*>(lines_.get());
  }

 private:
  struct alignas(kLineBytes) Line {
    unsigned char bytes[kLineBytes];
  };

  std::unique_ptr<Line[]> lines_;
  size_t capacity_ = 0;
};

// Working memory, kept from call to call and shared by all layers. Each thread has its own, which
// is what makes concurrent calls safe.
struct Scratch {
  Buffer inputs, channel, sums, totals;
  Buffer transposed, corners, offsets, steps, lines, tiles, outputs, unpooled, carries, carry_ends;

  static Scratch& of_this_thread();
};

}  // namespace qt
