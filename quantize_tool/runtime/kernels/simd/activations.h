// The activations that a layer can end in. Each keeps NaN.
#pragma once

#include "vectors.h"

namespace qt {
namespace {

// gelu(x) = max(x, 0) - |x| erfc(|x| / sqrt 2) / 2, and erfc(z) = p(z)^-16 to within 3e-7 for a
// polynomial p of degree 6 (Abramowitz and Stegun, formula 7.1.28).
template <class Isa, class Floats = Vector<float, Isa>>
QT_INLINE Floats gelu(Floats x) {
  constexpr float kCoefficients[] = {0.0002765672f, 0.0001520143f, 0.0092705272f,
                                     0.0422820123f, 0.0705230784f, 1.0f};
  // Past 10 the second term is below 1e-19, and the limit keeps p^16 finite.
  const Floats magnitude = Isa::min(magnitude_of<Isa>(x), splat<Floats>(10.0f));
  const Floats z = magnitude * 0.70710678f;
  Floats p = splat<Floats>(0.0000430638f);
  QT_UNROLL for (const float c : kCoefficients) p = Isa::fma(p, z, splat<Floats>(c));
  QT_UNROLL for (int i = 0; i < 4; ++i) p *= p;
  return Isa::max(Floats{}, x) - 0.5f * magnitude / p;
}

constexpr float kLog2OfE = 1.44269504f;

// For t from -126 to 127, or NaN. With t = n + f for a whole n, 2^f comes from its Taylor series.
template <class Isa, class Floats = Vector<float, Isa>>
QT_INLINE Floats two_to_the(Floats t) {
  constexpr float kCoefficients[] = {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f,
                                     0.24022651f,   0.69314718f,   1.0f};
  const auto n = Isa::round(t);
  const Floats f = t - __builtin_convertvector(n, Floats);
  Floats p = splat<Floats>(1.5403530e-4f);
  QT_UNROLL for (const float c : kCoefficients) p = Isa::fma(p, f, splat<Floats>(c));
  return p * (Floats)(((Vector<uint32_t, Isa>)n + 127) << 23);
}

template <class Isa, class Floats = Vector<float, Isa>>
QT_INLINE Floats silu(Floats x) {
  const Floats t = Isa::min(Isa::max(x * -kLog2OfE, splat<Floats>(-99.0f)), splat<Floats>(99.0f));
  return x / (two_to_the<Isa>(t) + 1.0f);
}

template <class Isa, class Floats = Vector<float, Isa>>
QT_INLINE Floats activate(Floats x, Activation activation) {
  if (activation == Activation::kRelu) return Isa::max(Floats{}, x);
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kRelu6) return Isa::min(splat<Floats>(6.0f), Isa::max(Floats{}, x));
  if (activation == Activation::kGelu) return gelu<Isa>(x);
  if (activation == Activation::kSilu) return silu<Isa>(x);
  return x * Isa::min(splat<Floats>(1.0f), Isa::max(Floats{}, x * (1.0f / 6) + 0.5f));
}

}  // namespace
}  // namespace qt
