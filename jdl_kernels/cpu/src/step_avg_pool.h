// The mean of each window. Padded cells are not counted.
#pragma once

#include "resample.h"
#include "step_kind.h"

namespace jdl::avg_pool_step {

inline void check(const Layer& l, Role) { require(l.in.channels == l.out.channels, "channels differ"); }

inline void run(const Layer& l, Team& team, Workspace&) {
  resample::fill(l, team, [&](const Cursor& at, Index channel, Index count, float* to) {
    const Index top = std::max<Index>(l.y.start(at.y), 0), bottom = std::min(l.y.start(at.y) + l.y.size, l.in.height);
    const Index left = std::max<Index>(l.x.start(at.x), 0), right = std::min(l.x.start(at.x) + l.x.size, l.in.width);
    for (Index c = 0; c < count; c += kLanes) {
      Vec sum{};
      for (Index y = top; y < bottom; ++y) {
        for (Index x = left; x < right; ++x) sum += load(l.in.pixel(at.n, y, x) + channel + c, count - c);
      }
      store(to + c, sum / (float(bottom - top) * float(right - left)));
    }
  });
}

inline constexpr StepKind kKind = {
    "avg_pool",
    check,
    run,
    /*input_gradient=*/nullptr,
    /*kernel_gradient=*/nullptr,
    /*packed_size=*/nullptr,
    /*pack=*/nullptr,
    /*can_pool=*/false,
};

}  // namespace jdl::avg_pool_step
