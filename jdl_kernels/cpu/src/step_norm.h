// Layer norm and RMS norm, over each pixel's channels. The scales are one for each channel, and then epsilon.
#pragma once

#include <cmath>

#include "step_kind.h"

namespace jdl::norm_step {

inline void check(const Layer& l, Role) {
  require(l.in.channels == l.out.channels && l.in.height == l.out.height && l.in.width == l.out.width, "shapes differ");
  require(l.activation == Activation::kLinear, "this step has no activation");
}

inline Operands operands(const Layer& l) { return {Dtype::kFloat32, 0, l.out.channels + 1}; }

// Returns the mean of f(x) over a row.
template <typename F>
JDL_INLINE float mean_of(const float* row, Index count, const F& f) {
  Vec total{};
  Index c = 0;
  for (; c + kLanes <= count; c += kLanes) total += f(load(row + c));
  if (c < count) total += lane_numbers() < uint32_t(count - c) ? f(load(row + c, count - c)) : Vec{};
  return sum_of_lanes(total) / count;
}

template <bool IsCentred>
void run(const Layer& layer, Team& team, Workspace&) {
  team.run_ranges(layer.out.pixels(), 4096 / layer.out.channels, [&](Index first, Index end, Index) {
    const Layer l = layer;  // a copy, which the stores cannot alias
    const Index channels = l.out.channels;
    for (Index p = first; p < end; ++p) {
      const float* const row = l.in.row(p);
      const float mean = IsCentred ? mean_of(row, channels, [](Vec x) { return x; }) : 0;
      const float variance = mean_of(row, channels, [mean](Vec x) { return (x - mean) * (x - mean); });
      const float gain = 1 / std::sqrt(variance + l.scales[channels]);
      for (Index c = 0, count = channels; c < channels; c += kLanes, count -= kLanes) {
        const Vec y = (load(row + c, count) - mean) * gain * load(l.scales + c, count);
        store(l.out.row(p) + c, l.bias ? y + load(l.bias + c, count) : y, count);
      }
    }
  });
}

template <bool IsCentred>
inline constexpr StepKind kKind = {
    IsCentred ? "layer_norm" : "rms_norm",
    check,
    run<IsCentred>,
    /*input_gradient=*/nullptr,
    /*kernel_gradient=*/nullptr,
    operands,
    /*pack=*/nullptr,
    /*can_pool=*/false,
    /*can_round=*/false,
};

}  // namespace jdl::norm_step
