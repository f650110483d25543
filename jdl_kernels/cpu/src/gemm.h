// The matrix product under every dense convolution. The left side is read where it lies; the right
// side is packed in panels of kPanel columns, each row by row. The last panel may be narrower. Depths count words.
#pragma once

#include "epilogue.h"
#include "products.h"

namespace jdl {

constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;
constexpr Index kPanel = kPanelVectors * kLanes;
constexpr Index kMaxRows = 192;  // in one product
constexpr Index kDepthBlock =
    kLanes == 16 ? 256 : 8192 / kPanel;  // this much of a panel is reused by all rows before the next

// Three quarters of the registers hold sums.
constexpr int tile_rows(int vectors, int most = 8) { return std::min(most, kRegisters * 3 / 4 / vectors); }

// The left side of a product. Each row may lie in several runs of equal length, as a window does in a map.
struct Runs : Matrix {
  Index runs = 1, run_step = 0;
};

// The right side of a product.
struct Weights {
  const float* panels;
  Product product = Product::kFloat32;
  // An integer sum starts from its column's `starts`, if any, and is then scaled by its column and perhaps by its row.
  const float* starts = nullptr;
  const float* scales = nullptr;
  const float* row_scales = nullptr;

  Weights from(Index column, Index depth) const {
    return {panels + column * depth, product, starts ? starts + column : nullptr, scales ? scales + column : nullptr,
            row_scales};
  }
};

// Part of a product: some rows, one panel, one block of the depth.
struct Strip {
  Runs left;
  Weights right;  // It has scales only in the last block.
  Index depth;    // of one run
  Index columns;
  Matrix start;       // the sums so far
  const float* bias;  // for sums that are scaled; the others start from it
  Epilogue epilogue;
  Index prefetch_step;  // in bytes for each row of the panel
};

// Runs tiles [first, end), counted in rows. `ahead` walks over the weights that come next.
template <typename Instruction, int Rows, int Vectors>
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
    const float *left[kPointers], *weights = strip.right.panels;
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
        const float* const word = left[r / 3] + r % 3 * stride + offset;
        if constexpr (Vectors == 1 && std::is_same_v<Instruction, Float32>) {
          add_product(sums[r][0], word, w[0]);
          continue;
        }
        const Vec x = splat_word(word);
        JDL_UNROLL for (int v = 0; v < Vectors; ++v)
          Instruction::add(sums[r][v], x, w[v]);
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
    if constexpr (std::is_same_v<Instruction, Float32>) {
      strip.epilogue.at(row, 0).write(sums, strip.columns);
    } else {
      // The narrow products share one epilogue, which keeps the library small.
      alignas(64) float spilled[Rows * Vectors * kLanes];
      const bool in_place = strip.epilogue.is_plain() && strip.columns == Vectors * kLanes;
      const Matrix to = in_place ? strip.epilogue.out.at(row, 0) : Matrix{spilled, Vectors * kLanes};
      const auto write = [&](auto finish) JDL_INLINED {
        float* target = to.data;
        JDL_UNROLL for (int r = 0; r < Rows; ++r, advance(target, to.stride)) {
          JDL_UNROLL for (int v = 0; v < Vectors; ++v)
            store(target + v * kLanes, finish(sums[r][v], r, v));
        }
      };
      if (Instruction::kIsInteger && strip.right.row_scales) {
        const float *const of_rows = strip.right.row_scales + row, *const of_columns = strip.right.scales;
        write([&](Vec sum, int r, int v)
                  JDL_INLINED { return to_floats(sum) * load(of_columns + v * kLanes) * of_rows[r]; });
      } else if (Instruction::kIsInteger && strip.right.scales) {
        Vec scales[Vectors], bias[Vectors];
        JDL_UNROLL for (int v = 0; v < Vectors; ++v)
          scales[v] = load(strip.right.scales + v * kLanes), bias[v] = load(strip.bias + v * kLanes);
        write([&](Vec sum, int, int v) JDL_INLINED { return to_floats(sum) * scales[v] + bias[v]; });
      } else {
        write([](Vec sum, int, int) JDL_INLINED { return sum; });
      }
      if (!in_place) strip.epilogue.write_rows<Vectors>(spilled, row, Rows, strip.columns);
    }
  }
  ahead = next;
}

// Cuts the rows into tiles of two neighbouring heights: one short tile at the end would run at a
// fraction of the speed.
template <typename Instruction, int Vectors>
void multiply_strip(Strip& strip, Index rows) {
  constexpr int kRows = std::is_same_v<Instruction, Float32> ? tile_rows(Vectors) : tile_rows(Vectors, 12);
  constexpr Index kRowBytes = Vectors * sizeof(Vec), kMinLead = 4096;
  const int tiles = (int(rows) + kRows - 1) / kRows, height = int(rows) / tiles;
  const Index tall = (rows - height * tiles) * (height + 1);
  // Deep layers stall on memory unless the prefetches are spread evenly over the tiles.
  strip.prefetch_step = (int(kRowBytes) + tiles - 1) / tiles;
  const Index lead = std::max(strip.left.runs * strip.depth * kRowBytes, kMinLead);
  uintptr_t ahead = reinterpret_cast<uintptr_t>(strip.right.panels) + lead;
  const auto run = [&](int tile_height, Index first, Index end) JDL_INLINED {
    with_constant<kRows>(tile_height,
                         [&](auto n) { multiply_tiles<Instruction, n(), Vectors>(strip, first, end, ahead); });
  };
  if (tall) run(height + 1, 0, tall);
  run(height, tall, rows);
}

// Computes epilogue(left[rows, depth] x right[depth, columns]), for 1 to kMaxRows rows.
inline void multiply(Runs left, const Weights& right, Index rows, Index depth, Index columns,
                     const Epilogue& epilogue) {
  alignas(64) static constexpr float kZeros[kPanel] = {};
  alignas(64) float copied_bias[kPanel], partial[kMaxRows * kPanel];
  // A block is the whole depth, or else a part of one run.
  const bool whole = depth <= kDepthBlock;
  const Index run = whole || left.runs == 1 ? depth : depth / left.runs;
  const Index block = whole ? depth : ceil_div(run, ceil_div(run, kDepthBlock));
  for (Index column = 0; column < columns; column += kPanel) {
    const Index count = std::min(kPanel, columns - column), width = round_up(count, kLanes);
    const Weights panel = right.from(column, depth);
    const float* bias = epilogue.bias ? epilogue.bias + column : kZeros;
    if (epilogue.bias && count < width) copy_padded(copied_bias, bias, count), bias = copied_bias;
    const float* const start = !panel.scales ? bias : panel.starts ? panel.starts : kZeros;
    Matrix source = left;
    for (Index k = 0, along = 0, size; k < depth; k += size) {
      size = std::min(block, run - along);
      const bool last = k + size == depth;
      Strip strip{whole ? left : Runs{source.at(0, along)},
                  last ? panel : Weights{panel.panels, panel.product},
                  whole && left.runs > 1 ? depth / left.runs : size,
                  last ? count : width,
                  k ? Matrix{partial, kPanel} : Matrix{const_cast<float*>(start), 0},
                  bias,
                  last ? epilogue.at(0, column) : Epilogue{{partial, kPanel}},
                  0};
      strip.right.panels += k * width, strip.epilogue.bias = nullptr;
      with_instruction(right.product, [&](auto instruction) JDL_INLINED {
        with_constant<kPanelVectors>(width / kLanes,
                                     [&](auto n) { multiply_strip<decltype(instruction), n()>(strip, rows); });
      });
      if ((along += size) == run && !last) along = 0, source.data += left.run_step;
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
