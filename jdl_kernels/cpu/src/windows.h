// Copies the windows of a convolution into the rows of a matrix.
#pragma once

#include "layer.h"

namespace jdl::direct {

// Gathers one window, which may overlap the padding.
inline void gather_window(const Layer& l, Index group, Index n, Index top, Index left, float* to) {
  const Tensor in = l.in;
  const Axis ay = l.y, ax = l.x;
  const Index channels = in.channels / l.groups;
  for (Index y = top; y < top + ay.span(); y += ay.dilation) {
    for (Index x = left; x < left + ax.span(); x += ax.dilation, to += channels) {
      if (in.contains(y, x)) {
        copy_padded(to, in.pixel(n, y, x) + group * channels, channels);
      } else {
        for (Index c = 0; c < channels; c += kLanes) store(to + c, Vec{});
      }
    }
  }
}

// Gathers windows that hold no padding, and whose rows are contiguous in memory.
inline void gather_runs(Matrix from, Index row_step, Index rows, Index run, Index windows, Matrix to) {
  const auto gather = [&](auto window_rows, auto floats) JDL_INLINED {
    for (Index w = 0; w < windows; ++w) {
      const Index count = window_rows;
      _Pragma("GCC unroll 3") for (Index i = 0; i < count; ++i) {
        for (Index c = 0; c < floats; c += kLanes) store(to.row(w) + i * run + c, load(from.row(w) + i * row_step + c));
      }
    }
  };
  // An image's 3x3 windows are so short that the loops would cost more than the copies.
  if (rows == 3 && round_up(run, kLanes) == round_up(9, kLanes)) {
    return gather(std::integral_constant<Index, 3>{}, std::integral_constant<Index, 9>{});
  }
  gather(rows, run);
}

// Writes the windows of output pixels [first, end) as rows: four for each pixel if it is pooled.
// Whole vectors are written, so each row needs a vector to spare.
template <int Pool>
void gather(const Layer& l, Index group, Index first, Index end, Matrix rows) {
  const Tensor& in = l.in;
  const Index channels = in.channels / l.groups, run = l.x.size * channels, step = Pool * l.x.stride;
  const bool contiguous = in.stride == channels && l.x.dilation == 1;
  // Whole vectors are read, which must not run past the end of the input.
  const Index spare_pixels = ceil_div(round_up(run, kLanes) - run, in.stride);
  for (Index pixel = first, count; pixel < end; pixel += count) {
    const Cursor at(l.out, pixel);
    count = std::min(end - pixel, l.out.width - at.x);
    for (int corner = 0; corner < Pool * Pool; ++corner) {
      const Index top = l.y.start(at.y * Pool + corner / Pool), left = l.x.start(at.x * Pool + corner % Pool);
      const Matrix to{rows.row((pixel - first) * Pool * Pool + corner), rows.stride * Pool * Pool};
      Index from = 0, until = 0;
      if (contiguous && top >= 0 && top + l.y.span() <= in.height) {
        const Index room = std::min(in.width, in.pixels() - in.index(at.n, top + l.y.span() - 1, 0) - spare_pixels);
        from = ceil_div(std::max<Index>(-left, 0), step);
        until = std::min(count, ceil_div(std::max<Index>(room - l.x.size + 1 - left, 0), step));
      }
      if (from < until) {
        gather_runs({in.pixel(at.n, top, left + from * step), step * in.stride}, l.y.dilation * in.width * in.stride,
                    l.y.size, run, until - from, to.at(from, 0));
      }
      for (Index i = 0; i < count; ++i) {
        if (i == from && from < until) i = until;
        if (i < count) gather_window(l, group, at.n, top, left + i * step, to.row(i));
      }
    }
  }
}

// The stride of gathered rows leaves room for that spare vector, and is an odd number of vectors.
constexpr Index gathered_stride(Index depth) { return (ceil_div(depth + kLanes - 1, kLanes) | 1) * kLanes; }

}  // namespace jdl::direct
