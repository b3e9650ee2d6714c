#include "finishing.h"

namespace qt {

Finisher::Finisher(const LayerSpec& spec, const DotWeights& weights, const Kernels& kernels)
    : kernels_(kernels),
      activation_(spec.variant.activation),
      outputs_(spec.outputs()),
      parts_(weights.parts()),
      channels_first_(spec.variant.spatial_axes > 0 && !spec.variant.takes_levels),
      kernel_(weights.kind() == WordKind::kFloat ? kernels.finish_floats : kernels.finish_integers),
      quantizer_(spec.output),
      scales_{weights.scales(0), weights.scales(1)},
      bias_(padded(spec.bias.data, outputs_)) {
  if (!spec.rounds_sums()) return;
  kernel_ = kernels.round_sums;
  const float step = quantizer_.step;
  for (float& scale : scales_[0]) scale = scale * spec.step() / step;
  for (float& bias : bias_) bias = bias / step + quantizer_.zero;
  const int least = quantizer_.level(activation_ == Activation::kNone ? -INFINITY : 0, 0, step);
  quantizer_.most = quantizer_.level(activation_ == Activation::kRelu6 ? 6 : INFINITY, 0, step);
  quantizer_.least = least;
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
  EpilogueJob job{};
  job.parts = parts_, job.outputs = patch.panel.outputs;
  for (int part = 0; part < parts_; ++part) job.scales[part] = &scales_[part][first];
  job.bias = &bias_[first];
  job.step = step, job.activation = activation_, job.quantizer = quantizer_;
  if (quantizer_.lower) job.quantizer.lower += first, job.quantizer.upper += first;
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
  if (call.y) job.y = call.y + corner;
  if (call.levels) job.levels = call.levels + corner;
  return job;
}

void Finisher::close(const Patch& patch, const EpilogueJob& job) const {
  if (!channels_first_) return;
  for_each_image(patch, [&](Index local, Index at, Index count) {
    kernels_.transpose(job.y + local, kPanelOutputs, count, job.outputs, patch.call.y + at,
                       patch.area);
  });
}

}  // namespace qt
