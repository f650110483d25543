// The loop of the steps between convolutions, which make each output pixel from a few input pixels.
#pragma once

#include "step_kind.h"

namespace jdl::resample {

inline void check(const Layer& l, Role) {
  require(l.in.channels == l.out.channels, "channels differ");
  require(l.activation == Activation::kLinear, "this step has no activation");
}

// Calls f(channel, count) for each vector of channels. The last one overlaps the one before, if there is one.
template <typename F>
JDL_INLINE void each_vector(Index channels, const F& f) {
  if (channels < kLanes) return f(0, channels);
  for (Index c = 0; c < channels; c += kLanes) f(std::min(c, channels - kLanes), kLanes);
}

// pixel(n, y, x) returns a function of (channel, count), which gives one vector of that output pixel.
template <typename Pixel>
void fill(const Layer& l, Team& team, const Pixel& pixel) {
  team.run_ranges(l.out.pixels(), 8192 / l.out.channels, [&](Index first, Index end, Index) {
    const Tensor out = l.out;
    const Matrix residual = l.residual;
    Cursor at(out, first);
    for (Index p = first; p < end; ++p, at.advance(out)) {
      const auto value = pixel(at.n, at.y, at.x);
      each_vector(out.channels, [&](Index c, Index count) JDL_INLINED {
        const Vec v = value(c, count);
        store(out.row(p) + c, residual.data ? v + load(residual.row(p) + c, count) : v, count);
      });
    }
  });
}

// The cells of a pool's window that are not padding.
struct Window {
  const float* corner;
  Index rows, columns, row_step, column_step;

  JDL_INLINE Window(const Layer& l, Index n, Index y, Index x)
      : row_step(l.in.width * l.in.stride), column_step(l.in.stride) {
    const Index top = std::clamp<Index>(l.y.start(y), 0, l.in.height - 1);
    const Index left = std::clamp<Index>(l.x.start(x), 0, l.in.width - 1);
    corner = l.in.pixel(n, top, left);
    rows = std::min(l.y.start(y) + l.y.size, l.in.height) - std::max<Index>(l.y.start(y), 0);
    columns = std::min(l.x.start(x) + l.x.size, l.in.width) - std::max<Index>(l.x.start(x), 0);
  }

  // Combines each row first, which keeps the chains of operations short and a sum's rounding small.
  template <typename Combine>
  JDL_INLINE Vec reduce(Index channel, Index count, Vec neutral, const Combine& combine) const {
    Vec total = neutral;
    for (Index i = 0; i < rows && columns > 0; ++i) {
      const float* cell = corner + i * row_step + channel;
      Vec row = load(cell, count);
      for (Index j = 1; j < columns; ++j) row = combine(row, load(cell + j * column_step, count));
      total = combine(total, row);
    }
    return total;
  }
};

}  // namespace jdl::resample
