/* The inner loops of a layer. Each takes a few output channels, its lanes, through one window,
 * so that an input is read once for all of them. */

/* The unpacked weights of the lanes. */
typedef struct {
  void *weights;
  /* For codes: the distance between lanes, and their scales. */
  int32_t pitch;
  float positive[4], negative[4];
} qt_block;

/* The inputs under a window, as `rows` of `runs` of `length` values. */
typedef struct {
  const void *x;
  int32_t rows, runs, length;
  /* Where they start in x, and the distances between rows, runs and values there. */
  int32_t start, row_step, run_step, step;
  /* Where they start in a row of weights, and the distance between rows there. */
  int32_t first_weight, weights_per_row;
  /* The level that stands for 0. */
  int32_t zero;
} qt_patch;

/* The lanes' weights as floats, interleaved. Lanes past the last row repeat it. */
static void qt_load_floats(const qt_matrix *matrix, int32_t first, int32_t lanes, qt_block *block) {
  float *weights = (float *)block->weights;
  int8_t *codes = (int8_t *)(weights + lanes * matrix->length);
  for (int32_t lane = 0; lane < lanes; lane++) {
    const int32_t row = first + lane < matrix->row_count ? first + lane : matrix->row_count - 1;
    qt_row_floats(matrix, row, codes, weights + lane, lanes);
  }
}

/* The lanes' codes, one row after another. Lanes past the last row repeat it. */
static void qt_load_codes(const qt_matrix *matrix, int32_t first, int32_t lanes, qt_block *block) {
  block->pitch = lanes > 1 ? matrix->length : 0;
  for (int32_t lane = 0; lane < lanes; lane++) {
    const int32_t row = first + lane < matrix->row_count ? first + lane : matrix->row_count - 1;
    qt_row_codes(matrix, row, (int8_t *)block->weights + lane * block->pitch);
    block->positive[lane] = matrix->positive[row];
    block->negative[lane] = matrix->negative[row];
  }
}

static int32_t qt_run_input(const qt_patch *patch, int32_t row, int32_t run) {
  return patch->start + row * patch->row_step + run * patch->run_step;
}

static int32_t qt_run_weight(const qt_patch *patch, int32_t row, int32_t run) {
  return patch->first_weight + row * patch->weights_per_row + run * patch->length;
}

static void qt_sum_floats(const qt_block *block, const qt_patch *patch, float *y) {
  const ptrdiff_t length = patch->length, step = patch->step;
  float sum = 0;
  for (int32_t row = 0; row < patch->rows; row++) {
    for (int32_t run = 0; run < patch->runs; run++) {
      const float *x = (const float *)patch->x + qt_run_input(patch, row, run);
      const float *w = (const float *)block->weights + qt_run_weight(patch, row, run);
      for (ptrdiff_t k = 0; k < length; k++) sum += x[k * step] * w[k];
    }
  }
  y[0] = sum;
}

static void qt_sum_floats_4(const qt_block *block, const qt_patch *patch, float *y) {
  const ptrdiff_t length = patch->length, step = patch->step;
  float a = 0, b = 0, c = 0, d = 0;
  for (int32_t row = 0; row < patch->rows; row++) {
    for (int32_t run = 0; run < patch->runs; run++) {
      const float *x = (const float *)patch->x + qt_run_input(patch, row, run);
      const float *w = (const float *)block->weights + 4 * qt_run_weight(patch, row, run);
      for (ptrdiff_t k = 0; k < length; k++, w += 4) {
        const float value = x[k * step];
        a += value * w[0];
        b += value * w[1];
        c += value * w[2];
        d += value * w[3];
      }
    }
  }
  y[0] = a;
  y[1] = b;
  y[2] = c;
  y[3] = d;
}

static void qt_sum_levels(const qt_block *block, const qt_patch *patch, float *y) {
  const ptrdiff_t length = patch->length, step = patch->step;
  const int32_t zero = patch->zero;
  int32_t sum = 0;
  for (int32_t row = 0; row < patch->rows; row++) {
    for (int32_t run = 0; run < patch->runs; run++) {
      const uint8_t *x = (const uint8_t *)patch->x + qt_run_input(patch, row, run);
      const int8_t *w = (const int8_t *)block->weights + qt_run_weight(patch, row, run);
      for (ptrdiff_t k = 0; k < length; k++) sum += (int16_t)(x[k * step] - zero) * w[k];
    }
  }
  y[0] = (float)sum * block->positive[0];
}

/* The levels of a run must lie next to each other. */
static void qt_sum_levels_4(const qt_block *block, const qt_patch *patch, float *y) {
  const ptrdiff_t length = patch->length, pitch = block->pitch;
  const int32_t zero = patch->zero;
  int32_t a = 0, b = 0, c = 0, d = 0;
  for (int32_t row = 0; row < patch->rows; row++) {
    for (int32_t run = 0; run < patch->runs; run++) {
      const uint8_t *x = (const uint8_t *)patch->x + qt_run_input(patch, row, run);
      const int8_t *w = (const int8_t *)block->weights + qt_run_weight(patch, row, run);
      for (const uint8_t *end = x + length; x != end; x++, w++) {
        /* In 16 bits, so that a compiler can use a processor's paired multiplications. */
        const int16_t value = (int16_t)(*x - zero);
        a += value * w[0];
        b += value * w[pitch];
        c += value * w[2 * pitch];
        d += value * w[3 * pitch];
      }
    }
  }
  y[0] = (float)a * block->positive[0];
  y[1] = (float)b * block->positive[1];
  y[2] = (float)c * block->positive[2];
  y[3] = (float)d * block->positive[3];
}

/* For weights whose two signs have scales of their own: one or two lanes, with two sums each. */
static void qt_sum_levels_by_sign(const qt_block *block, const qt_patch *patch, float *y) {
  const ptrdiff_t length = patch->length, step = patch->step, pitch = block->pitch;
  const int32_t zero = patch->zero;
  int32_t a = 0, a_above = 0, b = 0, b_above = 0;
  for (int32_t row = 0; row < patch->rows; row++) {
    for (int32_t run = 0; run < patch->runs; run++) {
      const uint8_t *x = (const uint8_t *)patch->x + qt_run_input(patch, row, run);
      const int8_t *w = (const int8_t *)block->weights + qt_run_weight(patch, row, run);
      for (ptrdiff_t k = 0; k < length; k++) {
        const int16_t value = (int16_t)(x[k * step] - zero), first = w[k], second = w[k + pitch];
        a += value * first;
        a_above += value * (int16_t)(first > 0 ? first : 0);
        b += value * second;
        b_above += value * (int16_t)(second > 0 ? second : 0);
      }
    }
  }
  y[0] = (float)a_above * block->positive[0] + (float)(a - a_above) * block->negative[0];
  y[1] = (float)b_above * block->positive[1] + (float)(b - b_above) * block->negative[1];
}
