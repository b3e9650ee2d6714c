// One head of attention, for the nodes with and without a cache.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "attention_job.h"
#include "buffer.h"

namespace qt {
namespace {

const float* lay_out_keys(const AttentionJob& job, const Kernels& kernels) {
  float* lines = Scratch::of_this_thread().lines.reserve<float>(
      element_count({round_up(job.keys, kBlockOutputs), job.size}));
  for (Index first = 0; first < job.keys; first += kBlockOutputs) {
    const Index count = std::min<Index>(kBlockOutputs, job.keys - first);
    float* target = lines + first * job.size;
    if (count < kBlockOutputs) std::fill_n(target, kBlockOutputs * job.size, 0);
    kernels.transpose(job.key[first], job.key.stride, count, job.size, target, kBlockOutputs);
  }
  return lines;
}

// As one token does on an encoder's cache.
void attend_in_place(const AttentionJob& job, const Kernels& kernels) {
  FewQueriesJob few{};
  few.queries = job.queries, few.keys = job.keys, few.size = job.size;
  few.query = job.query, few.key = job.key.data, few.value = job.value.data;
  few.scale = job.scale, few.guards = job.guards;
  for (Index row = 0; row < job.queries; ++row)
    few.mask[row] = job.mask.data ? job.mask[row] : nullptr, few.y[row] = job.y[row];
  attend_few_queries(few, kernels);
}

void attend_by_definition(const AttentionJob& job) {
  std::vector<double> weights(job.keys);
  for (Index query = 0; query < job.queries; ++query) {
    const float* asked = job.query[query];
    double peak = -INFINITY, total = 0;
    for (Index key = 0; key < job.keys; ++key) {
      float score = job.scale * std::inner_product(asked, asked + job.size, job.key[key], 0.0);
      if (job.mask.data) score += job.mask[query][key * job.mask_has_keys];
      peak = std::fmax(peak, weights[key] = score);
    }
    for (double& weight : weights) total += weight = std::exp(weight - peak);
    for (double& weight : weights) weight = job.guards && std::isnan(total) ? 0 : weight / total;
    for (Index i = 0; i < job.size; ++i) {
      double sum = 0;
      for (Index key = 0; key < job.keys; ++key) sum += weights[key] * job.value[key][i];
      job.y[query][i] = sum;
    }
  }
}

}  // namespace

bool reads_in_place(Index keys, Index size, const Kernels& kernels) {
  return keys >= kernels.lanes && size % kernels.lanes == 0;
}

void attend_few_queries(FewQueriesJob& job, const Kernels& kernels) {
  job.pitch = round_up(job.keys, kBlockOutputs) + kBlockOutputs;
  job.scores = Scratch::of_this_thread().totals.reserve<float>(job.queries * job.pitch);
  kernels.attend_few(job);
}

void attend_head(AttentionJob job, Index all_queries, const Kernels* kernels) {
  if (!kernels || job.keys == 0) return attend_by_definition(job);
  const bool has_whole_rows = job.key.stride == job.size && job.value.stride == job.size &&
                              (job.mask_has_keys || !job.mask.data);
  if (has_whole_rows && all_queries <= kMaxPackedRows &&
      reads_in_place(job.keys, job.size, *kernels))
    return attend_in_place(job, *kernels);
  Scratch& scratch = Scratch::of_this_thread();
  job.key_lines = lay_out_keys(job, *kernels);
  job.scores = scratch.totals.reserve<float>(kPieceQueries * round_up(job.keys, kPanelOutputs));
  job.value_lines =
      scratch.inputs.reserve<float>(element_count({job.keys, round_up(job.size, kBlockOutputs)}));
  kernels->attend(job);
}

}  // namespace qt
