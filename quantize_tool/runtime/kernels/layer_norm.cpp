// LayerNorm over the last axis.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "transformer.h"

namespace qt {
namespace {

constexpr Index kTaskFloats = 8192;

void reference_rows(const float* x, const float* gain, const float* bias, Index rows, Index size,
                    float epsilon, float* y) {
  for (Index row = 0; row < rows; ++row, x += size, y += size) {
    const double mean = std::accumulate(x, x + size, 0.0) / size;
    double squares = 0;
    for (Index i = 0; i < size; ++i) squares += (x[i] - mean) * (x[i] - mean);
    const double deviation = std::sqrt(squares / size + epsilon);
    for (Index i = 0; i < size; ++i) y[i] = (x[i] - mean) / deviation * gain[i] + bias[i];
  }
}

class LayerNorm final : public Operation {
 public:
  LayerNorm(float epsilon, const Kernels* kernels)
      : epsilon_(epsilon), kernel_(kernels ? kernels->layer_norm : reference_rows) {}

  Shape output_shape(const Shape& input) const override {
    require_rank(input, 1, SIZE_MAX);
    return input;
  }

  void run(const Call& call, const ThreadPool& pool) const override {
    const Index size = call.shape.back(), rows = element_count(call.shape) / size;
    const Tensor<float>&gain = call.operands[0], &bias = call.operands[1];
    require_shape(gain.shape, {size}, "gain");
    require_shape(bias.shape, {size}, "bias");
    const Index per_task = round_up(ceil_div(kTaskFloats, size), 4);
    scheduler_.for_each(pool, ceil_div(rows, per_task), rows * size / 2, [&](Index task) {
      const Index first = task * per_task;
      kernel_(static_cast<const float*>(call.x) + first * size, gain.data, bias.data,
              std::min(per_task, rows - first), size, epsilon_, call.y + first * size);
    });
  }

 private:
  const float epsilon_;
  const decltype(Kernels::layer_norm) kernel_;
  Scheduler scheduler_;
};

}  // namespace

std::unique_ptr<Operation> make_layer_norm(float epsilon, const Kernels* kernels) {
  return std::make_unique<LayerNorm>(epsilon, kernels);
}

}  // namespace qt
