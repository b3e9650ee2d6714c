// The two steps of a decoder that work on each row alone: RmsNorm and Gate.
#include <algorithm>
#include <cmath>

#include "transformer.h"

namespace qt {
namespace {

constexpr Index kTaskFloats = 8192;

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
  template <class Visit>
  void for_each_row(const Call& call, const ThreadPool& pool, const Visit& visit) const {
    const Index size = call.shape.back(), rows = element_count(call.shape) / size;
    const Index per_task = ceil_div(kTaskFloats, size);
    scheduler_.for_each(pool, ceil_div(rows, per_task), rows * size / 2, [&](Index task) {
      for (Index row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row)
        visit(row, static_cast<const float*>(call.x) + row * size);
    });
  }

 private:
  Scheduler scheduler_;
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

std::unique_ptr<Operation> make_rms_norm(float epsilon, const Kernels* kernels) {
  return std::make_unique<RmsNorm>(epsilon, kernels);
}

std::unique_ptr<Operation> make_gate(Gating gating, const Kernels* kernels) {
  return std::make_unique<Gate>(gating, kernels);
}

}  // namespace qt
