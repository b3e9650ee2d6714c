// Dot products: a word of each row's input is broadcast, and multiplies lines of weights. Each lane
// is one output, so no sum across a vector is needed.
//
// The loops are templates on a `Multiply`, which has:
//   kRows, kBlocks        the tile of sums that its registers hold
//   input(x)              takes kShift from each byte of a word
//   step(sums, x, w)      adds the products of two vectors of words
//   kNarrow, widen(sums)  whether `step` keeps sums in another form than float or int32
#pragma once

#include "depthwise.h"
#include "tight.h"

namespace qt {
namespace {

template <class IsaType, int kTileRows, int kTileBlocks>
struct MultiplyBase {
  using Isa = IsaType;
  using Words = Vector<uint32_t, Isa>;
  static constexpr int kRows = kTileRows, kBlocks = kTileBlocks;
  static constexpr bool kNarrow = false, kFloats = false, kPrefetches = false;
  static constexpr int kMaxWeight = 127, kCost = 1, kShift = 0;
  static constexpr Index kCapacity = INT32_MAX;

  static QT_INLINE Words input(Words x) { return x; }
  static QT_INLINE Words widen(Words sums) { return sums; }
  static QT_INLINE Words add(Words a, Words b) { return a + b; }
};

template <class Isa, int kRows, int kBlocks>
struct MultiplyFloats : MultiplyBase<Isa, kRows, kBlocks> {
  using Words = Vector<uint32_t, Isa>;
  using Floats = Vector<float, Isa>;
  static constexpr bool kFloats = true;

  static QT_INLINE Words step(Words sums, Words x, Words w) {
    return Isa::pinned((Words)Isa::fma((Floats)x, (Floats)w, (Floats)sums));
  }
  static QT_INLINE Words add(Words a, Words b) { return (Words)((Floats)a + (Floats)b); }
};

// Gives the lines that a packed line holds.
template <class Isa, bool kFloats, int kBits>
class Unpacker {
 public:
  using Words = Vector<uint32_t, Isa>;
  static constexpr int kLines = (kFloats ? 32 : 8) / kBits;

  QT_INLINE explicit Unpacker(const Codebook& codebook)
      : floats_(codebook.floats),
        lower_(kFloats ? load<Words>(codebook.floats) : load<Words>(codebook.lower)),
        upper_(load<Words>(codebook.upper)) {}

  QT_INLINE Words operator()(Words packed, int line) const {
    if constexpr (!kFloats) {
      const Words nibbles = packed >> line * kBits / 4 * 4 & 0x0f0f0f0fu;
      return Isa::look_up(line * kBits % 4 ? upper_ : lower_, nibbles);
    } else if constexpr (kBits == 2) {
      return (Words)Isa::pick((Vector<float, Isa>)lower_, packed >> 2 * line);
    } else {
      return (Words)Isa::pick_of_16(floats_, packed >> 4 * line);
    }
  }

 private:
  const float* floats_;
  Words lower_, upper_;
};

template <class Isa, bool kFloats, int kBits>
void expand(const Codebook& shared, const uint8_t* packed, Index count, Index ahead,
            uint8_t* lines) {
  using Unpack = Unpacker<Isa, kFloats, kBits>;
  const Unpack unpack(shared);
  for (Index i = 0; i < count; ++i, packed += kLineBytes, lines += Unpack::kLines * kLineBytes) {
    __builtin_prefetch(packed + ahead, 0, 2);
    QT_UNROLL for (int at = 0; at < kLineBytes; at += Isa::kBytes) {
      const auto fields = load<typename Unpack::Words>(packed + at);
      QT_UNROLL for (int line = 0; line < Unpack::kLines; ++line) {
        store(lines + line * kLineBytes + at, unpack(fields, line));
      }
    }
  }
}

template <class Multiply>
class Products {
 public:
  static void expanded(const ProductJob& job) {
    constexpr int kRows = Multiply::kRows;
    const auto [rows, split] = share_rows(job.count);
    for (int block = 0; block < job.blocks; block += Multiply::kBlocks) {
      pick_tile<kRows, Multiply::kBlocks>(job, {0, split}, rows, block);
      if (split == job.count) continue;
      pick_tile<kRows - 1, Multiply::kBlocks>(job, {split, job.count}, rows - 1, block);
    }
  }

