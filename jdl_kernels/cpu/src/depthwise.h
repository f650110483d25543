// Convolution with one filter per channel. Vectors run along the channels; weights stay in HWIO.
#pragma once

#include "layer.h"
#include "team.h"

namespace jdl::depthwise {

// Computes `Pixels` neighbours in an output row, for one vector of channels. Each input is loaded once for
// all the windows that hold it. Only the outermost Size / 2 columns may be padding.
template <int Size, int Stride, int Pixels>
JDL_INLINE void convolve_pixels(const Layer& l, Matrix rows, const float* weights, Index row_count, Index left, Index c,
                                Index count, const Epilogue& epilogue) {
  constexpr int kColumns = (Pixels - 1) * Stride + Size;
  const Index channels = l.in.channels, stride = l.in.stride, width = l.in.width;
  Vec sums[Pixels][1];
  const Vec bias = l.bias ? load(l.bias + c, count) : Vec{};
  JDL_UNROLL for (int p = 0; p < Pixels; ++p)
    sums[p][0] = bias;
  for (Index i = 0; i < row_count; ++i) {
    Vec w[Size];
    JDL_UNROLL for (int j = 0; j < Size; ++j)
      w[j] = load(weights + (i * Size + j) * channels + c, count);
    Index offset = i * rows.stride + left * stride + c;
    JDL_UNROLL for (int column = 0; column < kColumns; ++column, offset += stride) {
      if (column < Size / 2 && left + column < 0) continue;
      if (column >= kColumns - Size / 2 && left + column >= width) continue;
      const Vec value = in_register(load(rows.data + offset, count));
      JDL_UNROLL for (int p = 0; p < Pixels; ++p) {
        const int j = column - p * Stride;
        if (j >= 0 && j < Size) sums[p][0] += value * w[j];
      }
    }
  }
  epilogue.write(sums, count);
}

template <int Size, int Stride, int Pixels>
void convolve_row(const Layer& layer, Index row) {
  const Layer l = layer;
  const Index top = l.y.start(row % l.out.height), whole = l.in.channels / kLanes * kLanes;
  const Index first_tap = ceil_div(std::max<Index>(-top, 0), l.y.dilation);
  const Index taps = std::min(l.y.size, ceil_div(std::max<Index>(l.in.height - top, 0), l.y.dilation)) - first_tap;
  const Matrix rows{l.in.pixel(row / l.out.height, taps > 0 ? top + first_tap * l.y.dilation : 0, 0),
                    l.y.dilation * l.in.width * l.in.stride};
  const float* const weights = l.kernel + (taps > 0 ? first_tap * Size * l.in.channels : 0);
  for (Index next = 0; next < l.out.width; next += Pixels) {
    const Index x = std::min(next, l.out.width - Pixels);  // the last block overlaps the one before
    const Epilogue epilogue = l.epilogue().at(row * l.out.width + x, 0);
    const auto convolve = [&](Index c, Index count) JDL_INLINED {
      convolve_pixels<Size, Stride, Pixels>(l, rows, weights, taps, l.x.start(x), c, count, epilogue.at(0, c));
    };
    for (Index c = 0; c < whole; c += kLanes) convolve(c, kLanes);
    // The last vector overlaps the one before too, since a whole one is cheaper than a part.
    if (whole < l.in.channels) whole ? convolve(l.in.channels - kLanes, kLanes) : convolve(0, l.in.channels);
  }
}

using RowKernel = void (*)(const Layer&, Index);

template <int Size, int Stride>
RowKernel kernel_for(Index width) {
  const auto cost = [&](Index pixels) { return ceil_div(width, pixels) * (pixels + 2); };
  if (width >= 10 && cost(10) <= cost(7)) return convolve_row<Size, Stride, 10>;
  return width >= 7 ? convolve_row<Size, Stride, 7> : convolve_row<Size, Stride, 3>;
}

inline void convolve_row_of_any_window(const Layer& l, Index row) {
  const Index n = row / l.out.height, top = l.y.start(row % l.out.height), channels = l.in.channels;
  for (Index x = 0; x < l.out.width; ++x) {
    for (Index c = 0; c < channels; c += kLanes) {
      const Index count = channels - c;
      Vec sum[1][1] = {{l.bias ? load(l.bias + c, count) : Vec{}}};
      for (Index i = 0; i < l.y.size; ++i) {
        for (Index j = 0; j < l.x.size; ++j) {
          const Index in_y = top + i * l.y.dilation, in_x = l.x.start(x) + j * l.x.dilation;
          if (!l.in.contains(in_y, in_x)) continue;
          sum[0][0] +=
              load(l.in.pixel(n, in_y, in_x) + c, count) * load(l.kernel + (i * l.x.size + j) * channels + c, count);
        }
      }
      l.epilogue().at(row * l.out.width + x, c).write(sum, count);
    }
  }
}

inline void run(const Layer& l, Team& team) {
  RowKernel convolve = convolve_row_of_any_window;
  const Index after = l.x.start(l.out.width - 1) + l.x.size - l.in.width;
  if (l.x.dilation == 1 && l.x.stride <= 2 && l.out.width >= 3 && std::max(l.x.before, after) <= l.x.size / 2) {
    if (l.x.size == 3) convolve = (l.x.stride == 1 ? kernel_for<3, 1> : kernel_for<3, 2>)(l.out.width);
    if (l.x.size == 5) convolve = (l.x.stride == 1 ? kernel_for<5, 1> : kernel_for<5, 2>)(l.out.width);
  }
  team.run_ranges(l.out.batch * l.out.height, 8192 / (l.out.width * l.out.channels),
                  [&](Index first, Index end, Index) {
                    for (Index row = first; row < end; ++row) convolve(l, row);
                  });
}

}  // namespace jdl::depthwise
