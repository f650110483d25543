// Turns floats into the words that a product takes.
#pragma once

#include <limits>

#include "layer.h"

namespace jdl {

// Adding this to a float below 2^22 rounds it to an integer, and leaves that in the low bits.
constexpr float kRounder = 12582912.f;

inline Index words_of(Product product, Index values) { return ceil_div(values, values_per_word(product)); }

// Returns the upper half of each float, rounded to even, in its lower half.
JDL_INLINE Bits to_bfloat16(Vec x) {
  const Bits bits = (Bits)x;
  return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Bits{} + 0x7fc0;
}

// Stores the low bytes of each lane as Value, and only the words that hold the first `count` of them.
template <typename Value>
JDL_INLINE void store_narrow(float* to, Bits lanes, Index count = kLanes) {
  typedef Value Narrow __attribute__((vector_size(kLanes * sizeof(Value))));
  const Narrow values = __builtin_convertvector(lanes, Narrow);
  if (__builtin_expect(count >= kLanes, 1)) return void(std::memcpy(to, &values, sizeof values));
  float words[kLanes] = {};
  std::memcpy(words, &values, sizeof values);
  copy_few(to, words, ceil_div(count * sizeof(Value), sizeof(float)));
}

// Rounds to the levels of a quantised input.
struct Levels {
  Vec scale, inverse, low, high;

  explicit Levels(const Rounding& r)
      : scale(splat(r.scale())), inverse(splat(1 / r.scale())), low(splat(r.low)), high(splat(r.high)) {}

  JDL_INLINE Vec shifted(Vec x) const { return at_most(at_least(x * inverse, low), high) + kRounder; }
  JDL_INLINE Vec nearest(Vec x) const { return (shifted(x) - kRounder) * scale; }
};

// Returns what is added to a level, so that it fits the product's inputs.
inline Index level_offset(const Layer& l) {
  return l.product == Product::kInt8 ? std::numeric_limits<InputByte>::min() - l.rounding.low : 0;
}

// Writes a layer's input as words. An integer cannot hold a NaN, so the encoder remembers having seen one.
class Encoder {
 public:
  explicit Encoder(const Layer& l) : product_(l.product), rounding_(l.rounding), offset_(level_offset(l)) {}

  bool saw_nan() const { return saw_nan_; }

  void write_zeros(float* to, Index words) const {
    const Vec zero = (Vec)(Bits{} + uint8_t(offset_) * 0x01010101u);
    for (Index i = 0; i < words; i += kLanes) store(to + i, zero, words - i);
  }

  __attribute__((noinline)) void write(Matrix from, Matrix to, Index pixels, Index channels) {
    if (from.stride == channels && to.stride * values_per_word(product_) == channels) channels *= pixels, pixels = 1;
    const auto each_vector = [=](int per_word, auto encode) JDL_INLINED {
      Index p = 0;
      // A vector takes several of an image's pixels.
      const bool is_image = per_word > 1 && channels == 3 && from.stride == 3 && to.stride * per_word == 4;
      for (; is_image && 3 * p + kLanes <= 3 * pixels; p += kLanes / 4) {
        encode(spread_triples(load(from.row(p))), to.row(p), kLanes);
      }
      for (; p < pixels; ++p) {
        const float* source = from.row(p);
        float* target = to.row(p);
        Index left = channels;
        for (; left >= kLanes; left -= kLanes, source += kLanes, target += kLanes / per_word) {
          encode(load(source), target, kLanes);
        }
        if (left) encode(load(source, left), target, left);
      }
    };
    if (product_ == Product::kBfloat16) {
#if defined(__AVX512F__) && !defined(JDL_TWINS)
      return each_vector(2, [](Vec x, float* to, Index count) JDL_INLINED {
        __m256 halves;
        asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(x));
        _mm256_mask_storeu_ps(to, (1u << (count + 1) / 2) - 1, halves);
      });
#else
      return each_vector(2,
                         [](Vec x, float* to, Index n) JDL_INLINED { store_narrow<uint16_t>(to, to_bfloat16(x), n); });
#endif
    }
    if (!rounding_) return each_vector(1, [](Vec x, float* to, Index count) JDL_INLINED { store(to, x, count); });
    const Levels levels(rounding_);
    if (product_ == Product::kFloat32) {
      return each_vector(1, [=](Vec x, float* to, Index count) JDL_INLINED { store(to, levels.nearest(x), count); });
    }
    const auto as = [&, offset = uint32_t(offset_)](auto value) JDL_INLINED {
      Bits seen{};
      each_vector(4 / sizeof value, [&](Vec x, float* to, Index count) JDL_INLINED {
        const Bits level = (Bits)levels.shifted(x);
        seen |= level;
        store_narrow<decltype(value)>(to, level + offset, count);
      });
      // Of the values near kRounder, only a NaN has this bit of the exponent.
      saw_nan_ |= sum_of_lanes((Vec)(seen & 1 << 29)) > 0;
    };
    product_ == Product::kInt8 ? as(uint8_t{}) : as(uint16_t{});
  }

 private:
  Product product_;
  Rounding rounding_;
  Index offset_;
  bool saw_nan_ = false;
};

// Packs `depth` rows of a panel of floats into rows of words. For an integer product they are whole numbers, or are
// rounded to them.
inline void pack_words(Product product, const float* from, Index depth, Index width, float* to) {
  const int values = values_per_word(product), bits = 32 / values;
  for (Index k = 0; k < depth; k += values, to += width) {
    for (Index c = 0; c < width; c += kLanes) {
      Bits word{};
      for (Index i = 0; i < std::min<Index>(values, depth - k); ++i) {
        const Vec w = load(from + (k + i) * width + c);
        word |= (is_integer(product) ? (Bits)(w + kRounder) & ((1u << bits) - 1) : to_bfloat16(w)) << i * bits;
      }
      store(to + c, (Vec)word);
    }
  }
}

}  // namespace jdl
