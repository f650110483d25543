// The maximum of each window. Padded cells are ignored.
#pragma once

#include <limits>

#include "resample.h"

namespace jdl::max_pool_step {

inline void run(const Layer& l, Team& team, Workspace&) {
  resample::fill(l, team, [](const Layer& l, Index n, Index y, Index x) JDL_INLINED {
    return [window = resample::Window(l, n, y, x)](Index channel, Index count) JDL_INLINED {
      const Vec lowest = splat(-std::numeric_limits<float>::infinity());
      return window.reduce(channel, count, lowest, [](Vec a, Vec b) { return maximum(a, b); });
    };
  });
}

// Gives the cotangent of one window to the first of its maxima. `l.kernel` holds the pool's input.
inline void unpool_window(const Layer& l, Index n, Index y, Index x, Index first_channel, Index end_channel) {
  const Index top = std::max<Index>(l.y.start(y), 0), bottom = std::min(l.y.start(y) + l.y.size, l.in.height);
  const Index left = std::max<Index>(l.x.start(x), 0), right = std::min(l.x.start(x) + l.x.size, l.in.width);
  const auto each_cell = [&](Index c, const auto& visit) {
    for (Index i = top; i < bottom; ++i) {
      for (Index j = left; j < right; ++j) visit(l.in.index(n, i, j) * l.in.channels + c);
    }
  };
  for (Index c = first_channel; c < end_channel; c += kLanes) {
    const Index count = end_channel - c;
    Vec best = splat(-std::numeric_limits<float>::infinity()), unspent = load(l.out.pixel(n, y, x) + c, count);
    each_cell(c, [&](Index at) { best = maximum(best, load(l.kernel + at, count)); });
    each_cell(c, [&](Index at) {
      const Vec value = load(l.kernel + at, count);
      const auto wins = (value == best) | (value != value);
      store(l.in.data + at, load(l.in.data + at, count) + (wins ? unspent : Vec{}), count);
      unspent = wins ? Vec{} : unspent;
    });
  }
}

inline void gradient(const Layer& l, Team& team, Workspace&) {
  // No two jobs may write the same cell: they split the rows if windows allow it, and else the channels.
  const bool by_rows = l.y.size <= l.y.stride;
  const Index parts = by_rows ? l.out.height : ceil_div(l.in.channels, 4 * kCacheLine);
  team.run(l.in.batch * parts, [&](Index job, Index) {
    const Index n = job / parts, part = job % parts;
    const Index first = by_rows ? part : 0, end = by_rows ? part + 1 : l.out.height;
    const Index channel = by_rows ? 0 : part * 4 * kCacheLine;
    const Index end_channel = by_rows ? l.in.channels : std::min(l.in.channels, channel + 4 * kCacheLine);
    const auto boundary = [&](Index y) {
      return y == l.out.height ? l.in.height : std::clamp<Index>(l.y.start(y), 0, l.in.height);
    };
    for (Index p = l.in.index(n, boundary(first), 0); p < l.in.index(n, boundary(end), 0); ++p) {
      for (Index c = channel; c < end_channel; c += kLanes) store(l.in.row(p) + c, Vec{}, end_channel - c);
    }
    for (Index y = first; y < end; ++y) {
      for (Index x = 0; x < l.out.width; ++x) unpool_window(l, n, y, x, channel, end_channel);
    }
  });
}

inline constexpr StepKind kKind = {
    "max_pool",
    resample::check,
    run,
    gradient,
    /*kernel_gradient=*/nullptr,
    /*operands=*/nullptr,
    /*pack=*/nullptr,
    /*can_pool=*/false,
    /*can_round=*/false,
};

}  // namespace jdl::max_pool_step
