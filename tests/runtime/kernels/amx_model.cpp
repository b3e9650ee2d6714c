// The encodings, results and faults are those of Intel's manual. Where the processor would fault,
// the model aborts. It moves memory with memcpy, so AddressSanitizer checks every row of a tile.
#include "amx_model.h"

#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

namespace amx_model {
namespace {

constexpr int kTiles = 8, kMaxRows = 16, kMaxRowBytes = 64;

struct Config {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

struct Tile {
  uint8_t bytes[kMaxRows][kMaxRowBytes];
};

thread_local Config config;
thread_local Tile tiles[kTiles];
std::atomic<bool> is_granted{false};

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "The processor would fault: %s\n", rule);
  std::abort();
}

void load_config(const void* source) {
  ++configurations;
  std::memcpy(&config, source, sizeof config);
  std::memset(tiles, 0, sizeof tiles);
  if (config.palette == 0) return void(config = {});
  require(config.palette == 1, "the palette must be 0 or 1");
  for (const uint8_t byte : config.reserved) require(byte == 0, "reserved bytes must be 0");
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = config.rows[tile], row_bytes = config.row_bytes[tile];
    require(rows <= kMaxRows && row_bytes <= kMaxRowBytes, "a tile is at most 16 by 64 bytes");
    require((rows == 0) == (row_bytes == 0), "an unused tile has neither rows nor bytes");
    require(tile < kTiles || rows == 0, "there are 8 tiles");
  }
}

void require_usable(int tile) {
  require(is_granted, "Linux must have granted the tiles");
  require(tile < kTiles && config.rows[tile] > 0, "the tile must be configured");
  require(config.row_bytes[tile] % 4 == 0, "a tile's rows must be whole words");
}

void move_tile(int tile, uintptr_t address, uintptr_t stride, bool loads) {
  require_usable(tile);
  require(config.start_row < config.rows[tile], "start_row must be within the tile");
  for (int row = config.start_row; row < config.rows[tile]; ++row) {
    void *memory = reinterpret_cast<void*>(address + row * stride), *own = tiles[tile].bytes[row];
    std::memcpy(loads ? own : memory, loads ? memory : own, config.row_bytes[tile]);
  }
  config.start_row = 0;
}

// It touches only the model's tiles, and would take most of the tests' time if sanitized.
__attribute__((no_sanitize("address", "undefined"))) void add_products(int sums, int input,
                                                                       int weights) {
  const bool is_signed = fault == Fault::kSignedInput;
  for (int row = 0; row < config.rows[sums]; ++row) {
    uint32_t totals[kMaxRowBytes / 4];
    __builtin_memcpy(totals, tiles[sums].bytes[row], sizeof totals);
    for (int k = 0; k < config.row_bytes[input]; ++k) {
      const uint8_t byte = tiles[input].bytes[row][k];
      const int x = is_signed ? static_cast<int8_t>(byte) : byte;
      const uint8_t* w = tiles[weights].bytes[k / 4] + k % 4;
      for (int n = 0; n < kMaxRowBytes / 4; ++n) totals[n] += x * static_cast<int8_t>(w[4 * n]);
    }
    __builtin_memcpy(tiles[sums].bytes[row], totals, sizeof totals);
  }
}

void multiply(int sums, int input, int weights) {
  ++products;
  for (const int tile : {sums, input, weights}) require_usable(tile);
  require(sums != input && sums != weights && input != weights, "the tiles must differ");
  require(config.rows[sums] == config.rows[input] &&
              config.row_bytes[sums] == config.row_bytes[weights] &&
              config.row_bytes[input] == 4 * config.rows[weights],
          "the tiles' shapes must agree");
  add_products(sums, input, weights);
  config.start_row = 0;
}

// An instruction with a three-byte VEX prefix.
struct Instruction {
  int code;            // the implied prefix (none, 66, F3 or F2) as 0 to 3, then the opcode
  int reg, rm, extra;  // the registers in ModRM, and the one in VEX.vvvv
  bool has_memory, has_sib;
  uintptr_t base, scaled;  // `base` includes the displacement, and `scaled` is the index's part
  int length;
};

