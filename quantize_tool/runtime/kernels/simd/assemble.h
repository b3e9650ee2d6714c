// Instantiates the kernels that every instruction set shares.
#pragma once

#include "attend.h"
#include "attend_few.h"
#include "epilogue.h"
#include "moves.h"
#include "normalize.h"
#include "products.h"
#include "quantize.h"
#include "requantize.h"
#include "sum_tables.h"
#include "table_finish.h"
#include "winograd.h"

namespace qt {
namespace {

template <class Isa, bool kFloats>
constexpr WordKernels word_kernels() {
  using W = Winograd<Isa, kFloats>;
  return {{expand<Isa, kFloats, 2>, expand<Isa, kFloats, 4>},
          {W::template weights<0>, W::template weights<2>, W::template weights<4>},
          W::input,
          W::sums};
}

// Sets all but the products and the kernels that transpose.
template <class Isa>
constexpr Kernels with_wide_kernels(Kernels kernels) {
  kernels.lanes = Isa::kBytes / kWordBytes;
  kernels.on_floats = word_kernels<Isa, true>();
  kernels.on_levels = word_kernels<Isa, false>();
  kernels.quantize = Quantize<Isa>::pixels;
  kernels.quantize_colours = Quantize<Isa>::colours;
  kernels.quantize_rows = Quantize<Isa>::rows;
  kernels.has_nan = Quantize<Isa>::has_nan;
  kernels.finish_floats = Epilogue<Isa>::template finish<float>;
  kernels.finish_integers = Epilogue<Isa>::template finish<int32_t>;
  kernels.finish_pixels = TableFinish<Isa>::template conv<float>;
  kernels.round_sums = Epilogue<Isa>::round_sums;
  kernels.compare_sums = Epilogue<Isa>::compare_sums;
  kernels.requantize = requantize<Isa>;
  kernels.attend = Attend<Isa>::run;
  kernels.transform_to_bytes = Winograd<Isa, false>::to_bytes;
  kernels.translate = translate<Isa>;
  kernels.layer_norm = Normalize<Isa>::layer_norm;
  kernels.attend_few = AttendFew<Isa>::run;
  kernels.rms_norm = Normalize<Isa>::rms_norm;
  kernels.gate = gate<Isa>;
  kernels.tight = Tight<Isa>::kKernels;
  kernels.pool_floats = max_pool<Isa, float>;
  kernels.pool_levels = max_pool<Isa, uint8_t>;
  kernels.tables.sum[static_cast<int>(Lane::kFloat)] = sum_tables<Isa, float>;
  kernels.tables.sum[static_cast<int>(Lane::kInt16)] = sum_tables<Isa, int16_t>;
  kernels.tables.sum[static_cast<int>(Lane::kInt8)] = sum_tables<Isa, int8_t>;
  return kernels;
}

// All but the products.
template <class Isa>
constexpr Kernels common_kernels() {
  using F = TableFinish<Isa>;
  Kernels kernels{};
  kernels.transpose = transpose<Isa>;
  kernels.tables = {
      Isa::kBytes / sizeof(float),
      {},
      Quantize<Isa>::channel,
      Quantize<Isa>::tile,
      {F::template linear_tile<float, Lane::kFloat>, F::template linear_tile<int32_t, Lane::kInt16>,
       F::template linear_tile<int16_t, Lane::kInt8>},
      {F::template add_to_totals<float, Lane::kFloat>,
       F::template add_to_totals<int32_t, Lane::kInt16>,
       F::template add_to_totals<int16_t, Lane::kInt8>},
      {F::template conv<float>, F::template conv<int32_t>, F::template conv<int16_t>},
  };
  return with_wide_kernels<Isa>(kernels);
}

}  // namespace
}  // namespace qt
