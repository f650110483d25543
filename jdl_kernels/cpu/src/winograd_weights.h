// The transformed weights of Winograd's method. Their panels lie in the order of their use: band, point, panel. Floats
// follow, which for int16 are the layer's scales: the sum of the squared taps of each panel, and for int16 also the
// scales of all columns and each channel's gain.
//
// In int16, each row of the inputs and each column of the weights is scaled to the same Euclidean length. By Cauchy and
// Schwarz no sum can then overflow. Each channel's weights are first divided by their length, and its inputs multiplied
// by it, or a channel of large values and small weights would take the others' precision.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "gemm.h"
#include "team.h"
#include "tiling.h"
#include "words.h"

namespace jdl::winograd {

constexpr float kLength = 32000;  // leaves room for rounding below 2^15

inline Index weight_count(const Layer& l) { return (l.tile + 2) * (l.tile + 2); }
inline Index depth(const Layer& l) { return words_of(l.product, l.in.channels); }
inline Index padded_filters(const Layer& l) { return round_up(l.out.channels, kLanes); }

inline Index panel_words(const Layer& l) { return weight_count(l) * depth(l) * padded_filters(l); }
inline Index scales_at(const Layer& l) { return round_up(ceil_div(l.out.channels, kPanel), kLanes); }
inline Index gains_at(const Layer& l) { return scales_at(l) + weight_count(l) * padded_filters(l); }

inline Index packed_size(const Layer& l) { return panel_words(l) + (is_integer(l.product) ? 0 : scales_at(l)); }
inline Index scale_count(const Layer& l) {
  return is_integer(l.product) ? gains_at(l) + round_up(l.in.channels, kLanes) : 0;
}

// Returns how many packed columns lie before those of a panel, for one of the transformed weights.
inline Index place(const Layer& l, Index column, Index which) {
  const Index band = column / kBand * kBand;
  return band * weight_count(l) + which * std::min(kBand, padded_filters(l) - band) + column - band;
}

// Returns the weights of point (i, j), for the band of filters that starts at `band`.
inline Weights weights(const Layer& l, Index band, Index i, Index j) {
  const Index which = weight_at(i, l.x.stride) * (l.tile + 2) + weight_at(j, l.x.stride);
  const Index column = place(l, band, which);
  return {l.kernel + column * depth(l), l.product, nullptr,
          is_integer(l.product) ? l.scales + scales_at(l) + column : nullptr};
}

// Returns the mean, over the filters, of the sum of their squared taps.
inline float mean_square_length(const Layer& l) {
  const float* const squares = is_integer(l.product) ? l.scales : l.kernel + panel_words(l);
  return std::accumulate(squares, squares + ceil_div(l.out.channels, kPanel), 0.f) / l.out.channels;
}

// Transforms one panel of the kernel into a float matrix for each point. Returns the sum of its squared taps.
inline float transform_panel(const Layer& l, const KernelView& kernel, Index column, float* to, Index point_step) {
  const Index count = std::min(kPanel, l.out.channels - column), width = round_up(count, kLanes), side = l.tile + 2;
  alignas(64) Patch taps, half;
  Vec squares{};
  // Several rows of the panel are done at once, since they are neighbours in the packed weights.
  for (Index k = 0, rows; k < l.in.channels; k += rows) {
    rows = std::min(kBand / width, l.in.channels - k);
    for (Index tap = 0; tap < 9; ++tap) {
      float* const line = taps[tap / 3][tap % 3];
      for (Index r = 0; r < rows; ++r) {
        kernel.copy_filters(line + r * width, kernel.at(0, tap / 3, tap % 3, k + r), column, count);
      }
      Vec own{};
      for (Index i = 0; i < rows * width; i += kLanes) own += load(line + i) * load(line + i);
      squares += own;
    }
    transform<KernelTransform, StridedKernelTransform>(l.x.stride, l.tile, {taps[0][0], kPatchRow, kBand},
                                                       {half[0][0], kPatchRow, kBand}, 3, rows * width);
    transform<KernelTransform, StridedKernelTransform>(l.x.stride, l.tile, {half[0][0], kBand, kPatchRow},
                                                       {to + k * width, point_step, side * point_step}, side,
                                                       rows * width);
  }
  return sum_of_lanes(squares);
}

// Writes the length of each channel's weights, once every filter has length 1. The kernel is HWIO.
inline void find_gains(const Layer& l, const float* kernel, float* gains) {
  const Index channels = l.in.channels, filters = l.out.channels;
  std::vector<double> of_filter(filters), of_channel(channels);
  const auto each_square = [&](auto visit) {
    for (Index row = 0; row < 9 * channels; ++row) {
      const float* const taps = kernel + row * filters;
      for (Index f = 0, c = row % channels; f < filters; ++f) visit(c, f, double(taps[f]) * taps[f]);
    }
  };
  each_square([&](Index, Index f, double square) { of_filter[f] += square; });
  for (double& total : of_filter) total = total > 0 ? 1 / total : 0;
  each_square([&](Index c, Index f, double square) { of_channel[c] += square * of_filter[f]; });
  for (Index c = 0; c < round_up(channels, kLanes); ++c) gains[c] = c < channels ? std::sqrt(of_channel[c]) : 0;
}

// Divides each row of a matrix by its gain, and brings each column to kLength. `scales` undo the second step.
inline void normalise(Matrix m, Index rows, const float* gains, float* scales) {
  for (Index c = 0; c < m.stride; c += kLanes) {
    Vec squares{}, scale;
    for (Index k = 0; k < rows; ++k) {
      const Vec w = gains[k] > 0 ? load(m.row(k) + c) / gains[k] : Vec{};
      store(m.row(k) + c, w), squares += w * w;
    }
    for (int lane = 0; lane < kLanes; ++lane) scale[lane] = std::sqrt(squares[lane] + 1e-36f) / kLength;
    for (Index k = 0; k < rows; ++k) store(m.row(k) + c, load(m.row(k) + c) / scale);
    store(scales + c, scale);
  }
}

inline void pack(const Layer& l, const KernelView& kernel, float* packed, Team& team) {
  const Index channels = l.in.channels, panels = ceil_div(l.out.channels, kPanel);
  float* const squares = is_integer(l.product) ? l.scales : packed + panel_words(l);
  std::fill_n(squares, scales_at(l), 0.f);
  if (!is_integer(l.product)) {
    return team.run(panels, [&](Index panel, Index) {
      const Index column = panel * kPanel, point_step = (place(l, column, 1) - place(l, column, 0)) * channels;
      squares[panel] = transform_panel(l, kernel, column, packed + place(l, column, 0) * channels, point_step);
    });
  }
  find_gains(l, kernel.data, l.scales + gains_at(l));
  std::vector<float> floats(weight_count(l) * channels * kPanel);
  for (Index column = 0; column < l.out.channels; column += kPanel) {
    const Index width = std::min(kPanel, padded_filters(l) - column);
    squares[column / kPanel] = transform_panel(l, kernel, column, floats.data(), channels * width);
    for (Index which = 0; which < weight_count(l); ++which) {
      const Matrix point{&floats[which * channels * width], width};
      normalise(point, channels, l.scales + gains_at(l), l.scales + scales_at(l) + place(l, column, which));
      pack_words(l.product, point.data, channels, width, packed + place(l, column, which) * depth(l));
    }
  }
}

}  // namespace jdl::winograd
