// The one-dimensional transforms of Winograd's F(m, 3), derived at compile time.
//
// F(m, 3) gives m outputs from m + 2 products, one for each interpolation point. Every size takes
// the first m + 2 points of one list, and weights are transformed by plain evaluation at those
// points. So a small tile at the edge of a map shares the weights of the full tiles.
#pragma once

#include "simd.h"

namespace jdl::winograd {

constexpr int kMaxTile = 6, kMaxPoints = kMaxTile + 2;
constexpr int kInfinity = 1;  // its place in the list; from place 2 on, points come in +- pairs
// These points were searched for the least rounding error. At tile 4 it is a third of that of the usual 1 and 2.
constexpr double kPoints[kMaxPoints] = {0, 0, 0.5625, -0.5625, 1.8125, -1.8125, 1, -1};

struct Table {
  float at[kMaxPoints][kMaxPoints] = {};
};

// Row p holds the coefficients of the polynomial that is 1 at point p and 0 at the other finite
// points. Infinity's row is the product of all (x - point).
constexpr Table input_table(int points) {
  Table table;
  for (int p = 0; p < points; ++p) {
    double polynomial[kMaxPoints] = {1};
    for (int q = 0; q < points; ++q) {
      if (q == p || q == kInfinity) continue;
      const double scale = p == kInfinity ? 1 : 1 / (kPoints[p] - kPoints[q]);
      for (int i = points - 1; i >= 0; --i) {
        polynomial[i] = ((i ? polynomial[i - 1] : 0) - kPoints[q] * polynomial[i]) * scale;
      }
    }
    for (int i = 0; i < points; ++i) table.at[p][i] = float(polynomial[i]);
  }
  return table;
}

// Row p evaluates a polynomial of `terms` coefficients at point p.
constexpr Table power_table(int terms) {
  Table table;
  for (int p = 0; p < kMaxPoints; ++p) {
    double power = 1;
    for (int i = 0; i < terms; ++i, power *= kPoints[p]) {
      table.at[p][i] = p == kInfinity ? i == terms - 1 : float(power);
    }
  }
  return table;
}

// Returns the sum of coefficient(i) * values[i]. Once unrolled, zeros and ones cost nothing.
template <int N, typename Coefficient>
JDL_INLINE Vec combine(const Vec (&values)[N], const Coefficient& coefficient) {
  Vec sum{};
  bool started = false;
  JDL_UNROLL for (int i = 0; i < N; ++i) {
    const float c = coefficient(i);
    if (c == 0) continue;
    sum = started ? sum + c * values[i] : c * values[i];
    started = true;
  }
  return sum;
}

template <int Tile>
struct InputTransform {
  static constexpr int kIn = Tile + 2, kOut = Tile + 2;
  static constexpr Table kTable = input_table(kOut);

  static JDL_INLINE void apply(Vec (&in)[kIn], Vec (&out)[kOut]) {
    JDL_UNROLL for (int p = 0; p < kOut; ++p) {
      if (p < 2 || Tile % 2) {
        out[p] = combine(in, [&](int i) { return kTable.at[p][i]; });
      } else if (p % 2 == 0) {  // with whole pairs, the rows of +x and -x differ only in signs
        const Vec even = combine(in, [&](int i) { return i % 2 ? 0 : kTable.at[p][i]; });
        const Vec odd = combine(in, [&](int i) { return i % 2 ? kTable.at[p][i] : 0; });
        out[p] = even + odd, out[(p + 1) % kOut] = even - odd;
      }
    }
  }
};

// Evaluates a polynomial at the points.
template <int Terms, int Points>
struct Evaluation {
  static constexpr int kIn = Terms, kOut = Points;
  static constexpr Table kTable = power_table(Terms);

  static JDL_INLINE void apply(Vec (&in)[kIn], Vec (&out)[kOut]) {
    JDL_UNROLL for (int p = 0; p < kOut; ++p) {
      if (p < 2 || p >= kOut / 2 * 2) {
        out[p] = combine(in, [&](int i) { return kTable.at[p][i]; });
      } else if (p % 2 == 0) {
        const Vec even = combine(in, [&](int i) { return i % 2 ? 0 : kTable.at[p][i]; });
        const Vec odd = combine(in, [&](int i) { return i % 2 ? kTable.at[p][i] : 0; });
        out[p] = even + odd, out[(p + 1) % kOut] = even - odd;
      }
    }
  }
};

template <int Terms, int Points>
struct TransposedEvaluation {
  static constexpr int kIn = Points, kOut = Terms;
  static constexpr Table kTable = power_table(Terms);

  static JDL_INLINE void apply(Vec (&in)[kIn], Vec (&out)[kOut]) {
    // Even outputs need only the sum of a pair, and odd ones its difference.
    constexpr int kPaired = kIn / 2 * 2;
    JDL_UNROLL for (int p = 2; p < kPaired; p += 2) {
      const Vec sum = in[p] + in[p + 1], difference = in[p] - in[p + 1];
      in[p] = sum, in[p + 1] = difference;
    }
    JDL_UNROLL for (int i = 0; i < kOut; ++i) {
      out[i] = combine(in, [&](int p) {
        return p < 2 || p >= kPaired ? kTable.at[p][i] : p % 2 == i % 2 ? kTable.at[p / 2 * 2][i] : 0;
      });
    }
  }
};

template <int Tile>
using KernelTransform = Evaluation<3, Tile + 2>;
template <int Tile>
using OutputTransform = TransposedEvaluation<Tile, Tile + 2>;
// The kernel's gradient runs those two backwards.
template <int Tile>
using CotangentTransform = Evaluation<Tile, Tile + 2>;
template <int Tile>
using GradientTransform = TransposedEvaluation<3, Tile + 2>;

// At stride 2 the outer taps meet the even inputs, which is F(m, 2) at the points 0, infinity, 1 and -1;
// the middle tap meets each odd input once. That makes 2m + 1 products for m outputs instead of 3m.
// In the order 0, infinity, odd, 1, odd, -1, odd, smaller tiles again use the first few.
constexpr int kMaxStridedTile = 3;

template <int Tile>
struct StridedInputTransform {
  static constexpr int kIn = 2 * Tile + 1, kOut = kIn;

