// Vector types with the arithmetic operators of GCC and Clang.
//
// The kernels in this folder are templates on an `Isa` struct, which adds the few operations that
// those operators lack. Each instruction set's file compiles its own private copy of them.
#pragma once

#include "target.h"

namespace qt {
namespace {

template <class T, int kBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};

template <class T, class Isa>
using Vector = typename VectorOf<T, Isa::kBytes>::Type;

template <class V>
QT_INLINE V load(const void* source) {
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class V>
QT_INLINE void store(void* target, V value) {
  std::memcpy(target, &value, sizeof value);
}

template <class V, class T>
QT_INLINE V splat(T value) {
  return value - V{};  // unlike + 0, this changes no float and so costs nothing
}

// Zeroes a vector or an array of them. Unlike `= {}`, this lets an array stay in registers.
template <class V>
QT_INLINE void clear(V& vector) {
  vector = V{};
}

template <class T, int kSize>
QT_INLINE void clear(T (&array)[kSize]) {
  QT_UNROLL for (int i = 0; i < kSize; ++i) clear(array[i]);
}

// Reads no more than `count` floats, and fills the vector up with zeros.
template <class V>
QT_INLINE V load_up_to(const float* source, Index count) {
  constexpr int kWidth = sizeof(V) / sizeof(float);
  if (__builtin_expect(count >= kWidth, 1)) return load<V>(source);
  float values[kWidth];
  QT_UNROLL for (int i = 0; i < kWidth; ++i) values[i] = i < count ? source[i] : 0.0f;
  return load<V>(values);
}

template <class V>
QT_INLINE void store_up_to(float* target, V value, Index count) {
  constexpr int kWidth = sizeof(V) / sizeof(float);
  if (__builtin_expect(count >= kWidth, 1)) return store(target, value);
  QT_UNROLL for (int i = 0; i < kWidth - 1; ++i) {
    if (i < count) target[i] = value[i];
  }
}

}  // namespace
}  // namespace qt
