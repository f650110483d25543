// 3x3 convolution at stride 1 or 2 by Winograd's method: transform tiles of the input, run one matrix
// product for each point of the transformed tile, and transform back.
#pragma once

#include "winograd_inputs.h"
#include "workspace.h"

namespace jdl::winograd {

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

inline Epilogue epilogue_of(const Layer& l, const Tile& tile, Index band) {
  return l.epilogue().at(l.out.index(tile.n, tile.y >> l.pooled, tile.x >> l.pooled), band);
}

// Finishes `count` filters of a tile whose sums lie in memory.
inline void finish_patch(const Layer& l, const Tile& tile, Patch& full, Index band, Index count) {
  for (Index i = 0; i < tile.height >> l.pooled; ++i) {
    for (Index j = 0; j < tile.width / 2 && l.pooled; ++j) {
      for (Index c = 0; c < count; c += kLanes) {
        const auto corner = [&](int y, int x) { return load(full[2 * i + y][2 * j + x] + c); };
        store(full[i][j] + c, maximum(maximum(corner(0, 0), corner(0, 1)), maximum(corner(1, 0), corner(1, 1))));
      }
    }
    epilogue_of(l, tile, band).at(i * l.out.width, 0).write({full[i][0], kBand}, tile.width >> l.pooled, count);
  }
}

inline void transform_output(const Layer& l, const Tile& tile, const Stack& sums, Index row, Index band, Index count) {
  alignas(64) Patch half, full;
  const Index padded = round_up(count, kLanes);
  const Lines source{sums.point(0).row(row), sums.side * sums.point_step, sums.point_step};
  transform<OutputTransform, StridedOutputTransform>(l.x.stride, tile.height, source, {half[0][0], kPatchRow, kBand},
                                                     side(l, tile.width), padded);
  const Lines rows{half[0][0], kBand, kPatchRow};
  if (!l.pooled) {
    return with_transform<OutputTransform, StridedOutputTransform>(l.x.stride, tile.width, [&](auto transform) {
      finish_rows<decltype(transform)>(rows, tile.height, count, epilogue_of(l, tile, band), l.out.width);
    });
  }
  transform<OutputTransform, StridedOutputTransform>(l.x.stride, tile.width, rows, {full[0][0], kBand, kPatchRow},
                                                     tile.height, padded);
  finish_patch(l, tile, full, band, count);
}

// Multiplies `rows` rows of point (i, j), from `row` on, by the weights of one band.
inline void multiply_point(const Layer& l, const Stack& inputs, Index i, Index j, Index row, Index rows, Index band,
                           const Stack& sums) {
  const Index p = i * inputs.side + j;
  Weights right = weights(l, band, i, j);
  if (is_integer(l.product)) right.row_scales = inputs.scales(p) + row;
  multiply({inputs.point(p).at(row, 0)}, right, rows, depth(l), std::min(kBand, padded_filters(l) - band),
           {sums.point(p).at(row, 0)});
}

// Multiplies one point of tiles [first, end), whose transformed inputs are ready, by the weights of one band.
inline void multiply_users(const Layer& l, const Tiling& tiling, Index first, Index end, Index point, Index band,
                           const Stack& inputs, const Stack& sums) {
  const Index i = point / inputs.side, j = point % inputs.side;
  const auto users = tiling.users(i, j);
  const Index row = std::max(first, users.first) - first, rows = std::min(end, users.second) - first - row;
  if (rows > 0) multiply_point(l, inputs, i, j, row, rows, band, sums);
}

// Computes one band of the output for those tiles.
inline void finish_band(const Layer& l, const Tiling& tiling, Index first, Index end, Index band, const Stack& inputs,
                        const Stack& sums) {
  for (Index point = 0; point < points(l); ++point) multiply_users(l, tiling, first, end, point, band, inputs, sums);
  const Index count = std::min(kBand, l.out.channels - band);
  for (Index t = first; t < end; ++t) transform_output(l, tiling[t], sums, t - first, band, count);
}

// Computes tiles again, with each pixel as a tile of its own. Such a tile reads only its own window, uses the first
// three weights along each axis, and is the plain sum of its nine points.
inline void redo_by_pixels(const Layer& l, const std::vector<Tile>& tiles, Team& team, Scratch& scratch) {
  constexpr float kHeadroom = 256;  // keeps the transform of the largest floats finite
  const Stack shapes[] = {{3, l.tile * l.tile, depth(l)}, {3, l.tile * l.tile, kBand}};
  const Matrix memory = scratch.shares(team.size(), shapes[0].size() + shapes[1].size() + staging_size(l));
  team.run(tiles.size(), [&](Index job, Index member) {
    const Tile& tile = tiles[job];
    const Stack inputs = shapes[0].placed(memory.row(member)), sums = shapes[1].placed(inputs.data + inputs.size());
    const Index pixels = tile.height * tile.width;
    for (Index i = 0; i < pixels; ++i) {
      const Tile pixel{tile.n, tile.y + i / tile.width, tile.x + i % tile.width, 1, 1};
      place_input(l, pixel, inputs, i, sums.data + sums.size(), 1 / kHeadroom);
    }
    for (Index band = 0; band < l.out.channels; band += kBand) {
      const Index count = std::min(kBand, l.out.channels - band);
      for (Index p = 0; p < 9; ++p) multiply_point(l, inputs, p / 3, p % 3, 0, pixels, band, sums);
      alignas(64) Patch full;
      for (Index i = 0; i < pixels; ++i) {
        for (Index c = 0; c < count; c += kLanes) {
          Vec sum{};
          for (Index p = 0; p < 9; ++p) sum += load(sums.point(p).row(i) + c);
          store(full[i / tile.width][i % tile.width] + c, sum * kHeadroom);
        }
      }
      finish_patch(l, tile, full, band, count);
    }
  });
}

// One run of a layer. It shares out its work in the way that suits its number of tiles and of weights.
class Run {
 public:
  Run(const Layer& l, Team& team, Workspace& workspace)
      : l_(l),
        team_(team),
        workspace_(workspace),
        tiling_(l),
        tiles_(tiling_.count()),
        bands_(ceil_div(l.out.channels, kBand)),
        weight_(mean_square_length(l)),
        outlying_(tiles_) {}

