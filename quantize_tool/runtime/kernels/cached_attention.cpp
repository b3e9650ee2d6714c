// The CachedAttention node: it rotates the new queries and keys, appends to the cache, and attends.
#include <algorithm>

#include "attention_job.h"
#include "buffer.h"
#include "transformer.h"

namespace qt {
namespace {

enum Operand { kKey, kValue, kPastKey, kPastValue, kMask };
constexpr Index kMaxSize = 1 << 20;

// Rows of a tensor [batch, heads, tokens, ...]. An axis of one element has the stride 0.
struct Broadcast {
  const float* data = nullptr;
  Index strides[3] = {};

  Broadcast() = default;
  Broadcast(const Tensor<float>& tensor, const Shape& full, const char* name) : data(tensor.data) {
    require(tensor.shape.size() <= 4, "a mask, cos or sin must have at most 4 dimensions");
    Shape shape(4 - tensor.shape.size(), 1);
    shape.insert(shape.end(), tensor.shape.begin(), tensor.shape.end());
    for (Index axis = 2, stride = shape[3]; axis >= 0; --axis) {
      if (shape[axis] == 1)
        shape[axis] = full[axis];
      else
        strides[axis] = stride, stride *= shape[axis];
    }
    require_shape(shape, full, name);
  }

  const float* at(Index batch, Index head, Index token) const {
    return data ? data + batch * strides[0] + head * strides[1] + token * strides[2] : nullptr;
  }
};

// One run's tensors, checked against each other.
struct Step {
  const Call& call;
  Index batch, queries, fresh, keys;  // `fresh` of the keys are new
  Broadcast mask, cos, sin;
};

class CachedAttention final : public Operation {
 public:
  CachedAttention(const CachedAttentionSpec& spec, const Kernels* kernels)
      : spec_(spec), kernels_(kernels) {
    require_list(spec.heads, 2, 1, kMaxSize, "heads");
    require_list(spec.starts, 3, 0, INT32_MAX, "starts");
    require_list({spec.size}, 1, 1, kMaxSize, "size");
    heads_ = spec.heads[0], key_heads_ = spec.heads[1], group_ = heads_ / key_heads_;
    require(heads_ % key_heads_ == 0, "the heads of the keys must divide those of the queries");
    require(!spec.rotates || spec.size % 2 == 0, "a size that is rotated must be even");
  }

  Shape output_shape(const Shape& input) const override {
    require_rank(input, 3, 3);
    require(spec_.starts[0] + heads_ * spec_.size <= input[2], "query has too few columns");
    return {input[0], input[1], heads_ * spec_.size};
  }

  // A past with room for all the keys is its own present.
  std::vector<Shape> cache_shapes(const Call& call) const override {
    const Index keys = count_keys(call), fresh = call.operands[kKey].shape[1];
    std::vector<Shape> shapes;
    for (const Operand which : {kPastKey, kPastValue}) {
      const Shape& past = call.operands[which].shape;
      const Index held = past.size() == 4 && past[2] >= keys ? past[2] : keys - fresh;
      require_shape(past, {call.shape[0], key_heads_, held, spec_.size},
                    which == kPastKey ? "past_key" : "past_value");
      shapes.push_back({call.shape[0], key_heads_, std::max(held, keys), spec_.size});
    }
    return shapes;
  }

  void run(const Call& call, const ThreadPool& pool) const override {
    const Step step = step_of(call);
    const Index caches = step.batch * key_heads_, floats = step.keys * spec_.size;
    const bool is_few = kernels_ && step.queries * group_ <= kFewQueries &&
                        reads_in_place(step.keys, spec_.size, *kernels_);
    scheduler_.for_each(pool, caches, caches * floats, [&](Index cache) {
      for (const Operand which : {kKey, kValue}) append(step, which, cache);
      if (is_few) attend_few(step, cache);
    });
    if (is_few || step.queries == 0) return;
    const Workload work{step.batch * heads_, step.queries, 1, kLayoutQueries, 0, floats / 16, 1};
    scheduler_.share(pool, work, [&](const Share& share) {
      attend_many(step, share.group, {share.first_tile, share.first_tile + share.tiles});
    });
  }

 private:
  // The mask tells how many there are, since a past may have room to spare.
  Index count_keys(const Call& call) const {
    const Shape &key = call.operands[kKey].shape, &past = call.operands[kPastKey].shape;
    require(key.size() == 3 && past.size() == 4, "key must have 3 dimensions, and past_key 4");
    if (!spec_.is_masked) return past[2] + key[1];
    const Shape& mask = call.operands[kMask].shape;
    require(!mask.empty() && mask.back() >= key[1], "mask must have a column for each key");
    return mask.back();
  }

