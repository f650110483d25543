// The packed weights of a direct convolution: the panels of each group. For an integer product they are followed by
// each filter's starting sum, as an int32, and the layer's scales are one for each filter.
#pragma once

#include <vector>

#include "gemm.h"
#include "team.h"
#include "words.h"

namespace jdl::direct {

inline bool is_encoded(const Layer& l) { return l.product != Product::kFloat32 || l.rounding; }
inline Index pixel_words(const Layer& l) { return words_of(l.product, l.in.channels / l.groups); }
inline Index depth(const Layer& l) { return l.y.size * l.x.size * pixel_words(l); }
inline Index columns(const Layer& l) { return l.out.channels / l.groups; }
inline Index group_size(const Layer& l) { return depth(l) * round_up(columns(l), kLanes); }

inline Index scale_count(const Layer& l) { return is_integer(l.product) ? round_up(columns(l), kLanes) : 0; }
inline Index packed_size(const Layer& l) { return l.groups * group_size(l) + scale_count(l); }

inline Weights weights(const Layer& l, Index group = 0) {
  if (!is_integer(l.product)) return {l.kernel + group * group_size(l), l.product};
  return {l.kernel, l.product, l.kernel + group_size(l), l.scales};
}

inline void pack_floats(const Layer& l, const KernelView& kernel, float* packed, Team& team) {
  const Index rows = depth(l), count = columns(l), channels = l.in.channels / l.groups;
  team.run_ranges(rows, 32, [&](Index first, Index end, Index) {
    for (Index group = 0; group < l.groups; ++group) {
      for (Index column = 0; column < count; column += kPanel) {
        const Index filters = std::min(kPanel, count - column), width = round_up(filters, kLanes);
        float* const panel = packed + group * group_size(l) + column * rows;
        for (Index k = first; k < end;) {
          const Index tap = k / channels;
          const float* from = kernel.at(group, tap / l.x.size, tap % l.x.size, 0);
          for (; k < std::min(end, (tap + 1) * channels); ++k) {
            kernel.copy_filters(panel + k * width, from + (k - tap * channels) * kernel.channel_step, column, filters);
          }
        }
      }
    }
  });
}

// For an integer product the kernel holds whole numbers, and is followed by a scale for each filter.
inline void pack(const Layer& l, const KernelView& kernel, float* packed, Team& team) {
  if (l.product == Product::kFloat32) return pack_floats(l, kernel, packed, team);
  const Index channels = l.in.channels, filters = l.out.channels, taps = l.y.size * l.x.size;
  std::vector<float> rows(channels * kPanel);
  for (Index column = 0; column < filters; column += kPanel) {
    const Index count = std::min(kPanel, filters - column), width = round_up(count, kLanes);
    float totals[kPanel] = {};  // These are exact, since a filter's weights add up to less than 2^24.
    for (Index tap = 0; tap < taps; ++tap) {
      for (Index c = 0; c < channels; ++c) {
        kernel.copy_filters(&rows[c * width], kernel.at(0, tap / l.x.size, tap % l.x.size, c), column, count);
        for (Index f = 0; f < width; f += kLanes) store(totals + f, load(totals + f) + load(&rows[c * width + f]));
      }
      pack_words(l.product, rows.data(), channels, width, packed + column * depth(l) + tap * pixel_words(l) * width);
    }
    for (Index f = 0; f < width && is_integer(l.product); f += kLanes) {
      float* const start = packed + group_size(l) + column + f;
      const Vec scales = load(kernel.data + taps * channels * filters + column + f, count - f);
      store(start, (Vec)((Bits) __builtin_convertvector(load(totals + f), Ints) * uint32_t(-level_offset(l))));
      store(l.scales + column + f, scales * l.rounding.scale());
    }
  }
}

}  // namespace jdl::direct