  static JDL_INLINE void apply(Vec (&in)[kIn], Vec (&out)[kOut]) {
    JDL_UNROLL for (int i = 0; i < Tile; ++i)
      out[2 * i + 2] = in[2 * i + 1];
    if constexpr (Tile == 1) out[0] = in[0], out[1] = in[2];
    if constexpr (Tile == 2) out[0] = in[0] - in[2], out[1] = in[4] - in[2], out[3] = in[2];
    if constexpr (Tile == 3) {
      out[0] = in[0] - in[4], out[1] = in[6] - in[2];
      out[3] = (in[4] + in[2]) * 0.5f, out[5] = (in[4] - in[2]) * 0.5f;
    }
  }
};

template <int Tile>
struct StridedKernelTransform {
  static constexpr int kIn = 3, kOut = Tile + 2;

  static JDL_INLINE void apply(Vec (&in)[kIn], Vec (&out)[kOut]) {
    const Vec all[] = {in[0], in[2], in[1], in[0] + in[2], in[0] - in[2]};
    JDL_UNROLL for (int p = 0; p < kOut; ++p)
      out[p] = all[p];
  }
};

template <int Tile>
struct StridedOutputTransform {
  static constexpr int kIn = 2 * Tile + 1, kOut = Tile;

  static JDL_INLINE void apply(Vec (&in)[kIn], Vec (&out)[kOut]) {
    if constexpr (Tile == 1) out[0] = in[0] + in[1];
    if constexpr (Tile == 2) out[0] = in[0] + in[3], out[1] = in[3] + in[1];
    if constexpr (Tile == 3) out[0] = in[0] + (in[3] + in[5]), out[1] = in[3] - in[5], out[2] = in[1] + (in[3] + in[5]);
    JDL_UNROLL for (int i = 0; i < Tile; ++i)
      out[i] += in[2 * i + 2];
  }
};

// Returns which transformed weight a point uses. The odd inputs share one.
constexpr Index weight_at(Index point, Index stride) {
  return stride == 1 || point < 3 ? point : point % 2 ? point / 2 + 2 : 2;
}

// Counts the points of a tile along one axis, which are as many as its inputs.
constexpr Index points_along(Index tile, Index stride) { return (tile - 1) * stride + 3; }

// A two-dimensional array of channel runs: `along` steps through a transform, `across` to the next.
struct Lines {
  float* data;
  Index along, across;
};

// If Measured, this returns the sums of the inputs' squares, in which a few channels may count twice.
template <typename Transform, bool Measured = false>
__attribute__((noinline)) Vec transform_lines(Lines from, Lines to, Index lines, Index channels) {
  Vec squares{};
  const Index last = std::max<Index>(channels - kLanes, 0);
  for (Index line = 0; line < lines; ++line) {
    for (Index next = 0; next < channels; next += kLanes) {
      const Index c = std::min(next, last);
      Vec in[Transform::kIn], out[Transform::kOut];
      const float* source = from.data + line * from.across + c;
      float* target = to.data + line * to.across + c;
      JDL_UNROLL for (int i = 0; i < Transform::kIn; ++i)
        in[i] = load(source + i * from.along);
      if constexpr (Measured) {
        Vec own = in[0] * in[0];
        JDL_UNROLL for (int i = 1; i < Transform::kIn; ++i)
          own += in[i] * in[i];
        squares += own;
      }
      Transform::apply(in, out);
      JDL_UNROLL for (int i = 0; i < Transform::kOut; ++i)
        store(target + i * to.along, out[i]);
    }
  }
  return squares;
}

// Applies a transform for tiles of a run-time size to `channels`, or to one vector if they are fewer.
template <template <int> class Transform>
JDL_INLINE void transform(Index tile, Lines from, Lines to, Index lines, Index channels) {
  with_constant<kMaxTile>(tile, [&](auto n) { transform_lines<Transform<n()>>(from, to, lines, channels); });
}

// Calls f with an instance of the transform for this stride and tile.
template <template <int> class Plain, template <int> class Strided, typename F>
JDL_INLINE void with_transform(Index stride, Index tile, const F& f) {
  if (stride == 1) return with_constant<kMaxTile>(tile, [&](auto n) { f(Plain<n()>{}); });
  with_constant<kMaxStridedTile>(tile, [&](auto n) { f(Strided<n()>{}); });
}

template <template <int> class Plain, template <int> class Strided>
JDL_INLINE void transform(Index stride, Index tile, Lines from, Lines to, Index lines, Index channels) {
  with_transform<Plain, Strided>(stride, tile,
                                 [&](auto t) { transform_lines<decltype(t)>(from, to, lines, channels); });
}

}  // namespace jdl::winograd
