// Sharing a layer's work among the host's threads.
#pragma once

#include <atomic>
#include <functional>

#include "spec.h"

namespace qt {

class Pool {
 public:
  // Calls task(state, i) for each i below count, in any order and on any threads, and waits.
  virtual void run(void (*task)(void*, size_t), void* state, size_t count) const = 0;

 protected:
  ~Pool() = default;
};

// Work as `tiles` independent tiles, each of which may be cut into blocks of output channels.
struct Workload {
  Index tiles, outputs;
  Index setup;              // what every block of a tile repeats, as a number of outputs
  Index cycles_per_output;  // a rough figure, to tell whether other threads are worth waking
};

// Cutting a tile repeats its setup, so it pays only if threads would otherwise idle. onnxruntime
// does not tell a custom operator how many threads it has, so a scheduler counts how many it has
// seen at work. The cut never changes a result.
class Scheduler {
 public:
  void for_each(const Pool& pool, Index count, Index total_cycles,
                const std::function<void(Index)>& task) const;

  // Calls task(tile, first output, outputs). A block starts at a multiple of kBlockOutputs.
  void for_each_block(const Pool& pool, const Workload& work,
                      const std::function<void(Index, Index, Index)>& task) const;

 private:
  mutable std::atomic<int> threads_seen_{1};
  mutable std::atomic<unsigned> calls_{0};
};

}  // namespace qt
