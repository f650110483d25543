// The loop of the steps between convolutions, which make each output pixel from a few input pixels.
#pragma once

#include "layer.h"
#include "team.h"

namespace jdl::resample {

// Calls value(cursor, channel, count, to) for some channels of each output pixel, and applies the epilogue.
template <typename Value>
void fill(const Layer& l, Team& team, const Value& value) {
  constexpr Index kPixels = 16, kChannels = 128;
  team.run_ranges(l.out.pixels(), 8192 / l.out.channels, [&](Index first, Index end, Index) {
    alignas(64) float buffer[kPixels][kChannels];
    for (Index pixel = first; pixel < end; pixel += kPixels) {
      const Index pixels = std::min(kPixels, end - pixel);
      for (Index channel = 0; channel < l.out.channels; channel += kChannels) {
        const Index count = std::min(kChannels, l.out.channels - channel);
        Cursor at(l.out, pixel);
        for (Index p = 0; p < pixels; ++p, at.advance(l.out)) value(at, channel, count, buffer[p]);
        l.epilogue().at(pixel, channel).write({buffer[0], kChannels}, pixels, count);
      }
    }
  });
}

}  // namespace jdl::resample
