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
  static void run(const TableJob& shared) {
    const TableJob job = shared;  // a private copy stays in registers across stores
    const V low_factor = splat<V>(static_cast<T>(job.low));
    Line tables[kTables][kEntries];
    const uint8_t* indices = job.indices;
    for (Index k = 0; k < job.depth; k += kTables * kInputs) {
      const Index needed = round_up(ceil_div(job.depth - k, kInputs), kTableStep);
      const Index count = needed < kTables ? needed : kTables;
      for (Index table = 0; table < count; ++table) {
        build(job, k + table * kInputs, low_factor, tables[table]);
      }
      look_up<kTables>(count, tables[0], indices + job.first_output * count, job.outputs, k == 0,
                       static_cast<char*>(job.sums));
      indices += job.total_outputs * count;
    }
  }

 private:
  using V = Vector<T, Isa>;
  static constexpr bool kFloats = std::is_same_v<T, float>;
  using Source = std::conditional_t<kFloats, float, int8_t>;
  static constexpr int kVectors = kLineBytes / Isa::kBytes, kWidth = Isa::kBytes / sizeof(T);
  static constexpr int kInputs = inputs_per_table(kBase), kTables = tables_per_pass(kBase);
  static constexpr int kEntries = kBase == 2 ? 32 : 27, kSumBytes = kLineBytes * (kFloats ? 1 : 2);

  struct alignas(kLineBytes) Line {
    V vectors[kVectors];
  };

  static QT_INLINE V load_input(const Source* source) {
    if constexpr (sizeof(T) == 2) {
      return Isa::load_widened(source);
    } else {
      return load<V>(source);
    }
  }

  static QT_INLINE size_t upper_half(size_t word) {
    word >>= 16;
#if defined(__x86_64__)
    asm("" : "+Q"(word));  // a register whose two low bytes each take one instruction to extract
#endif
    return word;
  }

  // A weight of 0 must still pass on a NaN, as it does in a float layer.
  static QT_INLINE V times_zero(V x) { return x - x; }

  // One vector of every entry at a time, which is as much as the registers hold.
  static QT_INLINE void build(const TableJob& job, Index first, V low_factor, Line* table) {
    static constexpr Source kZeros[kVectors * kWidth] = {};
    const Source* sources[kInputs];
    QT_UNROLL for (int i = 0; i < kInputs; ++i) {
      const Source* inputs = static_cast<const Source*>(job.inputs);
      sources[i] = first + i < job.depth ? inputs + job.offsets[first + i] : kZeros;
    }
    QT_PRAGMA(GCC unroll 1) for (int v = 0; v < kVectors; ++v) {
      V high[kInputs], low[kInputs];
      QT_UNROLL for (int i = 0; i < kInputs; ++i) {
        high[i] = Isa::pinned(load_input(sources[i] + v * kWidth));
        if constexpr (kFloats) {
          low[i] = Isa::pinned(high[i] * low_factor);
        } else {
          low[i] = Isa::pinned(-high[i] & low_factor);  // the factor is -1 or 0
        }
      }
      constexpr int kTop = kInputs - 1, kSpan = kEntries / kBase;
      fill<kTop - 1, kSpan / kBase>(low[kTop], low, high, table, v);
      if constexpr (kBase == 3)
        fill<kTop - 1, kSpan / kBase>(times_zero(high[kTop]), low, high, table + kSpan, v);
      fill<kTop - 1, kSpan / kBase>(high[kTop], low, high, table + (kBase - 1) * kSpan, v);
    }
  }

  // Writes `sum` plus every combination of inputs 0 to kInput, whose digit has the place kPlace.
  template <int kInput, int kPlace>
  static QT_INLINE void fill(V sum, const V* low, const V* high, Line* entries, int v) {
    if constexpr (kInput < 0) {
      entries->vectors[v] = sum;
      asm volatile("" ::: "memory");  // or the compiler computes every entry first, and spills
    } else {
      constexpr int kNext = kInput - 1, kNextPlace = kPlace / kBase;
      fill<kNext, kNextPlace>(sum + low[kInput], low, high, entries, v);
      if constexpr (kBase == 3)
        fill<kNext, kNextPlace>(sum + times_zero(high[kInput]), low, high, entries + kPlace, v);
      fill<kNext, kNextPlace>(sum + high[kInput], low, high, entries + (kBase - 1) * kPlace, v);
    }
  }

  template <int kCount>
  static __attribute__((noinline)) void look_up(Index count, const Line* tables,
                                                const uint8_t* indices, Index outputs,
                                                bool is_first, char* sums) {
    if constexpr (kCount > kTableStep) {
      if (count < kCount) {
        return look_up<kCount - kTableStep>(count, tables, indices, outputs, is_first, sums);
      }
    }
    // The first pass adds to a line of zeros, so the sums need no clearing.
    alignas(kLineBytes) static constexpr char kZeros[kSumBytes] = {};
    const char* earlier = is_first ? kZeros : sums;
    const Index earlier_step = is_first ? 0 : kSumBytes;
    for (const uint8_t* end = indices + outputs * kCount; indices != end; indices += kCount) {
      V total[kVectors];
      size_t word = 0;
      QT_UNROLL for (int table = 0; table < kCount; ++table) {
        // Loads are the bottleneck, so one load fetches four indices.
        if (table % 4 == 0) word = load<uint32_t>(indices + table);
        if (table % 4 == 2) word = upper_half(word);
        const size_t index = word >> 8 * (table % 2) & 0xff;
        const char* entry =
            reinterpret_cast<const char*>(tables + table * kEntries) + index * kIndexUnit;
        QT_UNROLL for (int v = 0; v < kVectors; ++v) {
          const V value = reinterpret_cast<const V*>(entry)[v];
          total[v] = Isa::pinned(table == 0 ? value : total[v] + value);
        }
      }
      QT_UNROLL for (int v = 0; v < kVectors; ++v) {
        if constexpr (kFloats) {
          accumulate(earlier, sums, v, total[v]);
        } else {
          accumulate(earlier, sums, 2 * v, Isa::widen_low(total[v]));
          accumulate(earlier, sums, 2 * v + 1, Isa::widen_high(total[v]));
        }
      }
      earlier += earlier_step, sums += kSumBytes;
    }
  }

  template <class Wide>
  static QT_INLINE void accumulate(const char* earlier, char* sums, int v, Wide value) {
    store(sums + v * sizeof value, load<Wide>(earlier + v * sizeof value) + value);
  }
};

template <class Isa, class T>
void sum_tables(const TableJob& job) {
  job.base == 2 ? SumTables<Isa, T, 2>::run(job) : SumTables<Isa, T, 3>::run(job);
}

}  // namespace
}  // namespace qt
