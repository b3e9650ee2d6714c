// A Linear on TightWeights. A few rows unpack them in registers. More rows repay unpacking a chunk
// into the level-1 cache, and then take the dot products of any other layer.
#include <algorithm>
#include <cstring>

#include "layer.h"
#include "quantizer.h"
#include "tight_weights.h"

namespace qt {
namespace {

// 24 KiB for a panel, and a whole number of groups both of bytes and of floats.
constexpr Index kChunkWords = 96;
// The rows between two epilogues, whose input should stay in the level-2 cache.
constexpr Index kMaxPieceRows = kPixelsInOrder.size(), kMinPieceRows = 48, kPieceBytes = 384 << 10;
// A smaller layer stays in the cache, and is best left unpacked.
constexpr Index kMinWeights = 96 << 10;
constexpr int kDigitZero = 128;

// Up to kPanelBlocks blocks, and their constants side by side.
struct TightPanel {
  Index first;
  int blocks;
  alignas(kLineBytes) float scales[kPanelOutputs], bias[kPanelOutputs];

  void take(int place, const TightBlock& block) {
    std::memcpy(scales + place * kBlockOutputs, block.scales, kLineBytes);
    std::memcpy(bias + place * kBlockOutputs, block.bias, kLineBytes);
  }
};

class TightLinear final : public Layer {
 public:
  TightLinear(const LayerSpec& spec, const Kernels& kernels)
      : Layer(spec),
        kernels_(kernels),
        weights_(spec),
        quantizer_(spec, StoredQuantizer::kBytes),
        has_floats_(variant_.input == Input::kFloat),
        // An odd number of cache lines spreads rows over the sets.
        pitch_((ceil_div(depth_, kLineBytes) | 1) * kLineBytes) {
    for (int kind = 0; kind < kTightWidthCount; ++kind) {
      const Product* product = kernels.level_products;
      while (!product->tight[kind]) ++product;
      products_[kind] = product->tight[kind];
    }
    common_.parts = 1, common_.activation = variant_.activation;
    common_.pixels = kPixelsInOrder.data(), common_.stride = outputs_, common_.step = 1;
    for (Index word = 0; word < kChunkWords; ++word) offsets_[word] = word * kWordBytes;
  }

  void run(const Call& call, const ThreadPool& pool) const override {
    const Index rows = element_count(call.shape) / depth_;
    const Index padded = weights_.blocks() * kBlockOutputs;
    const bool is_few = rows <= kMaxPackedRows;
    // A few rows wait for the weights, so they are one tile, which is never cut.
    const Index cycles = depth_ / (is_few || has_floats_ ? 16 : 64) + 1;
    const Workload work{1, is_few ? 1 : rows, padded, 4, has_floats_ ? 0 : 96, cycles, padded};
    scheduler_.share(pool, work, [&](const Share& share) {
      const Range blocks{share.first_output / kBlockOutputs,
                         (share.first_output + share.outputs) / kBlockOutputs};
      if (is_few) return run_few(call, rows, blocks);
      const Index row_bytes = has_floats_ ? depth_ * kWordBytes : pitch_;
      const Index most = std::clamp(kPieceBytes / row_bytes, kMinPieceRows, kMaxPieceRows);
      const Index unit = kernels_.level_products[0].on_matrix_unit ? kMatrixRows : kMaxTileRows;
      for_each_piece({share.first_tile, share.first_tile + share.tiles}, most / unit * unit, unit,
                     [&](Range piece) { run_many(call, piece, blocks); });
    });
  }

 private:
  using Entry = TightWeights::Entry;

  template <class Visit>
  static void for_each_panel(Range blocks, const Visit& visit) {
    TightPanel panel{};
    for (panel.first = blocks.begin; panel.first < blocks.end; panel.first += kPanelBlocks) {
      panel.blocks = std::min<Index>(kPanelBlocks, blocks.end - panel.first);
      visit(panel);
    }
  }

  void finish(const Call& call, Range rows, const TightPanel& panel, const void* sums,
              const float* steps) const {
    const Index first = panel.first * kBlockOutputs, corner = rows.begin * outputs_ + first;
    EpilogueJob job = common_;
    job.sums[0] = sums, job.scales[0] = panel.scales, job.bias = panel.bias, job.steps = steps;
    job.count = rows.end - rows.begin;
    job.outputs = std::min<Index>(panel.blocks * kBlockOutputs, outputs_ - first);
    job.y = call.y + corner;
    if (call.residual) job.residual = call.residual + corner;
    (has_floats_ ? kernels_.finish_floats : kernels_.finish_integers)(job);
  }

  // ---- A few rows. What lies past a row's end meets only codes of 0. ----

