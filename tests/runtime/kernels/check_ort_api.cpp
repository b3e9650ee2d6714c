// Compiles only if ort_api.h agrees with onnxruntime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "ort_api.h"

namespace ours = qt::ort;

// Our spelling of one of onnxruntime's types.
template <class T, class = void>
struct Ours {
  using Type = T;
};
template <class T>
using AsOurs = typename Ours<T>::Type;

template <class T>
struct Ours<T*> {
  using Type = AsOurs<T>*;
};
template <class T>
struct Ours<const T> {
  using Type = const AsOurs<T>;
};
template <class T>
struct Ours<T, std::enable_if_t<std::is_enum_v<T> && !std::is_const_v<T>>> {
  static_assert(sizeof(T) == sizeof(int));
  using Type = int;
};
template <class Result, class... Parameters, bool kNoexcept>
struct Ours<Result(Parameters...) noexcept(kNoexcept)> {
  using Type = AsOurs<Result>(AsOurs<Parameters>...);
};

#define SAME_TYPE(theirs, name) \
  template <>                   \
  struct Ours<theirs> {         \
    using Type = ours::name;    \
  };
SAME_TYPE(OrtApi, Api)
SAME_TYPE(OrtCustomOp, CustomOp)
SAME_TYPE(OrtCustomOpDomain, Domain)
SAME_TYPE(OrtKernelContext, Context)
SAME_TYPE(OrtKernelInfo, KernelInfo)
SAME_TYPE(OrtSessionOptions, SessionOptions)
SAME_TYPE(OrtShapeInferContext, ShapeInferContext)
SAME_TYPE(OrtStatus, Status)
SAME_TYPE(OrtTensorTypeAndShapeInfo, TensorInfo)
SAME_TYPE(OrtValue, Value)

#define CHECK_ENTRY(position, name, ...)                             \
  static_assert(offsetof(OrtApi, name) == position * sizeof(void*)); \
  static_assert(std::is_same_v<AsOurs<decltype(OrtApi::name)>, decltype(ours::Functions::name)>);
QT_ORT_ENTRIES(CHECK_ENTRY)

#define CHECK_FIELD(type, name)                                           \
  static_assert(offsetof(Ort##type, name) == offsetof(ours::type, name)); \
  static_assert(std::is_same_v<AsOurs<decltype(Ort##type::name)>, decltype(ours::type::name)>);
CHECK_FIELD(ApiBase, GetApi)
CHECK_FIELD(CustomOp, version)
CHECK_FIELD(CustomOp, CreateKernel)
CHECK_FIELD(CustomOp, GetName)
CHECK_FIELD(CustomOp, GetExecutionProviderType)
CHECK_FIELD(CustomOp, GetInputType)
CHECK_FIELD(CustomOp, GetInputTypeCount)
CHECK_FIELD(CustomOp, GetOutputType)
CHECK_FIELD(CustomOp, GetOutputTypeCount)
CHECK_FIELD(CustomOp, KernelCompute)
CHECK_FIELD(CustomOp, KernelDestroy)
CHECK_FIELD(CustomOp, GetInputCharacteristic)
CHECK_FIELD(CustomOp, GetOutputCharacteristic)
CHECK_FIELD(CustomOp, GetInputMemoryType)
CHECK_FIELD(CustomOp, GetVariadicInputMinArity)
CHECK_FIELD(CustomOp, GetVariadicInputHomogeneity)
CHECK_FIELD(CustomOp, GetVariadicOutputMinArity)
CHECK_FIELD(CustomOp, GetVariadicOutputHomogeneity)
CHECK_FIELD(CustomOp, CreateKernelV2)
CHECK_FIELD(CustomOp, KernelComputeV2)
CHECK_FIELD(CustomOp, InferOutputShapeFn)
CHECK_FIELD(CustomOp, GetStartVersion)
CHECK_FIELD(CustomOp, GetEndVersion)
CHECK_FIELD(CustomOp, GetMayInplace)
CHECK_FIELD(CustomOp, ReleaseMayInplace)
CHECK_FIELD(CustomOp, GetAliasMap)
CHECK_FIELD(CustomOp, ReleaseAliasMap)

static_assert(ours::kApiVersion <= ORT_API_VERSION);
static_assert(ours::kInvalidArgument == ORT_INVALID_ARGUMENT);
static_assert(ours::kAnyType == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
static_assert(ours::kFloat == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
static_assert(ours::kUint8 == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
static_assert(ours::kFloat16 == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
static_assert(ours::kBfloat16 == ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16);
static_assert(ours::kRequired == INPUT_OUTPUT_REQUIRED);
static_assert(ours::kOptional == INPUT_OUTPUT_OPTIONAL);
static_assert(ours::kDefaultMemory == OrtMemTypeDefault);
