// How Winograd's method cuts a map into tiles, and where it keeps their points.
#pragma once

#include "cook_toom.h"
#include "layer.h"

namespace jdl::winograd {

// Channels are transformed, and output channels multiplied, this many at a time.
constexpr Index kBand = 64;
using Patch = float[kMaxPoints][kMaxPoints][kBand];
constexpr Index kPatchRow = kMaxPoints * kBand;

inline Index side(const Layer& l, Index tile) { return points_along(tile, l.x.stride); }
inline Index points(const Layer& l) { return side(l, l.tile) * side(l, l.tile); }

struct Tile {
  Index n, y, x, height, width;
};

// Full tiles, and smaller ones where a side is no multiple of the tile. They are numbered right edge,
// full, bottom edge, corner, so that the tiles which use any one point are neighbours.
class Tiling {
 public:
  explicit Tiling(const Layer& l) : tile_(l.tile), stride_(l.x.stride) {
    const Index height = l.out.height << l.pooled, width = l.out.width << l.pooled;
    rows_ = height / tile_, columns_ = width / tile_, bottom_ = height % tile_, right_ = width % tile_;
    full_start_ = right_ ? l.out.batch * rows_ : 0;
    bottom_start_ = full_start_ + l.out.batch * rows_ * columns_;
    corner_start_ = bottom_start_ + (bottom_ ? l.out.batch * columns_ : 0);
    count_ = corner_start_ + (bottom_ && right_ ? l.out.batch : 0);
  }

  Index count() const { return count_; }

  Tile operator[](Index i) const {
    if (i < full_start_) return {i / rows_, i % rows_ * tile_, columns_ * tile_, tile_, right_};
    if (i >= corner_start_) return {i - corner_start_, rows_ * tile_, columns_ * tile_, bottom_, right_};
    if (i >= bottom_start_) {
      i -= bottom_start_;
      return {i / columns_, rows_ * tile_, i % columns_ * tile_, bottom_, tile_};
    }
    i -= full_start_;
    return {i / (rows_ * columns_), i / columns_ % rows_ * tile_, i % columns_ * tile_, tile_, tile_};
  }

  // Returns the tiles [first, end) that use point (i, j).
  std::pair<Index, Index> users(Index i, Index j) const {
    const bool bottom = i < points_along(bottom_, stride_), right = j < points_along(right_, stride_);
    return {right ? 0 : full_start_, !bottom ? bottom_start_ : right ? count_ : corner_start_};
  }

 private:
  Index tile_, stride_, rows_, columns_, bottom_, right_, full_start_, bottom_start_, corner_start_, count_;
};

// Holds a matrix for each of side x side points, with one row per tile. Each is followed by a scale for each row.
struct Stack {
  float* data = nullptr;
  Index side, tiles, stride, point_step;

  Stack(Index side, Index tiles, Index words)
      : side(side),
        tiles(tiles),
        stride(spread(words)),
        point_step(round_up(tiles * (stride + 1), 2 * kCacheLine) + kCacheLine) {}

  Stack placed(float* memory) const {
    Stack stack = *this;
    stack.data = memory;
    return stack;
  }

  Index size() const { return side * side * point_step; }
  Matrix point(Index p) const { return {data + p * point_step, stride}; }
  float* scales(Index p) const { return point(p).row(tiles); }
};

}  // namespace jdl::winograd
