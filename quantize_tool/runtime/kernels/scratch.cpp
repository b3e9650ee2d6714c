// Each thread's working memory, freed when the thread ends.
#ifdef _WIN32
#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#endif

#include "buffer.h"

namespace qt {

#ifdef _WIN32
// MinGW frees a thread_local object before it runs its destructor, so Windows holds this one.
Scratch& Scratch::of_this_thread() {
  static const DWORD slot = [] {
    // The callback is in this library, which must therefore stay loaded.
    HMODULE self;
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS,
                       reinterpret_cast<LPCWSTR>(&slot), &self);
    return FlsAlloc([](void* scratch) { delete static_cast<Scratch*>(scratch); });
  }();
  if (void* found = FlsGetValue(slot)) return *static_cast<Scratch*>(found);
  auto scratch = std::make_unique<Scratch>();
  if (!FlsSetValue(slot, scratch.get())) throw std::bad_alloc();
  return *scratch.release();
}
#else
Scratch& Scratch::of_this_thread() {
  thread_local Scratch scratch;
  return scratch;
}
#endif

}  // namespace qt
