// The library's entry point: registers one custom operator for each NodeType.
#include <deque>

#include "dispatch.h"
#include "ort_node.h"

namespace qt {
namespace {

// No exception may cross the C interface.
template <class Action>
ort::Status* as_status(const ort::Functions& api, const Action& action) {
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    const std::string message = std::string("quantize_tool: ") + error.what();
    return api.CreateStatus(ort::kInvalidArgument, message.c_str());
  }
}

struct LoadedNode {
  const ort::Functions& api;
  OrtNode node;
};

struct Operator : ort::CustomOp {
  const ort::Functions& api;
  const NodeType type;

  static const Operator& of(const CustomOp* op) { return *static_cast<const Operator*>(op); }

  Operator(const ort::Functions& functions, const NodeType& which)
      : CustomOp{}, api(functions), type(which) {
    version = ort::kApiVersion;
    GetName = [](const CustomOp* op) { return of(op).type.name.c_str(); };
    GetExecutionProviderType = [](const CustomOp*) { return "CPUExecutionProvider"; };
    GetInputTypeCount = [](const CustomOp* op) { return of(op).type.inputs.size(); };
    GetInputType = [](const CustomOp* op, size_t position) { return of(op).type.inputs[position]; };
    GetInputCharacteristic = [](const CustomOp* op, size_t position) {
      return position < of(op).type.required_inputs ? ort::kRequired : ort::kOptional;
    };
    GetInputMemoryType = [](const CustomOp*, size_t) { return ort::kDefaultMemory; };
    GetOutputTypeCount = [](const CustomOp* op) { return of(op).type.outputs.size(); };
    GetOutputType = [](const CustomOp* op, size_t position) {
      return of(op).type.outputs[position];
    };
    GetOutputCharacteristic = [](const CustomOp*, size_t) { return ort::kRequired; };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](const CustomOp*) { return 1; };
    GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](const CustomOp*) { return 1; };
    CreateKernelV2 = [](const CustomOp* op, const ort::Api*, const ort::KernelInfo* info,
                        void** kernel) {
      const Operator& self = of(op);
      return as_status(self.api, [&] {
        *kernel = new LoadedNode{self.api, OrtNode(self.api, info, self.type)};
      });
    };
    KernelComputeV2 = [](void* state, ort::Context* context) {
      const LoadedNode& loaded = *static_cast<const LoadedNode*>(state);
      return as_status(loaded.api, [&] { loaded.node.compute(context); });
    };
    KernelDestroy = [](void* state) { delete static_cast<LoadedNode*>(state); };
    if (!type.may_overwrite_residual) return;
    GetMayInplace = [](int** inputs, int** outputs) -> size_t {
      static int residual = kResidual, y = 0;
      *inputs = &residual, *outputs = &y;
      return 1;
    };
    ReleaseMayInplace = [](int*, int*) {};
  }
};

struct Registry {
  const ort::Functions api;
  std::deque<Operator> operators;
  ort::Domain* domain = nullptr;

  explicit Registry(const ort::Functions& functions) : api(functions) {
    check(api, api.CreateCustomOpDomain("quantize_tool", &domain));
    for (const NodeType& type : all_node_types()) {
      check(api, api.CustomOpDomain_Add(domain, &operators.emplace_back(api, type)));
    }
  }
};

}  // namespace
}  // namespace qt

#ifdef _WIN32
#define QT_EXPORT __declspec(dllexport)
#else
#define QT_EXPORT __attribute__((visibility("default")))
#endif

extern "C" QT_EXPORT qt::ort::Status* RegisterCustomOps(qt::ort::SessionOptions* options,
                                                        const qt::ort::ApiBase* base) {
  using namespace qt;
  const ort::Api* table = base->GetApi(ort::kApiVersion);
  // An onnxruntime too old for the library still runs each node as its function.
  if (!table) return nullptr;
  const ort::Functions api(table);
  return as_status(api, [&] {
    if (!kernels_are_worthwhile()) return;
    // Never freed: sessions point into it, and one may be destroyed after this library's statics.
    static const Registry* const registry = new Registry(api);
    check(api, api.AddCustomOpDomain(options, registry->domain));
  });
}
