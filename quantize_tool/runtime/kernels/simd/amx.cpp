// AVX-512, with the products of levels on AMX's tiles.
//
// Sixteen lines of weights are a tile as they lie. Sixteen rows of input are one too if they are
// evenly spaced and their words adjoin, and otherwise they are gathered first. Tiles are always
// whole: at an edge they overlap, so nothing outside the job is read or written.
#include "../dispatch.h"

#if QT_HAS_AMX

#include <immintrin.h>

#include "target.h"

QT_TARGET_BEGIN("avx2,fma,avx512f,avx512bw")

#include "amx_tiles.h"

namespace qt {
namespace {

// A step is a tile's worth of words, and a pass has at most this many.
constexpr int kMaxSteps = 8;
constexpr Index kTileBytes = kMatrixRows * kLineBytes;
// Tiles 0 to 3 hold sums, and two each hold input and weights.
constexpr int kInputTile = 4, kWeightsTile = 6;

template <class T>
QT_INLINE bool has_spacing(const T* places, int count, Index spacing) {
  Index deviations = 0;
  for (int i = 1; i < count; ++i) deviations |= (places[i] - places[i - 1]) ^ spacing;
  return deviations == 0;
}

// Words that adjoin in a row of the input. Lane i, if in `lanes`, is the word at `offset` + 4 i.
struct Run {
  Index offset;
  __mmask16 lanes;
};

struct Step {
  Index first_word;
  int run_count;
  Run runs[kMatrixWords];

  QT_INLINE bool is_one_line() const { return runs[0].lanes == 0xffff; }
};

// The step for the words from `next` on. The last one starts early, with zeros for the words that
// it repeats.
QT_INLINE void plan_step(const ProductJob& job, Index next, Step& step) {
  step.first_word = std::min(next, job.words - kMatrixWords);
  const Index* offsets = job.offsets + step.first_word;
  if (step.first_word == next && has_spacing(offsets, kMatrixWords, kWordBytes)) {
    step.run_count = 1, step.runs[0] = {job.shift + offsets[0], 0xffff};
    return;
  }
  int count = 0;
  for (Index lane = next - step.first_word; lane < kMatrixWords; ++lane) {
    const Index offset = job.shift + offsets[lane] - lane * kWordBytes;
    if (count == 0 || step.runs[count - 1].offset != offset) step.runs[count++] = {offset, 0};
    step.runs[count - 1].lanes |= 1 << lane;
  }
  step.run_count = count;
}

QT_INLINE void gather(const uint8_t* const* rows, const Step& step, uint8_t* tile) {
  if (step.is_one_line()) {
    const Index offset = step.runs[0].offset;
    QT_UNROLL for (int r = 0; r < kMatrixRows; ++r) {
      store(tile + r * kLineBytes, load<__m512i>(rows[r] + offset));
    }
    return;
  }
  __m512i lines[kMatrixRows];
  QT_UNROLL for (int r = 0; r < kMatrixRows; ++r) lines[r] = _mm512_setzero_si512();
  for (const Run* run = step.runs; run != step.runs + step.run_count; ++run) {
    QT_UNROLL for (int r = 0; r < kMatrixRows; ++r) {
      lines[r] = _mm512_mask_loadu_epi32(lines[r], run->lanes, rows[r] + run->offset);
    }
  }
  QT_UNROLL for (int r = 0; r < kMatrixRows; ++r) store(tile + r * kLineBytes, lines[r]);
}

// Sixteen rows of a job, and where each step's tile of them lies.
struct RowTiles {
  Index first_row;
  const uint8_t* tiles[kMaxSteps];
  Index strides[kMaxSteps];
  alignas(kLineBytes) uint8_t gathered[kMaxSteps][kTileBytes];
};

// A job of at least a tile's rows and words, and at most kMaxSteps.
class Pass {
 public:
  explicit Pass(const ProductJob& job) : job_(job), step_count_(ceil_div(job.words, kMatrixWords)) {
    for (int i = 0; i < step_count_; ++i) plan_step(job, i * kMatrixWords, steps_[i]);
  }

