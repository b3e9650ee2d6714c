// The activations that a layer can end in. Each keeps NaN.
//
// The long ones take several vectors through each step together. One after another, their chains of
// dependent steps would fill the processor's queue and leave its arithmetic idle.
#pragma once

#include "vectors.h"

namespace qt {
namespace {

// The coefficients start at the highest power, and are multiplied by `times`.
template <class Isa, class Floats, int kCount, int kTerms>
QT_INLINE void polynomial(const float (&coefficients)[kTerms], float times,
                          const Floats (&x)[kCount], Floats (&y)[kCount]) {
  QT_UNROLL for (int i = 0; i < kCount; ++i) y[i] = splat<Floats>(coefficients[0] * times);
  QT_UNROLL for (int term = 1; term < kTerms; ++term) {
    QT_UNROLL for (int i = 0; i < kCount; ++i) y[i] =
        Isa::fma(y[i], x[i], splat<Floats>(coefficients[term] * times));
  }
}

// gelu(x) = max(x, 0) - |x| erfc(|x| / sqrt 2) / 2, and erfc(z) = p(z)^-16 to within 3e-7 for a
// polynomial p of degree 6 (Abramowitz and Stegun, formula 7.1.28). These coefficients are those of
// 2^(1/16) p(|x| / sqrt 2), which takes in both divisions.
template <class Isa, class Floats, int kCount>
QT_INLINE void gelu(Floats (&x)[kCount]) {
  constexpr float kCoefficients[] = {5.6212997e-6f, 5.1055209e-5f, 3.9686137e-5f, 3.4227392e-3f,
                                     2.2076999e-2f, 5.2075163e-2f, 1.0442738f};
  Floats magnitude[kCount], p[kCount];
  // Past 10 the second term is below 1e-19, and the limit keeps p^16 finite.
  QT_UNROLL for (int i = 0; i < kCount; ++i) magnitude[i] =
      Isa::min(magnitude_of<Isa>(x[i]), splat<Floats>(10.0f));
  polynomial<Isa>(kCoefficients, 1, magnitude, p);
  QT_UNROLL for (int squaring = 0; squaring < 4; ++squaring) {
    QT_UNROLL for (int i = 0; i < kCount; ++i) p[i] = Isa::pinned(p[i] * p[i]);
  }
  QT_UNROLL for (int i = 0; i < kCount; ++i) x[i] = Isa::max(Floats{}, x[i]) - magnitude[i] / p[i];
}

// e^x for x up to 68, or NaN. It is 0 below about 2^-64, where no sum with 1 would change, so that
// its products are not slow subnormal numbers.
template <class Isa, class Floats, int kCount>
QT_INLINE void exponential(Floats (&x)[kCount]) {
  // 2^f for f from -1/2 to 1/2: a minimax fit, within 1.1e-7.
  constexpr float kCoefficients[] = {1.3264701e-3f, 9.6715344e-3f, 5.5507340e-2f,
                                     0.24022242f,   0.69314700f,   1.0f};
  // Adding kRounder rounds to a whole n, and leaves n + 64 in the low bits. As an exponent's field
  // those stand for 2^(n - 63), or for 0.
  constexpr float kLog2OfE = 1.44269504f, kRounder = 0x1.8p23f + 64;
  const Floats log2_of_e = splat<Floats>(kLog2OfE);
  Floats rounded[kCount], fraction[kCount];
  QT_UNROLL for (int i = 0; i < kCount; ++i) x[i] = Isa::max(splat<Floats>(-64 / kLog2OfE), x[i]);
  QT_UNROLL for (int i = 0; i < kCount; ++i) rounded[i] =
      Isa::fma(x[i], log2_of_e, splat<Floats>(kRounder));
  QT_UNROLL for (int i = 0; i < kCount; ++i) fraction[i] =
      Isa::fma(x[i], log2_of_e, kRounder - rounded[i]);
  polynomial<Isa>(kCoefficients, 0x1p63f, fraction, x);
  QT_UNROLL for (int i = 0; i < kCount; ++i) x[i] *=
      (Floats)((Vector<uint32_t, Isa>)rounded[i] << 23);
}

// x * sigmoid(x), or with kCurved the form of GELU that has tanh.
template <class Isa, bool kCurved = false, class Floats, int kCount>
QT_INLINE void silu(Floats (&x)[kCount]) {
  Floats power[kCount];
  QT_UNROLL for (int i = 0; i < kCount; ++i) {
    power[i] = kCurved ? x[i] * (x[i] * x[i] * (kGeluSlope * kGeluCube) + kGeluSlope) : x[i];
    power[i] = Isa::min(-power[i], splat<Floats>(68.0f));
  }
  exponential<Isa>(power);
  QT_UNROLL for (int i = 0; i < kCount; ++i) x[i] /= power[i] + 1.0f;
}

template <class Isa>
void gate(const float* x, Index size, Gating gating, float* y) {
  using Floats = Vector<float, Isa>;
  constexpr int kWidth = Isa::kBytes / sizeof(float);
  const auto pass = [&](auto& values, Index first, Index count) QT_INLINE_LAMBDA {
    Index at = first;
    QT_UNROLL for (Floats& value : values) value = load_up_to<Floats>(x + at, count), at += kWidth;
    gating == Gating::kSilu ? silu<Isa>(values) : silu<Isa, true>(values);
    at = first;
    QT_UNROLL for (const Floats& value : values) {
      store_up_to(y + at, value * load_up_to<Floats>(x + size + at, count), count), at += kWidth;
    }
  };
  Floats four[4], one[1];
  Index i = 0;
  for (; i + 4 * kWidth <= size; i += 4 * kWidth) pass(four, i, kWidth);
  for (; i < size; i += kWidth) pass(one, i, size - i);
}

template <class Isa, class Floats, int kCount>
QT_INLINE void activate_all(Floats (&x)[kCount], Activation activation) {
  if (activation == Activation::kRelu) {
    QT_UNROLL for (int i = 0; i < kCount; ++i) x[i] = Isa::max(Floats{}, x[i]);
  } else if (activation == Activation::kRelu6) {
    QT_UNROLL for (int i = 0; i < kCount; ++i) x[i] =
        Isa::min(splat<Floats>(6.0f), Isa::max(Floats{}, x[i]));
  } else if (activation == Activation::kGelu) {
    gelu<Isa>(x);
  } else if (activation == Activation::kSilu) {
    silu<Isa>(x);
  } else if (activation == Activation::kHardswish) {
    QT_UNROLL for (int i = 0; i < kCount; ++i) {
      x[i] *= Isa::min(splat<Floats>(1.0f), Isa::max(Floats{}, x[i] * (1.0f / 6) + 0.5f));
    }
  }
}

template <class Isa, class Floats = Vector<float, Isa>>
QT_INLINE Floats activate(Floats x, Activation activation) {
  if (activation == Activation::kNone) return x;
  Floats alone[] = {x};
  activate_all<Isa>(alone, activation);
  return alone[0];
}

}  // namespace
}  // namespace qt
