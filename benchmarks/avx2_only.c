// Preloaded, this makes a process see a processor with AVX2 and nothing later. onnxruntime has no
// setting for that. Linux makes each CPUID instruction trap, and the handler edits its answer.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

// In leaf 7: AVX-512 and AMX in its first part, and AVX-VNNI and later sets in the second.
static const unsigned kLaterInEbx = 0xdc230000, kLaterInEcx = 0x5842, kLaterInEdx = 0x3c0010c;

static void answer(int number, siginfo_t* info, void* context) {
  greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  const unsigned char* code = (const unsigned char*)registers[REG_RIP];
  if (info->si_code != SI_KERNEL || code[0] != 0x0f || code[1] != 0xa2) {
    signal(number, SIG_DFL);  // a real fault, which now repeats and ends the process
    return;
  }
  const unsigned leaf = registers[REG_RAX], part = registers[REG_RCX];
  unsigned a, b, c, d;
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
  __cpuid_count(leaf, part, a, b, c, d);
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
  if (leaf == 7 && part == 0) b &= ~kLaterInEbx, c &= ~kLaterInEcx, d &= ~kLaterInEdx;
  if (leaf == 7 && part == 1) a = b = c = d = 0;
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void hide_later_sets(void) {
  const struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
  sigaction(SIGSEGV, &action, NULL);
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
}

// Whether it works here: not every processor can make CPUID trap.
int sees_only_avx2(void) {
  unsigned a, b, c, d;
  __cpuid_count(7, 0, a, b, c, d);
  const unsigned later = b & kLaterInEbx, has_avx2 = b & bit_AVX2;
  __cpuid_count(7, 1, a, b, c, d);
  return has_avx2 && !later && !(a & 1 << 4);
}
