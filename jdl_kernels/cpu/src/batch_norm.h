// Batch normalisation with its activation, forwards and backwards.
// Each direction reads the maps twice and writes one; the backward one needs only the forward's input.
#pragma once

#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "activation.h"
#include "team.h"

namespace jdl::batch_norm {

struct Problem {
  Index pixels, channels;
  Activation activation;
  double epsilon;
  bool epsilon_outside;
  const float *x, *scale, *bias;

  double root(double variance) const { return std::sqrt(variance + (epsilon_outside ? 1e-30 : epsilon)); }
  double deviation(double variance) const { return root(variance) + (epsilon_outside ? epsilon : 0); }
};

// Treats a map as rows of several whole pixels, so that any number of channels fills the vectors.
class Rows {
 public:
  explicit Rows(const Problem& p)
      : channels_(p.channels), size_(p.pixels * p.channels), length_(std::lcm(p.channels, Index{kLanes})) {
    length_ *= ceil_div(64, length_);
  }

  // Repeats one value for each channel along a row.
  template <typename F>
  std::vector<float> repeated(const F& of_channel) const {
    std::vector<float> row(length_);
    for (Index i = 0; i < length_; ++i) row[i] = i < channels_ ? float(of_channel(i)) : row[i - channels_];
    return row;
  }

  // Calls f(place in the map, place in the row, lanes) for every vector.
  template <typename F>
  void each(Team& team, const F& f) const {
    team.run_ranges(count(), 16384 / length_, [&](Index first, Index end, Index) { visit(first, end, f); });
  }

  // Sums the two vectors that f returns for each channel, in an order that is the same on every run.
  template <typename F>
  std::vector<double> sums(Team& team, const F& f) const {
    constexpr Index kRowsInFloat = 64;
    const Index length = length_, chunks = std::min(4 * team.size(), ceil_div(count(), kRowsInFloat));
    std::vector<double> partial(chunks * 2 * length), totals(2 * channels_);
    std::vector<float> recent(team.size() * (2 * length + kCacheLine));
    team.run(chunks, [&](Index chunk, Index member) {
      float* const own = recent.data() + member * (2 * length + kCacheLine);
      const Index end = Team::cut(count(), chunks, chunk + 1);
      for (Index row = Team::cut(count(), chunks, chunk); row < end; row += kRowsInFloat) {
        visit(row, std::min(end, row + kRowsInFloat), [=](Index at, Index i, Index lanes) {
          const auto [first, second] = f(at, i, lanes);
          store(own + i, load(own + i) + first, lanes);
          store(own + length + i, load(own + length + i) + second, lanes);
        });
        for (Index i = 0; i < 2 * length; ++i) partial[chunk * 2 * length + i] += std::exchange(own[i], 0.f);
      }
    });
    for (Index start = 0; start < Index(partial.size()); start += channels_) {
      double* const to = totals.data() + start / length % 2 * channels_;
      for (Index c = 0; c < channels_; ++c) to[c] += partial[start + c];
    }
    return totals;
  }

 private:
  Index count() const { return ceil_div(size_, length_); }

  template <typename F>
  JDL_INLINE void visit(Index first, Index end, const F f) const {
    const Index length = length_, size = size_;
    for (Index at = first * length; at < end * length; at += length) {
      if (at + length <= size) {
        for (Index i = 0; i < length; i += kLanes) f(at + i, i, kLanes);
      } else {
        for (Index i = 0; at + i < size; i += kLanes) f(at + i, i, size - at - i);
      }
    }
  }

  Index channels_, size_, length_;
};

// Sums are taken about a guess of the mean, since E[x^2] - mean^2 cancels when the mean is large.
inline void statistics(const Problem& p, float* mean, float* variance, Team& team) {
  const Rows rows(p);
  for (Index c = 0; c < p.channels; ++c) {
    double sum = 0;
    for (Index i = 1; i < 16; i += 2) sum += p.x[p.pixels * i / 16 * p.channels + c];
    mean[c] = float(sum / 8);
  }
  for (int attempt = 0, far = true; attempt < 2 && far; ++attempt) {
    const std::vector<float> guess = rows.repeated([&](Index c) { return mean[c]; });
    const std::vector<double> sums = rows.sums(team, [x = p.x, guess = guess.data()](Index at, Index i, Index lanes) {
      const Vec offset = load(x + at, lanes) - load(guess + i);
      return std::pair{offset, offset * offset};
    });
    far = false;
    for (Index c = 0; c < p.channels; ++c) {
      const double offset = sums[c] / p.pixels, spread = sums[p.channels + c] / p.pixels - offset * offset;
      mean[c] = float(mean[c] + offset), variance[c] = float(spread < 0 ? 0 : spread);
      far |= offset * offset > 16 * spread;
    }
  }
}

// Computes (x - mean) * gain + bias, along a row.
class Affine {
 public:
  // Without a variance, the scale is the whole gain.
  Affine(const Problem& p, const float* mean, const float* variance = nullptr)
      : mean_(Rows(p).repeated([&](Index c) { return mean[c]; })),
        gain_(Rows(p).repeated([&](Index c) { return p.scale[c] / (variance ? p.deviation(variance[c]) : 1); })),
        bias_(Rows(p).repeated([&](Index c) { return p.bias[c]; })) {}

