#include "ort_node.h"

#include "dispatch.h"

namespace qt {
namespace {

constexpr int64_t kFormatVersion = 1;

template <class T>
Tensor<T> view(const ort::Functions& api, const ort::Value* value, const std::string& name) {
  ort::TensorInfo* info = nullptr;
  check(api, api.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<ort::TensorInfo, void (*)(ort::TensorInfo*)> owner(
      info, api.ReleaseTensorTypeAndShapeInfo);
  int type = 0;
  check(api, api.GetTensorElementType(info, &type));
  require(type == (sizeof(T) == 1 ? ort::kUint8 : ort::kFloat), name + " has the wrong type");
  size_t rank = 0;
  check(api, api.GetDimensionsCount(info, &rank));
  Shape shape(rank);
  if (rank > 0) check(api, api.GetDimensions(info, shape.data(), rank));
  void* data = nullptr;
  check(api, api.GetTensorMutableData(const_cast<ort::Value*>(value), &data));
  return {static_cast<const T*>(data), shape};
}

class NodeReader {
 public:
  NodeReader(const ort::Functions& api, const ort::KernelInfo* info) : api_(api), info_(info) {}

  int64_t integer(const char* name) const {
    int64_t value = 0;
    require_attribute(api_.KernelInfoGetAttribute_int64(info_, name, &value), name);
    return value;
  }

  Shape integers(const char* name) const {
    size_t count = 0;
    require_attribute(api_.KernelInfoGetAttributeArray_int64(info_, name, nullptr, &count), name);
    Shape values(count);
    check(api_, api_.KernelInfoGetAttributeArray_int64(info_, name, values.data(), &count));
    return values;
  }

  template <class T>
  Tensor<T> constant(NodeInput position, const std::string& name) const {
    size_t count = 0;
    check(api_, api_.KernelInfo_GetInputCount(info_, &count));
    require(position < count, "the input " + name + " is missing");
    int is_constant = 0;
    const ort::Value* value = nullptr;
    check(api_, api_.KernelInfoGetConstantInput_tensor(info_, position, &is_constant, &value));
    require(is_constant && value, "the input " + name + " must be an initializer");
    return view<T>(api_, value, name);
  }

  std::string node_name() const {
    size_t size = 0;
    check(api_, api_.KernelInfo_GetNodeName(info_, nullptr, &size));
    std::string name(size, '\0');
    check(api_, api_.KernelInfo_GetNodeName(info_, name.data(), &size));
    return name.c_str();
  }

 private:
  void require_attribute(ort::Status* status, const std::string& name) const {
    if (status) api_.ReleaseStatus(status);
    require(!status, "the attribute " + name + " is missing or has the wrong type");
  }

  const ort::Functions& api_;
  const ort::KernelInfo* info_;
};

LayerSpec read_spec(const NodeReader& node, const Variant& variant) {
  const int64_t version = node.integer("format_version");
  require(version == kFormatVersion,
          "format_version is " + std::to_string(version) + ", and this library reads version " +
              std::to_string(kFormatVersion) + ". Upgrade quantize-tool");
  LayerSpec spec;
  spec.variant = variant;
  spec.weight_shape = node.integers("weight_shape");
  spec.packed = node.constant<uint8_t>(kPacked, "packed");
  spec.positive_scale = node.constant<float>(kPositiveScale, "positive_scale");
  spec.negative_scale = node.constant<float>(kNegativeScale, "negative_scale");
  spec.bias = node.constant<float>(kBias, "bias");
  if (variant.input != Input::kFloat) spec.zero_point = node.integer("zero_point");
  if (variant.has_input_scale()) {
    spec.input_scale = node.constant<float>(kInputScale, "input_scale");
  }
  if (variant.threshold_rows()) spec.thresholds = node.constant<float>(kThresholds, "thresholds");
  if (variant.spatial_axes > 0) {
    spec.strides = node.integers("strides");
    spec.pads = node.integers("pads");
    spec.dilations = node.integers("dilations");
    spec.group = node.integer("group");
  }
  return spec;
}

class OrtPool final : public Pool {
 public:
  OrtPool(const ort::Functions& api, const ort::Context* context) : api_(api), context_(context) {}

  void run(void (*task)(void*, size_t), void* state, size_t count) const override {
    check(api_, api_.KernelContext_ParallelFor(context_, task, count, 0, state));
  }

 private:
  const ort::Functions& api_;
  const ort::Context* context_;
};

}  // namespace

void check(const ort::Functions& api, ort::Status* status) {
  if (!status) return;
  const std::unique_ptr<ort::Status, void (*)(ort::Status*)> owner(status, api.ReleaseStatus);
  throw std::runtime_error(api.GetErrorMessage(status));
}

OrtNode::OrtNode(const ort::Functions& api, const ort::KernelInfo* info, const Variant& variant)
    : api_(api), has_residual_(variant.has_residual) {
  const NodeReader node(api_, info);
  const InstructionSet& instruction_set = chosen_instruction_set();
  try {
    layer_ = make_layer(read_spec(node, variant), instruction_set.kernels);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument("layer " + node.node_name() + ": " + error.what());
  }
}

void OrtNode::compute(ort::Context* context) const {
  size_t input_count = 0;
  check(api_, api_.KernelContext_GetInputCount(context, &input_count));
  const auto input = [&](NodeInput position, const std::string& name) {
    const ort::Value* value = nullptr;
    if (position < input_count) check(api_, api_.KernelContext_GetInput(context, position, &value));
    if (!value) throw std::invalid_argument("the input " + name + " is missing");
    return view<float>(api_, value, name);
  };

  const Tensor<float> x = input(kX, "x");
  const Shape shape = layer_->output_shape(x.shape);
  Tensor<float> residual;
  if (has_residual_) {
    residual = input(kResidual, "residual");
    require_shape(residual.shape, shape, "residual");
  }
  ort::Value* output = nullptr;
  check(api_, api_.KernelContext_GetOutput(context, 0, shape.data(), shape.size(), &output));
  if (element_count(shape) == 0) return;
  void* y = nullptr;
  check(api_, api_.GetTensorMutableData(output, &y));
  layer_->run(x, residual.data, static_cast<float*>(y), OrtPool(api_, context));
}

}  // namespace qt
