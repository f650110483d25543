// The epilogue finishes a sum on its way to memory: out = rectify(activation(sum + bias) + residual).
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

// Scales negative values by `slope`. A slope of 0 is exactly ReLU, also for minus infinity.
JDL_INLINE Vec rectify(Vec x, Vec slope) { return relu(x) + (slope != Vec{} ? at_most(x, Vec{}) * slope : Vec{}); }

struct Epilogue {
  Matrix out;
  const float* bias = nullptr;
  Activation activation = Activation::kLinear;
  Matrix residual = {};
  const float* slopes = nullptr;  // for each column, as in a PReLU or the ReLU that ends a ResNet's block

  bool is_plain() const { return !bias && activation == Activation::kLinear && !residual.data && !slopes; }

  Epilogue at(Index row, Index column) const {
    return {out.at(row, column), bias ? bias + column : nullptr, activation, residual.at(row, column),
            slopes ? slopes + column : nullptr};
  }

  // Finishes sums that lie in memory.
  __attribute__((noinline)) void write(Matrix sums, Index rows, Index columns) const {
    const Epilogue e = *this;
    with_activation(activation, [=](auto activate) {
      const auto finish = [=](Index c, Index count, auto has_residual) JDL_INLINED {
        const Vec offset = e.bias ? load(e.bias + c, count) : Vec{};
        for (Index r = 0; r < rows; ++r) {
          Vec value = activate(load(sums.row(r) + c, count) + offset);
          if (has_residual) value += load(e.residual.row(r) + c, count);
          if (e.slopes) value = rectify(value, load(e.slopes + c, count));
          store(e.out.row(r) + c, value, count);
        }
      };
      Index c = 0;
      for (; c + kLanes <= columns; c += kLanes) {
        e.residual.data ? finish(c, kLanes, std::true_type{}) : finish(c, kLanes, std::false_type{});
      }
      if (c < columns) finish(c, columns - c, e.residual.data);
    });
  }

  // Finishes rows of whole vectors that already hold the bias, from row `first` on.
  template <int Vectors>
  __attribute__((noinline)) void write_rows(const float* sums, Index first, Index rows, Index columns) const {
    const Epilogue e = at(first, 0);
    const Index last = columns - (Vectors - 1) * kLanes;
    with_activation(activation, [=](auto activate) JDL_INLINED {
      for (Index r = 0; r < rows; ++r) {
        Vec values[Vectors];
        const auto each = [&](auto visit) JDL_INLINED {
          JDL_UNROLL for (int v = 0; v < Vectors; ++v)
            visit(values[v], v * kLanes, v + 1 < Vectors ? kLanes : last);
        };
        each([&](Vec& x, Index c, Index) JDL_INLINED { x = activate(load(sums + r * Vectors * kLanes + c)); });
        if (e.residual.data) each([&](Vec& x, Index c, Index n) JDL_INLINED { x += load(e.residual.row(r) + c, n); });
        if (e.slopes) each([&](Vec& x, Index c, Index n) JDL_INLINED { x = rectify(x, load(e.slopes + c, n)); });
        each([&](Vec& x, Index c, Index n) JDL_INLINED { store(e.out.row(r) + c, x, n); });
      }
    });
  }

  // Finishes sums that are in registers and already hold the bias. `columns` reaches into the last vector.
  template <int Rows, int Vectors>
  JDL_INLINE void write(Vec (&sums)[Rows][Vectors], Index columns) const {
    const auto each = [&](auto visit) JDL_INLINED {
      JDL_UNROLL for (int r = 0; r < Rows; ++r) {
        JDL_UNROLL for (int v = 0; v < Vectors; ++v)
          visit(r, v);
      }
    };
    if (activation != Activation::kLinear) {
      with_activation(activation, [&](auto activate) JDL_INLINED {
        each([&](int r, int v) JDL_INLINED { sums[r][v] = activate(sums[r][v]); });
      });
    }
    const auto write_with = [&](Index last_lanes) JDL_INLINED {
      const auto along = [&](Matrix m, auto visit) JDL_INLINED {
        each([&](int r, int v) JDL_INLINED {
          if (r && !v) advance(m.data, m.stride);
          visit(sums[r][v], m.data + v * kLanes, v + 1 < Vectors ? kLanes : last_lanes);
        });
      };
      if (residual.data) along(residual, [](Vec& sum, float* at, Index lanes) JDL_INLINED { sum += load(at, lanes); });
      if (slopes) {
        along({const_cast<float*>(slopes), 0},
              [](Vec& sum, float* at, Index lanes) JDL_INLINED { sum = rectify(sum, load(at, lanes)); });
      }
      along(out, [](Vec& sum, float* at, Index lanes) JDL_INLINED { store(at, sum, lanes); });
    };
    const Index last = columns - (Vectors - 1) * kLanes;
    if (kMasks || last >= kLanes) return write_with(kMasks ? last : kLanes);
    // In bottlenecks of 4 or 12 channels, these stores are most of the work.
    if (last == kLanes / 2) return write_with(kLanes / 2);
    alignas(64) float spilled[Rows][Vectors * kLanes];
    each([&](int r, int v) JDL_INLINED { store(spilled[r] + v * kLanes, sums[r][v]); });
    Epilogue{out, nullptr, Activation::kLinear, residual, slopes}.write({spilled[0], Vectors * kLanes}, Rows, columns);
  }
};

}  // namespace jdl
