// Turns an image's bytes into a network's input in one pass: resize, pad, reorder and normalise.
// Each operation rounds as it does in jdl/_images/resizing.py, so that the two give the same bits.
#pragma once

#include <vector>

#include "simd.h"

namespace jdl::images {

// Each output row or column lies between two of the input's, `share` of the way to the second.
struct Neighbours {
  Index count;
  const Index *first, *second;
  const float* share;
};

// host.py has the same fields, and checks them.
struct Resize {
  const uint8_t* pixels;
  Index row_step, width, pixel_step;  // a pixel is red, green, blue, and perhaps a fourth byte
  Neighbours rows, columns;
  float* out;  // three floats to a pixel
  Index out_row_step, reversed;
  float mean[3], deviation[3];
};

typedef float Pixel __attribute__((vector_size(16), aligned(4)));

template <typename T>
JDL_INLINE T blend(T first, T second, float share) {
  return rounded((second - first) * share) + first;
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

// Writes the output's rows [first, end).
inline void resize(const Resize& job, Index first, Index end) {
  const Resize r = job;
  const Index bytes = (r.width - 1) * r.pixel_step + 3, floats = r.columns.count * 3;
  std::vector<float> buffer(bytes + 1 + floats + kLanes);
  float *const tall = buffer.data(), *const row = tall + bytes + 1;
  float mean[3 * kLanes], deviation[3 * kLanes];
  for (int i = 0; i < 3 * kLanes; ++i) mean[i] = r.mean[i % 3], deviation[i] = r.deviation[i % 3];
  const bool divides = r.deviation[0] != 1 || r.deviation[1] != 1 || r.deviation[2] != 1;
  std::vector<const float*> addresses;
  for (Index x = 0; x < r.columns.count; ++x) {
    for (const Index column : {r.columns.first[x], r.columns.second[x]})
      addresses.push_back(tall + column * r.pixel_step);
  }
  const float* const* const sources = addresses.data();
  for (Index y = first; y < end; ++y) {
    const uint8_t *above = r.pixels + r.rows.first[y] * r.row_step, *below = r.pixels + r.rows.second[y] * r.row_step;
    const float down = r.rows.share[y];
    Index i = 0;
    for (; i + kLanes <= bytes; i += kLanes) store(tall + i, blend(load_bytes(above + i), load_bytes(below + i), down));
    for (; i < bytes; ++i) tall[i] = blend<float>(above[i], below[i], down);
    const auto blend_columns = [&](auto reversed) JDL_INLINED {
      _Pragma("GCC unroll 4") for (Index x = 0; x < r.columns.count; ++x) {
        const auto at = [&](int side) { return *reinterpret_cast<const Pixel*>(sources[2 * x + side]); };
        const Pixel p = blend(at(0), at(1), r.columns.share[x]);
        *reinterpret_cast<Pixel*>(row + 3 * x) = reversed ? Pixel{p[2], p[1], p[0], p[3]} : p;
      }
    };
    r.reversed ? blend_columns(std::true_type{}) : blend_columns(std::false_type{});
    float* const out = r.out + y * r.out_row_step;
    for (Index i = 0, phase = 0; i < floats; i += kLanes, phase = phase == 2 * kLanes ? 0 : phase + kLanes) {
      const Vec centred = load(row + i) / 255.f - load(mean + phase);
      store(out + i, divides ? centred / load(deviation + phase) : centred, floats - i);
    }
  }
}

}  // namespace jdl::images
