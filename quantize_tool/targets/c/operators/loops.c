/* Loops over tensors of any rank and layout. */

/* One loop: its length, and how far it moves in each tensor, in the order of the arguments.
 * The first axis of a nest is the innermost, and one run along it is a line. */
typedef struct {
  int32_t size;
  int32_t steps[4];
} qt_axis;

/* Set `at` to where a line starts in each tensor. Returns 0 if there is no such line. */
static int qt_find_line(const qt_axis *axes, int32_t rank, int32_t line, int32_t *at) {
  at[0] = at[1] = at[2] = at[3] = 0;
  for (int32_t axis = 1; axis < rank; line /= axes[axis++].size) {
    for (int tensor = 0; tensor < 4; tensor++) {
      at[tensor] += line % axes[axis].size * axes[axis].steps[tensor];
    }
  }
  return line == 0;
}

static void qt_map(const qt_axis *axes, int32_t rank, float *y, const float *a, const float *b,
                   const float *c, qt_function function) {
  const int32_t *steps = axes->steps;
  for (int32_t line = 0, at[4]; qt_find_line(axes, rank, line, at); line++) {
    for (int32_t i = 0; i < axes->size; i++) {
      const float x[3] = {a[at[1] + i * steps[1]], b[at[2] + i * steps[2]],
                          c[at[3] + i * steps[3]]};
      y[at[0] + i * steps[0]] = function(x);
    }
  }
}

/* The entry that an index names, which counts from the end if negative. -1 if there is none. */
static int32_t qt_entry(float index, int32_t count) {
  if (index < 0) index += (float)count;
  return index >= 0 && index < (float)count ? (int32_t)index : -1;
}

/* Pick from `count` entries of x that lie `step` apart. An index out of range gives NaN. */
static void qt_take(const qt_axis *axes, int32_t rank, float *y, const float *x,
                    const float *indices, int32_t count, int32_t step) {
  const int32_t *steps = axes->steps;
  for (int32_t line = 0, at[4]; qt_find_line(axes, rank, line, at); line++) {
    for (int32_t i = 0; i < axes->size; i++) {
      const int32_t index = qt_entry(indices[at[2] + i * steps[2]], count);
      y[at[0] + i * steps[0]] = index < 0 ? NAN : x[at[1] + i * steps[1] + index * step];
    }
  }
}

/* Combine each x into one of `count` entries of y that lie `step` apart: y = function(x, y).
 * An index out of range makes the first entry NaN. */
static void qt_put(const qt_axis *axes, int32_t rank, float *y, const float *x,
                   const float *indices, int32_t count, int32_t step, qt_function function) {
  const int32_t *steps = axes->steps;
  for (int32_t line = 0, at[4]; qt_find_line(axes, rank, line, at); line++) {
    for (int32_t i = 0; i < axes->size; i++) {
      const int32_t index = qt_entry(indices[at[2] + i * steps[2]], count);
      float *entry = y + (at[0] + i * steps[0] + (index < 0 ? 0 : index * step));
      const float pair[2] = {x[at[1] + i * steps[1]], *entry};
      *entry = index < 0 ? NAN : function(pair);
    }
  }
}
