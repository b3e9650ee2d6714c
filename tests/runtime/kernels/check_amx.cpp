// What is particular to AMX: when the library takes it, the edges of its tiles, and the tile
// configuration that it shares with others. compare_with_reference runs whole layers on it.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <thread>

#include "amx_model.h"
#include "random_layers.h"

namespace {

using namespace qt;
using amx_model::Fault;

int checks = 0, failures = 0;

void check(bool holds, const std::string& what) {
  ++checks;
  if (!holds) std::printf("FAILED %s\n", what.c_str()), ++failures;
}

// The library chooses once, so each case takes a process of its own.
void check_falls_back(Fault fault, const char* what) {
  if (fork() == 0) {
    amx_model::fault = fault;
    const bool chose_avx512 = chosen_instruction_set().name == std::string("avx512");
    const bool tried_tiles = amx_model::instructions > 0;
    _exit(!chose_avx512 || tried_tiles != (fault != Fault::kLinuxRefuses));
  }
  int status = -1;
  wait(&status);
  check(status == 0, what);
}

std::vector<uint8_t> random_bytes(Index count) {
  std::vector<uint8_t> bytes(count);
  for (uint8_t& byte : bytes) byte = between(0, 255);
  return bytes;
}

// Rows are evenly spaced `width` at a time, and words adjoin `segment` at a time. Every array has
// its exact size, for AddressSanitizer.
void check_product(Index count, Index words, int blocks, Index width, Index segment) {
  std::vector<Index> offsets(words);
  for (Index k = 0; k < words; ++k) offsets[k] = k * kWordBytes + k / segment * 7;
  const Index shift = between(0, 9), spacing = between(1, 70);
  const auto start = [&](Index row) { return row * spacing + row / width * 5; };
  const std::vector<uint8_t> x =
      random_bytes(start(count - 1) + shift + offsets.back() + kWordBytes);
  const std::vector<uint8_t> lines = random_bytes(blocks * words * kLineBytes);
  std::vector<const uint8_t*> rows(count);
  for (Index row = 0; row < count; ++row) rows[row] = &x[start(row)];
  std::vector<int32_t> initial(blocks * kBlockOutputs), sums(count * kPanelOutputs);
  for (int32_t& sum : initial) sum = between(-99999, 99999);
  for (int32_t& sum : sums) sum = between(-99999, 99999);
  const bool adds = between(0, 1);

  std::vector<int32_t> expected = sums;
  for (Index row = 0; row < count; ++row) {
    for (int output = 0; output < blocks * kBlockOutputs; ++output) {
      int32_t sum = adds ? sums[row * kPanelOutputs + output] : initial[output];
      const uint8_t* w =
          &lines[output / kBlockOutputs * words * kLineBytes + output % kBlockOutputs * kWordBytes];
      for (Index k = 0; k < words; ++k, w += kLineBytes) {
        const uint8_t* word = rows[row] + shift + offsets[k];
        for (int i = 0; i < kWordBytes; ++i) sum += word[i] * static_cast<int8_t>(w[i]);
      }
      expected[row * kPanelOutputs + output] = sum;
    }
  }
  ProductJob job{};
  job.rows = rows.data(), job.count = count, job.shift = shift;
  job.offsets = offsets.data(), job.words = words;
  job.lines = lines.data(), job.block_bytes = words * kLineBytes, job.blocks = blocks;
  job.initial = adds ? nullptr : initial.data(), job.sums = sums.data();
  const long before = amx_model::products;
  amx_kernels().level_products[0].expanded(job);

  std::string what = "the product";
  for (const Index size : {count, words, Index{blocks}, width, segment})
    what += " " + std::to_string(size);
  check(sums == expected, what);
  const bool fills_a_tile = count >= kMatrixRows && words >= kMatrixWords;
  const Index tiles = ceil_div(count, kMatrixRows) * ceil_div(words, kMatrixWords) * blocks;
  if (amx_model::is_in_use())
    check(amx_model::products - before == fills_a_tile * tiles, "the number of tiles in " + what);
}

void sweep_tile_edges() {
  constexpr Index kAll = 1000;
  for (Index count = kMatrixRows - 1; count <= 5 * kMatrixRows + 1; ++count) {
    check_product(count, 32, between(1, kPanelBlocks), kAll, kAll);
    check_product(count, between(16, 40), between(1, kPanelBlocks), between(1, 30), between(1, 30));
  }
  for (const Index edge : {16, 32, 96, 112, 128, 144, 240, 256}) {
    for (const Index words : {edge - 1, edge, edge + 1}) {
      for (const Index segment : {Index{1}, Index{6}, Index{16}, kAll})
        check_product(between(16, 50), words, between(1, 2), between(0, 1) ? kAll : 14, segment);
    }
  }
  for (int blocks = 1; blocks <= kPanelBlocks; ++blocks) {
    for (const Index count : {16, 32, 48}) check_product(count, 48, blocks, kAll, kAll);
  }
}

// Winograd and sum tables would otherwise take these.
void check_layers_reach_tiles() {
  const Variant conv{2, &kWeightFormats[1], Input::kInt6, Activation::kNone, false, true};
  const Variant linear{0, &kWeightFormats[1], Input::kTernary};
  for (const Case& c : {Case{conv, {16, 64, 3, 3}, {1, 64, 8, 8}, {1, 1}, {1, 1, 1, 1}, {1, 1}},
                        Case{linear, {64, 128}, {64, 128}}}) {
    const RandomLayer layer(c);
    const RandomInput x(c);
    const auto operation = make_layer(layer.spec, &amx_kernels());
    std::vector<float> y(element_count(operation->output_shape(x.shape)));
    const long before = amx_model::products;
    operation->run({x.data(), x.shape, nullptr, y.data(), nullptr}, SerialPool());
    const Index per_tile = kMatrixRows * kMatrixWords * kLineBytes;
    check((amx_model::products - before) * per_tile >= Index(y.size()) * layer.spec.depth(),
          c.variant.op_type() + " runs on tiles");
  }
}

using Config = std::array<uint8_t, 64>;

void set_config(const Config& config) { asm volatile("ldtilecfg %0" ::"m"(config)); }

void check_configurations() {
  const auto multiply = [] { check_product(16, 16, 1, 16, 16); };
  const long before = amx_model::configurations;
  multiply(), multiply();
  if (amx_model::is_in_use())
    check(amx_model::configurations - before == 1, "a new thread is configured once");

  Config theirs{1}, found;  // one tile of 3 rows of 8 bytes
  theirs[16] = 8, theirs[48] = 3;
  set_config(theirs);
  multiply();
  asm volatile("sttilecfg %0" : "=m"(found));
  check(found == theirs, "another library's configuration is put back");

  set_config({});  // releases the tiles
  multiply();
}

}  // namespace

int main() {
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vnni")) {
    std::puts("Skipped: the AMX kernels need AVX-512 VNNI.");
    return 0;
  }
  check_falls_back(Fault::kLinuxRefuses, "AVX-512 where Linux refuses the tiles");
  if (amx_model::is_in_use())
    check_falls_back(Fault::kSignedInput, "AVX-512 where the tiles give wrong sums");
  if (chosen_instruction_set().name != std::string("amx")) {
    std::puts("AMX was not chosen.");
    return amx_model::is_in_use();  // a real Linux may refuse
  }
  sweep_tile_edges();
  if (amx_model::is_in_use()) check_layers_reach_tiles();
  std::thread(check_configurations).join();
  std::printf("%d checks, %d failed; the model ran %ld tile instructions\n", checks, failures,
              amx_model::instructions.load());
  return failures > 0;
}