  Step step_of(const Call& call) const {
    Step step{
        call, call.shape[0], call.shape[1], call.operands[kKey].shape[1], count_keys(call), {}, {},
        {}};
    for (const Operand which : {kKey, kValue}) {
      const Shape& shape = call.operands[which].shape;
      require(shape.size() == 3 && shape[0] == step.batch && shape[1] == step.fresh,
              "key and value must have the query's batch, and the same tokens");
      require(spec_.starts[1 + which] + key_heads_ * spec_.size <= shape[2],
              "key or value has too few columns");
      const Tensor<float>& past = call.operands[kPastKey + which];
      const bool is_shared = past.data == call.caches[which];
      require(past.shape[2] == step.keys - step.fresh || is_shared,
              "a past is longer than the mask says, which needs its present in the same memory");
      // A longer present has every head but the first in another place.
      const bool moves = past.shape[2] > 0 && past.shape[2] < step.keys;
      require(!is_shared || !moves || step.batch * key_heads_ == 1,
              "a past and its present in the same memory must have the same shape");
    }
    if (spec_.is_masked)
      step.mask = {call.operands[kMask], {step.batch, heads_, step.queries, step.keys}, "mask"};
    if (!spec_.rotates) return step;
    require(step.fresh == step.queries, "rotated keys must be as many as the queries");
    const Shape angles{step.batch, 1, step.queries, spec_.size};
    step.cos = {call.operands[kMask + spec_.is_masked], angles, "cos"};
    step.sin = {call.operands[kMask + spec_.is_masked + 1], angles, "sin"};
    return step;
  }

  // `cache` counts the heads of keys through the batch.
  float* present(const Step& step, Operand which, Index cache) const {
    const Index room = std::max(step.call.operands[kPastKey + which].shape[2], step.keys);
    return step.call.caches[which] + cache * room * spec_.size;
  }

  void copy_rotated(const Step& step, Index batch, Index token, const float* __restrict x,
                    float* __restrict y) const {
    if (!spec_.rotates) return void(std::copy_n(x, spec_.size, y));
    const float *cos = step.cos.at(batch, 0, token), *sin = step.sin.at(batch, 0, token);
    const Index half = spec_.size / 2;
    for (Index i = 0; i < half; ++i) y[i] = x[i] * cos[i] - x[i + half] * sin[i];
    for (Index i = half; i < 2 * half; ++i) y[i] = x[i] * cos[i] + x[i - half] * sin[i];
  }

  void append(const Step& step, Operand which, Index cache) const {
    const Tensor<float>&past = step.call.operands[kPastKey + which],
          &fresh = step.call.operands[which];
    const Index size = spec_.size, kept = (step.keys - step.fresh) * size;
    const Index batch = cache / key_heads_, column = spec_.starts[1 + which];
    float* target = present(step, which, cache);
    if (past.data != step.call.caches[which]) std::copy_n(past.data + cache * kept, kept, target);
    for (Index token = 0; token < step.fresh; ++token) {
      const float* x = fresh.data + (batch * step.fresh + token) * fresh.shape[2] + column +
                       cache % key_heads_ * size;
      float* y = target + kept + token * size;
      which == kKey ? copy_rotated(step, batch, token, x, y) : void(std::copy_n(x, size, y));
    }
  }

  void take_query(const Step& step, Index batch, Index head, Index token, float* target) const {
    const float* row = static_cast<const float*>(step.call.x) +
                       (batch * step.queries + token) * step.call.shape[2];
    copy_rotated(step, batch, token, row + spec_.starts[0] + head * spec_.size, target);
  }

  float* result(const Step& step, Index batch, Index head, Index token) const {
    return step.call.y + ((batch * step.queries + token) * heads_ + head) * spec_.size;
  }

  void attend_few(const Step& step, Index cache) const {
    FewQueriesJob job{};
    job.queries = step.queries * group_, job.keys = step.keys, job.size = spec_.size;
    job.key = present(step, kKey, cache), job.value = present(step, kValue, cache);
    job.scale = spec_.scale, job.guards = spec_.guards;
    float* queries = Scratch::of_this_thread().channel.reserve<float>(job.queries * job.size);
    job.query = {queries, job.size};
    for (Index row = 0; row < job.queries; ++row) {
      const Index batch = cache / key_heads_, token = row / group_;
      const Index head = cache % key_heads_ * group_ + row % group_;
      take_query(step, batch, head, token, queries + row * job.size);
      job.mask[row] = step.mask.at(batch, head, token);
      job.y[row] = result(step, batch, head, token);
    }
    attend_few_queries(job, *kernels_);
  }

  // `number` counts the heads of queries through the batch.
  void attend_many(const Step& step, Index number, Range tokens) const {
    const Index batch = number / heads_, head = number % heads_, size = spec_.size;
    AttentionJob job{};
    job.queries = tokens.end - tokens.begin, job.keys = step.keys, job.size = size;
    float* queries = Scratch::of_this_thread().channel.reserve<float>(job.queries * size);
    for (Index row = 0; row < job.queries; ++row)
      take_query(step, batch, head, tokens.begin + row, queries + row * size);
    job.query = {queries, size};
    job.key = {present(step, kKey, number / group_), size};
    job.value = {present(step, kValue, number / group_), size};
    job.mask = {step.mask.at(batch, head, tokens.begin), step.mask.strides[2]};
    job.mask_has_keys = spec_.is_masked, job.scale = spec_.scale, job.guards = spec_.guards;
    job.y = {result(step, batch, head, tokens.begin), heads_ * size};
    std::fill_n(job.ahead, 3, job.query);  // the rest is read in order
    attend_head(job, step.queries, kernels_);
  }

  const CachedAttentionSpec spec_;
  const Kernels* const kernels_;
  Index heads_, key_heads_, group_;
  Scheduler scheduler_;
};

}  // namespace

std::unique_ptr<Operation> make_cached_attention(const CachedAttentionSpec& spec,
                                                 const Kernels* kernels) {
  return std::make_unique<CachedAttention>(spec, kernels);
}

}  // namespace qt
