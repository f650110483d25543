// The gradient of a convolution for its kernel: `out` holds the cotangent, and the result is HWIO.
#pragma once

#include <numeric>

#include "direct.h"
#include "winograd.h"

namespace jdl::kernel_gradient {

// The sum over pixels or tiles is cut into chunks, and the kernel into pieces; each pair is one job.
// Every chunk has sums of its own, added in order at the end, so no result depends on who ran what.
// job(piece, first item, end item, sums, member) adds to the sums.
template <typename Job>
void accumulate(const Layer& l, Index pieces, Index items, Index min_items, float* result, Team& team, Scratch& scratch,
                const Job& job) {
  const Index size = direct::depth(l) * l.out.channels, step = round_up(size, kCacheLine);
  const bool balanced = pieces % team.size() == 0 || pieces >= 8 * team.size();
  const Index wanted = size <= 1 << 14 ? 4 * team.size() : balanced ? 1 : team.size() / std::gcd(pieces, team.size());
  const Index chunks = std::min(wanted, ceil_div(items, min_items));
  float* const others = scratch.reserve((chunks - 1) * step);
  const auto sums_of = [&](Index chunk) { return chunk ? others + (chunk - 1) * step : result; };

  team.run_ranges(size, 1 << 14, [&](Index first, Index end, Index) {
    for (Index chunk = 0; chunk < chunks; ++chunk) std::fill(sums_of(chunk) + first, sums_of(chunk) + end, 0.f);
  });
  team.run(chunks * pieces, [&](Index i, Index member) {
    const Index chunk = i / pieces;
    job(i % pieces, Team::cut(items, chunks, chunk), Team::cut(items, chunks, chunk + 1), sums_of(chunk), member);
  });
  team.run_ranges(size, 1 << 12, [&](Index first, Index end, Index) {
    for (Index chunk = 1; chunk < chunks; ++chunk) {
      for (Index i = first; i < end; i += kLanes) {
        store(result + i, load(result + i, end - i) + load(sums_of(chunk) + i, end - i), end - i);
      }
    }
  });
}

// Calls f(first, end) for equal blocks of at most `max_items` items.
template <typename F>
void in_blocks(Index first, Index end, Index max_items, const F& f) {
  const Index blocks = ceil_div(end - first, max_items);
  for (Index b = 0; b < blocks; ++b) {
    f(first + Team::cut(end - first, blocks, b), first + Team::cut(end - first, blocks, b + 1));
  }
}

inline Epilogue adding_to(Matrix sums) { return {sums, nullptr, Activation::kLinear, sums}; }

inline void run_direct(const Layer& l, float* result, Team& team, Workspace& workspace) {
  constexpr Index kPixels = 128, kMaxChannels = 256;
  const Index channels = l.in.channels / l.groups, count = direct::columns(l);
  // A piece is a whole window if that is small, and else some channels of one tap.
  const bool whole = direct::depth(l) <= 2 * kMaxChannels;
  const Index taps = whole ? 1 : l.y.size * l.x.size, bands = whole ? 1 : ceil_div(channels, kMaxChannels);
  const Index stride = round_up(whole ? direct::depth(l) : kMaxChannels, 2 * kCacheLine) + kCacheLine;
  const Index own = kPixels * stride + kCacheLine;
  const Matrix memory = workspace.work.shares(team.size(), own);

  const auto job = [&](Index piece, Index first_pixel, Index end_pixel, float* sums, Index member) {
    const Index band = piece % bands, tap = piece / bands % taps, group = piece / bands / taps;
    const Index channel = Team::cut(channels, bands, band);
    Layer part = l;
    part.groups = 1;
    part.in.data += group * channels + channel, part.in.channels = Team::cut(channels, bands, band + 1) - channel;
    if (!whole) {
      part.y = {1, l.y.stride, 1, l.y.before - tap / l.x.size * l.y.dilation};
      part.x = {1, l.x.stride, 1, l.x.before - tap % l.x.size * l.x.dilation};
    }
    const Matrix target = Matrix{sums, l.out.channels}.at(tap * channels + channel, group * count);
    const bool in_place = direct::is_pointwise(part) && l.in.stride % 64 != 0;
    in_blocks(first_pixel, end_pixel, kPixels, [&](Index first, Index end) {
      const Matrix windows = in_place ? part.in.at(first, 0) : Matrix{memory.row(member), stride};
      if (!in_place) direct::gather<1>(part, 0, first, end, windows);
      multiply_transposed(windows, l.out.at(first, group * count), end - first, direct::depth(part), count,
                          adding_to(target));
    });
  };
  accumulate(l, l.groups * taps * bands, l.out.pixels(), kPixels, result, team, workspace.weights, job);
}

inline void transform_cotangent(const Layer& l, const winograd::Tile& tile, Index band, Index count,
                                const winograd::Stack& stack, Index row) {
  using namespace winograd;
  alignas(64) Patch padded, half;
  Lines source{l.out.pixel(tile.n, tile.y, tile.x) + band, l.out.width * l.out.stride, l.out.stride};
  if (count % kLanes) {
    for (Index i = 0; i < tile.height; ++i) {
      for (Index j = 0; j < tile.width; ++j) {
        copy_padded(padded[i][j], source.data + i * source.along + j * source.across, count);
      }
    }
    source = {padded[0][0], kPatchRow, kBand}, count = round_up(count, kLanes);
  }
  transform<CotangentTransform>(tile.height, source, {half[0][0], kPatchRow, kBand}, tile.width, count);
  const Lines target{stack.point(0).row(row), stack.point_step, (l.tile + 2) * stack.point_step};
  transform<CotangentTransform>(tile.width, {half[0][0], kBand, kPatchRow}, target, tile.height + 2, count);
}

// Takes the gradient of one channel's transformed weights back to its nine taps, and adds it there.
inline void add_taps(const Layer& l, const winograd::Stack& products, Index row, Index count, Matrix taps) {
  using namespace winograd;
  alignas(64) Patch half, full;
  const Lines source{products.point(0).row(row), (l.tile + 2) * products.point_step, products.point_step};
  transform<GradientTransform>(l.tile, source, {half[0][0], kPatchRow, kBand}, l.tile + 2, count);
  transform<GradientTransform>(l.tile, {half[0][0], kBand, kPatchRow}, {full[0][0], kBand, 3 * kBand}, 3, count);
  adding_to(taps).write({full[0][0], kBand}, 9, count);
}

inline void run_winograd(const Layer& l, float* result, Team& team, Workspace& workspace) {
  using namespace winograd;
  constexpr Index kTiles = 96, kMaxChannels = 256, kRows = 48;
  const Tiling tiling(l);
  const Index channels = l.in.channels, side = l.tile + 2, width = std::min(kBand, l.out.channels);
  // Where tiles are few, the members share out the channels instead.
  const bool by_channels = tiling.count() < kTiles * team.size() && channels >= 64 * team.size();
  const Index pieces = round_up(ceil_div(channels, kMaxChannels), by_channels ? team.size() : 1);
  const auto start = [&](Index piece) {
    return std::min(channels, Team::cut(ceil_div(channels, kCacheLine), pieces, piece) * kCacheLine);
  };
  // Rows are an odd number of cache lines apart, since the product walks down the columns.
  const auto odd = [](Index floats) { return round_up(floats, 2 * kCacheLine) + kCacheLine; };
  const Stack shapes[] = {{side, kTiles, odd(start(1))}, {side, kTiles, odd(width)}, {side, kRows, width}};
  const Index own = shapes[0].size() + shapes[1].size() + shapes[2].size();
  const Matrix memory = workspace.work.shares(team.size(), own);

  // No-data inputs must add nothing where the loss gives their windows no cotangent. The direct sum that ensures it is
  // slow, so this small weight keeps ordinary peaks from counting.
  constexpr float kWeight = 1.f / 128;
  std::atomic<bool> spoiled{false};
  const auto job = [&](Index piece, Index first_tile, Index end_tile, float* sums, Index member) {
    const Stack inputs = shapes[0].placed(memory.row(member));
    const Stack cotangents = shapes[1].placed(inputs.point(points(l)).data);
    const Stack products = shapes[2].placed(cotangents.point(points(l)).data);
    Layer part = l;
    part.in.data += start(piece), part.in.channels = start(piece + 1) - start(piece);
    in_blocks(first_tile, end_tile, kTiles, [&](Index first, Index end) {
      for (Index t = first; t < end; ++t) {
        const float squares = place_input(part, tiling[t], inputs, t - first, nullptr);
        if (is_outlying(part, tiling[t], squares, kWeight)) spoiled = true;
      }
      for (Index band = 0; band < l.out.channels; band += kBand) {
        const Index count = std::min(kBand, l.out.channels - band), padded = round_up(count, kLanes);
        for (Index t = first; t < end; ++t) transform_cotangent(l, tiling[t], band, count, cotangents, t - first);
        in_blocks(0, part.in.channels, kRows, [&](Index channel, Index end_channel) {
          for (Index p = 0; p < points(l); ++p) {
            const auto users = tiling.users(p / side, p % side);
            const Index row = std::max(first, users.first) - first, depth = std::min(end, users.second) - first - row;
            if (depth <= 0) {
              std::fill_n(products.point(p).data, products.point_step, 0.f);
              continue;
            }
            multiply_transposed(inputs.point(p).at(row, channel), cotangents.point(p).at(row, 0), depth,
                                end_channel - channel, padded, {products.point(p)});
          }
          for (Index c = channel; c < end_channel; ++c) {
            float* const first_tap = sums + (start(piece) + c) * l.out.channels + band;
            add_taps(l, products, c - channel, count, {first_tap, channels * l.out.channels});
          }
        });
      }
    });
  };
  accumulate(l, pieces, tiling.count(), kTiles / 2, result, team, workspace.weights, job);
  if (spoiled) run_direct(l, result, team, workspace);
}

// Sums a[x] * b[x] along a row, in several chains since each addition waits for the last.
JDL_INLINE Vec dot_pixels(Matrix a, Matrix b, Index pixels, Index count) {
  Vec sums[4] = {};
  Index x = 0;
  for (; x + 4 <= pixels; x += 4) {
    JDL_UNROLL for (int i = 0; i < 4; ++i)
      sums[i] += load(a.row(x + i), count) * load(b.row(x + i), count);
  }
  for (; x < pixels; ++x) sums[0] += load(a.row(x), count) * load(b.row(x), count);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

inline void run_depthwise(const Layer& l, float* result, Team& team, Workspace& workspace) {
  const Index channels = l.in.channels, whole = channels / kLanes * kLanes;
  const auto job = [&](Index, Index first_row, Index end_row, float* sums, Index) {
    for (Index row = first_row; row < end_row; ++row) {
      const Index n = row / l.out.height, y = row % l.out.height;
      for (Index j = 0; j < l.x.size; ++j) {
        const auto [first, end] = l.x.outputs_inside(j, l.in.width, l.out.width);
        for (Index i = 0; i < l.y.size && first < end; ++i) {
          const Index in_y = l.y.start(y) + i * l.y.dilation;
          if (in_y < 0 || in_y >= l.in.height) continue;
          const Matrix a{l.in.pixel(n, in_y, l.x.start(first) + j * l.x.dilation), channels * l.x.stride};
          const Matrix b{l.out.pixel(n, y, first), channels};
          float* const to = sums + (i * l.x.size + j) * channels;
          for (Index c = 0; c < whole; c += kLanes) {
            store(to + c, load(to + c) + dot_pixels(a.at(0, c), b.at(0, c), end - first, kLanes));
          }
          if (const Index rest = channels - whole) {
            store(to + whole, load(to + whole, rest) + dot_pixels(a.at(0, whole), b.at(0, whole), end - first, rest),
                  rest);
          }
        }
      }
    }
  };
  accumulate(l, 1, l.out.batch * l.out.height, 4, result, team, workspace.weights, job);
}

}  // namespace jdl::kernel_gradient
