// Runs one node of an onnxruntime session as an Operation.
#pragma once

#include <functional>
#include <memory>

#include "operation.h"
#include "ort_api.h"

namespace qt {

// A layer's inputs by position, as in docs/formats.md.
enum NodeInput : size_t {
  kX,
  kPacked,
  kPositiveScale,
  kNegativeScale,
  kBias,
  kInputScale,
  kThresholds,
  kResidual,
  kOutputQuantizer,
};

// Throws the status's message, if there is a status.
void check(const ort::Functions& api, ort::Status* status);

class NodeReader;

// A custom operator: its op_type, the element types of its tensors, and how to read a node.
struct NodeType {
  std::string name;
  std::vector<int> inputs, outputs;
  size_t required_inputs;
  std::function<std::unique_ptr<Operation>(const NodeReader&, const Kernels*)> make;
  // y can take the residual's place, which spares the cache a tensor.
  bool may_overwrite_residual = false;
  // The inputs after x are read at each run, and not at load.
  bool has_operands = false;
};

std::vector<NodeType> all_node_types();

class OrtNode {
 public:
  OrtNode(const ort::Functions& api, const ort::KernelInfo* info, const NodeType& type);
  void compute(ort::Context* context) const;

 private:
  const ort::Functions api_;
  const NodeType& type_;
  std::unique_ptr<Operation> operation_;
};

}  // namespace qt
