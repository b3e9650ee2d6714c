// Operations across the lanes of a vector of floats.
#pragma once

#include "vectors.h"

namespace qt {
namespace {

template <class Isa>
QT_INLINE Vector<uint32_t, Isa> lane_numbers() {
  static constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Vector<uint32_t, Isa>>(kNumbers);
}

template <class Isa, class Floats>
QT_INLINE Floats first_lanes(Floats values, Index count, Floats others) {
  return lane_numbers<Isa>() < static_cast<uint32_t>(count) ? values : others;
}

// All lanes combined, in every lane.
template <class Isa, class Floats, class Combine>
QT_INLINE Floats across_lanes(Floats values, const Combine& combine) {
  QT_UNROLL for (uint32_t distance = Isa::kBytes / sizeof(float) / 2; distance > 0; distance /= 2) {
    const auto partners = lane_numbers<Isa>() ^ distance;
    values = combine(values, (Floats)Isa::permute((Vector<uint32_t, Isa>)values, partners));
  }
  return values;
}

template <class Isa, class Floats>
QT_INLINE Floats lane_sum(Floats values) {
  return across_lanes<Isa>(values, [&](Floats a, Floats b) QT_INLINE_LAMBDA { return a + b; });
}

template <class Isa, class Floats>
QT_INLINE Floats lane_max(Floats values) {
  return across_lanes<Isa>(values,
                           [&](Floats a, Floats b) QT_INLINE_LAMBDA { return Isa::max(a, b); });
}

}  // namespace
}  // namespace qt
