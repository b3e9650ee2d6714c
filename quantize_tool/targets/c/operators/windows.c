/* Sliding windows and pooling. A sequence is an image of one row. */

/* A window along one axis of an image. */
typedef struct {
  int32_t inputs, outputs, taps, stride, padding, dilation;
} qt_window;

/* The distances between neighbours in a tensor. */
typedef struct {
  int32_t image, channel, row, column;
} qt_steps;

/* The taps of a window that lie inside the image: the first, its input, and how many. */
typedef struct {
  int32_t tap, input, count;
} qt_span;

static qt_span qt_span_at(const qt_window *window, int32_t output) {
  qt_span span = {0, output * window->stride - window->padding, window->taps};
  for (; span.count > 0 && span.input < 0; span.count--, span.tap++) span.input += window->dilation;
  while (span.count > 0 && span.input + (span.count - 1) * window->dilation >= window->inputs) {
    span.count--;
  }
  return span;
}

typedef struct {
  qt_window rows, columns;
  /* For a mean, the two windows whose taps it divides by. NULL for a maximum. */
  const qt_window *counted;
} qt_pooling;

static float qt_pool_start(const qt_pooling *pooling) { return pooling->counted ? 0 : -INFINITY; }

static float qt_pool_add(const qt_pooling *pooling, float total, float x) {
  return pooling->counted ? total + x : total > x || isnan(total) ? total : x;
}

static float qt_pool_divisor(const qt_pooling *pooling, int32_t row, int32_t column) {
  const qt_window *counted = pooling->counted;
  if (!counted) return 1;
  return (float)(qt_span_at(counted, row).count * qt_span_at(counted + 1, column).count);
}

/* y has its channels last. */
static void qt_pool(const qt_pooling *pooling, float *y, const float *x, const qt_steps *steps,
                    int32_t images, int32_t channels) {
  const int32_t height = pooling->rows.outputs;
  const int32_t down = pooling->rows.dilation * steps->row;
  const int32_t across = pooling->columns.dilation * steps->column;
  for (int32_t row = 0; row < images * height; row++) {
    const qt_span rows = qt_span_at(&pooling->rows, row % height);
    for (int32_t column = 0; column < pooling->columns.outputs; column++) {
      const qt_span columns = qt_span_at(&pooling->columns, column);
      const float divisor = qt_pool_divisor(pooling, row % height, column);
      int32_t at =
          row / height * steps->image + rows.input * steps->row + columns.input * steps->column;
      for (int32_t channel = 0; channel < channels; channel++, at += steps->channel) {
        float total = qt_pool_start(pooling);
        for (int32_t i = 0; i < rows.count; i++) {
          for (int32_t j = 0; j < columns.count; j++) {
            total = qt_pool_add(pooling, total, x[at + i * down + j * across]);
          }
        }
        *y++ = total / divisor;
      }
    }
  }
}
