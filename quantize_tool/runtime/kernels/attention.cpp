// The Attention node: its operands' layouts, and its heads as tasks for simd/attend.h.
#include <algorithm>
#include <utility>

#include "attention_job.h"
#include "transformer.h"

namespace qt {
namespace {

enum Axis { kBatch, kHeads, kTokens, kSize };

// A tensor as [batch, heads, tokens, size]. An axis of one element has the stride 0, and so
// broadcasts.
template <class T>
struct View {
  T* data;
  Shape shape, strides;

  View(T* start, const Shape& stored, const Shape& perm) : data(start) {
    for (const Index axis : perm) {
      shape.push_back(stored[axis]);
      const Index stride = element_count(Shape(stored.begin() + axis + 1, stored.end()));
      strides.push_back(stored[axis] == 1 ? 0 : stride);
    }
  }

  T* at(Index batch, Index head, Index token) const {
    return data + batch * strides[kBatch] + head * strides[kHeads] + token * strides[kTokens];
  }
  Strided<T> rows(Index batch, Index head, Index first_token) const {
    return {at(batch, head, first_token), strides[kTokens]};
  }
};

using Operand = View<const float>;

void require_perm(const Shape& perm, const std::string& name) {
  const Shape axes{0, 1, 2, 3};
  require(std::is_permutation(perm.begin(), perm.end(), axes.begin(), axes.end()) && perm[3] == 3,
          name + " must order the axes 0, 1 and 2, and end in 3");
}

// Each axis of `found` must equal that of `expected`, or be 1 if it is among the first `free`.
void require_broadcast(Shape found, const Shape& expected, int free, const std::string& name) {
  for (int axis = 0; axis < free; ++axis) {
    if (found[axis] == 1) found[axis] = expected[axis];
  }
  require_shape(found, expected, name);
}

class Attention final : public Operation {
 public:
  Attention(const AttentionSpec& spec, const Kernels* kernels) : spec_(spec), kernels_(kernels) {
    for (int i = 0; i < 3; ++i) {
      const auto& [perm, heads] = spec.operands[i];
      require_perm(perm, std::string(kNames[i]) + "_perm");
      require(heads.size() == 2 && 0 <= heads[0] && heads[0] < heads[1],
              std::string(kNames[i]) + "_heads must be a first head and a greater end");
    }
    require_perm(spec.output_perm, "output_perm");
    for (const Index axis : {0, 1, 2, 3}) to_heads_first_[spec.output_perm[axis]] = axis;
  }

  Shape output_shape(const Shape& input) const override {
    const Shape query = operand(0, {nullptr, input}).shape;
    Shape shape;
    for (const Index axis : spec_.output_perm) shape.push_back(query[axis]);
    return shape;
  }

  void run(const Call& call, const ThreadPool& pool) const override {
    const Tensors tensors = tensors_of(call);
    const Shape& shape = tensors.query.shape;
    const Index keys = tensors.key.shape[kTokens];
    // A tile is a query, and there are no outputs to cut.
    const Workload work{shape[kBatch] * shape[kHeads],
                        shape[kTokens],
                        1,
                        kLayoutQueries,
                        0,
                        element_count({keys, shape[kSize]}) / 16,
                        1};
    scheduler_.share(pool, work, [&](const Share& share) {
      const Head head{share.group / shape[kHeads],
                      share.group % shape[kHeads],
                      {share.first_tile, share.first_tile + share.tiles}};
      run_head(tensors, head);
    });
  }

 private:
  static constexpr const char* kNames[] = {"query", "key", "value"};

  struct Tensors {
    Operand query, key, value;
    std::optional<Operand> mask;
    View<float> y;
  };

  struct Head {
    Index batch, number;
    Range queries;
  };

  Operand operand(int which, const Tensor<float>& tensor) const {
    const auto& [perm, heads] = spec_.operands[which];
    const std::string name = kNames[which];
    require(tensor.shape.size() == 4, name + " must have 4 dimensions");
    Operand view(tensor.data, tensor.shape, perm);
    require(heads[1] <= view.shape[kHeads], name + " has too few heads");
    if (view.data && element_count(view.shape)) view.data += heads[0] * view.strides[kHeads];
    view.shape[kHeads] = heads[1] - heads[0];
    if (view.shape[kHeads] == 1) view.strides[kHeads] = 0;
    return view;
  }

  Tensors tensors_of(const Call& call) const {
    Tensors tensors{operand(0, {static_cast<const float*>(call.x), call.shape}),
                    operand(1, call.operands[0]), operand(2, call.operands[1]), std::nullopt,
                    View<float>(call.y, output_shape(call.shape), to_heads_first_)};
    Shape expected = tensors.query.shape;
    expected[kTokens] = tensors.key.shape[kTokens];
    require_broadcast(tensors.key.shape, expected, 2, "key");
    require_broadcast(tensors.value.shape, expected, 2, "value");
    if (call.operands.size() < 3) return tensors;
    Shape shape = call.operands[2].shape;
    require(shape.size() <= 4, "mask must have at most 4 dimensions");
    shape.insert(shape.begin(), 4 - shape.size(), 1);
    expected[kSize] = std::exchange(expected[kTokens], tensors.query.shape[kTokens]);
    require_broadcast(shape, expected, 4, "mask");
    tensors.mask.emplace(call.operands[2].data, shape, Shape{0, 1, 2, 3});
    return tensors;
  }

  void run_head(const Tensors& tensors, const Head& head) const {
    const Index batch = head.batch, first = head.queries.begin;
    AttentionJob job{};
    job.queries = head.queries.end - first;
    job.keys = tensors.key.shape[kTokens], job.size = tensors.key.shape[kSize];
    job.query = tensors.query.rows(batch, head.number, first);
    job.key = tensors.key.rows(batch, head.number, 0);
    job.value = tensors.value.rows(batch, head.number, 0);
    if (tensors.mask) {
      job.mask = tensors.mask->rows(batch, head.number, first);
      job.mask_has_keys = tensors.mask->strides[kSize] != 0;
    }
    job.scale = spec_.scale, job.guards = spec_.guards;
    job.y = tensors.y.rows(batch, head.number, first);
    const Index next = (head.number + 1) % tensors.query.shape[kHeads];
    job.ahead[0] = tensors.query.rows(batch, next, first);
    job.ahead[1] = tensors.key.rows(batch, next, 0);
    job.ahead[2] = tensors.value.rows(batch, next, 0);
    attend_head(job, tensors.query.shape[kTokens], kernels_);
  }

  const AttentionSpec spec_;
  const Kernels* const kernels_;
  Shape to_heads_first_ = Shape(4);
  Scheduler scheduler_;
};

}  // namespace

std::unique_ptr<Operation> make_attention(const AttentionSpec& spec, const Kernels* kernels) {
  return std::make_unique<Attention>(spec, kernels);
}

}  // namespace qt
