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
  WinogradTiles(const DotWeights& weights, const Product& product, const Stager& stager,
                const Finisher& finisher, const Kernels& kernels);

  bool pays() const { return transformed_.pays(); }
  // The band's places are those of `grid`.
  void run(const BandTask& task, const WindowGrid& grid) const;

 private:
  struct Tiles;
  struct Group;

  static Tiles place_tiles(const BandTask& task, const WindowGrid& grid);
  void multiply(const Tiles& tiles, const Group& group, int part, Index panel) const;

  const DotWeights& weights_;
  const Product& product_;
  const Finisher& finisher_;
  const WordKernels& kernels_;
  const decltype(Kernels::transform_to_bytes) to_bytes_;  // null unless the layer gives bytes
  const WinogradWeights transformed_;
  const float step_;
  const Index words_;
  const Index input_stride_;  // from one position's input to the next's
  std::vector<Index> offsets_;
};

}  // namespace qt
