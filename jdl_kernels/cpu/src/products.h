// The table of the ways to multiply. Each takes 32-bit words of one, two or four values, and adds their products to a
// 32-bit sum. Words travel in float vectors, whatever they hold.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#include <emmintrin.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "simd.h"

namespace jdl {

// These are in the order of Product in products.py. Both of int16 give the same sums; the fused one is one instruction.
enum class Product : Index { kFloat32, kBfloat16, kInt16, kFusedInt16, kInt8 };

enum class Dtype { kFloat32, kInt32, kBfloat16, kInt16, kInt8 };

constexpr Dtype dtype_of(Product product) {
  switch (product) {
    case Product::kFloat32: break;
    case Product::kBfloat16: return Dtype::kBfloat16;
    case Product::kInt16:
    case Product::kFusedInt16: return Dtype::kInt16;
    case Product::kInt8: return Dtype::kInt8;
  }
  return Dtype::kFloat32;
}

constexpr int values_per_word(Dtype dtype) { return dtype <= Dtype::kInt32 ? 1 : dtype == Dtype::kInt8 ? 4 : 2; }
constexpr int values_per_word(Product product) { return values_per_word(dtype_of(product)); }

constexpr bool is_integer(Product product) { return product >= Product::kInt16; }

// The inputs' bytes are unsigned on x86 and signed on Arm. Weights are signed on both.
#if defined(__aarch64__)
using InputByte = int8_t;
#else
using InputByte = uint8_t;
#endif

// The dot products that this processor has for this build's vectors. They are written in assembly, so that they need
// no build of their own.
struct Features {
  bool integers = false, bfloat16 = false;

  Features() {
#if defined(__x86_64__)
    unsigned first[4] = {}, second[4] = {};
    __get_cpuid_count(7, 0, first, first + 1, first + 2, first + 3);
    if (first[0] >= 1) __get_cpuid_count(7, 1, second, second + 1, second + 2, second + 3);
    integers = kLanes == 16 ? first[2] >> 11 & 1 : second[0] >> 4 & 1;  // AVX512-VNNI, or AVX-VNNI
    bfloat16 = second[0] >> 5 & 1;
#elif defined(__aarch64__) && defined(__linux__)
    integers = getauxval(AT_HWCAP) >> 20 & 1, bfloat16 = getauxval(AT_HWCAP2) >> 14 & 1;
#elif defined(__aarch64__) && defined(__APPLE__)
    integers = true;
#endif
  }
};

inline const Features kFeatures;

// Each instruction is a type, whose `add` adds the products of x and w to a sum.
#define JDL_INSTRUCTION(Name, is_integer, ...)                          \
  struct Name {                                                         \
    static constexpr bool kIsInteger = is_integer;                      \
    static JDL_INLINE void add(Vec& sum, Vec x, Vec w) { __VA_ARGS__; } \
  }
#define JDL_ASSEMBLY(text, registers) asm(text : "+" registers(sum) : registers(x), registers(w))

JDL_INSTRUCTION(Float32, false, add_product(sum, x, w));

// vpmaddubsw would take bytes without VNNI, but it saturates. So there, bytes are widened to 16 bits.
#if defined(__AVX512F__) || (defined(__AVX2__) && !defined(JDL_WIDE))
#define JDL_HAS_INT16
JDL_INSTRUCTION(Int16, true, Vec pairs;
                asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(x), "v"(w)));
#elif defined(__x86_64__) && !defined(JDL_WIDE)
#define JDL_HAS_INT16
JDL_INSTRUCTION(Int16, true, sum = (Vec)((Bits)sum + (Bits)_mm_madd_epi16((__m128i)x, (__m128i)w)));
#endif

