// The activations that the kernels fuse, and their slopes.
#pragma once

#include "simd.h"

// No switch over an enum has a default, so a forgotten activation or kind of step is a compile error.
#pragma GCC diagnostic error "-Wswitch"

namespace jdl {

// These are in the order of ACTIVATIONS in steps.py.
enum class Activation : Index { kLinear, kLeaky, kRelu, kRelu6, kLogistic, kSwish, kMish, kRelie, kHardSwish };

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
    case Activation::kHardSwish: return true;
  }
  return false;
}

// Computes exp(x) to 2 ulp, with x clamped to [-87, high]. NaN stays NaN.
JDL_INLINE Vec clamped_exp(Vec x, float high) {
  x = splat(high) < x ? splat(high) : x;
  x = splat(-87.f) > x ? splat(-87.f) : x;
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
  const Vec shifted = x * 1.44269504f + 12582912.f, n = shifted - 12582912.f;
  const Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  Vec series = r * 8.31252494e-3f + 4.18901134e-2f;
  series = series * r + 1.66671145e-1f;
  series = series * r + 4.99992318e-1f;
  series = series * r + 1.f;
  series = series * r + 1.f;
  return series * (Vec)(((Bits)shifted << 23) + (127u << 23));
}

JDL_INLINE Vec leaky(Vec x, float slope = 0.1f) {
  const Vec low = x * slope;
  return low > x ? low : x;
}

JDL_INLINE Vec relu(Vec x) { return Vec{} > x ? Vec{} : x; }
JDL_INLINE Vec relu6(Vec x) { return splat(6.f) < x ? splat(6.f) : relu(x); }
JDL_INLINE Vec hard_sigmoid(Vec x) { return relu6(x + 3.f) * (1.f / 6.f); }
JDL_INLINE Vec logistic(Vec x) { return 1.f / (1.f + clamped_exp(-x, 88.f)); }
JDL_INLINE Vec swish(Vec x) { return x / (1.f + clamped_exp(-x, 88.f)); }

// tanh(softplus(x)) is n / (n + 2) with n = e^x (e^x + 2): one exp and no log.
JDL_INLINE Vec mish(Vec x) {
  const Vec e = clamped_exp(x, 20.f), n = e * (e + 2.f);
  return x * (n / (n + 2.f));
}

// Calls body(f) with the activation as a lambda, so that the choice stays outside body's loops.
template <typename Body>
JDL_INLINE void with_activation(Activation activation, Body&& body) {
  switch (activation) {
    case Activation::kLeaky: return body([](Vec x) { return leaky(x); });
    case Activation::kRelu: return body([](Vec x) { return relu(x); });
    case Activation::kRelu6: return body([](Vec x) { return relu6(x); });
    case Activation::kLogistic: return body([](Vec x) { return logistic(x); });
    case Activation::kSwish: return body([](Vec x) { return swish(x); });
    case Activation::kMish: return body([](Vec x) { return mish(x); });
    case Activation::kRelie: return body([](Vec x) { return leaky(x, 0.01f); });
    case Activation::kHardSwish: return body([](Vec x) { return x * hard_sigmoid(x); });
    case Activation::kLinear: return body([](Vec x) { return x; });
  }
  __builtin_unreachable();
}

// Does the same with the derivative. At a corner it is that of the flatter side, as in Darknet.
template <typename Body>
JDL_INLINE void with_slope(Activation activation, Body&& body) {
  switch (activation) {
    case Activation::kLeaky: return body([](Vec x) { return x > Vec{} ? splat(1.f) : splat(0.1f); });
    case Activation::kRelu: return body([](Vec x) { return x > Vec{} ? splat(1.f) : Vec{}; });
    case Activation::kRelu6: return body([](Vec x) { return (x > Vec{}) & (x < splat(6.f)) ? splat(1.f) : Vec{}; });
    case Activation::kLogistic:
      return body([](Vec x) {
        const Vec s = logistic(x);
        return s * (1.f - s);
      });
    case Activation::kSwish:
      return body([](Vec x) {
        const Vec s = logistic(x);
        return s + x * (s * (1.f - s));
      });
    case Activation::kMish:
      return body([](Vec x) {
        const Vec e = clamped_exp(x, 20.f), n = e * (e + 2.f), r = 1.f / (n + 2.f);
        return n * r + (x > splat(20.f) ? Vec{} : x) * (4.f * e * (e + 1.f) * r * r);
      });
    case Activation::kRelie: return body([](Vec x) { return x > Vec{} ? splat(1.f) : splat(0.01f); });
    case Activation::kHardSwish:
      return body([](Vec x) {
        return hard_sigmoid(x) + ((x > splat(-3.f)) & (x < splat(3.f)) ? x * (1.f / 6.f) : Vec{});
      });
    case Activation::kLinear: return body([](Vec) { return splat(1.f); });
  }
  __builtin_unreachable();
}

}  // namespace jdl
