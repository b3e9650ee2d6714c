// A quantizer's constants, in the form that the kernels take.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels.h"

namespace qt {

// A copy in which a whole vector can be read at any element.
inline std::vector<float> padded(const float* values, Index count) {
  std::vector<float> copy(count + kBlockOutputs);
  std::copy_n(values, count, copy.begin());
  return copy;
}

// A Quantizer that owns its thresholds.
class StoredQuantizer : public Quantizer {
 public:
  enum Storage { kSigned, kBytes };

  StoredQuantizer(Input kind, float scale, Index zero_point, const Tensor<float>& thresholds,
                  Storage storage)
      : Quantizer{} {
    const InputFormat& format = format_of(kind);
    input = kind, step = scale;
    least = format.lowest - zero_point, most = format.highest - zero_point;
    zero = storage == kBytes ? -least : zero_point;
    if (!format.threshold_rows) return;
    const Index channels = thresholds.shape[1];
    lower_ = padded(thresholds.data, channels);
    upper_ = padded(thresholds.data + (format.threshold_rows - 1) * channels, channels);
    lower = lower_.data(), upper = upper_.data();
  }
  StoredQuantizer(const LayerSpec& spec, Storage storage)
      : StoredQuantizer(spec.variant.input, spec.step(), spec.zero_point, spec.thresholds,
                        storage) {}
  explicit StoredQuantizer(const LevelSpec& spec)
      : StoredQuantizer(spec.kind, spec.scale.data ? *spec.scale.data : 1.0f, spec.zero_point,
                        spec.thresholds, kBytes) {}
  StoredQuantizer(const StoredQuantizer&) = delete;

  // The stored level of one value, by the format's definition.
  int level(float x, Index channel, float scale) const {
    if (lower) return zero + least + (!(x < upper[channel]) ? 2 : !(x < lower[channel]));
    const float ratio = x / scale;
    if (std::isnan(ratio)) return nan_byte();
    return zero + static_cast<int>(std::clamp<float>(std::nearbyint(ratio), least, most));
  }

 private:
  std::vector<float> lower_, upper_;
};

}  // namespace qt
