// Any convolution, as a matrix product with a row per output pixel. The windows of a few pixels are
// gathered in cache; a 1x1 convolution needs no gathering.
#pragma once

#include "gemm.h"
#include "layer.h"
#include "team.h"
#include "workspace.h"

namespace jdl::direct {

inline Index depth(const Layer& l) { return l.y.size * l.x.size * (l.in.channels / l.groups); }
inline Index columns(const Layer& l) { return l.out.channels / l.groups; }
inline Index group_size(const Layer& l) { return depth(l) * round_up(columns(l), kLanes); }
inline Index packed_size(const Layer& l) { return l.groups * group_size(l); }

// Returns whether the input's pixels already are the windows.
inline bool is_pointwise(const Layer& l) {
  return l.y.size * l.x.size * l.y.stride * l.x.stride == 1 && !l.y.before && !l.x.before && !l.pooled &&
         l.in.height == l.out.height && l.in.width == l.out.width;
}

inline void pack(const Layer& l, const KernelView& kernel, float* packed, Team& team) {
  const Index rows = depth(l), count = columns(l), channels = l.in.channels / l.groups;
  team.run_ranges(rows, 32, [&](Index first, Index end, Index) {
    for (Index group = 0; group < l.groups; ++group) {
      for (Index column = 0; column < count; column += kPanel) {
        const Index filters = std::min(kPanel, count - column), width = round_up(filters, kLanes);
        float* const panel = packed + group * group_size(l) + column * rows;
        for (Index k = first; k < end;) {
          const Index tap = k / channels;
          const float* from = kernel.at(group, tap / l.x.size, tap % l.x.size, 0);
          for (; k < std::min(end, (tap + 1) * channels); ++k) {
            kernel.copy_filters(panel + k * width, from + (k - tap * channels) * kernel.channel_step, column, filters);
          }
        }
      }
    }
  });
}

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

// Finishes the maxima of 2x2 windows. sums(column, width, to) writes one panel of products, four rows for each pixel.
template <typename Sums>
void pool_products(Index pixels, Index columns, const Epilogue& epilogue, const Sums& sums) {
  alignas(64) float buffer[kMaxRows * kPanel];
  const Matrix corners{buffer, kPanel};
  for (Index column = 0; column < columns; column += kPanel) {
    const Index count = std::min(kPanel, columns - column), width = round_up(count, kLanes);
    sums(column, width, corners);
    for (Index p = 0; p < pixels; ++p) {
      for (Index c = 0; c < width; c += kLanes) {
        const auto corner = [&](int i) { return load(corners.row(p * 4 + i) + c); };
        store(corners.row(p) + c, maximum(maximum(corner(0), corner(1)), maximum(corner(2), corner(3))));
      }
    }
    epilogue.at(0, column).write(corners, pixels, count);
  }
}

inline void multiply_pooled(Runs left, const float* packed, Index pixels, Index depth, Index columns,
                            const Epilogue& epilogue) {
  pool_products(pixels, columns, epilogue, [&](Index column, Index width, Matrix corners) {
    multiply(left, packed + column * depth, pixels * 4, depth, width, {corners});
  });
}

// Gathering would copy each input several times, and an image's windows in pieces too short for vectors. So where rows
// are long and windows shallow, a band of the input is copied once, with its padding, and the product reads from that.
namespace banded {

constexpr Index kFloats = 16384;  // in a band, unless one output row needs more

inline Index width(const Layer& l) { return ((l.out.width << l.pooled) - 1) * l.x.stride + l.x.size; }
inline Index row_size(const Layer& l) { return round_up(width(l) * l.in.channels, kCacheLine) + kCacheLine; }
inline Index input_rows(const Layer& l, Index rows) { return ((rows << l.pooled) - 1) * l.y.stride + l.y.span(); }
inline Index size(const Layer& l) { return std::max(kFloats, input_rows(l, 1) * row_size(l)); }

inline bool suits(const Layer& l) {
  return l.groups == 1 && l.x.dilation == 1 && l.x.size >= std::max<Index>(2, l.x.stride) && l.out.width >= 24 &&
         depth(l) <= kDepthBlock && size(l) <= 8 * kFloats;
}

inline void copy_row(const Layer& l, Index n, Index y, float* to) {
  const Index channels = l.in.channels, before = std::min(l.x.before, width(l));
  const Index pixels = y >= 0 && y < l.in.height ? std::min(l.in.width, width(l) - before) : 0;
  std::fill_n(to, before * channels, 0.f);
  to += before * channels;
  if (pixels && l.in.stride == channels) {
    std::copy_n(l.in.pixel(n, y, 0), pixels * channels, to);
  } else {
    for (Index x = 0; x < pixels; ++x) copy_padded(to + x * channels, l.in.pixel(n, y, x), channels);
  }
  std::fill_n(to + pixels * channels, (width(l) - before - pixels) * channels, 0.f);
}

// Computes the output row `row`, counted over the batch, whose first input row is at `band`.
inline void multiply_row(const Layer& l, Matrix band, Index row) {
  const Index k = depth(l), step = l.x.stride * l.in.channels;
  const Index pieces = ceil_div(l.out.width, l.pooled ? kMaxRows / 4 : kMaxRows);
  const auto windows = [&](Index y, Index x) {
    return Runs{{band.row(y * l.y.stride) + x * step, step << l.pooled}, l.y.size, l.y.dilation * band.stride};
  };
  for (Index piece = 0; piece < pieces; ++piece) {
    const Index x = Team::cut(l.out.width, pieces, piece), pixels = Team::cut(l.out.width, pieces, piece + 1) - x;
    const Epilogue epilogue = l.epilogue().at(row * l.out.width + x, 0);
    if (!l.pooled) {
      multiply(windows(0, x), l.kernel, pixels, k, l.out.channels, epilogue);
      continue;
    }
    pool_products(pixels, l.out.channels, epilogue, [&](Index column, Index width, Matrix corners) {
      for (int i = 0; i < 4; ++i) {
        multiply(windows(i / 2, 2 * x + i % 2), l.kernel + column * k, pixels, k, width,
                 {{corners.row(i), 4 * corners.stride}});
      }
    });
  }
}

inline void run(const Layer& l, Team& team, Scratch& scratch) {
  const Index step = l.y.stride << l.pooled, most = (size(l) / row_size(l) - input_rows(l, 1)) / step + 1;
  const Matrix memory = scratch.shares(team.size(), size(l));
  team.run_ranges(l.out.batch * l.out.height, most, [&](Index first, Index end, Index member) {
    const Matrix band{memory.row(member), row_size(l)};
    for (Index rows; first < end; first += rows) {
      const Index n = first / l.out.height, y = first % l.out.height;
      rows = std::min(end - first, l.out.height - y);
      for (Index i = 0; i < input_rows(l, rows); ++i) copy_row(l, n, l.y.start(y << l.pooled) + i, band.row(i));
      for (Index i = 0; i < rows; ++i) multiply_row(l, band.at(i * step, 0), first + i);
    }
  });
}

}  // namespace banded

// Returns the most scratch that one thread needs.
inline Index max_scratch(const Layer& l) {
  return banded::suits(l) ? banded::size(l) : kMaxRows * gathered_stride(depth(l)) + 2 * kCacheLine;
}

inline void run(const Layer& l, Team& team, Scratch& scratch) {
  if (banded::suits(l)) return banded::run(l, team, scratch);
  const Index k = depth(l), count = columns(l), pixels = l.out.pixels(), per_pixel = l.pooled ? 4 : 1;
  const bool in_place = is_pointwise(l);
  // A job takes enough rows to pay for streaming the weights, and few enough to stay in the level 2 cache.
  const Index target = std::clamp<Index>(49152 / k, 48, kMaxRows) / per_pixel;
  // On a small map the members share out the columns instead, and each reads only its own weights.
  const Index panels = ceil_div(count, kPanel);
  const bool by_columns = panels >= 2 * team.size() && pixels < 24 * team.size();
  const Index blocks = by_columns ? ceil_div(pixels, target) : team.jobs(pixels, target);
  const Index parts = by_columns ? team.size() : 1;
  const Index stride = gathered_stride(k);
  const Index own = round_up(ceil_div(pixels, blocks) * per_pixel * stride + kLanes, kCacheLine);
  const Matrix memory = in_place ? Matrix{} : scratch.shares(team.size(), own);

  team.run(parts * blocks, [&](Index job, Index member) {
    const Index block = job % blocks, part = job / blocks;
    const Index first = Team::cut(pixels, blocks, block), end = Team::cut(pixels, blocks, block + 1);
    const Index column = Team::cut(panels, parts, part) * kPanel;
    const Index width = std::min(count, Team::cut(panels, parts, part + 1) * kPanel) - column;
    for (Index group = 0; group < l.groups; ++group) {
      const Matrix left = in_place ? l.in.at(first, group * k) : Matrix{memory.row(member), stride};
      if (!in_place) (l.pooled ? gather<2> : gather<1>)(l, group, first, end, left);
      (l.pooled ? multiply_pooled : multiply)({left}, l.kernel + group * group_size(l) + column * k, end - first, k,
                                              width, l.epilogue().at(first, group * count + column));
    }
  });
}

}  // namespace jdl::direct
