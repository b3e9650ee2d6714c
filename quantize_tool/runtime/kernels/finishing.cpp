#include "finishing.h"

namespace qt {

Finisher::Finisher(const LayerSpec& spec, const DotWeights& weights, const Kernels& kernels)
    : kernels_(kernels),
      activation_(spec.variant.activation),
      outputs_(spec.outputs()),
      parts_(weights.parts()),
      channels_first_(spec.variant.spatial_axes > 0 && !spec.variant.takes_levels),
      residual_zero_(spec.residual_zero()),
      residual_step_(spec.variant.adds_levels ? spec.residual_scale : 0),
      kernel_(weights.kind() == WordKind::kFloat ? kernels.finish_floats : kernels.finish_integers),
      quantizer_(spec.output),
      scales_{weights.scales(0), weights.scales(1)},
      bias_(padded(spec.bias.data, outputs_)) {
  const auto is_finite = [](const std::vector<float>& values) {
    return std::all_of(values.begin(), values.end(), [](float x) { return std::isfinite(x); });
  };
  if (spec.variant.gives_bytes()) {
    rounding_.emplace(spec).shift -= weights.shift();
    kernel_ = rounding_->suits_vectors() ? kernels.requantize : StoredByteRounding::requantize;
  }
  if (spec.rounds_sums()) fold_into_rounding(spec.step());
  if (spec.compares_sums() && is_finite(scales_[0]) && is_finite(bias_))
    fold_into_edges(spec.step(), weights.panels());
  common_.parts = parts_, common_.activation = activation_, common_.quantizer = quantizer_;
  common_.residual_step = residual_step_, common_.residual_zero = residual_zero_;
}

void Finisher::fold_into_rounding(float input_step) {
  kernel_ = kernels_.round_sums;
  const float step = quantizer_.step;
  for (float& scale : scales_[0]) scale = scale * input_step / step;
  residual_step_ /= step;
  for (float& bias : bias_) bias = bias / step + quantizer_.zero - residual_zero_ * residual_step_;
  const int least = quantizer_.level(activation_ == Activation::kNone ? -INFINITY : 0, 0, step);
  quantizer_.most = quantizer_.level(activation_ == Activation::kRelu6 ? 6 : INFINITY, 0, step);
  quantizer_.least = least;
}

// Each float step from a sum to its output keeps or reverses the order of sums. So bisection finds
// the integer at which the output passes a threshold, and comparing with that changes no level.
void Finisher::fold_into_edges(float input_step, const std::vector<Panel>& panels) {
  kernel_ = kernels_.compare_sums;
  const float floor = activation_ == Activation::kNone ? -INFINITY : 0;
  const float ceiling = activation_ == Activation::kRelu6 ? 6 : INFINITY;
  edges_.resize(panels.back().first_block + panels.back().blocks());
  auto panel = panels.begin();
  for (Index output = 0; output < outputs_; ++output) {
    if (output == panel->first_output + panel->outputs) ++panel;
    const float scale = scales_[0][output];
    const int32_t flip = scale < 0 ? -1 : 0;
    const auto last_under = [&](float threshold) {
      int64_t under = INT32_MIN, over = int64_t{INT32_MAX} + 1;
      while (over - under > 1) {
        const int64_t middle = under + (over - under) / 2;
        const float y = static_cast<float>(middle ^ flip) * scale * input_step + bias_[output];
        (std::clamp(y, floor, ceiling) < threshold ? under : over) = middle;
      }
      return static_cast<int32_t>(under);
    };
    const Index place = output - panel->first_output, lane = place % kBlockOutputs;
    SumEdges& edges = edges_[panel->first_block + place / kBlockOutputs];
    edges.flip[lane] = flip;
    edges.lower[lane] = last_under(quantizer_.lower[output]);
    edges.upper[lane] = last_under(quantizer_.upper[output]);
  }
}

// Calls move(place in the patch, place in a tensor with its channels first, pixels).
template <class Move>
void Finisher::for_each_image(const Patch& patch, const Move& move) const {
  for (Index pixel = patch.pixels.begin; pixel < patch.pixels.end;) {
    const Index image = pixel / patch.area, first = pixel % patch.area;
    const Index count = std::min(patch.area - first, patch.pixels.end - pixel);
    move((pixel - patch.pixels.begin) * kPanelOutputs,
         (image * outputs_ + patch.panel.first_output) * patch.area + first, count);
    pixel += count;
  }
}

EpilogueJob Finisher::open(const Patch& patch, float step) const {
  const Call& call = patch.call;
  const Index first = patch.panel.first_output;
  EpilogueJob job = common_;
  job.outputs = patch.panel.outputs;
  for (int part = 0; part < parts_; ++part) job.scales[part] = &scales_[part][first];
  job.bias = &bias_[first];
  job.step = step;
  if (quantizer_.lower) job.quantizer.lower += first, job.quantizer.upper += first;
  if (!edges_.empty()) job.edges = &edges_[patch.panel.first_block];
  if (rounding_) job.rounding = rounding_->from(first);
  if (channels_first_) {
    job.stride = kPanelOutputs;
    job.y = Scratch::of_this_thread().outputs.reserve<float>(
        (patch.pixels.end - patch.pixels.begin) * kPanelOutputs);
    if (!call.residual) return job;
    job.residual = job.y;
    for_each_image(patch, [&](Index local, Index at, Index count) {
      kernels_.transpose(call.residual + at, patch.area, job.outputs, count, job.y + local,
                         kPanelOutputs);
    });
    return job;
  }
  const Index corner = (patch.pixels.begin - call.first_pixel) * outputs_ + first;
  job.stride = outputs_;
  if (call.residual) job.residual = call.residual + corner;
  if (call.residual_levels) job.residual_levels = call.residual_levels + corner;
  if (call.y) job.y = call.y + corner;
  if (call.levels) job.levels = call.levels + corner;
  return job;
}

void Finisher::close(const Patch& patch, const EpilogueJob& job) const {
  if (rounding_ && rounding_->table()) {
    kernels_.translate(rounding_->table(), job.levels, patch.pixels.end - patch.pixels.begin,
                       job.outputs, job.stride);
  }
  if (!channels_first_) return;
  for_each_image(patch, [&](Index local, Index at, Index count) {
    kernels_.transpose(job.y + local, kPanelOutputs, count, job.outputs, patch.call.y + at,
                       patch.area);
  });
}

}  // namespace qt
