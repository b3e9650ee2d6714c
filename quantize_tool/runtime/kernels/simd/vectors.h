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

// Copies fewer than kSize values, in pieces whose sizes the compiler knows.
template <int kSize, class T>
QT_INLINE void copy_part(T* target, const T* source, Index count) {
  QT_UNROLL for (int size = kSize / 2; size > 0; size /= 2) {
    if (!(count & size)) continue;
    std::memcpy(target, source, size * sizeof(T));
    target += size, source += size;
  }
}

// Reads no more than `count` floats, and fills the vector up with zeros.
template <class V>
QT_INLINE V load_up_to(const float* source, Index count) {
  constexpr int kWidth = sizeof(V) / sizeof(float);
  if (__builtin_expect(count >= kWidth, 1)) return load<V>(source);
  float values[kWidth] = {};
  copy_part<kWidth>(values, source, count);
  return load<V>(values);
}

template <class V>
QT_INLINE void store_up_to(float* target, V value, Index count) {
  constexpr int kWidth = sizeof(V) / sizeof(float);
  if (__builtin_expect(count >= kWidth, 1)) return store(target, value);
  float values[kWidth];
  store(values, value);
  copy_part<kWidth>(target, values, count);
}

// The low byte of each of the first `count` lanes.
template <class Isa>
QT_INLINE void store_bytes(uint8_t* target, Vector<int32_t, Isa> values, Index count) {
  constexpr int kWidth = Isa::kBytes / sizeof(int32_t);
  if (__builtin_expect(count >= kWidth, 1)) return Isa::store_narrowed(target, values);
  uint8_t bytes[kWidth];
  Isa::store_narrowed(bytes, values);
  copy_part<kWidth>(target, bytes, count);
}

// The first `count` bytes of a vector, with zeros after them. AVX-512 has masks for this.
template <class Isa, class Words = Vector<uint32_t, Isa>>
QT_INLINE Words load_first(const uint8_t* source, Index count) {
  if constexpr (Isa::kBytes == 64) {
    return Isa::load_masked(source, ~uint64_t{0} >> (64 - count));
  } else {
    if (__builtin_expect(count == Isa::kBytes, 1)) return load<Words>(source);
    uint8_t bytes[Isa::kBytes] = {};
    copy_part<Isa::kBytes>(bytes, source, count);
    return load<Words>(bytes);
  }
}

template <class Isa, class Words = Vector<uint32_t, Isa>>
QT_INLINE void store_first(uint8_t* target, Words value, Index count) {
  if constexpr (Isa::kBytes == 64) {
    Isa::store_masked(target, value, ~uint64_t{0} >> (64 - count));
  } else {
    if (__builtin_expect(count == Isa::kBytes, 1)) return store(target, value);
    uint8_t bytes[Isa::kBytes];
    store(bytes, value);
    copy_part<Isa::kBytes>(target, bytes, count);
  }
}

template <class Isa>
QT_INLINE Vector<float, Isa> magnitude_of(Vector<float, Isa> x) {
  return (Vector<float, Isa>)((Vector<int32_t, Isa>)x & INT32_MAX);
}

}  // namespace
}  // namespace qt
