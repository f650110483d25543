// Any convolution, as a matrix product over gathered windows.
#pragma once

#include "direct.h"
#include "input_gradient.h"
#include "kernel_gradient.h"
#include "step_kind.h"

namespace jdl::direct_step {

inline void check(const Layer& l, Role) {
  require(l.groups == 1 || !direct::is_encoded(l), "a grouped convolution takes only plain floats");
  require(l.product == Product::kFloat32 || is_integer(l.product) == bool(l.rounding), "only integers are rounded");
  if (!is_integer(l.product)) return;
  require(l.rounding.high - l.rounding.low <= 255, "there are more than 256 levels");
  require(l.y.size * l.x.size * l.in.channels <= 1 << 16, "a sum of so many bytes could overflow");
}

inline Operands operands(const Layer& l) {
  return {dtype_of(l.product), direct::packed_size(l), direct::scale_count(l)};
}

inline void run(const Layer& l, Team& team, Workspace& workspace) { direct::run(l, team, workspace.work); }

inline constexpr StepKind kKind = {
    "direct",           check, run, input_gradient::run_direct, kernel_gradient::run_direct, operands, direct::pack,
    /*can_pool=*/true,
    /*can_round=*/true,
};

}  // namespace jdl::direct_step
