// A product that is followed by a 2x2 maximum, before its epilogue.
#pragma once

#include "gemm.h"

namespace jdl::direct {

// Finishes the maxima of 2x2 windows. sums(column, width, to) writes one panel of products, four rows for each pixel.
template <typename Sums>
void pool_products(Index pixels, Index columns, const Epilogue& epilogue, const Sums& sums) {
  alignas(64) float buffer[kMaxRows * kPanel];
  const Matrix corners{buffer, kPanel};
  for (Index column = 0; column < columns; column += kPanel) {
    const Index count = std::min(kPanel, columns - column), width = round_up(count, kLanes);
    sums(column, width, corners);
    for (Index p = 0; p < pixels; ++p) {
      for (Index c = 0; c < width; c += kLanes) {
        const auto corner = [&](int i) { return load(corners.row(p * 4 + i) + c); };
        store(corners.row(p) + c, maximum(maximum(corner(0), corner(1)), maximum(corner(2), corner(3))));
      }
    }
    epilogue.at(0, column).write(corners, pixels, count);
  }
}

inline void multiply_pooled(Runs left, const Weights& right, Index pixels, Index depth, Index columns,
                            const Epilogue& epilogue) {
  pool_products(pixels, columns, epilogue, [&](Index column, Index width, Matrix corners) {
    multiply(left, right.from(column, depth), pixels * 4, depth, width, {corners});
  });
}

}  // namespace jdl::direct
