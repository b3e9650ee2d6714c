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

  // The activation and the output's grid, as a last step on the bytes. Null unless it is a GELU,
  // a SiLU or a hardswish.
  const uint8_t* table() const { return table_.empty() ? nullptr : table_.data(); }
  // The vector kernels round with no check, so they need every ratio to fit 32 bits.
  bool suits_vectors() const { return suits_vectors_; }
  // Kernels::requantize for any other layer.
  static void requantize(const EpilogueJob& job);

 private:
  std::vector<int32_t> whole_bias_;
  std::vector<float> multipliers_;
  std::vector<uint8_t> table_;
  bool suits_vectors_ = true;
};

// One output, by the format's definition. `residual` is null if the layer has none.
uint8_t round_to_byte(const ByteRounding& rounding, int64_t sum, Index output,
                      const uint8_t* residual);

}  // namespace qt