  void run() {
    Index row = 0;
    // The first two tiles overlap so that the rest are whole. Both read their sums before either
    // writes them, and so they write the same.
    for (Index gap = (job_.count - 1) % kMatrixRows + 1; job_.count - row > kMatrixRows;
         row += gap + kMatrixRows, gap = kMatrixRows) {
      locate(row, inputs_[0]), locate(row + gap, inputs_[1]);
      int block = 0;
      for (; block + 2 <= job_.blocks; block += 2) multiply<2, 2>(block);
      if (block < job_.blocks) multiply<2, 1>(block);
    }
    if (row == job_.count) return;
    locate(row, inputs_[0]);
    static_assert(kPanelBlocks == 4);
    switch (job_.blocks) {
      case 1: return multiply<1, 1>(0);
      case 2: return multiply<1, 2>(0);
      case 3: return multiply<1, 3>(0);
      default: return multiply<1, 4>(0);
    }
  }

 private:
  void locate(Index first_row, RowTiles& input) const {
    const uint8_t* const* rows = job_.rows + first_row;
    const Index spacing = rows[1] - rows[0];
    const bool is_even = has_spacing(rows, kMatrixRows, spacing);
    input.first_row = first_row;
    for (int i = 0; i < step_count_; ++i) {
      if (is_even && steps_[i].is_one_line()) {
        input.tiles[i] = rows[0] + steps_[i].runs[0].offset, input.strides[i] = spacing;
      } else {
        gather(rows, steps_[i], input.gathered[i]);
        input.tiles[i] = input.gathered[i], input.strides[i] = kLineBytes;
      }
    }
  }

  template <int kRowTiles, int kBlocks>
  void multiply(int first_block) const {
    multiply<kBlocks>(first_block, std::make_integer_sequence<int, kRowTiles * kBlocks>());
  }

  // The sums in tile t are those of inputs_[t / kBlocks] and the block t % kBlocks.
  template <int kBlocks, int... kSums>
  QT_INLINE void multiply(int first_block, std::integer_sequence<int, kSums...>) const {
    char* const sums[] = {static_cast<char*>(job_.sums) +
                          inputs_[kSums / kBlocks].first_row * kSumsRowBytes +
                          (first_block + kSums % kBlocks) * kLineBytes...};
    if (const char* initial = static_cast<const char*>(job_.initial)) {
      (load_tile<kSums>(initial + (first_block + kSums % kBlocks) * kLineBytes, 0), ...);
    } else {
      (load_tile<kSums>(sums[kSums], kSumsRowBytes), ...);
    }
    const Index block_bytes = job_.block_bytes;
    const uint8_t* const lines = job_.lines + first_block * block_bytes;
    for (int i = 0, count = step_count_; i < count; ++i) {
      const uint8_t* weights = lines + steps_[i].first_word * kLineBytes;
      (add_product<kSums, kSums / kBlocks, kSums % kBlocks>(i, weights, block_bytes), ...);
    }
    (store_tile<kSums>(sums[kSums], kSumsRowBytes), ...);
  }

  // Tiles are not renamed, so each is loaded just before its first use, while others multiply.
  template <int kSums, int kRowTile, int kBlock>
  QT_INLINE void add_product(int step, const uint8_t* weights, Index block_bytes) const {
    constexpr int kInput = kInputTile + kRowTile, kWeights = kWeightsTile + kBlock % 2;
    const RowTiles& input = inputs_[kRowTile];
    if (kBlock == 0) load_tile<kInput>(input.tiles[step], input.strides[step]);
    if (kRowTile == 0) load_tile<kWeights>(weights + kBlock * block_bytes, kLineBytes);
    multiply_tiles<kSums, kInput, kWeights>();
  }

  const ProductJob& job_;
  const int step_count_;
  Step steps_[kMaxSteps];
  RowTiles inputs_[2];
};

void multiply_on_tiles(const ProductJob& whole) {
  if (whole.count < kMatrixRows || whole.words < kMatrixWords) {
    return avx512_kernels().level_products[0].expanded(whole);
  }
  const WholeTiles configured;
  ProductJob job = whole;
  for (Index left = whole.words; left > 0; left -= job.words) {
    // A longer job keeps at least a whole step for its last pass.
    job.words = left <= kMaxSteps * kMatrixWords ? left : (kMaxSteps - 1) * kMatrixWords;
    Pass(job).run();
    job.offsets += job.words, job.lines += job.words * kLineBytes, job.initial = nullptr;
  }
}

}  // namespace
}  // namespace qt

QT_TARGET_END

const qt::Kernels& qt::amx_kernels() {
  static const Kernels kernels = [] {
    Kernels tiled = avx512_kernels();
    tiled.level_products[0].expanded = multiply_on_tiles;
    tiled.level_products[0].on_matrix_unit = true;
    tiled.level_products[0].prefetches = false;
    tiled.find_carries = nullptr;
    return tiled;
  }();
  return kernels;
}

#endif