  static void to_bytes(const ProductJob& job, const EpilogueJob& ending) {
    static_assert(Multiply::kRows == kMaxTileRows && Multiply::kBlocks * kPerBlock == 4);
    ending.residual_levels ? pick_ending<true, 4>(job, ending) : pick_ending<false, 4>(job, ending);
  }

  static void add_remainders(const RemainderJob& shared) {
    const RemainderJob job = shared;  // a private copy stays in registers across stores
    for (const Remainder* next = job.begin; next != job.end; ++next) {
      const Remainder remainder = *next;
      const uint8_t* input = job.inputs + remainder.position * job.input_stride;
      char* target =
          job.products + remainder.position * job.products_stride + remainder.block * kLineBytes;
      for (Index tile = 0; tile < job.tiles; tile += kRemainderTiles) {
        Words sums[kRemainderTiles][kPerBlock];
        clear(sums);
        add_earlier(nullptr, target, sums);
        Index k = remainder.first;
        do {
          const uint8_t* word = input + job.offsets[k];
          QT_UNROLL for (int r = 0; r < kRemainderTiles; ++r) {
            const Words x = broadcast(word + r * job.tile_bytes);
            QT_UNROLL for (int v = 0; v < kPerBlock; ++v) {
              sums[r][v] = Multiply::step(
                  sums[r][v], x, load<Words>(job.lines + k * kLineBytes + v * Isa::kBytes));
            }
          }
        } while (++k != remainder.first + remainder.count);
        QT_UNROLL for (int r = 0; r < kRemainderTiles; ++r) {
          QT_UNROLL for (int v = 0; v < kPerBlock; ++v)
              store(target + r * kSumsRowBytes + v * Isa::kBytes, sums[r][v]);
        }
        input += kRemainderTiles * job.tile_bytes, target += kRemainderTiles * kSumsRowBytes;
      }
    }
  }

  template <int kBits>
  static void packed(const ProductJob& job) {
    static_assert(kMaxPackedRows == 4);
    for (int block = 0; block < job.blocks; ++block) {
      switch (job.count) {
        case 1: packed_tile<kBits, 1>(job, block); break;
        case 2: packed_tile<kBits, 2>(job, block); break;
        case 3: packed_tile<kBits, 3>(job, block); break;
        default: packed_tile<kBits, 4>(job, block);
      }
    }
  }

  // The window must be no longer than `run`. Rows past the last repeat it, into spare sums.
  static void depthwise(const ProductJob& job) {
    constexpr int kTogether = Multiply::kBlocks > 1 ? 4 : 2;
    const int vectors = job.blocks * kPerBlock;
    int first = 0;
    for (; first + kTogether <= vectors; first += kTogether)
      depthwise_columns<kTogether>(job, first);
    if (first + 2 <= vectors) depthwise_columns<2>(job, first), first += 2;
    if (first < vectors) depthwise_columns<1>(job, first);
  }

 private:
  using Isa = typename Multiply::Isa;
  using Words = Vector<uint32_t, Isa>;
  static constexpr int kPerBlock = kLineBytes / Isa::kBytes;

  // Tiles have `rows` up to the row `split`, and one fewer after it.
  struct Sharing {
    int rows;
    Index split;
  };

  // Rows are shared out evenly, since a tile of few rows waits for its weights.
  static QT_INLINE Sharing share_rows(Index count) {
    const Index tiles = ceil_div(count, Multiply::kRows);
    int rows = Multiply::kRows;
    while ((rows - 1) * tiles >= count) --rows;
    return {rows, (count - (rows - 1) * tiles) * rows};
  }

  static QT_INLINE Words broadcast(const uint8_t* word) {
    // Only as a float does the load become a part of the multiply-add.
    if constexpr (Multiply::kFloats) return (Words)splat<Vector<float, Isa>>(load<float>(word));
    return Multiply::input(splat<Words>(load<uint32_t>(word)));
  }

  template <int kRows, int kBlocks>
  static QT_INLINE void pick_tile(const ProductJob& job, Range row, int rows, int block) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return pick_tile<kRows - 1, kBlocks>(job, row, rows, block);
    }
    pick_width<kRows, kBlocks>(job, row, block);
  }

  template <int kRows, int kBlocks>
  static QT_INLINE void pick_width(const ProductJob& job, Range row, int block) {
    if constexpr (kBlocks > 1) {
      if (job.blocks - block < kBlocks) return pick_width<kRows, kBlocks - 1>(job, row, block);
    }
    for (; row.begin < row.end; row.begin += kRows)
      tile<kRows, kBlocks * kPerBlock>(job, row.begin, block);
  }

