#include "max_pool.h"

namespace qt {
namespace {

template <class T>
void reference_pool(const PoolJob& job) {
  const Index channels = job.pixel_bytes / sizeof(T);
  for (Index i = 0; i < job.count * channels; ++i) {
    const uint8_t* corner = job.corner + i / channels * job.step + i % channels * sizeof(T);
    T& peak = reinterpret_cast<T*>(job.target)[i];
    for (Index tap = 0; tap < job.rows * job.columns; ++tap) {
      const T value = *reinterpret_cast<const T*>(corner + tap / job.columns * job.pitch +
                                                  tap % job.columns * job.pixel_bytes);
      if (tap == 0 || value > peak || value != value) peak = value;
    }
  }
}

}  // namespace

MaxPool::MaxPool(const PoolSpec& spec, const Kernels* kernels)
    : element_bytes_(spec.on_levels ? 1 : sizeof(float)) {
  require_list(spec.shape, 2, 1, kMaxSpacing, "pool_shape");
  require_list(spec.strides, 2, 1, kMaxSpacing, "pool_strides");
  require_list(spec.pads, 4, 0, kMaxSpacing, "pool_pads");
  kernel_ = spec.on_levels ? reference_pool<uint8_t> : reference_pool<float>;
  if (kernels) kernel_ = spec.on_levels ? kernels->pool_levels : kernels->pool_floats;
  for (int axis = 0; axis < 2; ++axis) {
    Window& window = windows_[axis];
    window = {spec.shape[axis], spec.strides[axis], 1, spec.pads[axis], spec.pads[2 + axis]};
    if (spec.ceil_mode) window.pad_after += window.stride - 1;
    require(std::max(window.pad_before, window.pad_after) < window.size,
            "pool_pads and ceil_mode must leave an input in every window");
  }
}

Shape MaxPool::output_shape(const Shape& input) const {
  require_rank(input, 4, 4);
  Shape shape = input;
  for (int axis = 0; axis < 2; ++axis) {
    const Window& window = windows_[axis];
    Index& size = shape[1 + axis];
    if (size < 1 || size > INT32_MAX || size + window.pad_before + window.pad_after < window.size) {
      throw std::invalid_argument("x does not fit the pooling window");
    }
    size = window.output_size(size);
  }
  element_count(shape);  // throws if the output is too large
  return shape;
}

void MaxPool::run(const Call& call, const ThreadPool& pool) const {
  const Shape shape = output_shape(call.shape);
  const Index rows = shape[1], pixel_bytes = shape[3] * element_bytes_,
              pitch = call.shape[2] * pixel_bytes;
  const char* x = static_cast<const char*>(call.x);
  uint8_t* y = call.levels ? call.levels : reinterpret_cast<uint8_t*>(call.y);
  const Workload work{
      1, shape[0] * rows, 1, 0, 0, ceil_div(vertical().stride * pitch, 16), kBlockOutputs};
  scheduler_.share(pool, work, [&](const Share& share) {
    for (Index strip = share.first_tile; strip < share.first_tile + share.tiles; ++strip) {
      pool_row(x + strip / rows * call.shape[1] * pitch, 0, call.shape, strip % rows,
               y + strip * shape[2] * pixel_bytes);
    }
  });
}

void MaxPool::pool_row(const void* x, Index first, const Shape& shape, Index row, void* y) const {
  const Window& across = windows_[1];
  const Index width = shape[2], pixel_bytes = shape[3] * element_bytes_,
              pitch = width * pixel_bytes;
  const Range down = inputs_of(vertical(), row, shape[1]);
  const uint8_t* top = static_cast<const uint8_t*>(x) + (down.begin - first) * pitch;
  for (Index column = 0, count; column < across.output_size(width); column += count) {
    const Range read = inputs_of(across, column, width);
    // All whole windows of the row go together.
    const bool is_whole = read.end - read.begin == across.size;
    count = is_whole ? (width - read.end) / across.stride + 1 : 1;
    kernel_({top + read.begin * pixel_bytes, down.end - down.begin, read.end - read.begin, pitch,
             pixel_bytes, count, across.stride * pixel_bytes,
             static_cast<uint8_t*>(y) + column * pixel_bytes});
  }
}

}  // namespace qt
