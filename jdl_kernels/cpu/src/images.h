// Turns an image's bytes into a network's input in one pass: resize, pad, reorder and normalise.
// Each operation rounds as it does in jdl/_images/resizing.py, so that the two give the same bits.
#pragma once

#include <vector>

#include "simd.h"

namespace jdl::images {

// What each output row or column is made from. Linear: two inputs, and the share of the second. Cubic: four inputs, and
// a weight for each.
struct Taps {
  Index count;
  const Index* inputs;
  const float* weights;
};

// host.py has the same fields, and checks them.
struct Resize {
  const uint8_t* pixels;
  Index row_step, width, pixel_step;  // a pixel is red, green, blue, and perhaps a fourth byte
  Index cubic;
  Taps rows, columns;
  float* out;  // three floats to a pixel
  Index out_row_step, reversed;
  float mean[3], deviation[3];
};

typedef float Pixel __attribute__((vector_size(16), aligned(4)));

// Combines input(0) to input(Count - 1).
template <int Count, typename Input>
JDL_INLINE auto blend(const float* weights, const Input& input) {
  if constexpr (Count == 2) {
    return rounded((input(1) - input(0)) * weights[0]) + input(0);
  } else {
    const auto term = [&](int i) JDL_INLINED { return rounded(input(i) * weights[i]); };
    return term(0) + term(1) + term(2) + term(3);
  }
}

JDL_INLINE Vec load_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return (Vec)_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#elif defined(__AVX2__) && !defined(JDL_WIDE)
  return (Vec)_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#else
  Vec values;
  JDL_UNROLL for (int i = 0; i < kLanes; ++i)
    values[i] = from[i];
  return values;
#endif
}

template <int Count>
void resize_rows(const Resize r, Index first, Index end) {
  constexpr int kWeights = Count == 2 ? 1 : Count;
  const Index bytes = (r.width - 1) * r.pixel_step + 3, floats = r.columns.count * 3;
  std::vector<float> buffer(bytes + 1 + floats + kLanes);
  float *const tall = buffer.data(), *const row = tall + bytes + 1;
  float mean[3 * kLanes], deviation[3 * kLanes];
  for (int i = 0; i < 3 * kLanes; ++i) mean[i] = r.mean[i % 3], deviation[i] = r.deviation[i % 3];
  const bool divides = r.deviation[0] != 1 || r.deviation[1] != 1 || r.deviation[2] != 1;
  std::vector<const float*> addresses;
  for (Index i = 0; i < Count * r.columns.count; ++i) addresses.push_back(tall + r.columns.inputs[i] * r.pixel_step);
  const float* const* const sources = addresses.data();
  for (Index y = first; y < end; ++y) {
    const uint8_t* lines[Count];
    float down[kWeights];
    for (int k = 0; k < Count; ++k) lines[k] = r.pixels + r.rows.inputs[Count * y + k] * r.row_step;
    std::copy_n(r.rows.weights + kWeights * y, kWeights, down);
    Index i = 0;
    for (; i + kLanes <= bytes; i += kLanes) {
      store(tall + i, blend<Count>(down, [&](int k) JDL_INLINED { return load_bytes(lines[k] + i); }));
    }
    for (; i < bytes; ++i) tall[i] = blend<Count>(down, [&](int k) { return float(lines[k][i]); });
    const auto blend_columns = [&](auto reversed) JDL_INLINED {
      _Pragma("GCC unroll 4") for (Index x = 0; x < r.columns.count; ++x) {
        const auto input = [&](int k) JDL_INLINED { return *reinterpret_cast<const Pixel*>(sources[Count * x + k]); };
        const Pixel p = blend<Count>(r.columns.weights + kWeights * x, input);
        *reinterpret_cast<Pixel*>(row + 3 * x) = reversed ? Pixel{p[2], p[1], p[0], p[3]} : p;
      }
    };
    r.reversed ? blend_columns(std::true_type{}) : blend_columns(std::false_type{});
    float* const out = r.out + y * r.out_row_step;
    for (Index i = 0, phase = 0; i < floats; i += kLanes, phase = phase == 2 * kLanes ? 0 : phase + kLanes) {
      Vec value = load(row + i) / 255.f;
      if (Count > 2) value = at_most(at_least(value, Vec{}), splat(1.f));  // It overshoots at edges.
      value -= load(mean + phase);
      store(out + i, divides ? value / load(deviation + phase) : value, floats - i);
    }
  }
}

// Writes the output's rows [first, end).
inline void resize(const Resize& job, Index first, Index end) {
  (job.cubic ? resize_rows<4> : resize_rows<2>)(job, first, end);
}

}  // namespace jdl::images