  // A function of its own leaves the loop all registers. Else GCC keeps addresses in vector ones,
  // and the next tile's loads wait behind this one's products.
  template <int kRows, int kVectors>
  static __attribute__((noinline)) void tile(const ProductJob& job, Index row, int block) {
    char* const volatile saved =
        static_cast<char*>(job.sums) + row * kSumsRowBytes + block * kLineBytes;
    const uint8_t* line = job.lines + block * job.block_bytes;
    const char* initial =
        job.initial ? static_cast<const char*>(job.initial) + block * kLineBytes : nullptr;
    const Index *offset = job.offsets, *const last = offset + job.words;
    do {
      Words sums[kRows][kVectors];
      clear(sums);
      if (!Multiply::kNarrow) add_earlier(initial, saved, sums);
      const Index* end = Multiply::kNarrow && last - offset > job.run ? offset + job.run : last;
      add_products(job, row, offset, end, line, sums);
      char* const target = saved;
      if (Multiply::kNarrow) add_earlier(initial, target, sums);
      QT_UNROLL for (int r = 0; r < kRows; ++r) {
        QT_UNROLL for (int v = 0; v < kVectors; ++v)
            store(target + r * kSumsRowBytes + v * Isa::kBytes, sums[r][v]);
      }
      initial = nullptr;
    } while (Multiply::kNarrow && offset != last);
  }

