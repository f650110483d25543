// Any convolution, as a matrix product over gathered windows.
#pragma once

#include "direct.h"
#include "input_gradient.h"
#include "kernel_gradient.h"
#include "step_kind.h"

namespace jdl::direct_step {

inline void check(const Layer&, Role) {}

inline void run(const Layer& l, Team& team, Workspace& workspace) { direct::run(l, team, workspace.work); }

inline constexpr StepKind kKind = {
    "direct",
    check,
    run,
    input_gradient::run_direct,
    kernel_gradient::run_direct,
    direct::packed_size,
    direct::pack,
    /*can_pool=*/true,
};

}  // namespace jdl::direct_step
