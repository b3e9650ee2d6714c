/* One direction of a recurrent layer. Gates are in ONNX's order. */

typedef struct {
  const qt_layer *from_input, *from_hidden;
  /* Updates the state from the results of those two layers. An LSTM's cells follow its outputs. */
  void (*cell)(float *state, const float *a, const float *b, int32_t size);
  int32_t size, steps, is_reversed;
  /* The distances between steps in x and y, and the first step that y holds. */
  int32_t x_step, y_step, first_kept;
} qt_recurrent;

static float qt_gate(float x) { return qt_sigmoid(&x); }

static void qt_gru_cell(float *state, const float *a, const float *b, int32_t size) {
  for (int32_t i = 0; i < size; i++) {
    const float update = qt_gate(a[i] + b[i]), reset = qt_gate(a[size + i] + b[size + i]);
    const float candidate = tanhf(a[2 * size + i] + reset * b[2 * size + i]);
    state[i] = candidate + update * (state[i] - candidate);
  }
}

static void qt_lstm_cell(float *state, const float *a, const float *b, int32_t size) {
  for (int32_t i = 0; i < size; i++) {
    const float input = qt_gate(a[i] + b[i]), output = qt_gate(a[size + i] + b[size + i]);
    const float forget = qt_gate(a[2 * size + i] + b[2 * size + i]);
    state[size + i] = forget * state[size + i] + input * tanhf(a[3 * size + i] + b[3 * size + i]);
    state[i] = output * tanhf(state[size + i]);
  }
}

static void qt_tanh_cell(float *state, const float *a, const float *b, int32_t size) {
  for (int32_t i = 0; i < size; i++) state[i] = tanhf(a[i] + b[i]);
}

static void qt_relu_cell(float *state, const float *a, const float *b, int32_t size) {
  for (int32_t i = 0; i < size; i++) state[i] = a[i] + b[i] < 0 ? 0 : a[i] + b[i];
}

/* Steps from `*length` on are padding, and give 0. y and `length` may be NULL. */
static void qt_recur(const qt_recurrent *layer, float *state, float *y, const float *x,
                     const float *length, float *scratch) {
  const int32_t gates = layer->from_input->weights.row_count;
  float *a = scratch, *b = a + gates, *rest = b + gates;
  for (int32_t count = 0; count < layer->steps; count++) {
    const int32_t step = layer->is_reversed ? layer->steps - 1 - count : count;
    const int is_padding = length && (float)step >= *length;
    if (!is_padding) {
      qt_apply(layer->from_input, a, NULL, x + step * layer->x_step, NULL, NULL, rest);
      qt_apply(layer->from_hidden, b, NULL, state, NULL, NULL, rest);
      layer->cell(state, a, b, layer->size);
    }
    for (int32_t i = 0; y && step >= layer->first_kept && i < layer->size; i++) {
      y[(step - layer->first_kept) * layer->y_step + i] = is_padding ? 0 : state[i];
    }
  }
}
