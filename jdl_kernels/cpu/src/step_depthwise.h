// A convolution with one filter per channel.
#pragma once

#include "depthwise.h"
#include "input_gradient.h"
#include "kernel_gradient.h"
#include "step_kind.h"

namespace jdl::depthwise_step {

inline void check(const Layer& l, Role) {
  require(l.in.channels == l.out.channels, "channels differ");
  require(l.groups == l.in.channels, "not depthwise");
}

inline Operands operands(const Layer& l) { return {Dtype::kFloat32, kernel_size(l)}; }

inline void run(const Layer& l, Team& team, Workspace&) { depthwise::run(l, team); }

inline constexpr StepKind kKind = {
    "depthwise",         check, run, input_gradient::run_depthwise, kernel_gradient::run_depthwise, operands,
    /*pack=*/nullptr,
    /*can_pool=*/false,
    /*can_round=*/false,
};

}  // namespace jdl::depthwise_step
