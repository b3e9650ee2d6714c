/* Packed weights, which are unpacked a row at a time. */

typedef struct {
  /* NULL if the rows are floats. */
  void (*unpack)(const uint8_t *row, int32_t length, int8_t *codes);
  const void *rows;
  int32_t row_count, length, row_bytes;
  /* For each row, what its positive and its negative codes are multiplied by. */
  const float *positive, *negative;
} qt_matrix;

static void qt_unpack_binary(const uint8_t *row, int32_t length, int8_t *codes) {
  for (int32_t k = 0; k < length; k++) codes[k] = (int8_t)((row[k >> 3] >> (k & 7) & 1) * 2 - 1);
}

static void qt_unpack_ternary(const uint8_t *row, int32_t length, int8_t *codes) {
  for (int32_t k = 0; k < length; row++) {
    const int32_t end = k + 5 < length ? k + 5 : length;
    for (unsigned digits = *row; k < end; digits /= 3) codes[k++] = (int8_t)((int)(digits % 3) - 1);
  }
}

static void qt_unpack_ternary2(const uint8_t *row, int32_t length, int8_t *codes) {
  const uint8_t *high = row + (length + 4) / 5;
  qt_unpack_ternary(row, length, codes);
  for (int32_t k = 0; k < length; high++) {
    const int32_t end = k + 5 < length ? k + 5 : length;
    for (unsigned digits = *high; k < end; digits /= 3, k++) {
      codes[k] = (int8_t)(codes[k] + 3 * ((int)(digits % 3) - 1));
    }
  }
}

static void qt_unpack_int4(const uint8_t *row, int32_t length, int8_t *codes) {
  for (int32_t k = 0; k < length; k++) codes[k] = (int8_t)((row[k >> 1] >> (k & 1) * 4 & 15) - 7);
}

static void qt_unpack_int8(const uint8_t *row, int32_t length, int8_t *codes) {
  for (int32_t k = 0; k < length; k++) codes[k] = ((const int8_t *)row)[k];
}

static void qt_row_codes(const qt_matrix *matrix, int32_t row, int8_t *codes) {
  matrix->unpack((const uint8_t *)matrix->rows + row * matrix->row_bytes, matrix->length, codes);
}

/* Write a row's weights `step` apart. `codes` is room for its codes. */
static void qt_row_floats(const qt_matrix *matrix, int32_t row, int8_t *codes, float *y,
                          int32_t step) {
  const int32_t length = matrix->length;
  if (!matrix->unpack) {
    const float *floats = (const float *)matrix->rows + row * length;
    for (int32_t k = 0; k < length; k++) y[k * step] = floats[k];
    return;
  }
  const float scales[2] = {matrix->negative[row], matrix->positive[row]};
  qt_row_codes(matrix, row, codes);
  for (int32_t k = 0; k < length; k++) y[k * step] = (float)codes[k] * scales[codes[k] > 0];
}

/* The rows of an embedding table. An index out of range gives NaN. */
static void qt_look_up(const qt_matrix *table, float *y, const float *indices, int32_t count,
                       void *codes) {
  for (int32_t i = 0; i < count; i++, y += table->length) {
    if (indices[i] >= 0 && indices[i] < (float)table->row_count) {
      qt_row_floats(table, (int32_t)indices[i], (int8_t *)codes, y, 1);
    } else {
      for (int32_t k = 0; k < table->length; k++) y[k] = NAN;
    }
  }
}
