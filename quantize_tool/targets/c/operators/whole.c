/* Whole numbers of 64 bits, for those that a float would round. They are copied as bytes, since
 * the arena holds floats and has their alignment. */

/* `function` is a letter that targets/c/whole_numbers.py chooses. Sums and products wrap. */
static int64_t qt_whole(int32_t function, int64_t a, int64_t b, int64_t c) {
  const uint64_t u = (uint64_t)a, v = (uint64_t)b;
  if (b == 0 && (function == '/' || function == '%' || function == 'm')) qt_met_nan = 1;
  const int is_divisor = b != 0 && b != -1;
  switch (function) {
    case '+': return (int64_t)(u + v);
    case '-': return (int64_t)(u - v);
    case '*': return (int64_t)(u * v);
    case '/': return is_divisor ? a / b : (int64_t)(0 - u);
    case '%': return is_divisor ? a % b : 0;
    case 'm': return !is_divisor ? 0 : a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
    case '&': return a & b;
    case '|': return a | b;
    case '^': return a ^ b;
    case 'l': return v < 64 ? (int64_t)(u << v) : 0;
    case 'r': return v < 64 ? (int64_t)(u >> v) : 0;
    case 'v': return a < b ? a : b;
    case 'A': return a > b ? a : b;
    case '=': return a == b;
    case '<': return a < b;
    case '?': return a ? b : c;
    case 'f': /* For a float, which must hold it exactly. */
      if (a > 16777216 || a < -16777216) qt_met_nan = 1;
      return a;
    default: return a;
  }
}

static int64_t qt_read_whole(const void *x, int32_t index, int32_t is_float) {
  int64_t whole = 0;
  if (!is_float) {
    for (int32_t byte = 0; byte < 8; byte++) {
      ((uint8_t *)&whole)[byte] = ((const uint8_t *)x)[8 * index + byte];
    }
  } else if (fabsf(((const float *)x)[index]) < 9.2e18f) {
    whole = (int64_t)((const float *)x)[index];
  } else {
    qt_met_nan = 1;
  }
  return whole;
}

static void qt_write_whole(void *y, int32_t index, int32_t is_float, int64_t whole) {
  if (is_float) ((float *)y)[index] = (float)whole;
  for (int32_t byte = 0; !is_float && byte < 8; byte++) {
    ((uint8_t *)y)[8 * index + byte] = ((const uint8_t *)&whole)[byte];
  }
}

/* The bits of `floats` tell, from the lowest, which of y, a, b and c hold floats. */
static void qt_map_whole(const qt_axis *axes, int32_t rank, void *y, const void *a, const void *b,
                         const void *c, int32_t floats, int32_t function) {
  const int32_t *steps = axes->steps;
  for (int32_t line = 0, at[4]; qt_find_line(axes, rank, line, at); line++) {
    for (int32_t i = 0; i < axes->size; i++) {
      const int64_t whole = qt_whole(function, qt_read_whole(a, at[1] + i * steps[1], floats & 2),
                                     qt_read_whole(b, at[2] + i * steps[2], floats & 4),
                                     qt_read_whole(c, at[3] + i * steps[3], floats & 8));
      qt_write_whole(y, at[0] + i * steps[0], floats & 1, whole);
    }
  }
}
