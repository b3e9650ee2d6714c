#include "dispatch.h"

#include <cstdlib>

namespace qt {
namespace {

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni")) {
      found.push_back({"avx512", &avx512_kernels()});
    }
    found.push_back({"avx2", &avx2_kernels()});
  }
#elif defined(__aarch64__)
  found.push_back({"neon", &neon_kernels()});
#endif
  found.push_back({"reference", nullptr});
  return found;
}

std::string requested_name() {
  const char* name = std::getenv("QUANTIZE_TOOL_ISA");
  return name ? name : "";
}

}  // namespace

const std::vector<InstructionSet>& supported_instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

const InstructionSet& chosen_instruction_set() {
  const std::string requested = requested_name();
  std::string names;
  for (const InstructionSet& set : supported_instruction_sets()) {
    if (requested.empty() || requested == set.name) return set;
    names += (names.empty() ? "" : ", ") + std::string(set.name);
  }
  throw std::runtime_error("QUANTIZE_TOOL_ISA is " + requested +
                           ", but this processor runs: " + names);
}

bool kernels_are_worthwhile() {
  return supported_instruction_sets().front().kernels || !requested_name().empty();
}

}  // namespace qt
