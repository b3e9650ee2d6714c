// A software model of AMX. A program that links amx_model.cpp runs the library's own machine code
// on a processor without AMX: each tile instruction traps, and the model carries it out.
#pragma once

#include <atomic>

namespace amx_model {

// What the model does wrong, to see whether the library notices.
enum class Fault { kNone, kLinuxRefuses, kSignedInput };

inline Fault fault = Fault::kNone;
inline std::atomic<long> instructions{0}, products{0}, configurations{0};

// Where the processor has AMX nothing traps, so the counts stay 0 and no product is faulty.
bool is_in_use();

}  // namespace amx_model
