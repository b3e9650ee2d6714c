// A Linear's 8-bit codes, repacked into one run of memory that is about as short as their entropy.
#pragma once

#include <memory>

#include "kernels.h"

namespace qt {

static_assert(sizeof(TightBlock) == 3 * kLineBytes);

class TightWeights {
 public:
  struct Entry {
    const TightBlock* block;
    uint32_t excesses;
    uint8_t kind;  // its place in kTightWidths
    uint8_t top;   // the largest magnitude of a code

    int width() const { return kTightWidths[kind]; }
  };

  explicit TightWeights(const LayerSpec& spec);

  Index groups() const { return groups_; }
  Index blocks() const { return entries_.size(); }
  const Entry& operator[](Index block) const { return entries_[block]; }
  const Excess* excesses(const Entry& entry) const {
    return reinterpret_cast<const Excess*>(entry.block->lines() + line_bytes(entry));
  }
  // Writes the sum of each output's codes.
  void add_up_codes(const Entry& entry, int32_t* totals) const;
  // From a block's start to the next's.
  Index bytes(const Entry& entry) const {
    return sizeof(TightBlock) + line_bytes(entry) +
           round_up(entry.excesses * sizeof(Excess), kLineBytes);
  }

 private:
  Index line_bytes(const Entry& entry) const { return groups_ * entry.width() * kLineBytes; }

  const Index groups_;
  std::vector<Entry> entries_;
  std::shared_ptr<uint8_t> memory_;
};

}  // namespace qt
