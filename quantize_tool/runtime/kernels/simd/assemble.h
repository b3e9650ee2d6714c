// Instantiates every kernel for one instruction set.
#pragma once

#include "dot.h"
#include "finish.h"
#include "quantize.h"
#include "sum_tables.h"

namespace qt {
namespace {

template <class Isa, class DotLevels>
constexpr Kernels assemble_kernels() {
  using F = Finish<Isa>;
  return {
      Isa::kBytes / sizeof(float),
      {sum_tables<Isa, float>, sum_tables<Isa, int16_t>, sum_tables<Isa, int8_t>},
      for_each_dot_block<DotFloats<Isa>>,
      for_each_dot_block<DotLevels>,
      Quantize<Isa>::channel,
      Quantize<Isa>::row,
      Quantize<Isa>::tile,
      F::rows,
      {F::template linear_tile<float, Lane::kFloat>, F::template linear_tile<int32_t, Lane::kInt16>,
       F::template linear_tile<int16_t, Lane::kInt8>},
      {F::template spread<float, Lane::kFloat>, F::template spread<int32_t, Lane::kInt16>,
       F::template spread<int16_t, Lane::kInt8>},
      {F::template conv<float>, F::template conv<int32_t>, F::template conv<int16_t>},
  };
}

}  // namespace
}  // namespace qt
