// Kernels that only move or pick values: transposing, packing bits and max pooling.
#pragma once

#include "vectors.h"

namespace qt {
namespace {

// A last square that is not whole moves back, to overlap the one before.
template <class Isa>
void transpose(const float* source, Index source_stride, Index rows, Index columns, float* target,
               Index target_stride) {
  using Floats = Vector<float, Isa>;
  constexpr int kWidth = Isa::kBytes / sizeof(float);
  if (rows == 3) {  // an image's colours
    for (Index column = 0; column < columns; ++column, target += target_stride) {
      QT_UNROLL for (int row = 0; row < 3; ++row) target[row] =
          source[row * source_stride + column];
    }
    return;
  }
  if (rows < kWidth || columns < kWidth) {
    for (Index row = 0; row < rows; ++row) {
      QT_PRAGMA(GCC unroll 4) for (Index column = 0; column < columns; ++column) {
        target[column * target_stride + row] = source[row * source_stride + column];
      }
    }
    return;
  }
  // Two squares at a time along the rows fill whole cache lines of the target.
  for (Index strip = 0; strip < rows; strip += 2 * kWidth) {
    for (Index j = 0; j < columns; j += kWidth) {
      for (Index i = strip; i < std::min(rows, strip + 2 * kWidth); i += kWidth) {
        const Index row = std::min(i, rows - kWidth), column = std::min(j, columns - kWidth);
        Floats square[kWidth];
        QT_UNROLL for (int k = 0; k < kWidth; ++k) {
          square[k] = load<Floats>(source + (row + k) * source_stride + column);
        }
        Isa::transpose(square);
        QT_UNROLL for (int k = 0; k < kWidth; ++k) {
          store(target + (column + k) * target_stride + row, square[k]);
        }
      }
    }
  }
}

template <int kBitsPerByte>
void pack_in_words(const uint8_t* levels, Index channels, uint8_t* bits) {
  const auto pack = [&](const uint8_t* source) QT_INLINE_LAMBDA {
    uint64_t nibbles = 0;
    QT_UNROLL for (int i = 0; i < 4; ++i) {
      nibbles |= (load<uint64_t>(source + 8 * i) & 0x0202020202020202) << i;
    }
    nibbles >>= 1;
    const uint32_t word = static_cast<uint32_t>(nibbles | nibbles >> 28);
    kBitsPerByte == 4 ? store(bits, nibbles) : store(bits, word);
    bits += kBitChannels / kBitsPerByte;
  };
  for (; channels >= kBitChannels; channels -= kBitChannels, levels += kBitChannels) pack(levels);
  if (channels == 0) return;
  uint8_t last[kBitChannels] = {};
  std::memcpy(last, levels, channels);
  pack(last);
}

// kCount vectors, or single values. NaN wins.
template <class V, int kCount = 1>
QT_INLINE void pool_at(const PoolJob& job, const uint8_t* source, uint8_t* target) {
  V peaks[kCount];
  QT_UNROLL for (int i = 0; i < kCount; ++i) peaks[i] = load<V>(source + i * sizeof(V));
  for (Index row = 0; row < job.rows; ++row, source += job.pitch) {
    for (Index column = row == 0; column < job.columns; ++column) {
      QT_UNROLL for (int i = 0; i < kCount; ++i) {
        const V value = load<V>(source + column * job.pixel_bytes + i * sizeof(V));
        peaks[i] = value > peaks[i] ? value : peaks[i];
        peaks[i] = value != value ? value : peaks[i];
      }
    }
  }
  QT_UNROLL for (int i = 0; i < kCount; ++i) store(target + i * sizeof(V), peaks[i]);
}

template <class Isa, class T>
QT_INLINE void pool_windows(const PoolJob& job) {
  for (Index window = 0; window < job.count; ++window) {
    const uint8_t* source = job.corner + window * job.step;
    uint8_t* target = job.target + window * job.pixel_bytes;
    Index at = 0;
    for (; at + 4 * Isa::kBytes <= job.pixel_bytes; at += 4 * Isa::kBytes) {
      pool_at<Vector<T, Isa>, 4>(job, source + at, target + at);
    }
    for (; at + Isa::kBytes <= job.pixel_bytes; at += Isa::kBytes) {
      pool_at<Vector<T, Isa>>(job, source + at, target + at);
    }
    for (; at + 32 <= job.pixel_bytes; at += 32) {
      pool_at<typename VectorOf<T, 16>::Type, 2>(job, source + at, target + at);
    }
    for (; at + 16 <= job.pixel_bytes; at += 16) {
      pool_at<typename VectorOf<T, 16>::Type>(job, source + at, target + at);
    }
    for (; at < job.pixel_bytes; at += sizeof(T)) pool_at<T>(job, source + at, target + at);
  }
}

template <class Isa, class T>
void max_pool(const PoolJob& shared) {
  const PoolJob job = shared;  // a private copy stays in registers across stores
  // The usual window gets loops of a known length.
  if (job.rows != 3 || job.columns != 3) return pool_windows<Isa, T>(job);
  pool_windows<Isa, T>(
      {job.corner, 3, 3, job.pitch, job.pixel_bytes, job.count, job.step, job.target});
}

}  // namespace
}  // namespace qt
