// One vector type for every instruction set, from the compiler's vector extensions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define JDL_INLINED __attribute__((always_inline))  // for a lambda
#define JDL_INLINE inline JDL_INLINED
#ifndef JDL_UNROLL
#define JDL_UNROLL _Pragma("GCC unroll 32")
#endif

namespace jdl {

using Index = int64_t;

// JDL_WIDE runs AVX-512's tile shapes on a machine that lacks it, for tests.
#if defined(__AVX512F__) || defined(JDL_WIDE)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

// Says whether part of a vector is stored as cheaply as a whole one.
constexpr bool kMasks = kLanes == 16;

constexpr Index kCacheLine = 16;  // in floats

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef float UnalignedVec __attribute__((vector_size(kLanes * 4), aligned(4)));

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Returns a row stride that keeps neighbouring rows out of each other's cache sets.
constexpr Index spread(Index floats) { return round_up(floats, kLanes) + (floats % 128 == 0 ? kCacheLine : 0); }

JDL_INLINE Vec splat(float x) { return x - Vec{}; }
JDL_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
JDL_INLINE void store(float* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }

// Copies fewer than kLanes floats, in pieces of fixed size so that no call is made.
JDL_INLINE void copy_few(float* to, const float* from, Index count) {
  JDL_UNROLL for (int piece = kLanes / 2; piece > 0; piece /= 2) {
    if (count & piece) {
      std::memcpy(to, from, piece * sizeof(float));
      to += piece, from += piece;
    }
  }
}

// These two touch only the first `count` lanes; lanes that are not loaded are zero.
JDL_INLINE Vec load(const float* from, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  return (Vec)_mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__) && !defined(JDL_WIDE) && !defined(__SANITIZE_ADDRESS__)
  return (Vec)_mm256_maskload_ps(from, (__m256i)(Bits{0, 1, 2, 3, 4, 5, 6, 7} < uint32_t(count)));
#else
  float lanes[kLanes] = {};
  copy_few(lanes, from, count);
  return load(lanes);
#endif
}

JDL_INLINE void store(float* to, Vec v, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, (__m512)v);
#else
  float lanes[kLanes];
  store(lanes, v);
  copy_few(to, lanes, count);
#endif
}

// Copies `count` floats and zeroes the rest of the last vector.
JDL_INLINE void copy_padded(float* to, const float* from, Index count) {
  for (Index i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i));
}

// Copies exactly `count` floats.
JDL_INLINE void copy(float* to, const float* from, Index count) {
  for (Index i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i), count - i);
}

// Adds a * b to sum, which stays in its register. Left to itself, GCC moves a tile's sums about and spills some.
JDL_INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(__AVX512F__) || (defined(__AVX2__) && !defined(JDL_WIDE))
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += a * b;
#endif
}

// The same for one float in every lane, which AVX-512 reads in the same instruction.
JDL_INLINE void add_product(Vec& sum, const float* a, Vec b) {
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  asm("vfmadd231ps %1%{1to16%}, %2, %0" : "+v"(sum) : "m"(*a), "v"(b));
#else
  add_product(sum, splat(*a), b);
#endif
}

// GCC would otherwise load a value again for each product that takes it.
JDL_INLINE Vec in_register(Vec x) {
#if defined(__AVX512F__) || (defined(__AVX2__) && !defined(JDL_WIDE))
  asm("" : "+v"(x));
#endif
  return x;
}

// Keeps a product from being fused with the next addition, where the result must equal NumPy's.
template <typename T>
JDL_INLINE T rounded(T product) {
#if defined(__x86_64__) && !defined(JDL_WIDE)
  asm("" : "+v"(product));
#else
  asm("" : "+m"(product));
#endif
  return product;
}

// Steps a pointer out of the compiler's sight. Else it computes the address of every row of a tile ahead of the loop,
// and keeps them all on the stack.
template <typename T>
JDL_INLINE void advance(T*& pointer, Index step) {
  pointer += step;
  asm("" : "+r"(pointer));
}

// These two keep a NaN in x. On x86 the compiler would otherwise compare and blend.
JDL_INLINE Vec at_least(Vec x, Vec low) {
#if defined(__AVX512F__)
  return (Vec)_mm512_max_ps((__m512)low, (__m512)x);
#elif defined(__AVX2__) && !defined(JDL_WIDE)
  return (Vec)_mm256_max_ps((__m256)low, (__m256)x);
#else
  return low > x ? low : x;
#endif
}

JDL_INLINE Vec at_most(Vec x, Vec high) {
#if defined(__AVX512F__)
  return (Vec)_mm512_min_ps((__m512)high, (__m512)x);
#elif defined(__AVX2__) && !defined(JDL_WIDE)
  return (Vec)_mm256_min_ps((__m256)high, (__m256)x);
#else
  return high < x ? high : x;
#endif
}

// Unlike the hardware's maximum, this keeps a NaN from either side.
JDL_INLINE Vec maximum(Vec a, Vec b) { return (Vec)((Bits)at_least(a, b) | (Bits)(b != b)); }

template <size_t... Lane>
JDL_INLINE Bits lane_numbers(std::index_sequence<Lane...>) {
  return Bits{Lane...};
}

JDL_INLINE Bits lane_numbers() { return lane_numbers(std::make_index_sequence<kLanes>()); }

template <int Half, size_t... Lane>
JDL_INLINE Vec zip(Vec a, Vec b, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (Lane % 2 * kLanes + Half * kLanes / 2 + Lane / 2)...);
#else
  return __builtin_shuffle(a, b, Bits{(Lane % 2 * kLanes + Half * kLanes / 2 + Lane / 2)...});
#endif
}

// Takes lanes from a and b in turn: from their first halves, or with Half = 1 from their second.
template <int Half>
JDL_INLINE Vec zip(Vec a, Vec b) {
  return zip<Half>(a, b, std::make_index_sequence<kLanes>());
}

template <size_t... Lane>
JDL_INLINE Vec spread_triples(Vec x, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (Lane / 4 * 3 + Lane % 4 % 3)...);
#else
  return __builtin_shuffle(x, Bits{(Lane / 4 * 3 + Lane % 4 % 3)...});
#endif
}

// Gives each three neighbouring values four lanes. The fourth repeats the first.
JDL_INLINE Vec spread_triples(Vec x) { return spread_triples(x, std::make_index_sequence<kLanes>()); }

JDL_INLINE float sum_of_lanes(Vec x) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps((__m512)x);
#else
  JDL_UNROLL for (int width = 1; width < kLanes; width *= 2)
    x = zip<0>(x, x) + zip<1>(x, x);
  return x[0];
#endif
}

JDL_INLINE void transpose(Vec (&square)[kLanes]) {
  JDL_UNROLL for (int width = 1; width < kLanes; width *= 2) {
    Vec next[kLanes];
    JDL_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zip<0>(square[i], square[i + kLanes / 2]);
      next[2 * i + 1] = zip<1>(square[i], square[i + kLanes / 2]);
    }
    JDL_UNROLL for (int i = 0; i < kLanes; ++i)
      square[i] = next[i];
  }
}

// Calls f(std::integral_constant<int, n>) for a run-time n in [1, Max].
template <int Max, typename F>
JDL_INLINE void with_constant(Index n, F&& f) {
  if constexpr (Max > 1) {
    if (n < Max) return with_constant<Max - 1>(n, f);
  }
  f(std::integral_constant<int, Max>{});
}

}  // namespace jdl
