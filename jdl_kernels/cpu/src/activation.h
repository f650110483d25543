// The activations that the kernels fuse, and their slopes.
#pragma once

#include "simd.h"

// No switch over an enum has a default, so a forgotten activation or kind of step is a compile error.
#pragma GCC diagnostic error "-Wswitch"

namespace jdl {

// These are in the order of ACTIVATIONS in steps.py.
enum class Activation : Index {
  kLinear,
  kLeaky,
  kRelu,
  kRelu6,
  kLogistic,
  kSwish,
  kMish,
  kRelie,
  kHardSwish,
  kHardSigmoid
};

// The other functions here take only activations that have passed this check.
inline bool is_known(Activation activation) {
  switch (activation) {
    case Activation::kLinear:
    case Activation::kLeaky:
    case Activation::kRelu:
    case Activation::kRelu6:
    case Activation::kLogistic:
    case Activation::kSwish:
    case Activation::kMish:
    case Activation::kRelie:
    case Activation::kHardSwish:
    case Activation::kHardSigmoid: return true;
  }
  return false;
}

// e^x is scale * above / below. Most activations divide anyway, and a quotient needs half the terms of a series.
struct Exponential {
  Vec scale, above, below;
};

// Computes e^(Sign * x) to 6e-7 of its value, with x clamped to [-88, high]. NaN stays NaN. e^-88 is exactly 0, or
// the mish of -3e38 would be far from it.
template <int Sign>
JDL_INLINE Exponential exponential(Vec x, float high = 87.f) {
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits, here with a float's exponent bias.
  constexpr float kLog2e = Sign * 1.44269504f, kShift = 12582912.f + 127;
  x = at_least(at_most(x, splat(high)), splat(-88.f));
  const Vec shifted = x * kLog2e + kShift, r = x * kLog2e - (shifted - kShift);
  const Vec even = r * r + 25.0391273f;
  return {(Vec)((Bits)shifted << 23), even + r * 8.67784595f, even - r * 8.67784595f};
}

JDL_INLINE Vec leaky(Vec x, float slope = 0.1f) { return at_least(x, x * slope); }
JDL_INLINE Vec relu(Vec x) { return at_least(x, Vec{}); }
JDL_INLINE Vec relu6(Vec x) { return at_most(relu(x), splat(6.f)); }
JDL_INLINE Vec hard_sigmoid(Vec x) { return at_most(relu(x * (1.f / 6.f) + 0.5f), splat(1.f)); }

JDL_INLINE Vec logistic(Vec x) {
  const Exponential e = exponential<-1>(x);
  return e.below / (e.scale * e.above + e.below);
}

// tanh(softplus(x)) is n / (n + 2) with n = e^x (e^x + 2): one exponential and no logarithm.
JDL_INLINE Vec mish(Vec x) {
  const Exponential e = exponential<1>(x, 20.f);
  const Vec top = e.scale * e.above, twice = e.below + e.below, n = top * (top + twice);
  return x * (n / (n + e.below * twice));
}

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, which is within 1e-7.
JDL_INLINE Vec gelu(Vec x) {
  const Vec t = 1.f / (1.f + 0.231641888f * (Vec)((Bits)x & 0x7fffffff));
  const Vec series =
      t * (0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f))));
  const Exponential e = exponential<1>(-0.5f * x * x);
  const Vec tail = series * e.scale * (e.above / e.below);
  return x * (x < Vec{} ? tail : 1.f - tail);
}

// (1 + tanh(u)) / 2 is the logistic of 2u. Far below 0 the logistic stops at e^-88, which a huge x would magnify.
JDL_INLINE Vec tanh_gelu(Vec x) {
  return x * (x < splat(-10.f) ? Vec{} : logistic(x * (1.59576912f + 0.0713548163f * x * x)));
}

// Calls body(f) with the activation as a lambda, so that the choice stays outside body's loops.
template <typename Body>
JDL_INLINE void with_activation(Activation activation, Body&& body) {
  switch (activation) {
    case Activation::kLeaky: return body([](Vec x) JDL_INLINED { return leaky(x); });
    case Activation::kRelu: return body([](Vec x) JDL_INLINED { return relu(x); });
    case Activation::kRelu6: return body([](Vec x) JDL_INLINED { return relu6(x); });
    case Activation::kLogistic: return body([](Vec x) JDL_INLINED { return logistic(x); });
    case Activation::kSwish: return body([](Vec x) JDL_INLINED { return x * logistic(x); });
    case Activation::kMish: return body([](Vec x) JDL_INLINED { return mish(x); });
    case Activation::kRelie: return body([](Vec x) JDL_INLINED { return leaky(x, 0.01f); });
    case Activation::kHardSwish: return body([](Vec x) JDL_INLINED { return x * hard_sigmoid(x); });
    case Activation::kHardSigmoid: return body([](Vec x) JDL_INLINED { return hard_sigmoid(x); });
    case Activation::kLinear: return body([](Vec x) JDL_INLINED { return x; });
  }
  __builtin_unreachable();
}

// Does the same with the derivative. At a corner it is that of the flatter side, as in Darknet.
template <typename Body>
JDL_INLINE void with_slope(Activation activation, Body&& body) {
  switch (activation) {
    case Activation::kLeaky: return body([](Vec x) JDL_INLINED { return x > Vec{} ? splat(1.f) : splat(0.1f); });
    case Activation::kRelu: return body([](Vec x) JDL_INLINED { return x > Vec{} ? splat(1.f) : Vec{}; });
    case Activation::kRelu6:
      return body([](Vec x) JDL_INLINED { return (x > Vec{}) & (x < splat(6.f)) ? splat(1.f) : Vec{}; });
    case Activation::kLogistic:
      return body([](Vec x) JDL_INLINED {
        const Vec s = logistic(x);
        return s * (1.f - s);
      });
    case Activation::kSwish:
      return body([](Vec x) JDL_INLINED {
        const Vec s = logistic(x);
        return s + x * (s * (1.f - s));
      });
    case Activation::kMish:
      return body([](Vec x) JDL_INLINED {
        const Exponential parts = exponential<1>(x, 20.f);
        const Vec e = parts.scale * parts.above / parts.below, n = e * (e + 2.f), r = 1.f / (n + 2.f);
        return n * r + (x > splat(20.f) ? Vec{} : x) * (4.f * e * (e + 1.f) * r * r);
      });
    case Activation::kRelie: return body([](Vec x) JDL_INLINED { return x > Vec{} ? splat(1.f) : splat(0.01f); });
    case Activation::kHardSwish:
      return body([](Vec x) JDL_INLINED {
        return hard_sigmoid(x) + ((x > splat(-3.f)) & (x < splat(3.f)) ? x * (1.f / 6.f) : Vec{});
      });
    case Activation::kHardSigmoid:
      return body([](Vec x) JDL_INLINED { return (x > splat(-3.f)) & (x < splat(3.f)) ? splat(1.f / 6.f) : Vec{}; });
    case Activation::kLinear: return body([](Vec) { return splat(1.f); });
  }
  __builtin_unreachable();
}

}  // namespace jdl
