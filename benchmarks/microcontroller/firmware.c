/* Bare-metal Cortex-M4 firmware that runs net.c on each sample of the host's inputs.bin.
 *
 * outputs.bin gets each sample's output, and counts.bin the SysTick ticks of a loop of known
 * length, then those of each run, then the bytes of stack that were used. */

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "net.h"

#define COPROCESSOR_ACCESS (*(volatile uint32_t *)0xE000ED88)
#define SYSTICK_CONTROL (*(volatile uint32_t *)0xE000E010)
#define SYSTICK_RELOAD (*(volatile uint32_t *)0xE000E014)
#define SYSTICK_VALUE (*(volatile uint32_t *)0xE000E018)

enum { TICK_MASK = 0xFFFFFF, UNTOUCHED = 0x5AC3A53C };
/* Arm's semihosting operations, file modes and reasons to stop. */
enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x18 };
enum { READ_BINARY = 1, WRITE_BINARY = 5, FINISHED = 0x20026, FAILED = 0x20023 };

extern uint32_t data_source[], data_start[], data_end[], bss_end[], stack_top[];

static float input[NET_INPUT_SIZE], output[NET_OUTPUT_SIZE];

static uint32_t ask_host(uint32_t operation, uint32_t argument) {
  register uint32_t r0 __asm__("r0") = operation, r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
  return r0;
}

static uint32_t open_file(const char *name, uint32_t mode) {
  const uint32_t request[] = {(uint32_t)name, mode, strlen(name)};
  return ask_host(OPEN, (uint32_t)request);
}

/* Whether all bytes were read or written. */
static int transfer(uint32_t operation, uint32_t file, void *data, uint32_t bytes) {
  const uint32_t request[] = {file, (uint32_t)data, bytes};
  return ask_host(operation, (uint32_t)request) == 0;
}

static void report(uint32_t file, uint32_t count) { transfer(WRITE, file, &count, sizeof count); }

__attribute__((noinline)) static void run_samples(void) {
  const uint32_t inputs = open_file("inputs.bin", READ_BINARY);
  const uint32_t outputs = open_file("outputs.bin", WRITE_BINARY);
  const uint32_t counts = open_file("counts.bin", WRITE_BINARY);
  uint32_t rounds = KNOWN_INSTRUCTIONS / 2, start = SYSTICK_VALUE;
  __asm__ volatile("1: subs %0, #1\n bne 1b" : "+r"(rounds) : : "cc");
  report(counts, (start - SYSTICK_VALUE) & TICK_MASK);
  while (transfer(READ, inputs, input, sizeof input)) {
    start = SYSTICK_VALUE;
    net_run(input, output);
    report(counts, (start - SYSTICK_VALUE) & TICK_MASK);
    transfer(WRITE, outputs, output, sizeof output);
  }
  const uint32_t *deepest = bss_end;
  while (*deepest == UNTOUCHED) deepest++;
  report(counts, (uint32_t)stack_top - (uint32_t)deepest);
  ask_host(EXIT, deepest > bss_end ? FINISHED : FAILED);
}

void reset(void) {
  volatile uint32_t *word = data_start, *stack;
  for (const uint32_t *source = data_source; word < data_end;) *word++ = *source++;
  while (word < bss_end) *word++ = 0;
  __asm__("mov %0, sp" : "=r"(stack));
  while (word < stack) *word++ = UNTOUCHED;
  COPROCESSOR_ACCESS |= 0xFu << 20; /* The FPU. */
  __asm__ volatile("dsb\n isb");
  SYSTICK_RELOAD = TICK_MASK;
  SYSTICK_VALUE = 0;
  SYSTICK_CONTROL = 5; /* Count the processor's clock, without interrupts. */
  run_samples();
}

static void fault(void) { ask_host(EXIT, FAILED); }

__attribute__((section(".vectors"), used)) static const struct {
  uint32_t *stack;
  void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
