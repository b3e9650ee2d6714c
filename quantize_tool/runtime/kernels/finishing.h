// Takes the sums of dot products to a layer's outputs, in either layout.
#pragma once

#include "byte_rounding.h"
#include "dot_weights.h"
#include "quantizer.h"

namespace qt {

class Finisher {
 public:
  Finisher(const LayerSpec& spec, const DotWeights& weights, const Kernels& kernels);

  // One panel of a run of pixels, which are numbered through the batch. `area` is an image's.
  struct Patch {
    const Call& call;
    Index area;
    const Panel& panel;
    Range pixels;
  };

  // A job for the patch, whose pixels count from the patch's first. It lacks its rows of sums.
  EpilogueJob open(const Patch& patch, float step) const;
  void finish(const EpilogueJob& job) const { kernel_(job); }
  // Null unless `finish` is Kernels::requantize, which other kernels may then do in its place.
  const ByteRounding* rounding() const {
    return kernel_ == kernels_.requantize ? &*rounding_ : nullptr;
  }
  // Once every pixel of the patch is finished.
  void close(const Patch& patch, const EpilogueJob& job) const;

 private:
  void fold_into_rounding(float input_step);
  void fold_into_edges(float input_step, const std::vector<Panel>& panels);
  template <class Move>
  void for_each_image(const Patch& patch, const Move& move) const;

  const Kernels& kernels_;
  const Activation activation_;
  const Index outputs_;
  const int parts_;
  // Such outputs are finished in scratch memory, and then transposed.
  const bool channels_first_;
  const float residual_zero_;
  float residual_step_;
  void (*kernel_)(const EpilogueJob&);
  StoredQuantizer quantizer_;
  std::vector<float> scales_[kMaxParts], bias_;
  EpilogueJob common_{};  // what all jobs share; zeroing a new one takes longer than copying it
  std::vector<SumEdges> edges_;  // by block, if the sums are compared
  std::optional<StoredByteRounding> rounding_;
};

}  // namespace qt
