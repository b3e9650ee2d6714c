#include "threads.h"

#include <algorithm>
#include <exception>

#include "kernels.h"

namespace qt {
namespace {

// Less work than this is done sooner than another thread can join in.
constexpr Index kMinSharedCycles = 30'000;
// Keeps a block's sums in the level-2 cache.
constexpr Index kMaxBlockOutputs = 2048;
// One call in this many plans for twice the threads seen, to find out whether there are more.
constexpr unsigned kProbeInterval = 61;

struct Batch {
  const std::function<void(Index)>& task;
  std::atomic<int>& threads_seen;
  std::atomic<int> running{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  static void run_one(void* state, size_t index) {
    Batch& batch = *static_cast<Batch*>(state);
    const int running = ++batch.running;
    if (running > batch.threads_seen) batch.threads_seen = running;
    try {
      batch.task(static_cast<Index>(index));
    } catch (...) {  // it must not unwind through the host's pool
      if (!batch.failed.exchange(true)) batch.error = std::current_exception();
    }
    --batch.running;
  }
};

// The block size with which the last of `threads` finishes first.
Index best_block(const Workload& work, Index threads) {
  const Index fewest = ceil_div(work.outputs, kMaxBlockOutputs);
  Index best = 0, best_time = INT64_MAX;
  for (Index blocks = fewest; blocks < fewest + threads; ++blocks) {
    const Index block = round_up(ceil_div(work.outputs, blocks), kBlockOutputs);
    const Index rounds = ceil_div(work.tiles * ceil_div(work.outputs, block), threads);
    const Index time = rounds * (work.setup + block);
    if (time < best_time) best = block, best_time = time;
  }
  return best;
}

}  // namespace

void Scheduler::for_each(const Pool& pool, Index count, Index total_cycles,
                         const std::function<void(Index)>& task) const {
  if (count == 1 || total_cycles < kMinSharedCycles) {
    for (Index index = 0; index < count; ++index) task(index);
    return;
  }
  Batch batch{task, threads_seen_};
  pool.run(Batch::run_one, &batch, count);
  if (batch.error) std::rethrow_exception(batch.error);
}

void Scheduler::for_each_block(const Pool& pool, const Workload& work,
                               const std::function<void(Index, Index, Index)>& task) const {
  const Index cycles = work.tiles * (work.setup + work.outputs) * work.cycles_per_output;
  const unsigned call = calls_++;
  const bool probe = call < 4 || call % kProbeInterval == 0;
  const Index threads = cycles < kMinSharedCycles ? 1 : threads_seen_ * (probe ? 2 : 1);
  const Index block = best_block(work, threads), blocks = ceil_div(work.outputs, block);
  for_each(pool, work.tiles * blocks, cycles, [&](Index index) {
    const Index first = index % blocks * block;
    task(index / blocks, first, std::min(block, work.outputs - first));
  });
}

}  // namespace qt
