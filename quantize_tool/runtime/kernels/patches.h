// The few weights that their packed form cannot hold. They are written over the unpacked lines.
#pragma once

#include "kernels.h"

namespace qt {

// Each of several lists serves up to kRuns runs of lines, which are unpacked together.
class Patches {
 public:
  // Words are patched in steps of this many, and a run has at most kMaxWords.
  static constexpr Index kStep = 16, kRuns = 16, kMaxWords = 1 << 14;

  Patches() = default;
  Patches(Index lists, Index words) : steps_(ceil_div(words, kStep)), unsorted_(lists * steps_) {}

  // `byte` counts from the start of the run.
  void add(Index list, Index run, Index byte, int8_t value) {
    unsorted_[list * steps_ + byte / (kStep * kLineBytes)].push_back(
        static_cast<uint32_t>(byte << 12 | run << 8 | static_cast<uint8_t>(value)));
  }

  // Once all are added.
  void close() {
    starts_ = {0};
    for (const std::vector<uint32_t>& step : unsorted_) {
      entries_.insert(entries_.end(), step.begin(), step.end());
      starts_.push_back(static_cast<uint32_t>(entries_.size()));
    }
    entries_.shrink_to_fit();
    unsorted_.clear(), unsorted_.shrink_to_fit();
    if (empty()) *this = {};
  }

  bool empty() const { return entries_.empty(); }

  // Calls visit(run, byte, value) for each patch among the words.
  template <class Visit>
  void for_each(Index list, Range words, const Visit& visit) const {
    if (empty()) return;
    const uint32_t* starts = &starts_[list * steps_];
    const uint32_t* next = entries_.data() + starts[words.begin / kStep];
    for (const uint32_t* end = entries_.data() + starts[ceil_div(words.end, kStep)]; next != end;
         ++next) {
      visit(*next >> 8 & (kRuns - 1), *next >> 12, static_cast<int8_t>(*next));
    }
  }

  // The runs' `words` lie at `lines`, `stride` bytes apart.
  void apply(Index list, Range words, uint8_t* lines, Index stride) const {
    const Index first = words.begin * kLineBytes;
    for_each(list, words, [=](Index run, Index byte, int8_t value) {
      lines[run * stride + byte - first] = value;
    });
  }

 private:
  Index steps_ = 0;
  std::vector<std::vector<uint32_t>> unsorted_;
  std::vector<uint32_t> entries_, starts_;
};

}  // namespace qt
