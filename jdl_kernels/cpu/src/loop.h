// An elementwise operation on strided arrays. With the right strides it is also a transpose, a slice, a broadcast or
// part of a concatenation, which is how a detector's heads and a channel shuffle stay inside a program.
#pragma once

#include <array>

#include "step_kind.h"

namespace jdl::loop {

// These are in the order of OPERATIONS in loops.py. kCopy applies the activation. It and the GELUs take one input.
enum class Operation : Index { kCopy, kAdd, kSubtract, kMultiply, kDivide, kMaximum, kMinimum, kGelu, kTanhGelu };

// The last two axes are the rows and the columns of a block. The output's columns are contiguous.
constexpr int kRank = 6, kRow = kRank - 2, kColumn = kRank - 1;
using Axes = std::array<Index, kRank>;

struct Operand {
  float* data;
  Axes strides;
};

struct Loop {
  Operation operation;
  Activation activation;
  Axes sizes;
  Operand out, a, b;
};

struct Block {
  float* data;
  Index row_step, column_step;

  bool is_scattered() const { return column_step > 1; }
  JDL_INLINE Vec vector(Index row, Index column, Index count) const {
    return column_step ? load(data + row * row_step + column, count) : splat(data[row * row_step]);
  }
};

constexpr Index kSide = 64;  // of a block that must be gathered

// Copies a block into rows of kSide floats.
inline Block gathered(Block from, Index rows, Index columns, float* to) {
  if (from.row_step != 1) {
    for (Index r = 0; r < rows; ++r) {
      for (Index c = 0; c < columns; ++c) to[r * kSide + c] = from.data[r * from.row_step + c * from.column_step];
    }
    return {to, kSide, 1};
  }
  for (Index c = 0; c < columns; c += kLanes) {
    for (Index r = 0; r < rows; r += kLanes) {
      Vec square[kLanes];
      JDL_UNROLL for (int i = 0; i < kLanes; ++i)
        square[i] = load(from.data + std::min(c + i, columns - 1) * from.column_step + r, rows - r);
      transpose(square);
      JDL_UNROLL for (int i = 0; i < kLanes; ++i)
        store(to + (r + i) * kSide + c, square[i]);
    }
  }
  return {to, kSide, 1};
}

// Writes two columns that each lie contiguous, as a shuffle of two groups of channels does.
inline void interleave(Block from, Index rows, float* to) {
  for (Index next = 0; next < rows; next += kLanes) {
    const Index r = std::min(next, rows - kLanes);
    const Vec first = load(from.data + r), second = load(from.data + from.column_step + r);
    store(to + 2 * r, zip<0>(first, second));
    store(to + 2 * r + kLanes, zip<1>(first, second));
  }
}

// Calls body(f) with the operation as a function of two vectors.
template <typename Body>
void with_operation(const Loop& loop, const Body& body) {
  switch (loop.operation) {
    case Operation::kCopy:
      return with_activation(loop.activation, [&](auto f) { body([f](Vec a, Vec) JDL_INLINED { return f(a); }); });
    case Operation::kAdd: return body(std::plus<>());
    case Operation::kSubtract: return body(std::minus<>());
    case Operation::kMultiply: return body(std::multiplies<>());
    case Operation::kDivide: return body(std::divides<>());
    case Operation::kMaximum: return body([](Vec a, Vec b) { return maximum(a, b); });
    case Operation::kMinimum: return body([](Vec a, Vec b) { return -maximum(-a, -b); });
    case Operation::kGelu: return body([](Vec a, Vec) JDL_INLINED { return gelu(a); });
    case Operation::kTanhGelu: return body([](Vec a, Vec) JDL_INLINED { return tanh_gelu(a); });
  }
}

inline void run_block(const Loop& loop, Block out, Block a, Block b, Index rows, Index columns) {
  const bool plain = loop.operation == Operation::kCopy && loop.activation == Activation::kLinear;
  if (plain && columns == 2 && out.row_step == 2 && a.row_step == 1 && rows >= kLanes) {
    return interleave(a, rows, out.data);
  }
  alignas(64) float copies[2][kSide * kSide];
  if (a.is_scattered()) a = gathered(a, rows, columns, copies[0]);
  if (b.is_scattered()) b = gathered(b, rows, columns, copies[1]);
  with_operation(loop, [=](auto operate) {
    const Index whole = columns / kLanes * kLanes, rest = columns - whole;
    const auto compute = [=](Index r, Index c, Index count) JDL_INLINED {
      store(out.data + r * out.row_step + c, operate(a.vector(r, c, count), b.vector(r, c, count)), count);
    };
    for (Index r = 0; r < rows; ++r) {
      for (Index c = 0; c < whole; c += kLanes) compute(r, c, kLanes);
      if (rest) whole ? compute(r, columns - kLanes, kLanes) : compute(r, 0, rest);
    }
  });
}

inline void run(const Loop& loop, Team& team) {
  constexpr Index kFloats = 4096;  // in one job
  const Index rows = loop.sizes[kRow], columns = loop.sizes[kColumn];
  const bool scattered = loop.a.strides[kColumn] > 1 || loop.b.strides[kColumn] > 1;
  const Index width = std::min(columns, scattered ? kSide : kFloats);
  const Index height = std::min(rows, scattered ? kSide : kFloats / width);
  // The blocks are counted like an odometer, whose last two digits step by a block.
  Axes counts = loop.sizes;
  counts[kRow] = ceil_div(rows, height), counts[kColumn] = ceil_div(columns, width);
  Index blocks = 1;
  for (const Index count : counts) blocks *= count;
  team.run_ranges(blocks, kFloats / (width * height), [&](Index first, Index end, Index) {
    Axes at;
    for (Index axis = kColumn, rest = first; axis >= 0; rest /= counts[axis--]) at[axis] = rest % counts[axis];
    for (Index i = first; i < end; ++i) {
      const Index row = at[kRow] * height, column = at[kColumn] * width;
      const auto block = [&](const Operand& x) {
        Index offset = row * x.strides[kRow] + column * x.strides[kColumn];
        JDL_UNROLL for (int axis = 0; axis < kRow; ++axis)
          offset += at[axis] * x.strides[axis];
        return Block{x.data + offset, x.strides[kRow], x.strides[kColumn]};
      };
      run_block(loop, block(loop.out), block(loop.a), block(loop.b), std::min(height, rows - row),
                std::min(width, columns - column));
      for (int axis = kColumn; axis >= 0 && ++at[axis] == counts[axis]; --axis) at[axis] = 0;
    }
  });
}

}  // namespace jdl::loop
