// Chooses the kernels for this processor.
#pragma once

#include "kernels.h"

// Older compilers come with assemblers that lack these instructions.
#define QT_HAS_AVX_VNNI (__GNUC__ >= 11 || __clang_major__ >= 13)
#define QT_HAS_AMX (QT_HAS_AVX_VNNI && __x86_64__ && __linux__)

namespace qt {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;  // null for the reference
};

// Those that this processor can run, fastest first. The last is always the reference.
const std::vector<InstructionSet>& supported_instruction_sets();

// The one that the environment variable QUANTIZE_TOOL_ISA names, or else the fastest.
const InstructionSet& chosen_instruction_set();

// False if only the reference would run, unasked: a node's ONNX function is faster than that.
bool kernels_are_worthwhile();

// Each exists only on its architecture, and may be called only if the processor supports it.
const Kernels& amx_kernels();
const Kernels& avx512_kernels();
const Kernels& avx_vnni_kernels();
const Kernels& avx2_kernels();
const Kernels& i8mm_kernels();
const Kernels& neon_dot_kernels();
const Kernels& neon_kernels();

}  // namespace qt