  // The compiler can keep plain pointers in registers.
  struct View {
    const float *mean, *gain, *bias;

    JDL_INLINE Vec centred(Vec x, Index i) const { return x - load(mean + i); }
    JDL_INLINE Vec of_centred(Vec x, Index i) const { return x * load(gain + i) + load(bias + i); }
  };

  View view() const { return {mean_.data(), gain_.data(), bias_.data()}; }

 private:
  std::vector<float> mean_, gain_, bias_;
};

inline void apply(const Problem& p, const Affine& affine, float* y, Team& team) {
  with_activation(p.activation, [&](auto activate) {
    Rows(p).each(team, [=, x = p.x, a = affine.view()](Index at, Index i, Index lanes) {
      store(y + at, activate(a.of_centred(a.centred(load(x + at, lanes), i), i)), lanes);
    });
  });
}

inline void forward(const Problem& p, float* y, float* mean, float* variance, Team& team) {
  statistics(p, mean, variance, team);
  apply(p, Affine(p, mean, variance), y, team);
}

struct Gradients {
  float *x, *scale, *bias;  // x may be the cotangent's own memory
};

inline void backward(const Problem& p, const float* mean, const float* variance, const float* cotangent,
                     const Gradients& gradients, Team& team) {
  const Rows rows(p);
  const Affine affine(p, mean, variance);
  const Affine::View a = affine.view();
  float* const to = gradients.x;
  std::vector<double> sums;
  // The first pass leaves the cotangent before the activation in the result, so that the slope is computed once.
  with_slope(p.activation, [&](auto slope) {
    sums = rows.sums(team, [=, x = p.x](Index at, Index i, Index lanes) {
      const Vec centred = a.centred(load(x + at, lanes), i);
      const Vec g = load(cotangent + at, lanes) * slope(a.of_centred(centred, i));
      store(to + at, g, lanes);
      return std::pair{g, g * centred};
    });
  });
  for (Index c = 0; c < p.channels; ++c) {
    gradients.bias[c] = float(sums[c]), gradients.scale[c] = float(sums[p.channels + c] / p.deviation(variance[c]));
  }
  const std::vector<float> by_mean = rows.repeated([&](Index c) { return sums[c] / p.pixels; });
  const std::vector<float> by_variance = rows.repeated(
      [&](Index c) { return sums[p.channels + c] / (p.pixels * p.deviation(variance[c]) * p.root(variance[c])); });
  rows.each(team, [=, x = p.x, shift = by_mean.data(), tilt = by_variance.data()](Index at, Index i, Index lanes) {
    const Vec centred = a.centred(load(x + at, lanes), i);
    store(to + at, (load(to + at, lanes) - load(shift + i) - centred * load(tilt + i)) * load(a.gain + i), lanes);
  });
}

// With fixed statistics, each direction is a single pass.
inline void frozen_forward(const Problem& p, const float* mean, float* y, Team& team) {
  apply(p, Affine(p, mean), y, team);
}

inline void frozen_backward(const Problem& p, const float* mean, const float* cotangent, const Gradients& gradients,
                            Team& team) {
  const Affine affine(p, mean);
  with_slope(p.activation, [&](auto slope) {
    const std::vector<double> sums =
        Rows(p).sums(team, [=, x = p.x, to = gradients.x, a = affine.view()](Index at, Index i, Index lanes) {
          const Vec centred = a.centred(load(x + at, lanes), i);
          const Vec g = load(cotangent + at, lanes) * slope(a.of_centred(centred, i));
          store(to + at, g * load(a.gain + i), lanes);
          return std::pair{g, g * centred};
        });
    for (Index c = 0; c < p.channels; ++c) gradients.bias[c] = sums[c], gradients.scale[c] = sums[p.channels + c];
  });
}

}  // namespace jdl::batch_norm
