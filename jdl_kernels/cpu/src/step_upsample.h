// Repeats each pixel `stride` times along each axis.
#pragma once

#include "resample.h"
#include "words.h"

namespace jdl::upsample_step {

inline bool is_elementwise(const Layer& l) { return l.y.stride * l.x.stride == 1; }

inline void check(const Layer& l, Role role) {
  if (!is_elementwise(l)) resample::check(l, role);
  require(l.product == Product::kFloat32 && (is_elementwise(l) || !l.rounding), "this step takes only plain floats");
  require(l.in.channels == l.out.channels, "channels differ");
  require(l.out.height == l.in.height * l.y.stride && l.out.width == l.in.width * l.x.stride, "bad upsample");
}

inline void run(const Layer& l, Team& team, Workspace&) {
  // At stride 1 this is the epilogue alone: a copy, a rounding, an activation or a sum.
  if (is_elementwise(l)) {
    return team.run_ranges(l.out.pixels(), 4096 / l.out.channels, [&](Index first, Index end, Index) {
      const Epilogue epilogue = l.epilogue().at(first, 0);
      if (!l.rounding) return epilogue.write(l.in.at(first, 0), end - first, l.out.channels);
      Encoder(l).write(l.in.at(first, 0), epilogue.out, end - first, l.out.channels);
      if (!epilogue.is_plain()) epilogue.write(epilogue.out, end - first, l.out.channels);
    });
  }
  resample::fill(l, team, [](const Layer& l, Index n, Index y, Index x) JDL_INLINED {
    const float* from = l.in.pixel(n, int(y) / int(l.y.stride), int(x) / int(l.x.stride));
    return [from](Index channel, Index count) JDL_INLINED { return load(from + channel, count); };
  });
}

inline constexpr StepKind kKind = {
    "upsample",
    check,
    run,
    /*input_gradient=*/nullptr,
    /*kernel_gradient=*/nullptr,
    /*operands=*/nullptr,
    /*pack=*/nullptr,
    /*can_pool=*/false,
    /*can_round=*/true,
};

}  // namespace jdl::upsample_step
