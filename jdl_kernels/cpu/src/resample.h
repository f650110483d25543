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

// pixel(layer, n, y, x) returns a function of (channel, count), which gives one vector of that output pixel.
template <typename Pixel>
void fill(const Layer& layer, Team& team, const Pixel& pixel) {
  team.run_ranges(layer.out.pixels(), 8192 / layer.out.channels, [&](Index first, Index end, Index) {
    const Layer l = layer;  // a copy, which the stores cannot alias
    const Tensor& out = l.out;
    const Matrix residual = l.residual;
    Cursor at(out, first);
    for (Index p = first; p < end; ++p, at.advance(out)) {
      const auto value = pixel(l, at.n, at.y, at.x);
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

  template <typename Combine>
  JDL_INLINE Vec reduce(Index channel, Index count, Vec neutral, const Combine& combine) const {
    const auto square = [&](auto side) JDL_INLINED {
      constexpr int kSide = decltype(side)::value;
      Vec cells[kSide][kSide];
      JDL_UNROLL for (int i = 0; i < kSide; ++i) {
        JDL_UNROLL for (int j = 0; j < kSide; ++j) {
          cells[i][j] = load(corner + i * row_step + j * column_step + channel, count);
          if (j) cells[i][0] = combine(cells[i][0], cells[i][j]);
        }
        if (i) cells[0][0] = combine(cells[0][0], cells[i][0]);
      }
      return cells[0][0];
    };
    // For the usual windows the loops would cost more than the work.
    if (rows == 2 && columns == 2) return square(std::integral_constant<int, 2>{});
    if (rows == 3 && columns == 3) return square(std::integral_constant<int, 3>{});
    if (std::max(rows, columns) > kMaxChain) return reduce_halves(channel, count, neutral, combine);
    Vec total = neutral;
    for (Index i = 0; i < rows && columns > 0; ++i) {
      const float* cell = corner + i * row_step + channel;
      Vec row = load(cell, count);
      for (Index j = 1; j < columns; ++j) row = combine(row, load(cell + j * column_step, count));
      total = combine(total, row);
    }
    return total;
  }

 private:
  static constexpr Index kMaxChain =
      16;  // A sum's rounding error grows with the number of terms that are added in turn.

  template <typename Combine>
  __attribute__((noinline)) Vec reduce_halves(Index channel, Index count, Vec neutral, const Combine& combine) const {
    Window first = *this, second = *this;
    if (rows > columns) {
      first.rows /= 2, second.rows -= first.rows, second.corner += first.rows * row_step;
    } else {
      first.columns /= 2, second.columns -= first.columns, second.corner += first.columns * column_step;
    }
    return combine(first.reduce(channel, count, neutral, combine), second.reduce(channel, count, neutral, combine));
  }
};

}  // namespace jdl::resample
