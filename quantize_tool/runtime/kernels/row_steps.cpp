// The steps of a transformer that work on each row alone: LayerNorm, RmsNorm and Gate.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "transformer.h"

namespace qt {
namespace {

constexpr Index kTaskFloats = 8192;

void layer_norm_by_definition(const float* x, const float* gain, const float* bias, Index rows,
                              Index size, float epsilon, float* y) {
  for (Index row = 0; row < rows; ++row, x += size, y += size) {
    const double mean = std::accumulate(x, x + size, 0.0) / size;
    double squares = 0;
    for (Index i = 0; i < size; ++i) squares += (x[i] - mean) * (x[i] - mean);
    const double deviation = std::sqrt(squares / size + epsilon);
    for (Index i = 0; i < size; ++i) y[i] = (x[i] - mean) / deviation * gain[i] + bias[i];
  }
}

void rms_norm_by_definition(const float* x, const float* gain, Index size, float epsilon,
                            float* y) {
  double squares = 0;
  for (Index i = 0; i < size; ++i) squares += double{x[i]} * x[i];
  for (Index i = 0; i < size; ++i) y[i] = x[i] / std::sqrt(squares / size + epsilon) * gain[i];
}

void gate_by_definition(const float* x, Index size, Gating gating, float* y) {
  for (Index i = 0; i < size; ++i) {
    const double value = x[i];
    const double curved = kGeluSlope * (value + kGeluCube * value * value * value);
    y[i] = value / (1 + std::exp(gating == Gating::kSilu ? -value : -curved)) * x[size + i];
  }
}

class RowStep : public Operation {
 protected:
  // All runs of rows but the last are a multiple of `unit`.
  template <class Visit>
  void for_each_run(const Call& call, const ThreadPool& pool, Index unit,
                    const Visit& visit) const {
    const Index size = call.shape.back(), rows = element_count(call.shape) / size;
    const Index per_task = round_up(ceil_div(kTaskFloats, size), unit);
    scheduler_.for_each(pool, ceil_div(rows, per_task), rows * size / 2, [&](Index task) {
      visit(Range{task * per_task, std::min(rows, (task + 1) * per_task)});
    });
  }

  template <class Visit>
  void for_each_row(const Call& call, const ThreadPool& pool, const Visit& visit) const {
    for_each_run(call, pool, 1, [&](Range rows) {
      for (Index row = rows.begin; row < rows.end; ++row)
        visit(row, static_cast<const float*>(call.x) + row * call.shape.back());
    });
  }

 private:
  Scheduler scheduler_;
};

class LayerNorm final : public RowStep {
 public:
  LayerNorm(float epsilon, const Kernels* kernels)
      : epsilon_(epsilon), kernel_(kernels ? kernels->layer_norm : layer_norm_by_definition) {}

  Shape output_shape(const Shape& input) const override {
    require_rank(input, 1, SIZE_MAX);
    return input;
  }

  void run(const Call& call, const ThreadPool& pool) const override {
    const Index size = call.shape.back();
    const Tensor<float>&gain = call.operands[0], &bias = call.operands[1];
    require_shape(gain.shape, {size}, "gain");
    require_shape(bias.shape, {size}, "bias");
    // The kernel takes four rows together.
    for_each_run(call, pool, 4, [&](Range rows) {
      kernel_(static_cast<const float*>(call.x) + rows.begin * size, gain.data, bias.data,
              rows.end - rows.begin, size, epsilon_, call.y + rows.begin * size);
    });
  }

 private:
  const float epsilon_;
  const decltype(Kernels::layer_norm) kernel_;
};

class RmsNorm final : public RowStep {
 public:
  RmsNorm(float epsilon, const Kernels* kernels)
      : epsilon_(epsilon), kernel_(kernels ? kernels->rms_norm : rms_norm_by_definition) {}

  Shape output_shape(const Shape& input) const override {
    require_rank(input, 1, SIZE_MAX);
    return input;
  }

  void run(const Call& call, const ThreadPool& pool) const override {
    const Index size = call.shape.back();
    require_shape(call.operands[0].shape, {size}, "gain");
    for_each_row(call, pool, [&](Index row, const float* x) {
      kernel_(x, call.operands[0].data, size, epsilon_, call.y + row * size);
    });
  }

 private:
  const float epsilon_;
  const decltype(Kernels::rms_norm) kernel_;
};

class Gate final : public RowStep {
 public:
  Gate(Gating gating, const Kernels* kernels)
      : gating_(gating), kernel_(kernels ? kernels->gate : gate_by_definition) {}

  Shape output_shape(const Shape& input) const override {
    require_rank(input, 1, SIZE_MAX);
    require(input.back() % 2 == 0, "x must have an even number of channels");
    Shape shape = input;
    shape.back() /= 2;
    return shape;
  }

  void run(const Call& call, const ThreadPool& pool) const override {
    const Index size = call.shape.back() / 2;
    for_each_row(call, pool, [&](Index row, const float* x) {
      kernel_(x, size, gating_, call.y + row * size);
    });
  }

 private:
  const Gating gating_;
  const decltype(Kernels::gate) kernel_;
};

}  // namespace

std::unique_ptr<Operation> make_layer_norm(float epsilon, const Kernels* kernels) {
  return std::make_unique<LayerNorm>(epsilon, kernels);
}

std::unique_ptr<Operation> make_rms_norm(float epsilon, const Kernels* kernels) {
  return std::make_unique<RmsNorm>(epsilon, kernels);
}

std::unique_ptr<Operation> make_gate(Gating gating, const Kernels* kernels) {
  return std::make_unique<Gate>(gating, kernels);
}

}  // namespace qt
