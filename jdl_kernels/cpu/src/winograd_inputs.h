// The transform of a tile's inputs, and the test for those that would spoil their neighbours' results.
#pragma once

#include "winograd_weights.h"

namespace jdl::winograd {

// Transforms a tile times `factor` into floats, with `to.stride` of them from one point to the next, and `side` points
// to a row. Returns the sum of the inputs' squares.
inline float transform_input(const Layer& l, const Tile& tile, Matrix to, Index side, float factor = 1) {
  const Tensor& in = l.in;
  const Index top = l.y.start(tile.y), left = l.x.start(tile.x);
  const Index rows = winograd::side(l, tile.height), columns = winograd::side(l, tile.width);
  const bool inside = in.contains(top, left) && in.contains(top + rows - 1, left + columns - 1);
  alignas(64) Patch padded, half;
  Vec squares{};
  for (Index c = 0; c < in.channels; c += kBand) {
    const Index count = std::min(kBand, in.channels - c);
    const auto copy_patch = [&](auto prepare) JDL_INLINED {
      for (Index i = 0; i < rows; ++i) {
        for (Index j = 0; j < columns; ++j) {
          if (in.contains(top + i, left + j)) {
            const float* const from = in.pixel(tile.n, top + i, left + j) + c;
            for (Index v = 0; v < count; v += kLanes) store(padded[i][j] + v, prepare(load(from + v, count - v)));
          } else {
            JDL_UNROLL for (Index v = 0; v < kBand; v += kLanes)
              store(padded[i][j] + v, Vec{});
          }
        }
      }
    };
    Lines source{padded[0][0], kPatchRow, kBand};
    if (l.rounding) {
      Levels levels(l.rounding);
      levels.scale *= factor;
      copy_patch([=](Vec x) JDL_INLINED { return levels.nearest(x); });
    } else if (inside && count >= kLanes && factor == 1) {
      source = {in.pixel(tile.n, top, left) + c, in.width * in.stride, in.stride};
    } else {
      copy_patch([=](Vec x) JDL_INLINED { return x * factor; });
    }
    with_transform<InputTransform, StridedInputTransform>(l.x.stride, tile.height, [&](auto transform) {
      squares += transform_lines<decltype(transform), true>(source, {half[0][0], kPatchRow, kBand}, columns, count);
    });
    transform<InputTransform, StridedInputTransform>(l.x.stride, tile.width, {half[0][0], kBand, kPatchRow},
                                                     {to.data + c, to.stride, side * to.stride}, rows, count);
  }
  return sum_of_lanes(squares);
}

// Counts the floats that `place_input` needs for its own use.
inline Index staging_size(const Layer& l) { return is_integer(l.product) ? points(l) * spread(l.in.channels) : 0; }

// Rounds the points of a tile to int16, each with a scale of its own.
__attribute__((noinline)) inline void narrow_points(const Layer& l, Matrix from, Index rows, Index columns,
                                                    const Stack& to, Index row) {
  const Index channels = l.in.channels, whole = channels / kLanes * kLanes, rest = channels - whole;
  const float* const gains = l.scales + gains_at(l);
  for (Index i = 0; i < rows; ++i) {
    // The points of a row are independent, which hides the latency of their sums and roots.
    float* const first = from.row(i * to.side);
    Vec squares[kMaxPoints] = {};
    const auto weigh = [&](Index c, Index count) JDL_INLINED {
      const Vec gain = load(gains + c);
      JDL_UNROLL for (int j = 0; j < kMaxPoints; ++j) {
        if (j >= columns) break;
        const Vec x = load(first + j * from.stride + c, count) * gain;
        squares[j] += x * x;
      }
    };
    for (Index c = 0; c < whole; c += kLanes) weigh(c, kLanes);
    if (rest) weigh(whole, rest);
    Vec inverses[kMaxPoints] = {};
    JDL_UNROLL for (int j = 0; j < kMaxPoints; ++j) {
      if (j >= columns) break;
      const float scale = __builtin_sqrtf(sum_of_lanes(squares[j]) + 1e-36f) * (1 / kLength);
      to.scales(i * to.side + j)[row] = scale, inverses[j] = splat(1 / scale);
    }
    float* const target = to.point(i * to.side).row(row);
    const Index point_step = to.point_step;
    const auto narrow = [&](Index c, Index count) JDL_INLINED {
      const Vec gain = load(gains + c);
      JDL_UNROLL for (int j = 0; j < kMaxPoints; ++j) {
        if (j >= columns) break;
        const Vec x = load(first + j * from.stride + c, count) * gain;
        store_narrow<uint16_t>(target + j * point_step + c / 2, (Bits)(x * inverses[j] + kRounder));
      }
    };
    for (Index c = 0; c < whole; c += kLanes) narrow(c, kLanes);
    if (rest) narrow(whole, rest);
  }
}

// Writes a tile's points to a row of the stack, as the layer's product takes them. Returns as `transform_input` does.
inline float place_input(const Layer& l, const Tile& tile, const Stack& to, Index row, float* staging,
                         float factor = 1) {
  if (!is_integer(l.product)) return transform_input(l, tile, {to.point(0).row(row), to.point_step}, to.side, factor);
  const Matrix floats{staging, spread(l.in.channels)};
  const float squares = transform_input(l, tile, floats, to.side, factor);
  narrow_points(l, floats, side(l, tile.height), side(l, tile.width), to, row);
  return squares;
}

// A tile's rounding errors follow its largest inputs, at up to 6e-5 of the outputs that those give, and reach all its
// outputs. That is harmless while those outputs are small, or while every window holds inputs of about that size.
// `squares` is of all its inputs, and `weight` is the mean square length of a filter.
inline bool is_outlying(const Layer& l, const Tile& tile, float squares, float weight) {
  constexpr float kHarmlessOutput = 3, kHarmlessRatio = 3;  // Photos in trained networks pass at least one of these.
  const Index rows = side(l, tile.height), columns = side(l, tile.width);
  if (squares * weight <= kHarmlessOutput * kHarmlessOutput * rows * columns * l.in.channels) return false;
  if (!std::isfinite(squares)) return true;
  if (l.rounding) return false;  // Rounding has clipped them.
  float of_pixel[kMaxPoints][kMaxPoints] = {};
  for (Index i = 0; i < rows; ++i) {
    for (Index j = 0; j < columns; ++j) {
      const Index y = l.y.start(tile.y) + i, x = l.x.start(tile.x) + j;
      if (!l.in.contains(y, x)) continue;
      const float* const values = l.in.pixel(tile.n, y, x);
      Vec sum{};
      for (Index c = 0; c < l.in.channels; c += kLanes) {
        const Vec value = load(values + c, l.in.channels - c);
        sum += value * value;
      }
      of_pixel[i][j] = sum_of_lanes(sum);
    }
  }
  const float least = squares / (rows * columns) * (9 / (kHarmlessRatio * kHarmlessRatio));
  for (Index i = 0; i + 3 <= rows; i += l.y.stride) {
    const auto column = [&](Index j) { return of_pixel[i][j] + of_pixel[i + 1][j] + of_pixel[i + 2][j]; };
    for (Index j = 0; j + 3 <= columns; j += l.x.stride) {
      if (column(j) + column(j + 1) + column(j + 2) < least) return true;
    }
  }
  return false;
}

}  // namespace jdl::winograd
