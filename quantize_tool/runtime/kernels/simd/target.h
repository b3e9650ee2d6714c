// Compiles the code between QT_TARGET_BEGIN and QT_TARGET_END for extra processor features.
//
// Standard headers are included here, outside that region. Their inline functions are merged
// across files at link time, and must not come to need the features.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "../dispatch.h"

#define QT_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define QT_TARGET_BEGIN(features) \
  QT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define QT_TARGET_END QT_PRAGMA(clang attribute pop)
#else
#define QT_TARGET_BEGIN(features) QT_PRAGMA(GCC push_options) QT_PRAGMA(GCC target(features))
#define QT_TARGET_END QT_PRAGMA(GCC pop_options)
#endif

#define QT_INLINE inline __attribute__((always_inline))
#define QT_INLINE_LAMBDA __attribute__((always_inline))
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define QT_UNROLL QT_PRAGMA(GCC unroll 16)
