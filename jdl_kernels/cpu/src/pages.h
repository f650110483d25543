// Asks Linux for huge pages. XLA maps fresh memory for each large computation, and faulting it in by small pages takes
// half of a training step.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cinttypes>
#include <cstdio>

#include "simd.h"

namespace jdl {

constexpr size_t kHugePage = 2 << 20;

constexpr bool is_large(Index floats) { return floats * sizeof(float) >= kHugePage / 4; }

#ifdef MADV_HUGEPAGE

// The advice reaches around the ends of the array, where its neighbours lie.
inline void prefer_huge_pages(const float* data, Index floats) {
  if (!is_large(floats)) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data), first = start / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), round_up(start - first + floats * sizeof(float), kHugePage), MADV_HUGEPAGE);
}

// Gives the advice for the whole mapping that an output lies in, and so for what XLA's own ops will write there.
// Finding the mapping takes a millisecond, so it is done only once the last one has gone.
inline void prefer_huge_mapping(const float* data, Index floats) {
  constexpr uintptr_t kAlignment = 64 << 10;  // suits any size of small page
  constexpr uintptr_t kMinSize = 32 << 20;    // below this, malloc keeps its memory
  static std::atomic<uintptr_t> last{0};
  const auto is_in_memory = [](uintptr_t page) {
    unsigned char state = 0;
    return !mincore(reinterpret_cast<void*>(page), 1, &state) && state & 1;
  };
  const uintptr_t page = reinterpret_cast<uintptr_t>(data + floats / 2) / kAlignment * kAlignment;
  if (!is_large(floats) || is_in_memory(page) || is_in_memory(last)) return;
  last = page;
  FILE* const maps = std::fopen("/proc/self/maps", "re");
  if (!maps) return;
  uintptr_t first = 0, end = 0;
  while (end <= page && std::fscanf(maps, "%" SCNxPTR "-%" SCNxPTR "%*[^\n]", &first, &end) == 2) continue;
  std::fclose(maps);
  if (first <= page && page < end && end - first >= kMinSize) {
    madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
  }
}

#else

inline void prefer_huge_pages(const float*, Index) {}
inline void prefer_huge_mapping(const float*, Index) {}

#endif

}  // namespace jdl
