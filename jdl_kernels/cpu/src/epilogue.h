// The epilogue finishes a sum on its way to memory: out = activation(sum + bias) + residual.
#pragma once

#include "activation.h"

namespace jdl {

// A matrix has a row per pixel and a column per channel.
struct Matrix {
  float* data = nullptr;
  Index stride = 0;

  float* row(Index i) const { return data + i * stride; }
  Matrix at(Index i, Index column) const { return data ? Matrix{row(i) + column, stride} : *this; }
};

struct Epilogue {
  Matrix out;
  const float* bias = nullptr;
  Activation activation = Activation::kLinear;
  Matrix residual = {};

  Epilogue at(Index row, Index column) const {
    return {out.at(row, column), bias ? bias + column : nullptr, activation, residual.at(row, column)};
  }

  Epilogue without_bias() const { return {out, nullptr, activation, residual}; }

  // Finishes sums that lie in memory.
  __attribute__((noinline)) void write(Matrix sums, Index rows, Index columns) const {
    const Epilogue e = *this;
    with_activation(activation, [=](auto activate) {
      for (Index c = 0; c < columns; c += kLanes) {
        const Index count = columns - c;
        const Vec offset = e.bias ? load(e.bias + c, count) : Vec{};
        for (Index r = 0; r < rows; ++r) {
          Vec value = activate(load(sums.row(r) + c) + offset);
          if (e.residual.data) value += load(e.residual.row(r) + c, count);
          store(e.out.row(r) + c, value, count);
        }
      }
    });
  }

  // Finishes sums that are in registers and already hold the bias. `columns` reaches into the last vector.
  // Long activations go through memory, where their constants do not compete with the sums for registers.
  template <int Rows, int Vectors>
  JDL_INLINE void write(Vec (&sums)[Rows][Vectors], Index columns) const {
    const auto write_with = [&](auto activate, Index last_lanes) __attribute__((always_inline)) {
      const Matrix to = out, other = residual;
      const auto lanes = [=](int v) { return v + 1 < Vectors ? kLanes : last_lanes; };
      JDL_UNROLL for (int r = 0; r < Rows; ++r) {
        JDL_UNROLL for (int v = 0; v < Vectors; ++v)
          sums[r][v] = activate(sums[r][v]);
      }
      if (other.data) {
        JDL_UNROLL for (int r = 0; r < Rows; ++r) {
          JDL_UNROLL for (int v = 0; v < Vectors; ++v)
            sums[r][v] += load(other.row(r) + v * kLanes, lanes(v));
        }
      }
      JDL_UNROLL for (int r = 0; r < Rows; ++r) {
        JDL_UNROLL for (int v = 0; v < Vectors; ++v)
          store(to.row(r) + v * kLanes, sums[r][v], lanes(v));
      }
    };
    const Index last = columns - (Vectors - 1) * kLanes;
    if (kMasks || last >= kLanes) {
      const Index lanes = kMasks ? last : kLanes;
      if (activation == Activation::kLinear) return write_with([](Vec x) { return x; }, lanes);
      if (activation == Activation::kLeaky) return write_with([](Vec x) { return leaky(x); }, lanes);
      if (activation == Activation::kRelu) return write_with([](Vec x) { return relu(x); }, lanes);
    } else if (last == kLanes / 2 && activation == Activation::kLinear) {
      // In bottlenecks of 4 or 12 channels, these stores are most of the work.
      return write_with([](Vec x) { return x; }, kLanes / 2);
    }
    alignas(64) float spilled[Rows][Vectors * kLanes];
    JDL_UNROLL for (int r = 0; r < Rows; ++r) {
      JDL_UNROLL for (int v = 0; v < Vectors; ++v)
        store(spilled[r] + v * kLanes, sums[r][v]);
    }
    without_bias().write({spilled[0], Vectors * kLanes}, Rows, std::min<Index>(columns, Vectors * kLanes));
  }
};

}  // namespace jdl
