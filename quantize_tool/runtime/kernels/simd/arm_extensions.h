// The instructions of Arm's extensions that the kernels use. They are written as their encodings,
// so that the compiler uses the extensions nowhere else, and an assembler need not know them:
// Clang 14's ignores a directive that enables them.
#pragma once

#include <arm_neon.h>

#include "target.h"

// The compiler writes an operand as v0 to v31, and these symbols turn that into a number.
asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".set .Lqt_v\\n, \\n\n"
    ".endr");

namespace qt {
namespace {

// Each adds products of the bytes of x and w to four 32-bit sums. The prefix `us` means that x is
// unsigned.
enum Encoding { kSdot = 0x4e809400, kUsdot = 0x4e809c00, kUsmmla = 0x4e80ac00 };

template <Encoding kEncoding>
QT_INLINE uint32x4_t accumulate(uint32x4_t sums, uint32x4_t x, uint32x4_t w) {
  asm(".inst %c3 | .Lqt_%0 | (.Lqt_%1 << 5) | (.Lqt_%2 << 16)"
      : "+w"(sums)
      : "w"(x), "w"(w), "i"(kEncoding));
  return sums;
}

}  // namespace
}  // namespace qt
