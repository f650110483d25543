// An ungrouped 3x3 convolution, by Winograd's method.
#pragma once

#include "input_gradient.h"
#include "kernel_gradient.h"
#include "step_kind.h"
#include "winograd.h"

namespace jdl::winograd_step {

inline void check(const Layer& l, Role role) {
  for (const Axis& a : {l.y, l.x}) require(a.size == 3 && a.dilation == 1, "not 3x3");
  require(l.y.stride == l.x.stride && l.x.stride <= (role == Role::kOutput ? 2 : 1), "bad stride for Winograd");
  const Index max_tile = l.x.stride == 1 ? winograd::kMaxTile : winograd::kMaxStridedTile;
  require(l.groups == 1 && within(l.tile, 1, max_tile) && !(l.pooled && l.tile % 2), "bad tile");
  require(l.product == Product::kFloat32 || (is_integer(l.product) && values_per_word(l.product) == 2),
          "Winograd's method takes float32 or int16");
}

inline Operands operands(const Layer& l) {
  return {dtype_of(l.product), winograd::packed_size(l), winograd::scale_count(l)};
}

inline void run(const Layer& l, Team& team, Workspace& workspace) { winograd::run(l, team, workspace); }

inline constexpr StepKind kKind = {
    "winograd",         check,          run, input_gradient::run_winograd, kernel_gradient::run_winograd,
    operands,           winograd::pack,
    /*can_pool=*/true,
    /*can_round=*/true,
};

}  // namespace jdl::winograd_step