  // Takes `offset` to `end`, and `line` with it.
  template <int kRows, int kVectors>
  static QT_INLINE void add_products(const ProductJob& job, Index row, const Index*& offset,
                                     const Index* end, const uint8_t*& line,
                                     Words (&sums)[kRows][kVectors]) {
    const uint8_t* rows[kRows];
    QT_UNROLL for (int r = 0; r < kRows; ++r) {
      rows[r] = job.rows[row + r] + job.shift;
      asm("" : "+r"(rows[r]));  // or else the shift is added for each word
    }
    uintptr_t ahead = 0;
    if (Upcoming* upcoming = job.upcoming;
        Multiply::kPrefetches && upcoming && upcoming->next < upcoming->end) {
      ahead = upcoming->next - reinterpret_cast<uintptr_t>(line);
      upcoming->next += (end - offset) * kLineBytes;
    }
    const Index block_bytes = job.block_bytes;
    const uint8_t* third = line + (kVectors > 2 * kPerBlock ? 2 * block_bytes : 0);
    do {
      if constexpr (kVectors > 2 * kPerBlock) asm("" : "+r"(third), "+r"(line));
      if constexpr (Multiply::kPrefetches)
        __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(line) + ahead), 0,
                           2);
      Words w[kVectors];
      QT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const uint8_t* pair = v < 2 * kPerBlock ? line : third;
        w[v] = Isa::pinned(
            load<Words>(pair + v / kPerBlock % 2 * block_bytes + v % kPerBlock * Isa::kBytes));
      }
      QT_UNROLL for (int r = 0; r < kRows; ++r) {
        const Words x = broadcast(rows[r] + *offset);
        QT_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
            Multiply::step(sums[r][v], x, w[v]);
      }
      line += kLineBytes, third += kLineBytes;
    } while (++offset != end);
  }

  // Where a tile's bytes go.
  struct Ending {
    Requantizer<Isa> requantizer;
    const float* multipliers;
    const uint8_t* residual;
    uint8_t* target;
    Index stride, outputs;

    QT_INLINE void skip(int rows) {
      target += rows * stride;
      if (residual) residual += rows * stride;
    }
  };

  template <bool kAdds, int kVectors>
  static QT_INLINE void pick_ending(const ProductJob& job, const EpilogueJob& ending) {
    if constexpr (kVectors > 1) {
      if (job.blocks < kVectors) return pick_ending<kAdds, kVectors - 1>(job, ending);
    }
    const auto [rows, split] = share_rows(job.count);
    const Index smaller = rows == kMaxTileRows ? split : 0;
    Ending next{Requantizer<Isa>(ending.rounding),
                ending.rounding.multipliers,
                ending.residual_levels,
                ending.levels,
                ending.stride,
                ending.outputs};
    Index row = 0;
    for (; row < smaller; row += kMaxTileRows, next.skip(kMaxTileRows))
      tile_to_bytes<kMaxTileRows, kVectors, kAdds>(job, row, next);
    for (; row < job.count; row += kMaxTileRows - 1, next.skip(kMaxTileRows - 1))
      tile_to_bytes<kMaxTileRows - 1, kVectors, kAdds>(job, row, next);
  }

  template <int kRows, int kVectors, bool kAdds>
  static __attribute__((noinline)) void tile_to_bytes(const ProductJob& job, Index row,
                                                      const Ending& shared) {
    const Ending* const volatile saved = &shared;
    Words sums[kRows][kVectors];
    clear(sums);
    add_earlier(static_cast<const char*>(job.initial),
                static_cast<const char*>(job.sums) + row * kSumsRowBytes, sums);
    const uint8_t* line = job.lines;
    const Index* offset = job.offsets;
    add_products(job, row, offset, offset + job.words, line, sums);
    Words totals[kRows][kVectors];  // without these copies, GCC keeps the sums in memory
    QT_UNROLL for (int r = 0; r < kRows; ++r) {
      QT_UNROLL for (int v = 0; v < kVectors; ++v) totals[r][v] = Isa::pinned(sums[r][v]);
    }
    const Ending& ending = *saved;
    Vector<float, Isa> multipliers[kVectors];
    QT_UNROLL for (int v = 0; v < kVectors; ++v) {
      multipliers[v] = load<Vector<float, Isa>>(ending.multipliers + v * kBlockOutputs);
    }
    const Index stride = ending.stride, count = ending.outputs;
    const uint8_t* residual = kAdds ? ending.residual : nullptr;
    uint8_t* target = ending.target;
    QT_UNROLL for (int r = 0; r < kRows; ++r, target += stride, residual += kAdds * stride) {
      ending.requantizer.template write<kAdds>(totals[r], multipliers, residual, target, count);
    }
  }

  // Widens the sums, and adds the initial ones or else those stored.
  template <int kRows, int kVectors>
  static QT_INLINE void add_earlier(const char* initial, const char* stored,
                                    Words (&sums)[kRows][kVectors]) {
    if (initial) {
      QT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Words start = load<Words>(initial + v * Isa::kBytes);
        QT_UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] = Multiply::widen(sums[r][v]) + start;
      }
      return;
    }
    QT_UNROLL for (int r = 0; r < kRows; ++r) {
      QT_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] =
            Multiply::widen(sums[r][v]) + load<Words>(stored + r * kSumsRowBytes + v * Isa::kBytes);
      }
    }
  }

  template <int kVectors>
  static __attribute__((noinline)) void depthwise_columns(const ProductJob& shared, int first) {
    const ProductJob job = shared;  // a private copy stays in registers across stores
    constexpr int kLanes = Isa::kBytes / kWordBytes, kRows = kVectors > 1 ? 3 : 6;
    static_assert(kMaxTileRows % kRows == 0);
    Words order{}, initial[kVectors];
    QT_UNROLL for (int lane = 0; lane < kLanes; ++lane) order[depthwise_channel(lane, kLanes)] =
        lane;
    const uint8_t* lines[kVectors];
    QT_UNROLL for (int v = 0; v < kVectors; ++v) {
      lines[v] = job.lines + (first + v) / kPerBlock * job.block_bytes +
                 (first + v) % kPerBlock * Isa::kBytes;
      initial[v] = load<Words>(static_cast<const char*>(job.initial) + (first + v) * Isa::kBytes);
    }
    for (Index row = 0; row < job.count; row += kRows) {
      const uint8_t* rows[kRows];
      QT_UNROLL for (int r = 0; r < kRows; ++r) {
        rows[r] = job.rows[std::min(row + r, job.count - 1)] + job.shift + first * kLanes;
      }
      Words sums[kRows][kVectors];
      clear(sums);
      Index tap = 0;
      do {
        QT_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Words w = load<Words>(lines[v] + tap * kLineBytes);
          QT_UNROLL for (int r = 0; r < kRows; ++r) {
            const Words x = Isa::repeat_quarter(rows[r] + job.offsets[tap] + v * kLanes);
            sums[r][v] = Multiply::step(sums[r][v], Multiply::input(x), w);
          }
        }
      } while (++tap < job.words);
      char* target = static_cast<char*>(job.sums) + row * kSumsRowBytes + first * Isa::kBytes;
      QT_UNROLL for (int r = 0; r < kRows; ++r) {
        QT_UNROLL for (int v = 0; v < kVectors; ++v) {
          store(target + r * kSumsRowBytes + v * Isa::kBytes,
                Isa::permute(Multiply::widen(sums[r][v]), order) + initial[v]);
        }
      }
    }
  }

  template <int kBits, int kRows>
  static __attribute__((noinline)) void packed_tile(const ProductJob& job, int block) {
    using Unpack = Unpacker<Isa, Multiply::kFloats, kBits>;
    // Enough separate sums to hide the latency of a multiply-add.
    constexpr int kWanted = Multiply::kNarrow || kRows * kPerBlock > 4 ? 1
                            : kRows * kPerBlock > 2                    ? 2
                                                                       : 4;
    constexpr int kChains = std::min(kWanted, Unpack::kLines);
    const Unpack unpack(*job.codebook);
    const uint8_t* rows[kRows];
    QT_UNROLL for (int r = 0; r < kRows; ++r) rows[r] = job.rows[r] + job.shift;
    const uint8_t* line = job.lines + block * job.block_bytes;
    char* const target = static_cast<char*>(job.sums) + block * kLineBytes;
    const char* initial = static_cast<const char*>(job.initial) + block * kLineBytes;
    const Index words = job.words, run = job.run / Unpack::kLines * Unpack::kLines;
    for (Index k = 0, stride = 0; k < words; initial = target, stride = kSumsRowBytes) {
      Words sums[kRows][kPerBlock][kChains];
      clear(sums);
      for (const Index end = std::min(words, k + run); k < end; k += Unpack::kLines) {
        __builtin_prefetch(line + 32 * kLineBytes);
        Words fields[kPerBlock];
        QT_UNROLL for (int v = 0; v < kPerBlock; ++v) fields[v] =
            load<Words>(line + v * Isa::kBytes);
        line += kLineBytes;
        QT_UNROLL for (int i = 0; i < Unpack::kLines; ++i) {
          Words w[kPerBlock];
          QT_UNROLL for (int v = 0; v < kPerBlock; ++v) w[v] = unpack(fields[v], i);
          QT_UNROLL for (int r = 0; r < kRows; ++r) {
            const Words x = broadcast(rows[r] + (k + i) * kWordBytes);
            QT_UNROLL for (int v = 0; v < kPerBlock; ++v) {
              sums[r][v][i % kChains] = Multiply::step(sums[r][v][i % kChains], x, w[v]);
            }
          }
        }
      }
      QT_UNROLL for (int r = 0; r < kRows; ++r) {
        QT_UNROLL for (int v = 0; v < kPerBlock; ++v) {
          Words sum = load<Words>(initial + r * stride + v * Isa::kBytes);
          QT_UNROLL for (const Words& chain : sums[r][v]) sum =
              Multiply::add(sum, Multiply::widen(chain));
          store(target + r * kSumsRowBytes + v * Isa::kBytes, sum);
        }
      }
    }
  }
};

