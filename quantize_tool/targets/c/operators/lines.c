/* Operators that work along the first axis of their loops. */

static void qt_reduce(const qt_axis *axes, int32_t rank, float *y, const float *x,
                      qt_function function) {
  for (int32_t line = 0, at[4]; qt_find_line(axes, rank, line, at); line++) {
    float pair[2] = {x[at[1]], 0};
    for (int32_t i = 1; i < axes->size; i++) {
      pair[1] = x[at[1] + i * axes->steps[1]];
      pair[0] = function(pair);
    }
    y[at[0]] = pair[0];
  }
}

static void qt_dot(const qt_axis *axes, int32_t rank, float *y, const float *a, const float *b) {
  for (int32_t line = 0, at[4]; qt_find_line(axes, rank, line, at); line++) {
    float sum = 0;
    for (int32_t i = 0; i < axes->size; i++) {
      sum += a[at[1] + i * axes->steps[1]] * b[at[2] + i * axes->steps[2]];
    }
    y[at[0]] = sum;
  }
}

static void qt_cumulative_sum(const qt_axis *axes, int32_t rank, float *y, const float *x) {
  for (int32_t line = 0, at[4]; qt_find_line(axes, rank, line, at); line++) {
    float sum = 0;
    for (int32_t i = 0; i < axes->size; i++) {
      y[at[0] + i * axes->steps[0]] = sum += x[at[1] + i * axes->steps[1]];
    }
  }
}

static void qt_log_softmax(const qt_axis *axes, int32_t rank, float *y, const float *x) {
  const int32_t size = axes->size, step = axes->steps[1];
  for (int32_t line = 0, at[4]; qt_find_line(axes, rank, line, at); line++) {
    const float *from = x + at[1];
    float peak = from[0], sum = 0;
    for (int32_t i = 1; i < size; i++) peak = from[i * step] > peak ? from[i * step] : peak;
    for (int32_t i = 0; i < size; i++) sum += expf(from[i * step] - peak);
    sum = logf(sum);
    for (int32_t i = 0; i < size; i++) y[at[0] + i * axes->steps[0]] = from[i * step] - peak - sum;
  }
}

/* To a mean of 0 and a variance of 1. */
static void qt_standardize(const qt_axis *axes, int32_t rank, float *y, const float *x,
                           float epsilon) {
  const int32_t size = axes->size, step = axes->steps[1];
  for (int32_t line = 0, at[4]; qt_find_line(axes, rank, line, at); line++) {
    const float *from = x + at[1];
    float mean = 0, squares = 0;
    for (int32_t i = 0; i < size; i++) mean += from[i * step];
    mean /= (float)size;
    for (int32_t i = 0; i < size; i++) squares += (from[i * step] - mean) * (from[i * step] - mean);
    const float gain = 1 / sqrtf(squares / (float)size + epsilon);
    for (int32_t i = 0; i < size; i++) {
      y[at[0] + i * axes->steps[0]] = (from[i * step] - mean) * gain;
    }
  }
}

/* The indices of the `count` largest values of sign * x, in order, and the earliest on ties. */
static void qt_largest(const qt_axis *axes, int32_t rank, float *y, const float *x, int32_t count,
                       float sign) {
  for (int32_t line = 0, at[4]; qt_find_line(axes, rank, line, at); line++) {
    float last = INFINITY;
    for (int32_t place = 0, last_index = -1; place < count; place++) {
      int32_t index = -1;
      float best = 0;
      for (int32_t i = 0; i < axes->size; i++) {
        const float value = sign * x[at[1] + i * axes->steps[1]];
        const int is_left = value < last || (value == last && i > last_index);
        if (is_left && (index < 0 || value > best)) {
          best = value;
          index = i;
        }
      }
      last = best;
      last_index = index;
      y[at[0] + place * axes->steps[0]] = index < 0 ? NAN : (float)index;
    }
  }
}
