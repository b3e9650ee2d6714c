// What all ways to run a Linear or a convolution share.
#pragma once

#include <algorithm>

#include "buffer.h"
#include "operation.h"

namespace qt {

// Every input is a batch of images. Conv1d has images one row high, and a Linear of one pixel.
struct Images {
  Index count, height, width;
};

// Rows of one image's output, from the row `first` on.
struct Rows {
  const void* data;
  Index first;
};

// Calls visit(range) for the fewest pieces of about equal size that are no longer than `most`.
template <class Visit>
void for_each_piece(Range whole, Index most, Index unit, const Visit& visit) {
  const Index length = whole.end - whole.begin;
  const Index size = round_up(ceil_div(length, ceil_div(length, most)), unit);
  for (Index at = whole.begin; at < whole.end; at += size) {
    visit(Range{at, std::min(whole.end, at + size)});
  }
}

class Layer : public Operation {
 public:
  Shape output_shape(const Shape& input) const final;
  Residual residual() const final {
    if (!variant_.has_residual) return Residual::kNone;
    return variant_.adds_levels ? Residual::kLevels : Residual::kFloats;
  }

  // At least `rows` of one image, on this thread, for a layer on levels with one output and no
  // residual.
  virtual Rows run_rows(const void* x, const Shape& shape, Range rows, Buffer& target) const;

 protected:
  explicit Layer(const LayerSpec& spec);

  // A call whose one output, of `size` floats or levels, goes to `target`.
  Call call_into(Buffer& target, Index size, const void* x, const Shape& shape) const;
  Images images_of(const Shape& input) const;
  // Where a value lies in x, or in an output, given that tensor's sizes.
  Index position(Index image, Index channel, Index pixel, Index channels, Index area) const {
    return variant_.takes_levels ? (image * area + pixel) * channels + channel
                                 : (image * channels + channel) * area + pixel;
  }
  // A padded input 256 times the size of the input and output means a damaged node. Refusing it is
  // better than running out of memory.
  static void require_modest_padding(Index padded_size, Index own_size) {
    if (padded_size <= Index{1} << 26 || padded_size / 256 <= own_size) return;
    throw std::invalid_argument("pads and dilations are far too large for this input");
  }
  // Integer sums cannot hold NaN, so a convolution that met one calls this last. It sets every
  // output whose window holds a NaN, as a float convolution would.
  void spread_nans(const Call& call) const;

  const Variant variant_;
  const Index outputs_, channels_, depth_, groups_;
  Window vertical_, horizontal_;
};

std::unique_ptr<Layer> make_reference(const LayerSpec& spec);
std::unique_ptr<Layer> make_dot_layer(const LayerSpec& spec, const Kernels& kernels);
// Whether the dot products could use Winograd, if their weights and levels are small enough.
bool suits_winograd(const LayerSpec& spec);
// The same, and these kernels can transform its input.
bool may_use_winograd(const LayerSpec& spec, const Kernels& kernels);
// A 1 x 1 convolution of floats with no stride, padding or groups, and weights of at most 4 bits.
bool suits_pointwise(const LayerSpec& spec);
std::unique_ptr<Layer> make_pointwise(const LayerSpec& spec, const Kernels& kernels);
// From bytes to bytes, with a square window of 3 or 5, a stride of 1 or 2, and no residual.
bool suits_depthwise(const LayerSpec& spec, const Kernels& kernels);
std::unique_ptr<Layer> make_depthwise(const LayerSpec& spec, const Kernels& kernels);
std::unique_ptr<Operation> make_pooled_layer(const LayerSpec& spec, const Kernels* kernels);
// A Linear of 8-bit codes with one scale for each output, on floats or on int8 rows.
bool tight_can_run(const LayerSpec& spec);
bool tight_wins(const LayerSpec& spec);
std::unique_ptr<Layer> make_tight_linear(const LayerSpec& spec, const Kernels& kernels);
// Sum tables take ternary or binary weights, and floats with their channels first.
bool tables_can_run(const LayerSpec& spec);
bool tables_win(const LayerSpec& spec, const Kernels& kernels);
std::unique_ptr<Layer> make_table_layer(const LayerSpec& spec, const Kernels& kernels);
std::unique_ptr<Layer> make_table_linear(const LayerSpec& spec, const Kernels& kernels);
std::unique_ptr<Layer> make_table_conv(const LayerSpec& spec, const Kernels& kernels);

}  // namespace qt
