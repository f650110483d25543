// Gathering would copy each input several times, and an image's windows in pieces too short for vectors. So where rows
// are long, a band of the input is copied once, as words and with its padding, and the product reads from that.
#pragma once

#include "direct_weights.h"
#include "pooled.h"
#include "workspace.h"

namespace jdl::direct::banded {

constexpr Index kWords = 16384;  // in a band, unless one output row needs more

inline Index width(const Layer& l) { return ((l.out.width << l.pooled) - 1) * l.x.stride + l.x.span(); }
inline Index row_size(const Layer& l) { return round_up(width(l) * pixel_words(l), kCacheLine) + kCacheLine; }
inline Index input_rows(const Layer& l, Index rows) { return ((rows << l.pooled) - 1) * l.y.stride + l.y.span(); }
inline Index size(const Layer& l) { return std::max(kWords, input_rows(l, 1) * row_size(l)); }

// Each row of the output reads all the weights, so a short row can afford only few.
inline bool suits(const Layer& l) {
  const bool affordable = l.out.width >= 40 || (l.out.width >= 24 && group_size(l) <= 1 << 16);
  return l.groups == 1 && l.x.dilation == 1 && l.x.size >= std::max<Index>(2, l.x.stride) && affordable &&
         (is_encoded(l) || depth(l) <= kDepthBlock) && size(l) <= 8 * kWords;
}

// The padding before is negative where this computes a gradient, and the forward pass padded by more than its window.
inline void copy_row(const Layer& l, Encoder& encoder, Index n, Index y, float* to) {
  const Index words = pixel_words(l), before = std::clamp<Index>(l.x.before, 0, width(l));
  const Index first = std::max<Index>(-l.x.before, 0), rest = std::max<Index>(l.in.width - first, 0);
  const Index pixels = y >= 0 && y < l.in.height ? std::min(rest, width(l) - before) : 0;
  encoder.write_zeros(to, before * words);
  if (pixels)
    encoder.write({l.in.pixel(n, y, first), l.in.stride}, {to + before * words, words}, pixels, l.in.channels);
  encoder.write_zeros(to + (before + pixels) * words, (width(l) - before - pixels) * words);
}

// Copies what some output rows of image n read, from row y on.
inline void copy_rows(const Layer& l, Encoder& encoder, Index n, Index y, Index rows, Matrix band) {
  for (Index i = 0; i < input_rows(l, rows); ++i) copy_row(l, encoder, n, l.y.start(y << l.pooled) + i, band.row(i));
}

// Computes the output row `row`, counted over the batch, whose first input row is at `band`.
inline void multiply_row(const Layer& l, Matrix band, Index row) {
  const Index k = depth(l), step = l.x.stride * pixel_words(l);
  const Index pieces = ceil_div(l.out.width, l.pooled ? kMaxRows / 4 : kMaxRows);
  const Weights right = weights(l);
  const auto windows = [&](Index y, Index x) {
    return Runs{{band.row(y * l.y.stride) + x * step, step << l.pooled}, l.y.size, l.y.dilation * band.stride};
  };
  for (Index piece = 0; piece < pieces; ++piece) {
    const Index x = Team::cut(l.out.width, pieces, piece), pixels = Team::cut(l.out.width, pieces, piece + 1) - x;
    const Epilogue epilogue = l.epilogue().at(row * l.out.width + x, 0);
    if (!l.pooled) {
      multiply(windows(0, x), right, pixels, k, l.out.channels, epilogue);
      continue;
    }
    pool_products(pixels, l.out.channels, epilogue, [&](Index column, Index width, Matrix corners) {
      for (int i = 0; i < 4; ++i) {
        multiply(windows(i / 2, 2 * x + i % 2), right.from(column, k), pixels, k, width,
                 {{corners.row(i), 4 * corners.stride}});
      }
    });
  }
}

inline void run(const Layer& l, Team& team, Scratch& scratch, std::atomic<bool>& saw_nan) {
  const Index step = l.y.stride << l.pooled, most = (size(l) / row_size(l) - input_rows(l, 1)) / step + 1;
  const Matrix memory = scratch.shares(team.size(), size(l));
  team.run_ranges(l.out.batch * l.out.height, most, [&](Index first, Index end, Index member) {
    const Matrix band{memory.row(member), row_size(l)};
    Encoder encoder(l);
    for (Index rows; first < end; first += rows) {
      const Index n = first / l.out.height, y = first % l.out.height;
      rows = std::min(end - first, l.out.height - y);
      copy_rows(l, encoder, n, y, rows, band);
      for (Index i = 0; i < rows; ++i) multiply_row(l, band.at(i * step, 0), first + i);
    }
    if (encoder.saw_nan()) saw_nan = true;
  });
}

}  // namespace jdl::direct::banded
