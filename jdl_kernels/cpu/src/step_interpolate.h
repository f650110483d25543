// Resizes one axis: each output row, or each column, is a weighted sum of two of the input's.
#pragma once

#include "resample.h"

namespace jdl::interpolate_step {

// The window is 2x1 for rows, and 1x2 for columns.
inline bool is_of_rows(const Layer& l) { return l.y.size == 2; }

// For each output row or column, the kernel holds two of the input's, and the scales hold their weights.
inline Operands operands(const Layer& l) {
  const Index count = 2 * (is_of_rows(l) ? l.out.height : l.out.width);
  return {Dtype::kInt32, count, count};
}

inline void check(const Layer& l, Role role) {
  resample::check(l, role);
  require(is_of_rows(l) ? l.in.width == l.out.width : l.in.height == l.out.height, "the other axis must stay as it is");
}

inline void run(const Layer& l, Team& team, Workspace&) {
  resample::fill(l, team, [](const Layer& l, Index n, Index y, Index x) JDL_INLINED {
    const Index entry = 2 * (is_of_rows(l) ? y : x);
    const auto source = [&](Index which) {
      int32_t place;
      std::memcpy(&place, l.kernel + entry + which, sizeof place);
      const Index at = std::clamp<Index>(place, 0, (is_of_rows(l) ? l.in.height : l.in.width) - 1);
      return is_of_rows(l) ? l.in.pixel(n, at, x) : l.in.pixel(n, y, at);
    };
    const float *const first = source(0), *const second = source(1);
    const float first_weight = l.scales[entry], second_weight = l.scales[entry + 1];
    return [=](Index channel, Index count) JDL_INLINED {
      return load(first + channel, count) * first_weight + load(second + channel, count) * second_weight;
    };
  });
}

inline constexpr StepKind kKind = {
    "interpolate",
    check,
    run,
    /*input_gradient=*/nullptr,
    /*kernel_gradient=*/nullptr,
    operands,
    /*pack=*/nullptr,
    /*can_pool=*/false,
    /*can_round=*/false,
};

}  // namespace jdl::interpolate_step
