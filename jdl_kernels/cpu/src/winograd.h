// 3x3 convolution at stride 1 or 2 by Winograd's method: transform tiles of the input, run one matrix
// product for each point of the transformed tile, and transform back.
#pragma once

#include "cook_toom.h"
#include "gemm.h"
#include "layer.h"
#include "team.h"
#include "workspace.h"

namespace jdl::winograd {

// Channels are transformed, and output channels multiplied, this many at a time.
constexpr Index kBand = 64;
using Patch = float[kMaxPoints][kMaxPoints][kBand];
constexpr Index kPatchRow = kMaxPoints * kBand;

// Packed weights lie in the order of their use: band, point, panel.
inline Index side(const Layer& l, Index tile) { return points_along(tile, l.x.stride); }
inline Index points(const Layer& l) { return side(l, l.tile) * side(l, l.tile); }
inline Index weight_count(const Layer& l) { return (l.tile + 2) * (l.tile + 2); }
inline Index packed_size(const Layer& l) { return weight_count(l) * l.in.channels * round_up(l.out.channels, kLanes); }

inline void pack(const Layer& l, const KernelView& kernel, float* packed, Team& team) {
  const Index depth = l.in.channels, side = l.tile + 2, panels = ceil_div(l.out.channels, kPanel);
  team.run(panels, [&](Index panel, Index) {
    const Index column = panel * kPanel, band = column / kBand * kBand;
    const Index count = std::min(kPanel, l.out.channels - column), width = round_up(count, kLanes);
    const Index point_step = depth * round_up(std::min(kBand, l.out.channels - band), kLanes);
    float* const to = packed + band * depth * weight_count(l) + (column - band) * depth;
    alignas(64) Patch taps, half;
    // Several rows of the panel are done at once, since they are neighbours in the packed weights.
    for (Index k = 0, rows; k < depth; k += rows) {
      rows = std::min(kBand / width, depth - k);
      for (Index tap = 0; tap < 9; ++tap) {
        for (Index r = 0; r < rows; ++r) {
          kernel.copy_filters(taps[tap / 3][tap % 3] + r * width, kernel.at(0, tap / 3, tap % 3, k + r), column, count);
        }
      }
      transform<KernelTransform, StridedKernelTransform>(l.x.stride, l.tile, {taps[0][0], kPatchRow, kBand},
                                                         {half[0][0], kPatchRow, kBand}, 3, rows * width);
      transform<KernelTransform, StridedKernelTransform>(l.x.stride, l.tile, {half[0][0], kBand, kPatchRow},
                                                         {to + k * width, point_step, side * point_step}, side,
                                                         rows * width);
    }
  });
}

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

// Holds a matrix for each point, with one row per tile.
struct Stack {
  float* data;
  Index stride, point_step;

  Stack(Index tiles, Index channels)
      : data(nullptr), stride(spread(channels)), point_step(round_up(tiles * stride, 2 * kCacheLine) + kCacheLine) {}

  Stack placed(float* memory) const {
    Stack stack = *this;
    stack.data = memory;
    return stack;
  }

