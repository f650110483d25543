// The matrix product under every dense convolution. The left side is read where it lies; the right
// side is packed in panels of kPanel columns, each row by row. The last panel may be narrower.
#pragma once

#include "epilogue.h"

namespace jdl {

constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;
constexpr Index kPanel = kPanelVectors * kLanes;
constexpr Index kMaxRows = 192;               // in one product
constexpr Index kDepthBlock = 8192 / kPanel;  // this much of a panel is reused by all rows before the next

// Three quarters of the registers hold sums.
constexpr int tile_rows(int vectors) { return std::min(8, kRegisters * 3 / 4 / vectors); }

// The left side of a product. Each row may lie in several runs of equal length, as a window does in a map.
struct Runs : Matrix {
  Index runs = 1, run_step = 0;
};

// Part of a product: some rows, one panel, one block of the depth.
struct Strip {
  Runs left;
  const float* panel;
  Index depth;  // of one run
  Index columns;
  Matrix start;  // the sums so far
  Epilogue epilogue;
  Index prefetch_step;  // in bytes for each row of the panel
};

// Runs tiles [first, end), counted in rows. `ahead` walks over the weights that come next.
template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_tiles(const Strip& strip, Index first, Index end, uintptr_t& ahead) {
  uintptr_t next = ahead;
  for (Index row = first; row < end; row += Rows) {
    Vec sums[Rows][Vectors];
    const float* start = strip.start.row(row);
    JDL_UNROLL for (int r = 0; r < Rows; ++r, advance(start, strip.start.stride)) {
      JDL_UNROLL for (int v = 0; v < Vectors; ++v)
        sums[r][v] = load(start + v * kLanes);
    }
    // Each pointer serves three rows, which x86 can address from it with one more register.
    constexpr int kPointers = (Rows + 2) / 3;
    const Index stride = strip.left.stride, depth = strip.depth, prefetch_step = 2 * strip.prefetch_step;
    const float *left[kPointers], *weights = strip.panel;
    JDL_UNROLL for (int i = 0; i < kPointers; ++i)
      left[i] = strip.left.row(row + 3 * i);
    const auto move = [&](Index step) JDL_INLINED {
      JDL_UNROLL for (int i = 0; i < kPointers; ++i)
        advance(left[i], step);
    };
    const auto add_products = [&](int offset) JDL_INLINED {
      Vec w[Vectors];
      JDL_UNROLL for (int v = 0; v < Vectors; ++v)
        w[v] = load(weights + (offset * Vectors + v) * kLanes);
      JDL_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec x = splat(left[r / 3][r % 3 * stride + offset]);
        JDL_UNROLL for (int v = 0; v < Vectors; ++v)
          add_product(sums[r][v], x, w[v]);
      }
    };
    for (Index runs = strip.left.runs;; move(strip.left.run_step - depth)) {
      // The loop is unrolled by four, since its own instructions count on a core that two threads share.
      for (Index k = depth / 4; k; --k, move(4), advance(weights, 4 * Vectors * kLanes)) {
        JDL_UNROLL for (int offset = 0; offset < 4; ++offset) {
          if (offset % 2 == 0) __builtin_prefetch(reinterpret_cast<const void*>(next += prefetch_step), 0, 2);
          add_products(offset);
        }
      }
      for (Index k = depth % 4; k; --k, move(1), advance(weights, Vectors * kLanes)) add_products(0);
      if (!--runs) break;
    }
    strip.epilogue.at(row, 0).write(sums, strip.columns);
  }
  ahead = next;
}

// Cuts the rows into tiles of two neighbouring heights: one short tile at the end would run at a
// fraction of the speed.
template <int Vectors>
void multiply_strip(Strip& strip, Index rows) {
  constexpr int kRows = tile_rows(Vectors);
  constexpr Index kRowBytes = Vectors * sizeof(Vec), kMinLead = 4096;
  const int tiles = (int(rows) + kRows - 1) / kRows, height = int(rows) / tiles;
  const Index tall = (rows - height * tiles) * (height + 1);
  // Deep layers stall on memory unless the prefetches are spread evenly over the tiles.
  strip.prefetch_step = (int(kRowBytes) + tiles - 1) / tiles;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(strip.panel) + std::max(strip.depth * kRowBytes, kMinLead);
  if (tall) {
    with_constant<kRows>(height + 1, [&](auto n) { multiply_tiles<n(), Vectors>(strip, 0, tall, ahead); });
  }
  with_constant<kRows>(height, [&](auto n) { multiply_tiles<n(), Vectors>(strip, tall, rows, ahead); });
}

