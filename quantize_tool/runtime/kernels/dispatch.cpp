#include "dispatch.h"

#include <cstdlib>

#include "amx_support.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace qt {
namespace {

#if defined(__x86_64__) && QT_HAS_AVX_VNNI
bool has_avx_vnni() {
#ifdef QT_TEST_AVX_VNNI_AS_AVX512
  return __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#else
  unsigned a = 0, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4);
#endif
}
#elif defined(__aarch64__)
bool has_dot_product() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)
  return true;
#else
  return false;
#endif
}

bool has_i8mm() {
#if defined(__linux__)
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
  return getauxval(AT_HWCAP2) & kI8mm;
#elif defined(__ARM_FEATURE_MATMUL_INT8)
  return true;
#else
  return false;
#endif
}
#endif

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni")) {
#if QT_HAS_AMX
      if (enable_amx()) found.push_back({"amx", &amx_kernels()});
#endif
      found.push_back({"avx512", &avx512_kernels()});
    }
#if QT_HAS_AVX_VNNI
    if (has_avx_vnni()) found.push_back({"avxvnni", &avx_vnni_kernels()});
#endif
    found.push_back({"avx2", &avx2_kernels()});
  }
#elif defined(__aarch64__)
  if (has_i8mm()) found.push_back({"i8mm", &i8mm_kernels()});
  if (has_dot_product()) found.push_back({"neondot", &neon_dot_kernels()});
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
