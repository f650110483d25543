// Repeats each pixel `stride` times along each axis.
#pragma once

#include "resample.h"
#include "step_kind.h"

namespace jdl::upsample_step {

inline void check(const Layer& l, Role) {
  require(l.in.channels == l.out.channels, "channels differ");
  require(l.out.height == l.in.height * l.y.stride && l.out.width == l.in.width * l.x.stride, "bad upsample");
}

// At stride 1 this is the epilogue alone: a copy, an activation or a sum.
inline void run(const Layer& l, Team& team, Workspace&) {
  resample::fill(l, team, [&](const Cursor& at, Index channel, Index count, float* to) {
    copy_padded(to, l.in.pixel(at.n, at.y / l.y.stride, at.x / l.x.stride) + channel, count);
  });
}

inline constexpr StepKind kKind = {
    "upsample",
    check,
    run,
    /*input_gradient=*/nullptr,
    /*kernel_gradient=*/nullptr,
    /*packed_size=*/nullptr,
    /*pack=*/nullptr,
    /*can_pool=*/false,
};

}  // namespace jdl::upsample_step
