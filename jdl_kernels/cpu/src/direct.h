// Any convolution, as a matrix product with a row per output pixel. The windows of a few pixels are
// gathered in cache; a 1x1 convolution needs no gathering.
#pragma once

#include <cmath>

#include "banded.h"
#include "windows.h"

namespace jdl::direct {

// Returns whether the input's pixels already are the windows.
inline bool is_pointwise(const Layer& l) {
  return l.y.size * l.x.size * l.y.stride * l.x.stride == 1 && !l.y.before && !l.x.before && !l.pooled &&
         l.in.height == l.out.height && l.in.width == l.out.width;
}

// A job takes enough pixels to pay for streaming the weights, and few enough to stay in the level 2 cache.
inline Index job_pixels(const Layer& l) { return std::clamp<Index>(49152 / depth(l), 48, kMaxRows) >> 2 * l.pooled; }

inline Index most_gathered(const Layer& l) { return (job_pixels(l) << 2 * l.pooled) * gathered_stride(depth(l)); }

// Counts the words of the band that a job encodes before it gathers its windows. There is none if it would hold more
// than the windows do, as with a wide dilation.
inline Index band_size(const Layer& l) {
  if (!is_encoded(l) || is_pointwise(l)) return 0;
  const Index rows = std::min(l.out.height, (job_pixels(l) - 1) / l.out.width + 2);
  const Index words = banded::input_rows(l, rows) * banded::width(l) * pixel_words(l);
  return words <= most_gathered(l) ? round_up(words, kCacheLine) : 0;
}

// Returns the most scratch that one thread needs.
inline Index max_scratch(const Layer& l) {
  if (banded::suits(l)) return banded::size(l);
  return (is_encoded(l) ? 2 : 1) * most_gathered(l) + 2 * kCacheLine;
}

// Calls visit(window, tap, input) for each tap of each window of an output pixel. The input is null in the padding.
template <typename Visit>
void each_tap(const Layer& l, Index pixel, const Visit& visit) {
  const Cursor at(l.out, pixel);
  for (Index corner = 0; corner < 1 << 2 * l.pooled; ++corner) {
    for (Index tap = 0; tap < l.y.size * l.x.size; ++tap) {
      const Index y = l.y.start((at.y << l.pooled) + corner / 2) + tap / l.x.size * l.y.dilation;
      const Index x = l.x.start((at.x << l.pooled) + corner % 2) + tap % l.x.size * l.x.dilation;
      visit(corner, tap, l.in.contains(y, x) ? l.in.pixel(at.n, y, x) : nullptr);
    }
  }
}

inline void encode_windows(const Layer& l, Encoder& encoder, Index first, Index end, Matrix rows) {
  const Index words = pixel_words(l);
  for (Index pixel = first; pixel < end; ++pixel) {
    each_tap(l, pixel, [&](Index corner, Index tap, float* input) {
      const Matrix to = rows.at(((pixel - first) << 2 * l.pooled) + corner, tap * words);
      input ? encoder.write({input, l.in.stride}, to, 1, l.in.channels) : encoder.write_zeros(to.data, words);
    });
  }
}

// Gathers as `gather` does, but encodes each input once, and not once for each window that holds it.
inline void gather_encoded(const Layer& l, Encoder& encoder, Index first, Index end, float* memory, Matrix rows) {
  const Index words = pixel_words(l), width = l.out.width, image = l.out.height * width;
  for (Index pixel = first, count; pixel < end; pixel += count) {
    count = std::min(end - pixel, image - pixel % image);
    const Index top = pixel % image / width, x = pixel % width, height = ceil_div(x + count, width);
    Layer band = l;
    band.in = {{memory, words}, 1, banded::input_rows(l, height), banded::width(l), words};
    band.out.batch = 1, band.out.height = height, band.y.before = band.x.before = 0;
    banded::copy_rows(l, encoder, pixel / image, top, height, {memory, band.in.width * words});
    (l.pooled ? gather<2> : gather<1>)(band, 0, x, x + count, rows.at((pixel - first) << 2 * l.pooled, 0));
  }
}

inline void run_gathered(const Layer& l, Team& team, Scratch& scratch, std::atomic<bool>& saw_nan) {
  const Index k = depth(l), count = columns(l), pixels = l.out.pixels(), panels = ceil_div(count, kPanel);
  const bool pointwise = is_pointwise(l), encoded = is_encoded(l);
  // On a small map the members share out the columns too, and each reads only its own weights.
  const Index fewest = ceil_div(pixels, job_pixels(l));
  const bool heavy = group_size(l) > 1 << 17 && fewest < team.size();
  const bool by_columns = panels > 1 && (heavy || pixels < 24 * team.size());
  const Index parts = by_columns ? std::min(panels, ceil_div(team.size(), fewest)) : 1;
  const bool even = panels % parts == 0 || panels >= 2 * parts;
  const Index blocks =
      by_columns && even ? std::max(fewest, std::min(pixels, team.size() / parts)) : team.jobs(pixels, job_pixels(l));
  const Index stride = gathered_stride(k), band = band_size(l);
  const Matrix memory = pointwise && !encoded ? Matrix{} : scratch.shares(team.size(), max_scratch(l));

  team.run(parts * blocks, [&](Index job, Index member) {
    const Index block = job % blocks, part = job / blocks;
    const Index first = Team::cut(pixels, blocks, block), end = Team::cut(pixels, blocks, block + 1);
    const Index column = Team::cut(panels, parts, part) * kPanel;
    const Index width = std::min(count, Team::cut(panels, parts, part + 1) * kPanel) - column;
    for (Index group = 0; group < l.groups; ++group) {
      const Matrix left = memory.data ? Matrix{memory.row(member) + band, stride} : l.in.at(first, group * k);
      if (encoded) {
        Encoder encoder(l);
        if (pointwise) {
          encoder.write(l.in.at(first, 0), left, end - first, l.in.channels);
        } else if (band) {
          gather_encoded(l, encoder, first, end, memory.row(member), left);
        } else {
          encode_windows(l, encoder, first, end, left);
        }
        if (encoder.saw_nan()) saw_nan = true;
      } else if (!pointwise) {
        (l.pooled ? gather<2> : gather<1>)(l, group, first, end, left);
      }
      (l.pooled ? multiply_pooled : multiply)({left}, weights(l, group).from(column, k), end - first, k, width,
                                              l.epilogue().at(first, group * count + column));
    }
  });
}

// Writes NaN to the pixels whose windows hold one, as float arithmetic would have.
inline void spread_nans(const Layer& l) {
  for (Index pixel = 0; pixel < l.out.pixels(); ++pixel) {
    bool found = false;
    each_tap(l, pixel, [&](Index, Index, const float* input) {
      found = found || (input && std::any_of(input, input + l.in.channels, [](float x) { return std::isnan(x); }));
    });
    if (found) std::fill_n(l.out.row(pixel), l.out.channels, NAN);
  }
}

inline void run(const Layer& l, Team& team, Scratch& scratch) {
  std::atomic<bool> saw_nan{false};
  (banded::suits(l) ? banded::run : run_gathered)(l, team, scratch, saw_nan);
  if (saw_nan) spread_nans(l);
}

}  // namespace jdl::direct