  Matrix point(Index p) const { return {data + p * point_step, stride}; }
};

inline void transform_input(const Layer& l, const Tile& tile, const Stack& inputs, Index row) {
  const Tensor& in = l.in;
  const Index top = l.y.start(tile.y), left = l.x.start(tile.x), rows = side(l, tile.height),
              columns = side(l, tile.width);
  const bool inside = in.contains(top, left) && in.contains(top + rows - 1, left + columns - 1);
  alignas(64) Patch padded, half;
  for (Index c = 0; c < in.channels; c += kBand) {
    const Index count = std::min(kBand, in.channels - c);
    Lines source{padded[0][0], kPatchRow, kBand};
    if (inside && count >= kLanes) {
      source = {in.pixel(tile.n, top, left) + c, in.width * in.stride, in.stride};
    } else {
      for (Index i = 0; i < rows; ++i) {
        for (Index j = 0; j < columns; ++j) {
          if (in.contains(top + i, left + j)) {
            copy_padded(padded[i][j], in.pixel(tile.n, top + i, left + j) + c, count);
          } else {
            JDL_UNROLL for (Index v = 0; v < kBand; v += kLanes)
              store(padded[i][j] + v, Vec{});
          }
        }
      }
    }
    transform<InputTransform, StridedInputTransform>(l.x.stride, tile.height, source, {half[0][0], kPatchRow, kBand},
                                                     columns, count);
    const Lines target{inputs.point(0).row(row) + c, inputs.point_step, side(l, l.tile) * inputs.point_step};
    transform<InputTransform, StridedInputTransform>(l.x.stride, tile.width, {half[0][0], kBand, kPatchRow}, target,
                                                     rows, count);
  }
}

// Applies the last transform to rows of a tile, and finishes each of its pixels from the registers.
template <typename Transform>
__attribute__((noinline)) void finish_rows(Lines from, Index rows, Index channels, const Epilogue& epilogue,
                                           Index width) {
  for (Index row = 0; row < rows; ++row) {
    for (Index c = 0; c < channels; c += kLanes) {
      Vec in[Transform::kIn], out[Transform::kOut], sums[Transform::kOut][1];
      JDL_UNROLL for (int i = 0; i < Transform::kIn; ++i)
        in[i] = load(from.data + row * from.across + c + i * kBand);
      Transform::apply(in, out);
      const Vec bias = epilogue.bias ? load(epilogue.bias + c, channels - c) : Vec{};
      JDL_UNROLL for (int i = 0; i < Transform::kOut; ++i)
        sums[i][0] = out[i] + bias;
      epilogue.at(row * width, c).write(sums, channels - c);
    }
  }
}

inline void transform_output(const Layer& l, const Tile& tile, const Stack& sums, Index row, Index band, Index count) {
  alignas(64) Patch half, full;
  const Index padded = round_up(count, kLanes);
  const Lines source{sums.point(0).row(row), side(l, l.tile) * sums.point_step, sums.point_step};
  transform<OutputTransform, StridedOutputTransform>(l.x.stride, tile.height, source, {half[0][0], kPatchRow, kBand},
                                                     side(l, tile.width), padded);
  const Lines rows{half[0][0], kBand, kPatchRow};
  const Epilogue epilogue = l.epilogue().at(l.out.index(tile.n, tile.y >> l.pooled, tile.x >> l.pooled), band);
  if (!l.pooled) {
    return with_transform<OutputTransform, StridedOutputTransform>(l.x.stride, tile.width, [&](auto transform) {
      finish_rows<decltype(transform)>(rows, tile.height, count, epilogue, l.out.width);
    });
  }
  transform<OutputTransform, StridedOutputTransform>(l.x.stride, tile.width, rows, {full[0][0], kBand, kPatchRow},
                                                     tile.height, padded);
  for (Index i = 0; i < tile.height / 2; ++i) {
    for (Index j = 0; j < tile.width / 2; ++j) {
      for (Index c = 0; c < count; c += kLanes) {
        const auto corner = [&](int y, int x) { return load(full[2 * i + y][2 * j + x] + c); };
        store(full[i][j] + c, maximum(maximum(corner(0, 0), corner(0, 1)), maximum(corner(1, 0), corner(1, 1))));
      }
    }
    epilogue.at(i * l.out.width, 0).write({full[i][0], kBand}, tile.width / 2, count);
  }
}

// Computes one band of the output for tiles [first, end), whose transformed inputs are ready.
inline void finish_band(const Layer& l, const Tiling& tiling, Index first, Index end, Index band, const Stack& inputs,
                        const Stack& sums) {
  const Index depth = l.in.channels, side = winograd::side(l, l.tile);
  const Index count = std::min(kBand, l.out.channels - band), width = round_up(count, kLanes);
  const float* weights = l.kernel + band * depth * weight_count(l);
  for (Index i = 0, p = 0; i < side; ++i) {
    for (Index j = 0; j < side; ++j, ++p) {
      const auto users = tiling.users(i, j);
      const Index row = std::max(first, users.first) - first, rows = std::min(end, users.second) - first - row;
      if (rows <= 0) continue;
      const Index which = weight_at(i, l.x.stride) * (l.tile + 2) + weight_at(j, l.x.stride);
      multiply({inputs.point(p).at(row, 0)}, weights + which * depth * width, rows, depth, width,
               {sums.point(p).at(row, 0)});
    }
  }
  for (Index t = first; t < end; ++t) transform_output(l, tiling[t], sums, t - first, band, count);
}

inline void run(const Layer& l, Team& team, Workspace& workspace) {
  const Tiling tiling(l);
  const Index tiles = tiling.count(), bands = ceil_div(l.out.channels, kBand);
  // Large weights come from memory, and should come once: then the members share the tiles and split
  // the bands. Small weights stay in cache, and each member takes a few tiles all the way.
  const bool shared = bands >= team.size() && (packed_size(l) > (1 << 21) || tiles < 16 * team.size());
  const Index blocks = shared ? ceil_div(tiles, 96) : team.jobs(tiles, 72);
  const Index max_tiles = ceil_div(tiles, blocks);
  const Stack inputs(max_tiles, l.in.channels), sums(max_tiles, std::min(kBand, l.out.channels));
  const Index inputs_size = points(l) * inputs.point_step, sums_size = points(l) * sums.point_step;
  const Matrix memory = workspace.work.shares(team.size(), sums_size + (shared ? 0 : inputs_size));
  float* const common = shared ? workspace.common.reserve(inputs_size) : nullptr;
  const auto sums_of = [&](Index member) { return sums.placed(memory.row(member)); };
  const auto inputs_of = [&](Index member) { return inputs.placed(shared ? common : memory.row(member) + sums_size); };

  if (!shared) {
    team.run(blocks, [&](Index block, Index member) {
      const Index first = Team::cut(tiles, blocks, block), end = Team::cut(tiles, blocks, block + 1);
      for (Index t = first; t < end; ++t) transform_input(l, tiling[t], inputs_of(member), t - first);
      for (Index band = 0; band < bands; ++band) {
        finish_band(l, tiling, first, end, band * kBand, inputs_of(member), sums_of(member));
      }
    });
    return;
  }
  for (Index block = 0; block < blocks; ++block) {
    const Index first = Team::cut(tiles, blocks, block), end = Team::cut(tiles, blocks, block + 1);
    team.run(end - first, [&](Index row, Index) { transform_input(l, tiling[first + row], inputs_of(0), row); });
    team.run(bands, [&](Index band, Index member) {
      finish_band(l, tiling, first, end, band * kBand, inputs_of(0), sums_of(member));
    });
  }
}

}  // namespace jdl::winograd