// Computes epilogue(left[rows, depth] x packed[depth, columns]), for 1 to kMaxRows rows. Only rows of one run may be
// deeper than kDepthBlock.
inline void multiply(Runs left, const float* packed, Index rows, Index depth, Index columns, const Epilogue& epilogue) {
  alignas(64) float bias[kPanel] = {}, partial[kMaxRows * kPanel];
  const Index block = depth <= kDepthBlock ? depth : ceil_div(depth, ceil_div(depth, kDepthBlock));
  for (Index column = 0; column < columns; column += kPanel) {
    const Index count = std::min(kPanel, columns - column), width = round_up(count, kLanes);
    if (epilogue.bias) copy_padded(bias, epilogue.bias + column, count);
    for (Index k = 0; k < depth; k += block) {
      const bool last = k + block >= depth;
      Strip strip{{left.at(0, k), left.runs, left.run_step},
                  packed + column * depth + k * width,
                  left.runs == 1 ? std::min(block, depth - k) : depth / left.runs,
                  last ? count : width,
                  k ? Matrix{partial, kPanel} : Matrix{bias, 0},
                  last ? epilogue.at(0, column) : Epilogue{{partial, kPanel}},
                  0};
      with_constant<kPanelVectors>(width / kLanes, [&](auto n) { multiply_strip<n()>(strip, rows); });
    }
  }
}

template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_transposed_tiles(Matrix left, Matrix right, Index depth, Index first, Index end,
                                                         Index columns, const Epilogue epilogue) {
  for (Index row = first; row < end; row += Rows) {
    Vec sums[Rows][Vectors] = {};
    const float *a = left.data + row, *b = right.data;
    _Pragma("GCC unroll 2") for (Index k = 0; k < depth; ++k, a += left.stride, b += right.stride) {
      Vec w[Vectors];
      JDL_UNROLL for (int v = 0; v < Vectors; ++v)
        w[v] = load(b + v * kLanes);
      JDL_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec x = splat(a[r]);
        JDL_UNROLL for (int v = 0; v < Vectors; ++v)
          add_product(sums[r][v], x, w[v]);
      }
    }
    epilogue.at(row, 0).write(sums, columns);
  }
}

// Computes epilogue(transpose(left[depth, rows]) x right[depth, columns]), for a depth of 1 to kMaxRows. Neither
// side is packed: this is the product of a kernel's gradient, where the depth runs over pixels.
inline void multiply_transposed(Matrix left, Matrix right, Index depth, Index rows, Index columns,
                                const Epilogue& epilogue) {
  alignas(64) float copied[kMaxRows * kPanel];
  for (Index column = 0; column < columns; column += kPanel) {
    const Index count = std::min(kPanel, columns - column), width = round_up(count, kLanes);
    Matrix panel = right.at(0, column);
    if (count < width || (right.stride > 2 * kPanel && right.stride % (2 * kCacheLine) == 0)) {
      for (Index k = 0; k < depth; ++k) copy_padded(copied + k * width, panel.row(k), count);
      panel = {copied, width};
    }
    with_constant<kPanelVectors>(width / kLanes, [&](auto vectors) {
      constexpr int kVectors = decltype(vectors)::value, kRows = tile_rows(kVectors);
      const Index tiles = ceil_div(rows, kRows), height = rows / tiles, tall = rows % tiles * (height + 1);
      const auto run = [&](Index tile_height, Index first, Index end) {
        with_constant<kRows>(tile_height, [&](auto n) {
          multiply_transposed_tiles<n(), kVectors>(left, panel, depth, first, end, count, epilogue.at(0, column));
        });
      };
      if (tall) run(height + 1, 0, tall);
      run(height, tall, rows);
    });
  }
}

}  // namespace jdl
