// The constants of a layer that gives bytes, computed in the order that onnxruntime does.
#pragma once

#include "kernels.h"

namespace qt {

// A ByteRounding that owns its arrays.
class StoredByteRounding : public ByteRounding {
 public:
  // Throws std::invalid_argument for scales or a bias that integers cannot follow.
  explicit StoredByteRounding(const LayerSpec& spec);
  StoredByteRounding(const StoredByteRounding&) = delete;

  // For the outputs from `first` on.
  ByteRounding from(Index first) const {
    ByteRounding part = *this;
    part.whole_bias += first, part.multipliers += first;
    return part;
  }

  // One output, by the format's definition. `residual` is null if the layer has none.
  uint8_t byte(int64_t sum, Index output, const uint8_t* residual) const;

 private:
  std::vector<int32_t> whole_bias_;
  std::vector<float> multipliers_;
  std::array<uint8_t, 256> table_{};
};

}  // namespace qt
