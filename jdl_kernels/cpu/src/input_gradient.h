// The gradient of a layer for its input: `out` holds the cotangent, and `in` is written.
#pragma once

#include <numeric>

#include "depthwise.h"
#include "direct.h"
#include "winograd.h"

namespace jdl::input_gradient {

// The inputs at `offset` from a multiple of the stride meet only some taps of the kernel. Their
// gradient is a convolution of the cotangent, at stride 1, with those taps in reverse.
struct Phase {
  Axis axis;  // its size is 0 where no window reaches these inputs
  Index last_tap, tap_step, length;

  Phase(const Axis& a, Index offset, Index inputs) {
    const Index common = std::gcd(a.stride, a.dilation);
    tap_step = a.stride / common, length = ceil_div(inputs - offset, a.stride);
    last_tap = a.size - 1;
    while (last_tap >= 0 && (offset + a.before - last_tap * a.dilation) % a.stride) --last_tap;
    const Index before = (last_tap * a.dilation - a.before - offset) / a.stride;
    axis = {last_tap < 0 ? 0 : last_tap / tap_step + 1, 1, a.dilation / common, before};
  }
};

inline Layer reversed(const Layer& l, const Phase& y, const Phase& x) {
  Layer r = l;
  r.y = y.axis, r.x = x.axis, r.in = l.out, r.out = l.in;
  r.out.height = y.length, r.out.width = x.length;
  return r;
}

inline KernelView reversed_kernel(const Layer& l, const Phase& y, const Phase& x) {
  KernelView view(l);
  view.data = view.at(0, y.last_tap, x.last_tap, 0);
  view.y_step *= -y.tap_step, view.x_step *= -x.tap_step;
  std::swap(view.channel_step, view.filter_step);
  return view;
}

inline void run_winograd(const Layer& l, Team& team, Workspace& workspace) {
  const Phase y(l.y, 0, l.in.height), x(l.x, 0, l.in.width);
  Layer r = reversed(l, y, x);
  float* const packed = workspace.weights.reserve(winograd::packed_size(r));
  winograd::pack(r, reversed_kernel(l, y, x), packed, team);
  r.kernel = packed;
  winograd::run(r, team, workspace);
}

// Runs the convolution `r` of one phase, and spreads its pixels over the input of `l`.
inline void run_phase(const Layer& l, const Layer& r, Index top, Index left, Team& team, Scratch& scratch) {
  const Index k = direct::depth(r), count = direct::columns(r), stride = direct::gathered_stride(k);
  const Index target = std::clamp<Index>(49152 / (k + count), 48, kMaxRows);
  const Index own = round_up(target * (stride + count) + kLanes, kCacheLine);
  const Matrix memory = scratch.shares(team.size(), own);
  team.run_ranges(r.out.pixels(), target, [&](Index first, Index end, Index member) {
    const Matrix sums{memory.row(member), count}, windows{sums.row(target), stride};
    for (Index group = 0; group < r.groups; ++group) {
      if (k) {
        direct::gather<1>(r, group, first, end, windows);
        multiply({windows}, direct::weights(r, group), end - first, k, count, {sums});
      } else {
        std::fill_n(sums.data, (end - first) * count, 0.f);
      }
      Cursor at(r.out, first);
      for (Index row = 0; row < end - first; ++row, at.advance(r.out)) {
        copy(l.in.pixel(at.n, at.y * l.y.stride + top, at.x * l.x.stride + left) + group * count, sums.row(row), count);
      }
    }
  });
}

inline void run_direct(const Layer& l, Team& team, Workspace& workspace) {
  for (Index top = 0; top < std::min(l.y.stride, l.in.height); ++top) {
    for (Index left = 0; left < std::min(l.x.stride, l.in.width); ++left) {
      const Phase y(l.y, top, l.in.height), x(l.x, left, l.in.width);
      Layer r = reversed(l, y, x);
      if (direct::depth(r)) {
        float* const packed = workspace.weights.reserve(direct::packed_size(r));
        direct::pack(r, reversed_kernel(l, y, x), packed, team);
        r.kernel = packed;
      }
      if (l.y.stride * l.x.stride == 1) return direct::run(r, team, workspace.work);
      run_phase(l, r, top, left, team, workspace.work);
    }
  }
}

// Adds one tap's share to a row of the input: to[x] += from[x] * weights, for pixels at their own strides.
inline void add_products(Matrix to, Matrix from, const float* weights, Index pixels, Index channels) {
  for (Index c = 0; c < channels; c += kLanes) {
    const Index count = channels - c;
    const Vec w = load(weights + c, count);
    for (Index x = 0; x < pixels; ++x) {
      store(to.row(x) + c, load(to.row(x) + c, count) + load(from.row(x) + c, count) * w, count);
    }
  }
}

inline void run_depthwise(const Layer& l, Team& team, Workspace& workspace) {
  const Index channels = l.in.channels, taps = l.y.size * l.x.size;
  if (l.y.stride * l.x.stride == 1) {
    float* const flipped = workspace.weights.reserve(taps * channels);
    for (Index t = 0; t < taps; ++t) copy(flipped + t * channels, l.kernel + (taps - 1 - t) * channels, channels);
    Layer r = reversed(l, {l.y, 0, l.in.height}, {l.x, 0, l.in.width});
    r.kernel = flipped;
    return depthwise::run(r, team);
  }
  team.run(l.in.batch * l.in.height, [&](Index row, Index) {
    const Index n = row / l.in.height, y = row % l.in.height;
    std::fill_n(l.in.pixel(n, y, 0), l.in.width * channels, 0.f);
    for (Index i = 0; i < l.y.size; ++i) {
      const Index reach = y + l.y.before - i * l.y.dilation, source = reach / l.y.stride;
      if (reach < 0 || reach % l.y.stride || source >= l.out.height) continue;
      for (Index j = 0; j < l.x.size; ++j) {
        const auto [first, end] = l.x.outputs_inside(j, l.in.width, l.out.width);
        if (first >= end) continue;
        add_products({l.in.pixel(n, y, l.x.start(first) + j * l.x.dilation), channels * l.x.stride},
                     {l.out.pixel(n, source, first), channels}, l.kernel + (i * l.x.size + j) * channels, end - first,
                     channels);
      }
    }
  });
}

}  // namespace jdl::input_gradient
