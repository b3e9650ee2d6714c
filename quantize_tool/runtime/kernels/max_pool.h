// Max pooling, on floats or levels with their channels last.
#pragma once

#include <algorithm>

#include "operation.h"

namespace qt {

// The inputs of an output's window, without the padding.
inline Range inputs_of(const Window& window, Index output, Index size) {
  const Index first = window.input_at(output, 0);
  return {std::max<Index>(first, 0), std::min(first + window.size, size)};
}

class MaxPool final : public Operation {
 public:
  // Validates the spec. With null `kernels` it runs in plain loops.
  MaxPool(const PoolSpec& spec, const Kernels* kernels);

  Shape output_shape(const Shape& input) const override;
  void run(const Call& call, const ThreadPool& pool) const override;

  const Window& vertical() const { return windows_[0]; }
  // One row of one image's output. `x` holds that image of `shape` from the row `first` on.
  void pool_row(const void* x, Index first, const Shape& shape, Index row, void* y) const;

 private:
  const Index element_bytes_;
  void (*kernel_)(const PoolJob&);
  Window windows_[2];
  Scheduler scheduler_;
};

}  // namespace qt
