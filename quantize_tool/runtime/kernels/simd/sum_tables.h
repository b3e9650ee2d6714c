// The product of low-bit weights with a tile of rows or pixels, without multiplying.
//
// Three ternary weights can combine three inputs in only 27 ways, and five binary weights five
// inputs in 32. A table holds all those sums, for every lane of the tile at once. Each output then
// takes one load and one add for three or five weights, where a float kernel takes a multiply-add
// for each; and 16-bit or 8-bit lanes put two or four times as many in a vector. Building a table
// takes as long as 60 or so lookups, so the gain grows with the number of outputs.
//
// A pass covers at most 60 inputs, so its sum is within 60 * 127 in 16-bit lanes and within 60 in
// 8-bit lanes, whose levels are -1, 0 or 1. It is widened as it joins the earlier passes.
#pragma once

#include "vectors.h"

namespace qt {
namespace {

template <class Isa, class T, int kBase>
class SumTables {
 public:
  static void run(const TableJob& job) {
    Line tables[kTables][kEntries];
    const uint8_t* indices = job.indices;
    std::memset(job.sums, 0, job.outputs * kLineBytes * (kFloats ? 1 : 2));
    for (Index k = 0; k < job.depth; k += kTables * kInputs) {
      const Index needed = round_up(ceil_div(job.depth - k, kInputs), kTableStep);
      const Index count = needed < kTables ? needed : kTables;
      for (Index table = 0; table < count; ++table) build(job, k + table * kInputs, tables[table]);
      look_up<kTables>(count, tables[0], indices + job.first_output * count, job.outputs,
                       static_cast<char*>(job.sums));
      indices += job.total_outputs * count;
    }
  }

 private:
  using V = Vector<T, Isa>;
  static constexpr bool kFloats = std::is_same_v<T, float>;
  static constexpr int kVectors = kLineBytes / Isa::kBytes, kWidth = Isa::kBytes / sizeof(T);
  static constexpr int kInputs = inputs_per_table(kBase), kTables = tables_per_pass(kBase);
  static constexpr int kEntries = kBase == 2 ? 32 : 27;

  struct alignas(kLineBytes) Line {
    V vectors[kVectors];
  };

  static QT_INLINE Line add(const Line& a, const Line& b) {
    Line sum;
    QT_UNROLL for (int v = 0; v < kVectors; ++v) sum.vectors[v] = a.vectors[v] + b.vectors[v];
    return sum;
  }

  static QT_INLINE V load_input(const TableJob& job, Index at) {
    if constexpr (kFloats) {
      return load<V>(static_cast<const float*>(job.inputs) + at);
    } else if constexpr (sizeof(T) == 2) {
      return Isa::load_widened(static_cast<const int8_t*>(job.inputs) + at);
    } else {
      return load<V>(static_cast<const int8_t*>(job.inputs) + at);
    }
  }

  static QT_INLINE void build(const TableJob& job, Index first, Line* table) {
    Line high[kInputs], low[kInputs];
    QT_UNROLL for (int i = 0; i < kInputs; ++i) {
      QT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const V x = first + i < job.depth ? load_input(job, job.offsets[first + i] + v * kWidth) : V{};
        high[i].vectors[v] = x;
        if constexpr (kFloats) {
          low[i].vectors[v] = x * job.low;
        } else {
          low[i].vectors[v] = -x & splat<V>(static_cast<T>(job.low));  // low is -1 or 0
        }
      }
    }
    constexpr int kTop = kInputs - 1, kSpan = kEntries / kBase;
    fill<kTop - 1, kSpan / kBase>(low[kTop], low, high, table);
    if constexpr (kBase == 3) fill<kTop - 1, kSpan / kBase>(Line{}, low, high, table + kSpan);
    fill<kTop - 1, kSpan / kBase>(high[kTop], low, high, table + (kBase - 1) * kSpan);
  }

  // Writes `sum` plus every combination of inputs 0 to kInput, whose digit has the place kPlace.
  template <int kInput, int kPlace>
  static QT_INLINE void fill(const Line& sum, const Line* low, const Line* high, Line* entries) {
    if constexpr (kInput < 0) {
      QT_UNROLL for (int v = 0; v < kVectors; ++v) entries->vectors[v] = sum.vectors[v];
    } else {
      constexpr int kNext = kInput - 1, kNextPlace = kPlace / kBase;
      fill<kNext, kNextPlace>(add(sum, low[kInput]), low, high, entries);
      if constexpr (kBase == 3) fill<kNext, kNextPlace>(sum, low, high, entries + kPlace);
      fill<kNext, kNextPlace>(add(sum, high[kInput]), low, high, entries + (kBase - 1) * kPlace);
    }
  }

  template <int kCount>
  static __attribute__((noinline)) void look_up(Index count, const Line* tables,
                                                const uint8_t* indices, Index outputs, char* sums) {
    if constexpr (kCount > kTableStep) {
      if (count < kCount) return look_up<kCount - kTableStep>(count, tables, indices, outputs, sums);
    }
    for (const uint8_t* end = indices + outputs * kCount; indices != end; indices += kCount) {
      V total[kVectors];
      size_t word = 0;
      QT_UNROLL for (int table = 0; table < kCount; ++table) {
        // Loads are the bottleneck, so one load fetches four indices.
        if (table % 4 == 0) word = load<uint32_t>(indices + table);
        if (table % 4 == 2) word = Isa::upper_half(word);
        const size_t index = word >> 8 * (table % 2) & 0xff;
        const char* entry =
            reinterpret_cast<const char*>(tables + table * kEntries) + index * kIndexUnit;
        QT_UNROLL for (int v = 0; v < kVectors; ++v) {
          const V value = reinterpret_cast<const V*>(entry)[v];
          total[v] = table == 0 ? value : total[v] + value;
          Isa::pin(total[v]);
        }
      }
      QT_UNROLL for (int v = 0; v < kVectors; ++v) {
        if constexpr (kFloats) {
          accumulate(sums, total[v]);
        } else {
          accumulate(sums, Isa::widen_low(total[v]));
          accumulate(sums, Isa::widen_high(total[v]));
        }
      }
    }
  }

  template <class Wide>
  static QT_INLINE void accumulate(char*& sums, Wide value) {
    store(sums, load<Wide>(sums) + value);
    sums += sizeof value;
  }
};

template <class Isa, class T>
void sum_tables(const TableJob& job) {
  job.base == 2 ? SumTables<Isa, T, 2>::run(job) : SumTables<Isa, T, 3>::run(job);
}

}  // namespace
}  // namespace qt
