// Whether this process may use AMX.
#pragma once

namespace qt {

// True if the processor has AMX, Linux grants its tile registers to this process, and a small
// product then comes out as it does with AVX-512 VNNI, which the caller has found.
bool enable_amx();

}  // namespace qt