Instruction decode(const greg_t* registers) {
  constexpr int kOrder[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                            REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  const uint8_t* bytes = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
  require(bytes[0] == 0xc4 && (bytes[1] & 31) == 2 && (bytes[2] & 0x84) == 0,
          "the instruction must be VEX.128.0F38.W0");
  const auto high_bit = [&](int bit) { return bytes[1] >> bit & 1 ? 0 : 8; };
  const int mod = bytes[4] >> 6;
  Instruction found{};
  found.code = (bytes[2] & 3) << 8 | bytes[3], found.extra = ~bytes[2] >> 3 & 15;
  found.reg = (bytes[4] >> 3 & 7) + high_bit(7), found.rm = (bytes[4] & 7) + high_bit(5);
  found.has_memory = mod != 3, found.has_sib = found.has_memory && found.rm % 8 == 4;
  found.length = 5 + found.has_sib;
  if (!found.has_memory) return found;
  const int base = found.has_sib ? (bytes[5] & 7) + high_bit(5) : found.rm;
  if (const int index = (bytes[5] >> 3 & 7) + high_bit(6); found.has_sib && index != 4) {
    found.scaled = static_cast<uintptr_t>(registers[kOrder[index]]) << (bytes[5] >> 6);
  }
  const bool lacks_base = mod == 0 && base % 8 == 5;
  int32_t displacement = 0;
  if (mod == 1) displacement = static_cast<int8_t>(bytes[found.length++]);
  if (mod == 2 || lacks_base)
    std::memcpy(&displacement, bytes + found.length, 4), found.length += 4;
  found.base = displacement + (!lacks_base     ? registers[kOrder[base]]
                               : found.has_sib ? 0
                                               : registers[REG_RIP] + found.length);
  return found;
}

void execute(int, siginfo_t*, void* context) {
  constexpr int kLdtilecfg = 0x049, kSttilecfg = 0x149, kTileloadd = 0x34b, kTilestored = 0x24b,
                kTdpbusd = 0x15e;
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const Instruction at = decode(registers);
  ++instructions;
  if (at.code == kTdpbusd) {
    require(!at.has_memory, "tdpbusd takes three tiles");
    multiply(at.reg, at.rm, at.extra);
  } else if (at.code == kTileloadd || at.code == kTilestored) {
    require(at.has_sib && at.extra == 0, "a tile's address needs a SIB byte");
    move_tile(at.reg, at.base, at.scaled, at.code == kTileloadd);
  } else {
    require((at.code == kLdtilecfg || at.code == kSttilecfg) && at.has_memory && at.reg % 8 == 0 &&
                at.extra == 0,
            "the model must know the instruction");
    void* memory = reinterpret_cast<void*>(at.base + at.scaled);
    at.code == kLdtilecfg ? load_config(memory) : void(std::memcpy(memory, &config, sizeof config));
  }
  registers[REG_RIP] += at.length;
}

const int installed = [] {
  struct sigaction action{};
  action.sa_sigaction = execute, action.sa_flags = SA_SIGINFO;
  return sigaction(SIGILL, &action, nullptr);
}();

}  // namespace

bool is_in_use() {
  unsigned a, b, c, d = 0;
  return !(__get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & 1 << 24));
}

// The linker sends the library's calls of syscall() here.
extern "C" long __real_syscall(long number, ...);
extern "C" long __wrap_syscall(long number, long request, long feature) {
  require(number == SYS_arch_prctl && request == 0x1023 && feature == 18,
          "the request must be ARCH_REQ_XCOMP_PERM for XFEATURE_XTILEDATA");
  if (fault == Fault::kLinuxRefuses) return errno = ENOSPC, -1;
  is_granted = true;
  return is_in_use() ? 0 : __real_syscall(number, request, feature);
}

}  // namespace amx_model
