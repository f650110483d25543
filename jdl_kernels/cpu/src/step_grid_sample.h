// Bilinear sampling of a map that is surrounded by zeros. The kernel holds an (x, y) for each output pixel, and the
// scales turn those into pixels: x's factor and offset, and then y's.
#pragma once

#include <cmath>

#include "resample.h"

namespace jdl::grid_sample_step {

inline Operands operands(const Layer& l) { return {Dtype::kFloat32, 2 * l.out.pixels(), 4}; }

// The pixel before a position, and the weight of the one after it. A NaN has a pixel outside the map.
struct Neighbours {
  Index first;
  float share;

  JDL_INLINE Neighbours(float position, Index length) {
    const float before = std::floor(position);
    first = before >= -1 && before < float(length) ? Index(before) : -2;
    share = position - before;
  }
};

inline void run(const Layer& l, Team& team, Workspace&) {
  resample::fill(l, team, [](const Layer& l, Index n, Index y, Index x) JDL_INLINED {
    const float* const point = l.kernel + 2 * l.out.index(n, y, x);
    const Neighbours across(point[0] * l.scales[0] + l.scales[1], l.in.width);
    const Neighbours down(point[1] * l.scales[2] + l.scales[3], l.in.height);
    return [&l, n, across, down](Index channel, Index count) JDL_INLINED {
      const auto cell = [&](Index row, Index column) JDL_INLINED {
        return l.in.contains(row, column) ? load(l.in.pixel(n, row, column) + channel, count) : Vec{};
      };
      const auto blend = [&](Index row) JDL_INLINED {
        return cell(row, across.first) * (1 - across.share) + cell(row, across.first + 1) * across.share;
      };
      return blend(down.first) * (1 - down.share) + blend(down.first + 1) * down.share;
    };
  });
}

inline constexpr StepKind kKind = {
    "grid_sample",
    resample::check,
    run,
    /*input_gradient=*/nullptr,
    /*kernel_gradient=*/nullptr,
    operands,
    /*pack=*/nullptr,
    /*can_pool=*/false,
    /*can_round=*/false,
};

}  // namespace jdl::grid_sample_step