enum class Operands { kFloats, kLevels, kBits };

template <Operands kOperands, class Multiply>
constexpr Product product_of() {
  using P = Products<Multiply>;
  Product product{Multiply::kMaxWeight,
                  Multiply::kCapacity,
                  Multiply::kCost,
                  Multiply::kShift,
                  P::expanded,
                  {},
                  nullptr};
  product.prefetches = Multiply::kPrefetches;
  if constexpr (kOperands != Operands::kBits) {
    product.packed[0] = P::template packed<2>, product.packed[1] = P::template packed<4>;
  }
  if constexpr (kOperands == Operands::kLevels) product.depthwise = P::depthwise;
  if constexpr (kOperands == Operands::kLevels && !Multiply::kNarrow) {
    product.add_remainders = P::add_remainders;
    product.tight[0] = tight_product<Multiply, 2>(),
    product.tight[1] = tight_product<Multiply, 3>();
    product.tight[2] = tight_product<Multiply, 4>(),
    product.tight[3] = tight_product<Multiply, 5>();
    product.tight[4] = tight_product<Multiply, 6>(),
    product.tight[5] = tight_product<Multiply, 8>();
    product.depthwise_bytes[0][0] = Depthwise<Multiply, 3, 1>::run;
    product.depthwise_bytes[0][1] = Depthwise<Multiply, 3, 2>::run;
    product.depthwise_bytes[1][0] = Depthwise<Multiply, 5, 1>::run;
    product.depthwise_bytes[1][1] = Depthwise<Multiply, 5, 2>::run;
  }
  if constexpr (kOperands == Operands::kLevels && Multiply::kBlocks == kPanelBlocks)
    product.to_bytes = P::to_bytes;
  return product;
}

}  // namespace
}  // namespace qt
