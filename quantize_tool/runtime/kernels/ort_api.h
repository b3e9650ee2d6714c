// The part of onnxruntime's C API that the library calls.
//
// The API is an append-only table of function pointers, so an entry's position and signature never
// change. tests/runtime/kernels/check_ort_api.cpp compares all of this with the real header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qt::ort {

// The first version in which an output can reuse an input's memory: onnxruntime 1.18.
constexpr uint32_t kApiVersion = 18;

constexpr int kInvalidArgument = 2;
constexpr int kAnyType = 0, kFloat = 1, kUint8 = 2, kFloat16 = 10, kBfloat16 = 16;
constexpr int kRequired = 0, kOptional = 1;
constexpr int kDefaultMemory = 0;

struct Api;
struct Context;
struct Domain;
struct KernelInfo;
struct SessionOptions;
struct ShapeInferContext;
struct Status;
struct TensorInfo;
struct Value;

struct ApiBase {
  const Api* (*GetApi)(uint32_t version);
};

struct CustomOp {
  uint32_t version;
  void* (*CreateKernel)(const CustomOp*, const Api*, const KernelInfo*);
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void (*KernelCompute)(void*, Context*);
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  Status* (*CreateKernelV2)(const CustomOp*, const Api*, const KernelInfo*, void**);
  Status* (*KernelComputeV2)(void*, Context*);
  Status* (*InferOutputShapeFn)(const CustomOp*, ShapeInferContext*);
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
  size_t (*GetMayInplace)(int**, int**);
  void (*ReleaseMayInplace)(int*, int*);
  size_t (*GetAliasMap)(int**, int**);
  void (*ReleaseAliasMap)(int*, int*);
};

// ENTRY(position in the table, name, result, parameters...)
#define QT_ORT_ENTRIES(ENTRY)                                                                      \
  ENTRY(0, CreateStatus, Status*, int, const char*)                                                \
  ENTRY(2, GetErrorMessage, const char*, const Status*)                                            \
  ENTRY(26, CreateCustomOpDomain, Status*, const char*, Domain**)                                  \
  ENTRY(27, CustomOpDomain_Add, Status*, Domain*, const CustomOp*)                                 \
  ENTRY(28, AddCustomOpDomain, Status*, SessionOptions*, Domain*)                                  \
  ENTRY(51, GetTensorMutableData, Status*, Value*, void**)                                         \
  ENTRY(60, GetTensorElementType, Status*, const TensorInfo*, int*)                                \
  ENTRY(61, GetDimensionsCount, Status*, const TensorInfo*, size_t*)                               \
  ENTRY(62, GetDimensions, Status*, const TensorInfo*, int64_t*, size_t)                           \
  ENTRY(65, GetTensorTypeAndShape, Status*, const Value*, TensorInfo**)                            \
  ENTRY(85, KernelInfoGetAttribute_float, Status*, const KernelInfo*, const char*, float*)         \
  ENTRY(86, KernelInfoGetAttribute_int64, Status*, const KernelInfo*, const char*, int64_t*)       \
  ENTRY(87, KernelInfoGetAttribute_string, Status*, const KernelInfo*, const char*, char*,         \
        size_t*)                                                                                   \
  ENTRY(88, KernelContext_GetInputCount, Status*, const Context*, size_t*)                         \
  ENTRY(90, KernelContext_GetInput, Status*, const Context*, size_t, const Value**)                \
  ENTRY(91, KernelContext_GetOutput, Status*, Context*, size_t, const int64_t*, size_t, Value**)   \
  ENTRY(93, ReleaseStatus, void, Status*)                                                          \
  ENTRY(99, ReleaseTensorTypeAndShapeInfo, void, TensorInfo*)                                      \
  ENTRY(163, KernelInfoGetAttributeArray_int64, Status*, const KernelInfo*, const char*, int64_t*, \
        size_t*)                                                                                   \
  ENTRY(230, KernelInfo_GetInputCount, Status*, const KernelInfo*, size_t*)                        \
  ENTRY(244, KernelInfo_GetNodeName, Status*, const KernelInfo*, char*, size_t*)                   \
  ENTRY(249, KernelInfoGetConstantInput_tensor, Status*, const KernelInfo*, size_t, int*,          \
        const Value**)                                                                             \
  ENTRY(274, KernelContext_ParallelFor, Status*, const Context*, void (*)(void*, size_t), size_t,  \
        size_t, void*)

// The entries above, copied out of onnxruntime's table.
struct Functions {
#define QT_DECLARE(position, name, result, ...) result (*name)(__VA_ARGS__) = nullptr;
  QT_ORT_ENTRIES(QT_DECLARE)
#undef QT_DECLARE

  explicit Functions(const Api* api) {
    const auto* table = reinterpret_cast<void (*const*)()>(api);
#define QT_LOAD(position, name, ...) name = reinterpret_cast<decltype(name)>(table[position]);
    QT_ORT_ENTRIES(QT_LOAD)
#undef QT_LOAD
  }
};

}  // namespace qt::ort
