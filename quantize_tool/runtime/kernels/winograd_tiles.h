// Runs a band of a 3 x 3 convolution as Winograd's tiles of 2 x 2 outputs.
#pragma once

#include "finishing.h"
#include "staging.h"
#include "winograd_weights.h"

namespace qt {

// A staged band of one run, and the panels to compute on it.
struct BandTask {
  const Call& call;
  const WindowGrid& pixels;
  const Band& band;
  Range strips, panels;
};

class WinogradTiles {
 public:
  // With `carries` the input may have more than 64 levels.
  WinogradTiles(const DotWeights& weights, const Product& product, const Stager& stager,
                const Finisher& finisher, const Kernels& kernels, bool carries);

  bool pays() const { return carries_ ? !transformed_.has_remainders() : transformed_.pays(); }
  // The band's places are those of `grid`. If its input has too many carries, this does nothing and
  // returns false.
  bool run(const BandTask& task, const WindowGrid& grid) const;

 private:
  struct Tiles;
  struct Layout;
  struct Pass;
  class CarryLists;

  static Tiles place_tiles(const BandTask& task, const WindowGrid& grid);
  Layout lay_out(Index tiles, bool keeps_inputs) const;
  void multiply(Pass& pass, Index group, Range own, int part) const;
  void finish(const Pass& pass, Range own, EpilogueJob& epilogue) const;

  const DotWeights& weights_;
  const Product& product_;
  const Finisher& finisher_;
  const WordKernels& kernels_;
  const Kernels* const carries_;  // null if the transformed inputs fit their bytes
  const decltype(Kernels::transform_to_bytes) to_bytes_;  // null unless the layer gives bytes
  const WinogradWeights transformed_;
  const float step_;
  const Index words_;
  const Index input_stride_;  // from one position's input to the next's
  std::vector<Index> offsets_;
};

}  // namespace qt
