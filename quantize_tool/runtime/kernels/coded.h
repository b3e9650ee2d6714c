// Decodes the entropy code of docs/formats.md.
#pragma once

#include <vector>

#include "formats.h"

namespace qt {

struct FixedWeight {
  const WeightFormat* format;
  std::vector<uint8_t> packed;
};

// The stream's codes in the narrowest format that has them all. Throws std::invalid_argument for a
// damaged stream, before it allocates anything large. `rows * length` must not overflow.
FixedWeight decode_coded(const uint8_t* stream, Index size, Index rows, Index length);

}  // namespace qt
