// Every kernel takes a Layer: one step of a program, with its buffers looked up.
#pragma once

#include <utility>

#include "epilogue.h"
#include "products.h"

namespace jdl {

// The layout is NHWC. Pixels may lie further apart than `channels`, so that a slice or a concat slot is a tensor.
struct Tensor : Matrix {
  Index batch = 0, height = 0, width = 0, channels = 0;

  Index pixels() const { return batch * height * width; }
  Index index(Index n, Index y, Index x) const { return (n * height + y) * width + x; }
  float* pixel(Index n, Index y, Index x) const { return row(index(n, y, x)); }
  bool contains(Index y, Index x) const { return y >= 0 && y < height && x >= 0 && x < width; }
};

// A window along one axis. The padding after follows from the size of the output.
struct Axis {
  Index size, stride, dilation, before;

  Index start(Index output) const { return output * stride - before; }
  Index span() const { return (size - 1) * dilation + 1; }

  // Returns the outputs [first, end) for which this tap meets an input and not the padding.
  std::pair<Index, Index> outputs_inside(Index tap, Index inputs, Index outputs) const {
    const Index shift = before - tap * dilation;
    return {ceil_div(std::max<Index>(shift, 0), stride),
            std::min(outputs, ceil_div(std::max<Index>(inputs + shift, 0), stride))};
  }
};

// A quantised layer first rounds its input to a multiple of a scale, from `low` to `high` times it.
struct Rounding {
  Index scale_bits, low, high;  // all 0 where it does not

  explicit operator bool() const { return scale_bits; }

  float scale() const {
    const uint32_t bits = scale_bits;
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }
};

struct Options {
  Axis y, x;
  Index groups;
  Index tile;    // Winograd's output tile
  Index pooled;  // a 2x2 maximum at stride 2 comes before the epilogue
  Activation activation;
  Product product;
  Rounding rounding;
};

struct Layer : Options {
  Tensor in, out, residual;
  const float* kernel;
  const float* bias;
  const float* slopes;
  float* scales;  // the floats that go with a kernel of another dtype, or a step's own constants

  Epilogue epilogue() const { return {out, bias, activation, residual, slopes}; }
};

// A kernel in memory. Strides other than HWIO's show it flipped, transposed or with taps left out.
struct KernelView {
  const float* data;
  Index y_step, x_step, channel_step, filter_step, group_step;

  explicit KernelView(const Layer& l)
      : data(l.kernel),
        y_step(l.x.size * (l.in.channels / l.groups) * l.out.channels),
        x_step(l.in.channels / l.groups * l.out.channels),
        channel_step(l.out.channels),
        filter_step(1),
        group_step(l.out.channels / l.groups) {}

  const float* at(Index group, Index y, Index x, Index channel) const {
    return data + group * group_step + y * y_step + x * x_step + channel * channel_step;
  }

  // Copies some filters of what `at` found, and zeroes the rest of the last vector.
  JDL_INLINE void copy_filters(float* to, const float* from, Index first, Index count) const {
    if (filter_step == 1) return copy_padded(to, from + first, count);
    store(to + (count - 1) / kLanes * kLanes, Vec{});
    for (Index f = 0; f < count; ++f) to[f] = from[(first + f) * filter_step];
  }
};

// Walks a tensor's pixels in order, without a division for each.
struct Cursor {
  Index n, y, x;

  Cursor(const Tensor& t, Index pixel)
      : n(pixel / (t.height * t.width)), y(pixel / t.width % t.height), x(pixel % t.width) {}

  void advance(const Tensor& t) {
    if (++x < t.width) return;
    x = 0;
    if (++y == t.height) y = 0, ++n;
  }
};

}  // namespace jdl