  void run_few(const Call& call, Index rows, Range blocks) const {
    fetch(weights_[blocks.begin].block, {0, kTightAhead});
    const float* x = static_cast<const float*>(call.x);
    const Index digits = has_floats_ ? kFloatDigits : 1, padded = weights_.groups() * kGroupInputs;
    uint8_t* bytes = Scratch::of_this_thread().inputs.reserve<uint8_t>(rows * digits * pitch_);
    float steps[kMaxPackedRows];
    if (!has_floats_) kernels_.quantize_rows(quantizer_, x, rows, depth_, bytes, pitch_, steps);
    for (Index row = 0; has_floats_ && row < rows; ++row) {
      steps[row] =
          kernels_.tight.to_digits(x + row * depth_, depth_, bytes + row * digits * pitch_, pitch_);
    }
    const int zero = has_floats_ ? kDigitZero : quantizer_.zero;
    int32_t totals[kMaxPackedRows * kFloatDigits];
    for (Index row = 0; row < rows * digits; ++row)
      totals[row] = kernels_.tight.total(bytes + row * pitch_, padded) - zero * padded;
    const TightJob job{
        nullptr, weights_.groups(), bytes,  pitch_, has_floats_ ? digits : rows, zero,
        totals,  has_floats_,       nullptr};
    alignas(kLineBytes) char sums[kMaxPackedRows * kSumsRowBytes];
    for_each_panel(blocks, [&](TightPanel& panel) {
      for (int i = 0; i < panel.blocks; ++i) {
        const Entry& entry = weights_[panel.first + i];
        fetch(entry.block, {kTightAhead, kTightAhead + Index{sizeof(TightBlock)}});
        panel.take(i, *entry.block);
        TightJob own = job;
        own.block = entry.block, own.sums = sums + i * kLineBytes;
        if (!has_floats_) multiply_levels(entry, own);
        for (Index row = 0; has_floats_ && row < rows; ++row) {
          multiply_digits(entry, own, x + row * depth_, 1 / steps[row]);
          own.rows += digits * pitch_, own.row_totals += digits;
          own.sums = static_cast<char*>(own.sums) + kSumsRowBytes;
        }
      }
      finish(call, {0, rows}, panel, sums, steps);
    });
  }

  static void fetch(const void* start, Range bytes) {
    for (Index at = bytes.begin; at < bytes.end; at += kLineBytes) prefetch<3>(start, at);
  }

  // sums[lane] += amount * value(input)
  template <class Sum, class Value>
  __attribute__((noinline)) void add_excesses(const Entry& entry, Sum* sums, Value value) const {
    const Excess* excess = weights_.excesses(entry);
    fetch(excess, {kTightAhead, kTightAhead + entry.excesses * Index{sizeof(Excess)}});
    for (const Excess* end = excess + entry.excesses; excess != end; ++excess)
      sums[excess->lane] += excess->amount * value(excess->input);
  }

  void multiply_levels(const Entry& entry, const TightJob& job) const {
    products_[entry.kind](job);
    for (Index row = 0; entry.excesses && row < job.count; ++row) {
      add_excesses(entry, static_cast<int32_t*>(job.sums) + row * kPanelOutputs,
                   [bytes = job.rows + row * pitch_, zero = job.zero](Index input) {
                     return bytes[input] - zero;
                   });
    }
  }

  // Three bytes hold a float to 2^-23 of its row's largest, as a sum of floats would.
  void multiply_digits(const Entry& entry, const TightJob& job, const float* x,
                       float inverse_step) const {
    products_[entry.kind](job);
    if (!entry.excesses) return;
    add_excesses(entry, static_cast<float*>(job.sums),
                 [=](Index input) { return x[input] * inverse_step; });
  }

  // ---- Many rows. ----

  void run_many(const Call& call, Range rows, Range blocks) const {
    Scratch& scratch = Scratch::of_this_thread();
    const Index count = rows.end - rows.begin;
    const float* x = static_cast<const float*>(call.x) + rows.begin * depth_;
    const uint8_t* bytes = reinterpret_cast<const uint8_t*>(x);
    float* steps = nullptr;
    if (!has_floats_) {
      uint8_t* levels = scratch.inputs.reserve<uint8_t>(count * pitch_);
      steps = scratch.steps.reserve<float>(count), bytes = levels;
      kernels_.quantize_rows(quantizer_, x, count, depth_, levels, pitch_, steps);
    }
    const uint8_t** starts = scratch.corners.reserve<const uint8_t*>(count);
    for (Index row = 0; row < count; ++row)
      starts[row] = bytes + row * (has_floats_ ? depth_ * kWordBytes : pitch_);
    ProductJob job{};
    job.rows = starts, job.count = count, job.offsets = offsets_;
    job.block_bytes = kChunkWords * kLineBytes;
    job.sums = scratch.sums.reserve<char>((kMaxPieceRows + kMaxTileRows) * kSumsRowBytes);
    for_each_panel(blocks, [&](TightPanel& panel) {
      multiply_panel(job, panel, scratch);
      finish(call, rows, panel, job.sums, steps);
    });
  }

