/* Elementwise functions. Truth values and most whole numbers are floats too. */

/* A function of up to three operands. */
typedef float (*qt_function)(const float *x);

static float qt_copy(const float *x) { return x[0]; }

static float qt_add(const float *x) { return x[0] + x[1]; }

static float qt_subtract(const float *x) { return x[0] - x[1]; }

static float qt_multiply(const float *x) { return x[0] * x[1]; }

static float qt_divide(const float *x) { return x[0] / x[1]; }

static float qt_affine(const float *x) { return x[0] * x[1] + x[2]; }

static float qt_interpolate(const float *x) { return x[0] + (x[1] - x[0]) * x[2]; }

static float qt_power(const float *x) { return powf(x[0], x[1]); }

static float qt_square(const float *x) { return x[0] * x[0]; }

/* With the sign of the dividend. */
static float qt_remainder(const float *x) { return fmodf(x[0], x[1]); }

/* With the sign of the divisor. */
static float qt_modulo(const float *x) { return x[0] - x[1] * floorf(x[0] / x[1]); }

static float qt_maximum(const float *x) { return x[0] > x[1] || isnan(x[0]) ? x[0] : x[1]; }

static float qt_minimum(const float *x) { return x[0] < x[1] || isnan(x[0]) ? x[0] : x[1]; }

static float qt_negate(const float *x) { return -x[0]; }

static float qt_reciprocal(const float *x) { return 1 / x[0]; }

static float qt_abs(const float *x) { return fabsf(x[0]); }

static float qt_sign(const float *x) { return x[0] > 0 ? 1 : x[0] < 0 ? -1 : x[0]; }

static float qt_floor(const float *x) { return floorf(x[0]); }

static float qt_ceil(const float *x) { return ceilf(x[0]); }

static float qt_round(const float *x) { return rintf(x[0]); }

static float qt_truncate(const float *x) { return truncf(x[0]); }

static float qt_sqrt(const float *x) { return sqrtf(x[0]); }

static float qt_exp(const float *x) { return expf(x[0]); }

static float qt_log(const float *x) { return logf(x[0]); }

static float qt_erf(const float *x) { return erff(x[0]); }

static float qt_sin(const float *x) { return sinf(x[0]); }

static float qt_cos(const float *x) { return cosf(x[0]); }

static float qt_atan(const float *x) { return atanf(x[0]); }

static float qt_equal(const float *x) { return (float)(x[0] == x[1]); }

static float qt_unequal(const float *x) { return (float)(x[0] != x[1]); }

static float qt_less(const float *x) { return (float)(x[0] < x[1]); }

static float qt_at_most(const float *x) { return (float)(x[0] <= x[1]); }

static float qt_greater(const float *x) { return (float)(x[0] > x[1]); }

static float qt_at_least(const float *x) { return (float)(x[0] >= x[1]); }

static float qt_not(const float *x) { return 1 - x[0]; }

static float qt_is_nan(const float *x) { return isnan(x[0]) ? 1.0f : 0.0f; }

static float qt_is_infinite(const float *x) { return isinf(x[0]) ? 1.0f : 0.0f; }

static float qt_where(const float *x) { return x[0] != 0 ? x[1] : x[2]; }

/* The flat index of entry x[1] in row x[0], where a row has x[2] entries. */
static float qt_flat_index(const float *x) { return x[0] * x[2] + (x[1] < 0 ? x[1] + x[2] : x[1]); }

static float qt_relu(const float *x) { return x[0] < 0 ? 0 : x[0]; }

static float qt_leaky_relu(const float *x) { return x[0] < 0 ? x[0] * x[1] : x[0]; }

static float qt_thresholded_relu(const float *x) { return x[0] > x[1] ? x[0] : 0; }

static float qt_clip(const float *x) {
  const float raised = x[0] < x[1] ? x[1] : x[0];
  return raised > x[2] ? x[2] : raised;
}

static float qt_sigmoid(const float *x) { return 1 / (1 + expf(-x[0])); }

static float qt_tanh(const float *x) { return tanhf(x[0]); }

static float qt_silu(const float *x) { return x[0] * qt_sigmoid(x); }

static float qt_hard_sigmoid(const float *x) {
  const float line = qt_affine(x);
  return line < 0 ? 0 : line > 1 ? 1 : line;
}

static float qt_hard_swish(const float *x) {
  return x[0] < -3 ? 0 : x[0] > 3 ? x[0] : x[0] * (x[0] + 3) / 6;
}

static float qt_gelu(const float *x) { return x[0] / 2 * (1 + erff(x[0] * 0.70710678f)); }

static float qt_gelu_tanh(const float *x) {
  return x[0] / 2 * (1 + tanhf(0.79788456f * x[0] * (1 + 0.044715f * x[0] * x[0])));
}

static float qt_elu(const float *x) { return x[0] < 0 ? x[1] * expm1f(x[0]) : x[0]; }

static float qt_selu(const float *x) { return x[2] * qt_elu(x); }

static float qt_celu(const float *x) { return x[0] < 0 ? x[1] * expm1f(x[0] / x[1]) : x[0]; }

static float qt_softplus(const float *x) { return qt_relu(x) + log1pf(expf(-fabsf(x[0]))); }

static float qt_softsign(const float *x) { return x[0] / (1 + fabsf(x[0])); }

static float qt_mish(const float *x) { return x[0] * tanhf(qt_softplus(x)); }
