// Resizes one axis: each output row, or each column, is a weighted sum of two of the input's.
#pragma once

#include "resample.h"

namespace jdl::interpolate_step {

// The kernel is a table of these, one for each output row or column.
struct Blend {
  float first, second, first_weight, second_weight;
};

// The window is 2x1 for rows, and 1x2 for columns.
inline bool is_of_rows(const Layer& l) { return l.y.size == 2; }
inline Index table_size(const Layer& l) { return (is_of_rows(l) ? l.out.height : l.out.width) * 4; }

inline void check(const Layer& l, Role role) {
  resample::check(l, role);
  require(is_of_rows(l) ? l.in.width == l.out.width : l.in.height == l.out.height, "the other axis must stay as it is");
}

inline void run(const Layer& l, Team& team, Workspace&) {
  resample::fill(l, team, [](const Layer& l, Index n, Index y, Index x) JDL_INLINED {
    Blend blend;
    std::memcpy(&blend, l.kernel + (is_of_rows(l) ? y : x) * 4, sizeof blend);
    const auto source = [&](float place) {
      const Index last = (is_of_rows(l) ? l.in.height : l.in.width) - 1;
      const Index at = place < float(last) ? Index(std::max(place, 0.f)) : last;
      return is_of_rows(l) ? l.in.pixel(n, at, x) : l.in.pixel(n, y, at);
    };
    return [blend, first = source(blend.first), second = source(blend.second)](Index channel, Index count) JDL_INLINED {
      return load(first + channel, count) * blend.first_weight + load(second + channel, count) * blend.second_weight;
    };
  });
}

inline constexpr StepKind kKind = {
    "interpolate",
    check,
    run,
    /*input_gradient=*/nullptr,
    /*kernel_gradient=*/nullptr,
    table_size,
    /*pack=*/nullptr,
    /*can_pool=*/false,
    /*can_round=*/false,
};

}  // namespace jdl::interpolate_step
