// The sum of each window.
#pragma once

#include "resample.h"

namespace jdl::sum_pool_step {

inline void run(const Layer& l, Team& team, Workspace&) {
  resample::fill(l, team, [](const Layer& l, Index n, Index y, Index x) JDL_INLINED {
    return [window = resample::Window(l, n, y, x)](Index channel, Index count)
               JDL_INLINED { return window.reduce(channel, count, Vec{}, std::plus<>()); };
  });
}

inline constexpr StepKind kKind = {
    "sum_pool",
    resample::check,
    run,
    /*input_gradient=*/nullptr,
    /*kernel_gradient=*/nullptr,
    /*operands=*/nullptr,
    /*pack=*/nullptr,
    /*can_pool=*/false,
    /*can_round=*/false,
};

}  // namespace jdl::sum_pool_step