  void compute() {
    // A product needs some tiles to pay for reading its weights, and more if those do not stay in cache.
    const Index min_tiles = packed_size(l_) <= 1 << 19 ? 10 : 16;
    const Index members = team_.size(), most_blocks = std::max<Index>(tiles_ / min_tiles, 1);
    if (bands_ >= members && packed_size(l_) > 1 << 21) {
      // Large weights come from memory, and should come once.
      const Index waves = ceil_div(tiles_, 96);
      for (Index i = 0; i < waves; ++i) by_bands(Team::cut(tiles_, waves, i), Team::cut(tiles_, waves, i + 1), 1);
    } else if (most_blocks * bands_ < members) {
      by_points();
    } else if (most_blocks < members) {
      by_bands(0, tiles_, std::max(ceil_div(tiles_, 96), std::min(most_blocks, ceil_div(members, bands_))));
    } else {
      by_blocks(team_.jobs(tiles_, kLanes == 16 ? 48 : 72));
    }
    std::vector<Tile> spoiled;
    for (Index t = 0; t < tiles_; ++t) {
      if (outlying_[t]) spoiled.push_back(tiling_[t]);
    }
    if (!spoiled.empty()) redo_by_pixels(l_, spoiled, team_, workspace_.work);
  }

 private:
  Stack inputs_for(Index tiles) const { return {side(l_, l_.tile), tiles, depth(l_)}; }
  Stack sums_for(Index tiles) const { return {side(l_, l_.tile), tiles, std::min(kBand, l_.out.channels)}; }

