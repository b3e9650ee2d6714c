/* A convolution or a Linear layer, with what follows it: pool(activation(sum + bias + residual)).
 *
 * The weights of a few output channels are unpacked once, and then pass over the whole input. */

typedef struct {
  /* A row holds a channel's weights by window row, window column and input channel. */
  qt_matrix weights;
  const float *bias;
  void (*load)(const qt_matrix *matrix, int32_t first, int32_t lanes, qt_block *block);
  void (*sum)(const qt_block *block, const qt_patch *patch, float *y);
  int32_t lanes, images, group_inputs, group_outputs;
  qt_window rows, columns;
  qt_steps input, residual;
  /* The distance between the inputs of a run, and whether a run is a whole row of the window. */
  int32_t step, has_long_runs;
  /* The input level that stands for 0. */
  int32_t zero;
  /* The distance between the residual's levels, or 0 if it is floats, and the level for 0. */
  float residual_scale;
  int32_t residual_zero;
  /* The activation takes a value and these two constants. */
  qt_function activation;
  float constants[2];
  const qt_pooling *pooling;
  const qt_quantizer *quantizer;
} qt_layer;

/* A layer at work on the lanes of one image. */
typedef struct {
  const qt_layer *layer;
  const float *scales;
  const void *residual;
  qt_block block;
  qt_patch patch;
  int32_t image, channel, lanes;
  /* Where the inputs of these lanes start. */
  int32_t origin;
} qt_pass;

/* The lanes' activations at one position. */
static void qt_activate(qt_pass *pass, int32_t row, int32_t column, float *y) {
  const qt_layer *layer = pass->layer;
  const qt_span rows = qt_span_at(&layer->rows, row), columns = qt_span_at(&layer->columns, column);
  qt_patch *patch = &pass->patch;
  patch->rows = columns.count ? rows.count : 0;
  patch->runs = layer->has_long_runs ? 1 : columns.count;
  patch->length = layer->group_inputs * (layer->has_long_runs ? columns.count : 1);
  patch->start = pass->origin + rows.input * layer->input.row + columns.input * layer->input.column;
  patch->first_weight = rows.tap * patch->weights_per_row + columns.tap * layer->group_inputs;
  layer->sum(&pass->block, patch, y);

  float operands[3] = {0, layer->constants[0], layer->constants[1]};
  for (int32_t lane = 0; lane < pass->lanes; lane++) {
    const int32_t channel = pass->channel + lane;
    const qt_steps *steps = &layer->residual;
    float value = pass->scales ? y[lane] * pass->scales[column] : y[lane];
    if (layer->bias) value += layer->bias[channel];
    if (pass->residual) {
      const int32_t at = pass->image * steps->image + channel * steps->channel + row * steps->row +
                         column * steps->column;
      if (layer->residual_scale > 0) {
        const int32_t level = ((const uint8_t *)pass->residual)[at] - layer->residual_zero;
        value += (float)level * layer->residual_scale;
      } else {
        value += ((const float *)pass->residual)[at];
      }
    }
    operands[0] = value;
    y[lane] = layer->activation ? layer->activation(operands) : value;
  }
}

/* The lanes' activations, pooled over one window. They are never stored unpooled. */
static void qt_activate_and_pool(qt_pass *pass, int32_t row, int32_t column, float *y) {
  const qt_pooling *pooling = pass->layer->pooling;
  const qt_span rows = qt_span_at(&pooling->rows, row);
  const qt_span columns = qt_span_at(&pooling->columns, column);
  const float divisor = qt_pool_divisor(pooling, row, column);
  for (int32_t lane = 0; lane < pass->lanes; lane++) y[lane] = qt_pool_start(pooling);
  for (int32_t i = 0; i < rows.count; i++) {
    for (int32_t j = 0; j < columns.count; j++) {
      float values[4];
      qt_activate(pass, rows.input + i, columns.input + j, values);
      for (int32_t lane = 0; lane < pass->lanes; lane++) {
        y[lane] = qt_pool_add(pooling, y[lane], values[lane]);
      }
    }
  }
  for (int32_t lane = 0; lane < pass->lanes; lane++) y[lane] /= divisor;
}

/* Give floats, levels or both, with their channels last. x and the residual are floats or levels.
 * `scales` has the scale of each column where levels have their own. What a layer lacks is NULL. */
static void qt_apply(const qt_layer *layer, float *floats, uint8_t *levels, const void *x,
                     const float *scales, const void *residual, void *scratch) {
  const qt_pooling *pooling = layer->pooling;
  const int32_t channels = layer->weights.row_count;
  const int32_t height = pooling ? pooling->rows.outputs : layer->rows.outputs;
  const int32_t width = pooling ? pooling->columns.outputs : layer->columns.outputs;
  qt_pass pass = {.layer = layer, .scales = scales, .residual = residual};
  pass.block.weights = scratch;
  pass.patch.x = x;
  pass.patch.row_step = layer->rows.dilation * layer->input.row;
  pass.patch.run_step = layer->columns.dilation * layer->input.column;
  pass.patch.step = layer->step;
  pass.patch.weights_per_row = layer->columns.taps * layer->group_inputs;
  pass.patch.zero = layer->zero;
  for (; pass.channel < channels; pass.channel += layer->lanes) {
    const int32_t first_input = pass.channel / layer->group_outputs * layer->group_inputs;
    int32_t at = pass.channel;
    pass.lanes = channels - pass.channel < layer->lanes ? channels - pass.channel : layer->lanes;
    layer->load(&layer->weights, pass.channel, layer->lanes, &pass.block);
    for (pass.image = 0; pass.image < layer->images; pass.image++) {
      pass.origin = pass.image * layer->input.image + first_input * layer->input.channel;
      for (int32_t row = 0; row < height; row++) {
        for (int32_t column = 0; column < width; column++, at += channels) {
          float y[4];
          (pooling ? qt_activate_and_pool : qt_activate)(&pass, row, column, y);
          for (int32_t lane = 0; lane < pass.lanes; lane++) {
            if (floats) floats[at + lane] = y[lane];
            if (levels)
              levels[at + lane] = qt_level(layer->quantizer, y[lane], pass.channel + lane);
          }
        }
      }
    }
  }
}
