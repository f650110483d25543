// The softmax over each pixel's channels.
#pragma once

#include <limits>

#include "step_kind.h"

namespace jdl::softmax_step {

inline void check(const Layer& l, Role) {
  require(l.in.channels == l.out.channels && l.in.height == l.out.height && l.in.width == l.out.width, "shapes differ");
  require(l.out.stride == l.out.channels && l.activation == Activation::kLinear, "a softmax writes a whole tensor");
}

// Combines `count` values, and returns the result in every lane.
template <typename Combine>
JDL_INLINE Vec reduce(const float* values, Index count, Vec neutral, const Combine& combine) {
  Vec total = neutral;
  Index c = 0;
  for (; c + kLanes <= count; c += kLanes) total = combine(total, load(values + c));
  if (c < count) total = combine(total, lane_numbers() < uint32_t(count - c) ? load(values + c, count - c) : neutral);
  JDL_UNROLL for (int width = 1; width < kLanes; width *= 2)
    total = combine(zip<0>(total, total), zip<1>(total, total));
  return total;
}

// Three passes over a few pixels, so that the exponentials fill their vectors however few the channels are.
inline void run(const Layer& l, Team& team, Workspace&) {
  team.run_ranges(l.out.pixels(), 4096 / l.out.channels, [&](Index first, Index end, Index) {
    const Index channels = l.out.channels, size = (end - first) * channels;
    const Matrix in = l.in, out = l.out;
    for (Index p = first; p < end; ++p) {
      const Vec top = reduce(in.row(p), channels, splat(-std::numeric_limits<float>::infinity()),
                             [](Vec a, Vec b) { return at_least(a, b); });
      for (Index c = 0; c < channels; c += kLanes) {
        store(out.row(p) + c, load(in.row(p) + c, channels - c) - top, channels - c);
      }
    }
    for (Index i = 0; i < size; i += kLanes) {
      const Vec x = load(out.row(first) + i, size - i);
      const Exponential e = exponential<1>(x);
      store(out.row(first) + i, x < splat(-87.f) ? Vec{} : e.scale * (e.above / e.below), size - i);
    }
    for (Index p = first; p < end; ++p) {
      const Vec share = 1.f / reduce(out.row(p), channels, Vec{}, std::plus<>());
      for (Index c = 0; c < channels; c += kLanes) {
        store(out.row(p) + c, load(out.row(p) + c, channels - c) * share, channels - c);
      }
    }
  });
}

inline constexpr StepKind kKind = {
    "softmax",
    check,
    run,
    /*input_gradient=*/nullptr,
    /*kernel_gradient=*/nullptr,
    /*operands=*/nullptr,
    /*pack=*/nullptr,
    /*can_pool=*/false,
    /*can_round=*/false,
};

}  // namespace jdl::softmax_step
