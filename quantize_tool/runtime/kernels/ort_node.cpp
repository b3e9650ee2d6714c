#include "ort_node.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>

#include "coded.h"
#include "dispatch.h"
#include "max_pool.h"
#include "transformer.h"

namespace qt {
namespace {

constexpr int64_t kFormatVersion = 3;
// Each registered op_type costs every session 20 to 35 KB, and version 2 has hundreds of variants.
// So a file numbers those that it uses, and an attribute names the variant.
constexpr int kSlots = 24;
constexpr char kCoded[] = "_coded_";  // in a variant's name

struct AnyTensor {
  int type;
  const void* data;
  Shape shape;

  template <class T>
  Tensor<T> as(const std::string& name) && {
    if (type != (sizeof(T) == 1 ? ort::kUint8 : ort::kFloat))
      throw std::invalid_argument(name + " has the wrong type");
    return {static_cast<const T*>(data), std::move(shape)};
  }
};

AnyTensor view_any(const ort::Functions& api, const ort::Value* value, const std::string& name) {
  ort::TensorInfo* info = nullptr;
  check(api, api.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<ort::TensorInfo, void (*)(ort::TensorInfo*)> owner(
      info, api.ReleaseTensorTypeAndShapeInfo);
  int type = 0;
  check(api, api.GetTensorElementType(info, &type));
  if (type != ort::kUint8 && type != ort::kFloat && type != ort::kFloat16 && type != ort::kBfloat16)
    throw std::invalid_argument(name + " has the wrong type");
  size_t rank = 0;
  check(api, api.GetDimensionsCount(info, &rank));
  Shape shape(rank);
  if (rank > 0) check(api, api.GetDimensions(info, shape.data(), rank));
  void* data = nullptr;
  check(api, api.GetTensorMutableData(const_cast<ort::Value*>(value), &data));
  return {type, data, std::move(shape)};
}

template <class T>
Tensor<T> view(const ort::Functions& api, const ort::Value* value, const std::string& name) {
  return view_any(api, value, name).as<T>(name);
}

float from_bfloat16(uint16_t half) {
  const uint32_t bits = uint32_t{half} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

float from_float16(uint16_t half) {
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? std::ldexp(static_cast<float>(fraction), -24)
                                     : std::ldexp(1024.0f + fraction, exponent - 25);
  return half >> 15 ? -size : size;
}

}  // namespace

class NodeReader {
 public:
  NodeReader(const ort::Functions& api, const ort::KernelInfo* info) : api_(api), info_(info) {}

  int64_t integer(const char* name) const {
    int64_t value = 0;
    require_attribute(api_.KernelInfoGetAttribute_int64(info_, name, &value), name);
    return value;
  }

  float real(const char* name) const {
    float value = 0;
    require_attribute(api_.KernelInfoGetAttribute_float(info_, name, &value), name);
    return value;
  }

  Shape integers(const char* name) const {
    size_t count = 0;
    require_attribute(api_.KernelInfoGetAttributeArray_int64(info_, name, nullptr, &count), name);
    Shape values(count);
    check(api_, api_.KernelInfoGetAttributeArray_int64(info_, name, values.data(), &count));
    return values;
  }

  std::string text(const char* name) const {
    size_t size = 0;
    require_attribute(api_.KernelInfoGetAttribute_string(info_, name, nullptr, &size), name);
    std::string value(size, '\0');
    check(api_, api_.KernelInfoGetAttribute_string(info_, name, value.data(), &size));
    return value.c_str();
  }

  template <class T>
  Tensor<T> constant(size_t position, const std::string& name) const {
    return any_constant(position, name).as<T>(name);
  }

  // Floats that may be stored in 16 bits. They last as long as the reader.
  Tensor<float> widened(size_t position, const std::string& name) const {
    AnyTensor stored = any_constant(position, name);
    if (stored.type != ort::kFloat16 && stored.type != ort::kBfloat16)
      return std::move(stored).as<float>(name);
    std::vector<float>& floats = widened_.emplace_back(element_count(stored.shape));
    const auto* halves = static_cast<const uint16_t*>(stored.data);
    std::transform(halves, halves + floats.size(), floats.begin(),
                   stored.type == ort::kFloat16 ? from_float16 : from_bfloat16);
    return {floats.data(), stored.shape};
  }

  std::string node_name() const {
    size_t size = 0;
    check(api_, api_.KernelInfo_GetNodeName(info_, nullptr, &size));
    std::string name(size, '\0');
    check(api_, api_.KernelInfo_GetNodeName(info_, name.data(), &size));
    return name.c_str();
  }

 private:
  AnyTensor any_constant(size_t position, const std::string& name) const {
    size_t count = 0;
    check(api_, api_.KernelInfo_GetInputCount(info_, &count));
    require(position < count, "the input " + name + " is missing");
    int is_constant = 0;
    const ort::Value* value = nullptr;
    check(api_, api_.KernelInfoGetConstantInput_tensor(info_, position, &is_constant, &value));
    require(is_constant && value, "the input " + name + " must be an initializer");
    return view_any(api_, value, name);
  }

  void require_attribute(ort::Status* status, const std::string& name) const {
    if (status) api_.ReleaseStatus(status);
    require(!status, "the attribute " + name + " is missing or has the wrong type");
  }

  const ort::Functions& api_;
  const ort::KernelInfo* info_;
  mutable std::deque<std::vector<float>> widened_;
};

namespace {

void check_version(const NodeReader& node, int least) {
  const int64_t version = node.integer("format_version");
  const std::string found = "format_version is " + std::to_string(version);
  require(version <= kFormatVersion, found + ", and this library reads up to version " +
                                         std::to_string(kFormatVersion) +
                                         ". Upgrade quantize-tool");
  require(version >= least, found + ", but this op_type needs version " + std::to_string(least));
}

// The attribute gives the number of levels.
Input read_kind(const NodeReader& node, const char* name, bool on_grid) {
  const int64_t count = node.integer(name);
  for (const InputFormat& format : kInputFormats) {
    const auto kind = static_cast<Input>(&format - kInputFormats);
    if (count > 0 && format.count == count && is_byte_grid(kind) == on_grid) return kind;
  }
  throw std::invalid_argument(std::string(name) + " cannot be " + std::to_string(count));
}

LevelSpec read_quantizer(const NodeReader& node, Rule rule, bool on_grid, size_t position) {
  LevelSpec spec;
  spec.kind = read_kind(node, "output_levels", on_grid);
  spec.zero_point = node.integer("output_zero_point");
  if (rule == Rule::kRounded) spec.scale = node.constant<float>(position, "output_scale");
  if (rule == Rule::kCompared)
    spec.thresholds = node.constant<float>(position, "output_thresholds");
  return spec;
}

PoolSpec read_pooling(const NodeReader& node, bool on_levels) {
  return {on_levels, node.integers("pool_shape"), node.integers("pool_strides"),
          node.integers("pool_pads"), node.integer("ceil_mode") != 0};
}

LayerSpec read_spec(const NodeReader& node, Variant variant) {
  check_version(node, variant.version());
  if (variant.takes_levels) variant.input = read_kind(node, "input_levels", variant.takes_bytes());
  LayerSpec spec;
  spec.variant = variant;
  spec.weight_shape = node.integers("weight_shape");
  spec.packed = node.constant<uint8_t>(kPacked, "packed");
  spec.positive_scale = node.widened(kPositiveScale, "positive_scale");
  spec.negative_scale = node.widened(kNegativeScale, "negative_scale");
  spec.bias = node.widened(kBias, "bias");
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
  if (variant.adds_levels) {
    spec.residual_scale = node.real("residual_scale");
    spec.residual_zero_point = node.integer("residual_zero_point");
  }
  if (variant.gives_bytes()) spec.factors = node.integers("factors");
  if (variant.has_sum_grid()) {
    spec.sum_scale = node.real("sum_scale");
    spec.sum_zero_point = node.integer("sum_zero_point");
  }
  if (variant.pools) spec.pooling = read_pooling(node, variant.gives_bytes());
  if (variant.gives_levels != Rule::kNone) {
    spec.output =
        read_quantizer(node, variant.gives_levels, variant.takes_bytes(), kOutputQuantizer);
  }
  return spec;
}

// What a layer takes and gives. With a number it is the op_type of a slot.
std::string signature_of(const Variant& variant) {
  if (!variant.takes_levels) return "FloatsToFloats";
  if (variant.takes_bytes()) return variant.gives_floats ? "BytesToFloats" : "BytesToBytes";
  if (variant.gives_levels == Rule::kNone) return "LevelsToFloats";
  return variant.gives_floats ? "LevelsToBoth" : "LevelsToLevels";
}

// Null unless the library runs a variant of this name and signature.
const Variant* find_variant(const std::string& name, const std::string& signature) {
  static const auto by_name = [] {
    std::map<std::string, Variant> variants;
    for (const Variant& variant : all_variants()) variants[variant.op_type()] = variant;
    return variants;
  }();
  const auto found = by_name.find(name);
  const bool exists = found != by_name.end() && signature_of(found->second) == signature;
  return exists ? &found->second : nullptr;
}

const Variant& named_variant(const std::string& name, const std::string& signature) {
  const Variant* variant = find_variant(name, signature);
  require(variant, "variant does not name a layer of the type " + signature);
  return *variant;
}

// A coded layer runs as the layer with the same codes in the narrowest format.
std::unique_ptr<Operation> make_coded_layer(const NodeReader& node, const std::string& name,
                                            const std::string& signature, const Kernels* kernels) {
  const auto name_in = [&](const WeightFormat& format) {
    return std::string(name).replace(name.find(kCoded) + 1, sizeof kCoded - 3, format.name);
  };
  LayerSpec spec = read_spec(node, named_variant(name_in(kWeightFormats[0]), signature));
  spec.validate_size();  // a few kilobytes of stream can stand for gigabytes of codes
  require(spec.packed.shape.size() == 1, "packed must have one dimension");
  const FixedWeight weight =
      decode_coded(spec.packed.data, spec.packed.shape[0], spec.outputs(), spec.depth());
  require(find_variant(name_in(*weight.format), signature), "codes beyond 7 need 8-bit inputs");
  spec.variant.format = weight.format;
  spec.packed = {weight.packed.data(), {spec.outputs(), weight.format->row_bytes(spec.depth())}};
  return make_layer(spec, kernels);
}

// From version 2 on it is a slot: the type of every variant with this one's signature.
NodeType layer_type(const Variant& like, int version, int slot = 0) {
  const bool gives_levels = like.gives_levels != Rule::kNone;
  std::vector<int> inputs(kOutputQuantizer + gives_levels, ort::kFloat), outputs;
  inputs[kPacked] = ort::kUint8;
  if (like.takes_levels) inputs[kX] = ort::kUint8, inputs[kResidual] = ort::kAnyType;
  // An input of any type costs a session more memory than one of a single type.
  if (like.takes_bytes()) inputs[kResidual] = like.gives_floats ? ort::kFloat : ort::kUint8;
  if (like.gives_floats) outputs.push_back(ort::kFloat);
  if (gives_levels) outputs.push_back(ort::kUint8);
  if (version == 3) inputs[kPositiveScale] = inputs[kNegativeScale] = inputs[kBias] = ort::kAnyType;
  const std::string signature = signature_of(like);
  const std::string slot_name = signature + (version == 3 ? "V3_" : "") + std::to_string(slot);
  return {version == 1 ? like.op_type() : slot_name,
          inputs,
          outputs,
          kBias + 1,
          [like, version, signature](const NodeReader& node, const Kernels* kernels) {
            check_version(node, version);
            if (version == 1) return make_layer(read_spec(node, like), kernels);
            const std::string name = node.text("variant");
            if (version == 3 && name.find(kCoded) != std::string::npos)
              return make_coded_layer(node, name, signature, kernels);
            return make_layer(read_spec(node, named_variant(name, signature)), kernels);
          },
          like.takes_levels && like.gives_floats};
}

NodeType quantize_type(const char* name, Rule rule, bool on_grid = false) {
  return {name,
          {ort::kFloat, ort::kFloat},
          {ort::kUint8},
          2,
          [rule, on_grid](const NodeReader& node, const Kernels* kernels) {
            check_version(node, on_grid ? 3 : 2);
            const Shape order = node.integers("perm");
            const bool channels_first = order == Shape{0, 2, 3, 1};
            require(channels_first || order == Shape{0, 1, 2, 3},
                    "perm must be [0, 2, 3, 1] or [0, 1, 2, 3]");
            return make_quantize(read_quantizer(node, rule, on_grid, 1), rule, channels_first,
                                 kernels);
          }};
}

NodeType max_pool_type(const char* name, int element) {
  return {name, {element}, {element}, 1, [element](const NodeReader& node, const Kernels* kernels) {
            check_version(node, 2);
            return std::make_unique<MaxPool>(read_pooling(node, element == ort::kUint8), kernels);
          }};
}

// A node whose inputs and output are all floats.
NodeType float_type(const std::string& name, size_t inputs, decltype(NodeType::make) make) {
  return {name, std::vector<int>(inputs, ort::kFloat), {ort::kFloat}, inputs, make, false, true};
}

NodeType attention_type(bool masked, bool guards) {
  const auto make = [guards](const NodeReader& node, const Kernels* kernels) {
    check_version(node, 2);
    return make_attention({{{node.integers("query_perm"), node.integers("query_heads")},
                            {node.integers("key_perm"), node.integers("key_heads")},
                            {node.integers("value_perm"), node.integers("value_heads")}},
                           node.integers("output_perm"),
                           node.real("scale"),
                           guards},
                          kernels);
  };
  const std::string name = masked ? "Attention_masked" : "Attention";
  return float_type(guards ? name + "_guarded" : name, 3 + masked, make);
}

NodeType cached_attention_type(bool masked, bool guards, bool rotates) {
  const auto make = [=](const NodeReader& node, const Kernels* kernels) {
    check_version(node, 3);
    return make_cached_attention(
        {node.integers("heads"), node.integers("starts"), node.integer("size"), node.real("scale"),
         masked, guards, rotates},
        kernels);
  };
  const std::string name = std::string("CachedAttention") + (masked ? "_masked" : "") +
                           (guards ? "_guarded" : "") + (rotates ? "_rotary" : "");
  NodeType type = float_type(name, 5 + masked + 2 * rotates, make);
  type.outputs.resize(3, ort::kFloat);
  return type;
}

NodeType rms_norm_type() {
  return float_type("RmsNorm", 2, [](const NodeReader& node, const Kernels* kernels) {
    check_version(node, 3);
    return make_rms_norm(node.real("epsilon"), kernels);
  });
}

NodeType gate_type(const char* name, Gating gating) {
  return float_type(name, 1, [gating](const NodeReader& node, const Kernels* kernels) {
    check_version(node, 3);
    return make_gate(gating, kernels);
  });
}

NodeType image_mean_type() {
  return float_type("ImageMean", 1, [](const NodeReader& node, const Kernels*) {
    check_version(node, 2);
    return make_image_mean();
  });
}

NodeType layer_norm_type() {
  return float_type("LayerNorm", 3, [](const NodeReader& node, const Kernels* kernels) {
    check_version(node, 2);
    return make_layer_norm(node.real("epsilon"), kernels);
  });
}

class OrtPool final : public ThreadPool {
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

std::vector<NodeType> all_node_types() {
  std::vector<NodeType> types{quantize_type("Quantize_rounded", Rule::kRounded),
                              quantize_type("Quantize_compared", Rule::kCompared),
                              quantize_type("Quantize_bytes", Rule::kRounded, true),
                              max_pool_type("MaxPool_float", ort::kFloat),
                              max_pool_type("MaxPool_levels", ort::kUint8),
                              image_mean_type(),
                              layer_norm_type(),
                              rms_norm_type(),
                              gate_type("Gate_silu", Gating::kSilu),
                              gate_type("Gate_gelutanh", Gating::kGeluTanh)};
  for (const bool masked : {false, true}) {
    for (const bool guards : {false, true}) {
      types.push_back(attention_type(masked, guards));
      for (const bool rotates : {false, true})
        types.push_back(cached_attention_type(masked, guards, rotates));
    }
  }
  std::map<std::string, Variant> signatures;
  for (const Variant& variant : all_variants()) {
    if (variant.version() == 1) types.push_back(layer_type(variant, 1));
    signatures.emplace(signature_of(variant), variant);
  }
  for (const auto& [signature, variant] : signatures) {
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!variant.takes_bytes()) types.push_back(layer_type(variant, 2, slot));
      types.push_back(layer_type(variant, 3, slot));
    }
  }
  return types;
}

OrtNode::OrtNode(const ort::Functions& api, const ort::KernelInfo* info, const NodeType& type)
    : api_(api), type_(type) {
  const NodeReader node(api_, info);
  const InstructionSet& instruction_set = chosen_instruction_set();
  try {
    operation_ = type.make(node, instruction_set.kernels);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument("layer " + node.node_name() + ": " + error.what());
  }
}

void OrtNode::compute(ort::Context* context) const {
  size_t input_count = 0;
  check(api_, api_.KernelContext_GetInputCount(context, &input_count));
  const auto input = [&](size_t position, const std::string& name) {
    const ort::Value* value = nullptr;
    if (position < input_count) check(api_, api_.KernelContext_GetInput(context, position, &value));
    if (!value) throw std::invalid_argument("the input " + name + " is missing");
    return value;
  };

  Call call{};
  const auto take = [&](auto x) { call.x = x.data, call.shape = std::move(x.shape); };
  type_.inputs[kX] == ort::kUint8 ? take(view<uint8_t>(api_, input(kX, "x"), "x"))
                                  : take(view<float>(api_, input(kX, "x"), "x"));
  if (type_.has_operands) call.operands.reserve(type_.inputs.size());
  for (size_t position = 1; type_.has_operands && position < type_.inputs.size(); ++position) {
    const std::string name = "number " + std::to_string(position);
    call.operands.push_back(view<float>(api_, input(position, name), name));
  }
  const Shape shape = operation_->output_shape(call.shape);
  const auto residual = [&](auto element) {
    const auto tensor = view<decltype(element)>(api_, input(kResidual, "residual"), "residual");
    require_shape(tensor.shape, shape, "residual");
    return tensor.data;
  };
  if (operation_->residual() == Residual::kFloats) call.residual = residual(float{});
  if (operation_->residual() == Residual::kLevels) call.residual_levels = residual(uint8_t{});
  const std::vector<Shape> caches = operation_->cache_shapes(call);
  bool is_empty = true;
  for (size_t position = 0; position < type_.outputs.size(); ++position) {
    const bool is_cache = position > 0 && !caches.empty();
    const Shape& own = is_cache ? caches[position - 1] : shape;
    ort::Value* output = nullptr;
    check(api_, api_.KernelContext_GetOutput(context, position, own.data(), own.size(), &output));
    require(output, "an output is missing");
    if (element_count(own) == 0) continue;
    is_empty = false;
    void* data = nullptr;
    check(api_, api_.GetTensorMutableData(output, &data));
    if (type_.outputs[position] == ort::kUint8)
      call.levels = static_cast<uint8_t*>(data);
    else
      (is_cache ? call.caches[position - 1] : call.y) = static_cast<float*>(data);
  }
  if (!is_empty) operation_->run(call, OrtPool(api_, context));
}

}  // namespace qt
