/* Quantized activations. A level is one byte, its distance from the lowest level. */

typedef struct {
  /* For each channel, where the levels 1 and 2 start. NULL if values are rounded instead. */
  const float *lower, *upper;
  /* For rounding: the distance between levels, the byte that stands for 0, and the last byte. */
  float scale;
  int32_t zero, highest;
} qt_quantizer;

/* No byte stands for NaN, so this remembers that one was rounded. */
static int qt_met_nan;

static uint8_t qt_rounded_level(float ratio, int32_t zero, int32_t highest) {
  if (ratio >= (float)(highest - zero)) return (uint8_t)highest;
  if (ratio > (float)-zero) return (uint8_t)(lrintf(ratio) + zero);
  if (isnan(ratio)) qt_met_nan = 1;
  return 0;
}

static uint8_t qt_level(const qt_quantizer *quantizer, float x, int32_t channel) {
  if (!quantizer->lower) {
    return qt_rounded_level(x / quantizer->scale, quantizer->zero, quantizer->highest);
  }
  return x < quantizer->lower[channel] ? 0 : x < quantizer->upper[channel] ? 1 : 2;
}

/* The third step of each axis counts channels. */
static void qt_quantize(const qt_axis *axes, int32_t rank, uint8_t *y, const float *x,
                        const qt_quantizer *quantizer) {
  const int32_t *steps = axes->steps;
  for (int32_t line = 0, at[4]; qt_find_line(axes, rank, line, at); line++) {
    for (int32_t i = 0; i < axes->size; i++) {
      y[at[0] + i * steps[0]] = qt_level(quantizer, x[at[1] + i * steps[1]], at[2] + i * steps[2]);
    }
  }
}

/* To 8 bits, each line over its own range. */
static void qt_quantize_lines(const qt_axis *axes, int32_t rank, uint8_t *y, const float *x,
                              float *scales) {
  const int32_t *steps = axes->steps;
  for (int32_t line = 0, at[4]; qt_find_line(axes, rank, line, at); line++) {
    float peak = 1e-20f;
    for (int32_t i = 0; i < axes->size; i++) {
      const float magnitude = fabsf(x[at[1] + i * steps[1]]);
      if (magnitude > peak) peak = magnitude;
    }
    const float scale = scales[at[2]] = peak / 127;
    for (int32_t i = 0; i < axes->size; i++) {
      y[at[0] + i * steps[0]] = qt_rounded_level(x[at[1] + i * steps[1]] / scale, 127, 254);
    }
  }
}

/* So that a NaN that was rounded on the way does not pass for an answer. */
static void qt_pass_nan_on(float *y, int32_t size) {
  for (int32_t i = 0; qt_met_nan && i < size; i++) y[i] = NAN;
}
