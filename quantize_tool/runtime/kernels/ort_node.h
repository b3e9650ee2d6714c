// Runs one node of an onnxruntime session as a Layer.
#pragma once

#include <memory>

#include "layer.h"
#include "ort_api.h"

namespace qt {

// A node's inputs by position, as in docs/formats.md.
enum NodeInput : size_t {
  kX,
  kPacked,
  kPositiveScale,
  kNegativeScale,
  kBias,
  kInputScale,
  kThresholds,
  kResidual,
  kNodeInputs
};

// Throws the status's message, if there is a status.
void check(const ort::Functions& api, ort::Status* status);

class OrtNode {
 public:
  OrtNode(const ort::Functions& api, const ort::KernelInfo* info, const Variant& variant);
  void compute(ort::Context* context) const;

 private:
  const ort::Functions api_;
  const bool has_residual_;
  std::unique_ptr<Layer> layer_;
};

}  // namespace qt