  void multiply_panel(ProductJob job, TightPanel& panel, Scratch& scratch) const {
    const Entry* entries = &weights_[panel.first];
    const Excess* excesses[kPanelBlocks];
    int top = 1;
    Index ahead = 0;
    for (int i = 0; i < panel.blocks; ++i) {
      panel.take(i, *entries[i].block);
      excesses[i] = weights_.excesses(entries[i]);
      top = std::max<int>(top, entries[i].top), ahead += weights_.bytes(entries[i]);
    }
    const Product* product = has_floats_ ? &kernels_.float_product : kernels_.level_products;
    while (top > product->max_weight) ++product;
    alignas(kLineBytes) int32_t initial[kPanelOutputs] = {};
    for (int i = 0; !has_floats_ && i < panel.blocks; ++i)
      weights_.add_up_codes(entries[i], initial + i * kBlockOutputs);
    for (int32_t& sum : initial) sum *= product->shift - quantizer_.zero;
    uint8_t* lines = scratch.lines.reserve<uint8_t>((kPanelBlocks + 1) * job.block_bytes);
    job.lines = lines, job.blocks = panel.blocks, job.initial = initial;
    job.run = product->capacity / top;
    // A product that prefetches spreads that over its work.
    const auto start = reinterpret_cast<uintptr_t>(entries[0].block);
    Upcoming upcoming{start + ahead, start + 2 * ahead};
    job.upcoming = &upcoming;
    if (product->prefetches) ahead = 0;
    const auto is_bytes = [](const Entry& entry) { return entry.width() == 8; };
    const bool is_expanded = !has_floats_ && std::all_of(entries, entries + panel.blocks, is_bytes);
    if (is_expanded) job.block_bytes = weights_.bytes(entries[0]);
    const Index per_word = has_floats_ ? 1 : kWordBytes;
    for_each_piece({0, depth_}, kChunkWords * per_word, kGroupInputs, [&](Range inputs) {
      if (is_expanded) job.lines = entries[0].block->lines() + inputs.begin * kBlockOutputs;
      for (int i = 0; !is_expanded && i < panel.blocks; ++i) {
        uint8_t* target = lines + i * job.block_bytes;
        uint8_t* codes = has_floats_ ? lines + kPanelBlocks * job.block_bytes : target;
        expand(entries[i], inputs, ahead, excesses[i], codes);
        if (has_floats_)
          kernels_.tight.to_floats(codes, ceil_div(inputs.end - inputs.begin, kWordBytes), target);
      }
      job.shift = inputs.begin * kWordBytes / per_word;
      job.words = ceil_div(inputs.end - inputs.begin, per_word);
      product->expanded(job);
      job.initial = nullptr;
    });
  }

  // Moves `excess` past those of these inputs.
  void expand(const Entry& entry, Range inputs, Index ahead, const Excess*& excess,
              uint8_t* codes) const {
    kernels_.tight.expand[entry.kind](
        entry.block->lines() + inputs.begin / kGroupInputs * entry.width() * kLineBytes,
        ceil_div(inputs.end - inputs.begin, kGroupInputs), ahead, codes);
    const Excess *next = excess, *const end = weights_.excesses(entry) + entry.excesses;
    for (; next != end && next->input < inputs.end; ++next) {
      const size_t input = next->input - inputs.begin;
      codes[input / kWordBytes * kLineBytes + next->lane * kWordBytes + input % kWordBytes] +=
          next->amount;
    }
    excess = next;
  }

  const Kernels& kernels_;
  const TightWeights weights_;
  const StoredQuantizer quantizer_;
  const bool has_floats_;
  const Index pitch_;
  TightProduct products_[kTightWidthCount];  // by width, the fastest that is exact
  EpilogueJob common_{};
  Index offsets_[kChunkWords];
  Scheduler scheduler_;
};

}  // namespace

bool tight_can_run(const LayerSpec& spec) {
  const Variant& variant = spec.variant;
  return variant.spatial_axes == 0 && variant.format->base == 256 && spec.has_equal_scales() &&
         (variant.input == Input::kFloat || variant.input == Input::kInt8);
}

bool tight_wins(const LayerSpec& spec) {
  return tight_can_run(spec) &&
         (spec.variant.input == Input::kFloat || spec.outputs() * spec.depth() > kMinWeights);
}

std::unique_ptr<Layer> make_tight_linear(const LayerSpec& spec, const Kernels& kernels) {
  return std::make_unique<TightLinear>(spec, kernels);
}

}  // namespace qt