  void start_tile(Index t, const Stack& inputs, Index row, float* staging) {
    const Tile tile = tiling_[t];
    if (is_outlying(l_, tile, place_input(l_, tile, inputs, row, staging), weight_)) outlying_[t] = true;
  }

  // Each member takes a few tiles all the way, in its own cache.
  void by_blocks(Index blocks) {
    const Stack inputs = inputs_for(ceil_div(tiles_, blocks)), sums = sums_for(inputs.tiles);
    const Matrix memory = workspace_.work.shares(team_.size(), inputs.size() + std::max(sums.size(), staging_size(l_)));
    team_.run(blocks, [&](Index block, Index member) {
      const Index first = Team::cut(tiles_, blocks, block), end = Team::cut(tiles_, blocks, block + 1);
      const Stack own = inputs.placed(memory.row(member));
      float* const rest = own.data + own.size();
      for (Index t = first; t < end; ++t) start_tile(t, own, t - first, rest);
      for (Index band = 0; band < bands_; ++band)
        finish_band(l_, tiling_, first, end, band * kBand, own, sums.placed(rest));
    });
  }

  // The inputs of tiles [first, end) are transformed for all members. Then each band of each block is a job.
  void by_bands(Index first, Index end, Index blocks) {
    const Index size = ceil_div(end - first, blocks);
    blocks = ceil_div(end - first, size);
    const Stack inputs = inputs_for(size), sums = sums_for(size);
    const Matrix memory = workspace_.work.shares(team_.size(), std::max(sums.size(), staging_size(l_)));
    const Matrix common = workspace_.common.shares(blocks, inputs.size());
    team_.run(end - first, [&](Index i, Index member) {
      start_tile(first + i, inputs.placed(common.row(i / size)), i % size, memory.row(member));
    });
    team_.run(blocks * bands_, [&](Index job, Index member) {
      const Index block = job / bands_, start = first + block * size;
      finish_band(l_, tiling_, start, std::min(end, start + size), job % bands_ * kBand,
                  inputs.placed(common.row(block)), sums.placed(memory.row(member)));
    });
  }

  // With too few tiles and bands for the team, each point's product is a job.
  void by_points() {
    const Index blocks = ceil_div(tiles_, kMaxRows);
    for (Index block = 0; block < blocks; ++block) {
      const Index first = Team::cut(tiles_, blocks, block), count = Team::cut(tiles_, blocks, block + 1) - first;
      const Stack shape = inputs_for(count), sums = sums_for(count);
      const Stack inputs = shape.placed(workspace_.common.reserve(shape.size() + bands_ * sums.size()));
      const Matrix memory = workspace_.work.shares(team_.size(), std::max(kCacheLine, staging_size(l_)));
      const auto sums_of = [&](Index band) { return sums.placed(inputs.data + inputs.size() + band * sums.size()); };
      team_.run(count, [&](Index row, Index member) { start_tile(first + row, inputs, row, memory.row(member)); });
      team_.run(points(l_) * bands_, [&](Index job, Index) {
        const Index band = job % bands_;
        multiply_users(l_, tiling_, first, first + count, job / bands_, band * kBand, inputs, sums_of(band));
      });
      team_.run(count * bands_, [&](Index job, Index) {
        const Index row = job / bands_, band = job % bands_ * kBand;
        transform_output(l_, tiling_[first + row], sums_of(job % bands_), row, band,
                         std::min(kBand, l_.out.channels - band));
      });
    }
  }

  const Layer& l_;
  Team& team_;
  Workspace& workspace_;
  const Tiling tiling_;
  const Index tiles_, bands_;
  const float weight_;
  std::vector<char> outlying_;
};

inline void run(const Layer& l, Team& team, Workspace& workspace) { Run(l, team, workspace).compute(); }

}  // namespace jdl::winograd
