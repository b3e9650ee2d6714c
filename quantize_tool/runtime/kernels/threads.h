// Sharing a layer's work among the host's threads.
#pragma once

#include <atomic>
#include <functional>

#include "spec.h"

namespace qt {

class ThreadPool {
 public:
  // Calls task(state, i) for each i below count, in any order and on any threads, and waits.
  virtual void run(void (*task)(void*, size_t), void* state, size_t count) const = 0;

 protected:
  ~ThreadPool() = default;
};

// For work inside a task.
struct SerialPool final : ThreadPool {
  void run(void (*task)(void*, size_t), void* state, size_t count) const override {
    for (size_t index = 0; index < count; ++index) task(state, index);
  }
};

// A layer's product: for each group, a run of tiles by a number of outputs.
struct Workload {
  Index groups, tiles, outputs;
  double halo;              // tiles that each cut of the run repeats
  Index setup;              // what each cut of the outputs repeats in a tile, counted in outputs
  Index cycles_per_output;  // a rough figure, to tell whether other threads are worth waking
  Index max_outputs;        // in a share
};

// One task's part of a Workload. `first_output` is a multiple of kBlockOutputs.
struct Share {
  Index group, first_tile, tiles, first_output, outputs;
};

// A cut repeats some work, so it pays only if threads would otherwise idle. onnxruntime does not
// tell a custom operator how many threads it has, so a scheduler counts how many it has seen at
// work. Cuts never change a result.
class Scheduler {
 public:
  void for_each(const ThreadPool& pool, Index count, Index total_cycles,
                const std::function<void(Index)>& task) const;

  void share(const ThreadPool& pool, const Workload& work,
             const std::function<void(const Share&)>& task) const;

 private:
  mutable std::atomic<int> threads_seen_{1};
  mutable std::atomic<unsigned> calls_{0};
};

}  // namespace qt
