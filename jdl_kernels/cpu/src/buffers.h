// The typed buffers of a call, and the checked places in them.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "products.h"

namespace jdl {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("jdl's CPU kernels: ") + what);
}

inline bool within(Index value, Index low, Index high = (Index{1} << 31) - 1) { return value >= low && value <= high; }

struct Buffer {
  void* data;
  Index size;  // in elements
  bool writable;
  Dtype dtype = Dtype::kFloat32;
};

struct Place {
  Index buffer;  // -1 if there is none
  Index offset;  // in the buffer's elements
};

// Returns the address of `words` 32-bit words of this dtype. The kernels move all words through float pointers.
inline float* find_in(const std::vector<Buffer>& buffers, const Place& place, Index words,
                      Dtype dtype = Dtype::kFloat32) {
  require(within(place.buffer, 0, Index(buffers.size()) - 1), "no such buffer");
  const Buffer& buffer = buffers[place.buffer];
  const int per_word = values_per_word(dtype);
  require(buffer.dtype == dtype, "a buffer has the wrong dtype");
  require(within(place.offset, 0, buffer.size - words * per_word), "a tensor overruns its buffer");
  require(place.offset % per_word == 0, "a tensor starts inside a word");
  return static_cast<float*>(buffer.data) + place.offset / per_word;
}

}  // namespace jdl