#if defined(__AVX512F__)
#define JDL_HAS_VNNI
#define JDL_HAS_BFLOAT16
JDL_INSTRUCTION(FusedInt16, true, JDL_ASSEMBLY("vpdpwssd %2, %1, %0", "v"));
JDL_INSTRUCTION(Int8, true, JDL_ASSEMBLY("vpdpbusd %2, %1, %0", "v"));
JDL_INSTRUCTION(Bfloat16, false, JDL_ASSEMBLY("vdpbf16ps %2, %1, %0", "v"));
#elif defined(__AVX2__) && !defined(JDL_WIDE) && (__GNUC__ >= 12 || __clang_major__ >= 13)
#define JDL_HAS_VNNI
JDL_INSTRUCTION(FusedInt16, true, JDL_ASSEMBLY("%{vex%} vpdpwssd %2, %1, %0", "x"));
JDL_INSTRUCTION(Int8, true, JDL_ASSEMBLY("%{vex%} vpdpbusd %2, %1, %0", "x"));
#elif defined(__aarch64__) && !defined(JDL_WIDE) && defined(__linux__) && (__GNUC__ >= 10 || __clang_major__ >= 14)
#define JDL_HAS_SDOT
#define JDL_HAS_BFLOAT16
JDL_INSTRUCTION(Int8, true, JDL_ASSEMBLY(".arch armv8.2-a+dotprod+bf16\n\tsdot %0.4s, %1.16b, %2.16b", "w"));
JDL_INSTRUCTION(Bfloat16, false, JDL_ASSEMBLY(".arch armv8.2-a+dotprod+bf16\n\tbfdot %0.4s, %1.8h, %2.8h", "w"));
#elif defined(__ARM_FEATURE_DOTPROD) && !defined(JDL_WIDE)
#define JDL_HAS_SDOT
JDL_INSTRUCTION(Int8, true, JDL_ASSEMBLY("sdot %0.4s, %1.16b, %2.16b", "w"));
#endif

// A twin gives the sums of an instruction in plain C++, so that any machine can test the kernels around it.
template <typename Input>
__attribute__((noinline)) Vec integer_products(Vec sum, Vec x, Vec w) {
  constexpr int kBits = 8 * sizeof(Input);
  for (int shift = 0; shift < 32; shift += kBits) {
    const Bits high = (Bits)x << shift;
    const Ints value = std::is_signed_v<Input> ? (Ints)high >> (32 - kBits) : (Ints)(high >> (32 - kBits));
    sum = (Vec)((Bits)sum + (Bits)(value * ((Ints)((Bits)w << shift) >> (32 - kBits))));
  }
  return sum;
}

JDL_INSTRUCTION(Int16Twin, true, sum = integer_products<int16_t>(sum, x, w));
JDL_INSTRUCTION(Int8Twin, true, sum = integer_products<InputByte>(sum, x, w));
JDL_INSTRUCTION(Bfloat16Twin, false, sum += (Vec)((Bits)x & 0xffff0000) * (Vec)((Bits)w & 0xffff0000);
                sum += (Vec)((Bits)x << 16) * (Vec)((Bits)w << 16));

// Calls body with the product's instruction. Returns false if there is none here. With JDL_TWINS, a build takes twins
// for all that float32 is not.
template <typename Body>
JDL_INLINE bool with_instruction(Product product, Body&& body) {
  if (product == Product::kFloat32) return body(Float32{}), true;
#ifdef JDL_TWINS
  if (product == Product::kBfloat16) return body(Bfloat16Twin{}), true;
  if (product == Product::kInt16 || product == Product::kFusedInt16) return body(Int16Twin{}), true;
  if (product == Product::kInt8) return body(Int8Twin{}), true;
#else
#ifdef JDL_HAS_INT16
  if (product == Product::kInt16) return body(Int16{}), true;
#endif
#ifdef JDL_HAS_VNNI
  if (product == Product::kFusedInt16 && kFeatures.integers) return body(FusedInt16{}), true;
#endif
#if defined(JDL_HAS_VNNI) || defined(JDL_HAS_SDOT)
  if (product == Product::kInt8 && kFeatures.integers) return body(Int8{}), true;
#endif
#ifdef JDL_HAS_BFLOAT16
  if (product == Product::kBfloat16 && kFeatures.bfloat16) return body(Bfloat16{}), true;
#endif
#endif
  return false;
}

inline bool is_offered(Product product) {
  return with_instruction(product, [](auto) {});
}

JDL_INLINE Vec to_floats(Vec integers) { return __builtin_convertvector((Ints)integers, Vec); }

// Puts a word in every lane. Float arithmetic could change its bits.
JDL_INLINE Vec splat_word(const float* from) {
  uint32_t word;
  std::memcpy(&word, from, sizeof word);
  return (Vec)(Bits{} + word);
}

}  // namespace jdl
