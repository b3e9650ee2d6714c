#include "threads.h"

#include <algorithm>
#include <cmath>
#include <exception>

#include "kernels.h"

namespace qt {
namespace {

// Less work than this is done sooner than another thread can join in.
constexpr Index kMinSharedCycles = 10'000;
// The first calls, and a few later ones, plan for twice the threads seen, in case there are more.
constexpr unsigned kFirstProbes = 6, kProbeInterval = 61;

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

// The size of a share.
struct Cut {
  Index tiles, outputs;
};

// The cut with which the last of `threads` finishes first.
Cut best_cut(const Workload& work, Index threads) {
  const Index fewest_blocks = ceil_div(work.outputs, work.max_outputs);
  Cut best{};
  double best_time = INFINITY;
  for (Index blocks = fewest_blocks; blocks < fewest_blocks + threads; ++blocks) {
    for (const Index bands : {ceil_div(threads, blocks * work.groups), threads}) {
      const Cut cut{ceil_div(work.tiles, bands),
                    round_up(ceil_div(work.outputs, blocks), kBlockOutputs)};
      const Index tasks =
          work.groups * ceil_div(work.tiles, cut.tiles) * ceil_div(work.outputs, cut.outputs);
      const double tiles = std::min<double>(work.tiles, cut.tiles + work.halo);
      const double time = ceil_div(tasks, threads) * tiles * (work.setup + cut.outputs);
      if (time < best_time) best = cut, best_time = time;
    }
  }
  return best;
}

}  // namespace

void Scheduler::for_each(const ThreadPool& pool, Index count, Index total_cycles,
                         const std::function<void(Index)>& task) const {
  if (count == 1 || total_cycles < kMinSharedCycles) {
    for (Index index = 0; index < count; ++index) task(index);
    return;
  }
  Batch batch{task, threads_seen_};
  pool.run(Batch::run_one, &batch, count);
  if (batch.error) std::rethrow_exception(batch.error);
}

void Scheduler::share(const ThreadPool& pool, const Workload& work,
                      const std::function<void(const Share&)>& task) const {
  const Index cycles =
      work.groups * work.tiles * (work.setup + work.outputs) * work.cycles_per_output;
  const unsigned call = calls_++;
  const bool probe = call < kFirstProbes || call % kProbeInterval == 0;
  const Cut cut = best_cut(work, cycles < kMinSharedCycles ? 1 : threads_seen_ * (probe ? 2 : 1));
  const Index bands = ceil_div(work.tiles, cut.tiles), blocks = ceil_div(work.outputs, cut.outputs);
  for_each(pool, work.groups * bands * blocks, cycles, [&](Index index) {
    const Index tile = index / blocks % bands * cut.tiles, output = index % blocks * cut.outputs;
    task({index / blocks / bands, tile, std::min(cut.tiles, work.tiles - tile), output,
          std::min(cut.outputs, work.outputs - output)});
  });
}

}  // namespace qt
