// Runs every kernel at random edge shapes against plain loops, with no JAX, so that it can be built with
// sanitizers and for other processors. Each buffer is exactly as large as its tensor. See .ci/check-kernels.
#include <cstdio>
#include <random>

#include "batch_norm.h"
#include "program.h"

using namespace jdl;
using Floats = std::vector<float>;
using Doubles = std::vector<double>;

std::mt19937 generator(1);

Index between(Index low, Index high) { return low + generator() % (high - low + 1); }
Index one_of(std::vector<Index> choices) { return choices[between(0, choices.size() - 1)]; }
Index channel_count() { return one_of({1, 3, 4, 8, 12, 15, 16, 17, 24, 33, 64, 70}); }

Floats random_floats(Index count) {
  Floats values(count);
  for (float& value : values) value = between(-1000, 1000) / 1000.f;
  return values;
}

template <typename Body>
void with_team(Index size, const Body& body) {
  std::vector<std::thread> threads;
  {
    Team team(size, [&](auto task) { threads.emplace_back(std::move(task)); });
    body(team);
  }
  for (std::thread& thread : threads) thread.join();
}

bool close(const Floats& got, const Doubles& want) {
  double largest = 1;
  for (const double value : want) largest = std::max(largest, std::abs(value));
  return std::equal(got.begin(), got.end(), want.begin(), want.end(),
                    [&](double a, double b) { return std::abs(a - b) <= 5e-5 * largest; });
}

double activate(Activation activation, double x) {
  const double logistic = 1 / (1 + std::exp(-x));
  switch (activation) {
    case Activation::kLinear: return x;
    case Activation::kLeaky: return std::max(x, 0.1 * x);
    case Activation::kRelu: return std::max(x, 0.);
    case Activation::kRelu6: return std::clamp(x, 0., 6.);
    case Activation::kLogistic: return logistic;
    case Activation::kSwish: return x * logistic;
    case Activation::kMish: return x * std::tanh(std::log1p(std::exp(x)));
    case Activation::kRelie: return std::max(x, 0.01 * x);
    case Activation::kHardSwish: return x * std::clamp(x + 3, 0., 6.) / 6;
  }
  return NAN;
}

// Buffers: 0 input, 1 kernel, 2 output, 3 bias, 4 residual. The map may come out empty.
Step random_step(Kind kind) {
  Step s{};
  Options& o = s.options;
  const bool pool = !is_convolution(kind), deep = between(0, 15) == 0;
  s.kind = kind, s.role = Role(kind == Kind::kAvgPool ? 2 : pool ? 2 * between(0, 1) : between(0, 2));
  const bool forward = s.role == Role::kOutput;
  o.groups = kind == Kind::kDirect ? between(1, 2) : 1;
  const Index channels = (deep ? one_of({140, 300, 530}) : channel_count()) * o.groups;
  const Index filters = kind >= Kind::kDepthwise ? channels : channel_count() * (deep ? 2 : 1) * o.groups;
  if (kind == Kind::kDepthwise) o.groups = channels;
  const Index stride = forward ? between(1, 2) : 1;
  o.pooled = forward && kind <= Kind::kWinograd && between(0, 3) == 0;
  o.tile = o.pooled ? 2 * between(1, stride == 1 ? 3 : 1) : between(1, stride == 1 ? 6 : 3);
  o.activation = Activation(!forward || pool ? 0 : between(0, o.pooled ? 3 : 8));
  const Index sides[] = {between(1, deep ? 7 : 14), between(1, deep ? 9 : 40)};
  Index outputs[2];
  for (int i = 0; i < 2; ++i) {
    Axis& a = i ? o.x : o.y;
    a = {one_of({1, 2, 3, 3, 5}), one_of({1, 1, 2, 3}), pool ? 1 : one_of({1, 1, 1, 2}), 0};
    if (kind == Kind::kWinograd) a = {3, stride, 1, 0};
    const auto padding = [&] { return between(0, 1) ? a.size / 2 : between(0, pool ? a.size - 1 : a.size); };
    a.before = padding();
    const Index room = sides[i] + a.before + padding() - a.span();
    outputs[i] = room < 0 ? 0 : (room / a.stride + 1) >> o.pooled;
  }
  const Index batch = between(1, 2), margin = forward ? one_of({0, 0, 5}) : 0;
  s.in = {{0, 0}, channels + margin, batch, sides[0], sides[1], channels};
  s.residual = s.out = {{2, 0}, filters, batch, outputs[0], outputs[1], filters};
  s.kernel = {1, 0}, s.bias = {forward && !pool ? 3 : -1, 0};
  s.residual.place.buffer = forward && between(0, 1) ? 4 : -1;
  return s;
}

Doubles by_loops(const Step& s, const Layer& l, const std::vector<Floats>& arrays) {
  const Floats &x = arrays[0], &kernel = arrays[1], &cotangent = arrays[2];
  const bool pool = !is_convolution(s.kind);
  const Index filters = l.out.channels, inputs = l.in.channels / l.groups;
  Doubles result(arrays[Index(s.role)].size());
  for (Index at = 0; at < l.out.pixels() * filters; ++at) {
    const Cursor pixel(l.out, at / filters);
    const Index f = at % filters;
    double best = -1e30;
    Index winner = 0;
    for (Index corner = 0; corner < (l.pooled ? 4 : 1); ++corner) {
      double sum = 0, cells = 0;
      for (Index tap = 0; tap < l.y.size * l.x.size; ++tap) {
        const Index row = l.y.start((pixel.y << l.pooled) + corner / 2) + tap / l.x.size * l.y.dilation;
        const Index column = l.x.start((pixel.x << l.pooled) + corner % 2) + tap % l.x.size * l.x.dilation;
        if (!l.in.contains(row, column)) continue;
        const Index cell = l.in.index(pixel.n, row, column) * l.in.stride;
        if (s.kind == Kind::kAvgPool) sum += x[cell + f], ++cells;
        if (pool && (s.role == Role::kInput ? kernel : x)[cell + f] > best) {
          best = (s.role == Role::kInput ? kernel : x)[winner = cell + f];
        }
        for (Index c = 0; c < inputs && !pool; ++c) {
          const Index i = cell + f / (filters / l.groups) * inputs + c, k = (tap * inputs + c) * filters + f;
          if (s.role == Role::kOutput) sum += double(x[i]) * kernel[k];
          if (s.role == Role::kInput) result[i] += double(kernel[k]) * cotangent[at];
          if (s.role == Role::kKernel) result[k] += double(x[i]) * cotangent[at];
        }
      }
      if (!pool) best = std::max(best, sum);
      if (s.kind == Kind::kAvgPool) best = sum / cells;
    }
    if (pool && s.role == Role::kInput) result[winner] += cotangent[at];
    if (s.role != Role::kOutput) continue;
    result[at] = activate(l.activation, best + (pool ? 0 : arrays[3][f]));
    if (s.residual.place.buffer >= 0) result[at] += arrays[4][at];
  }
  return result;
}

bool check_step(Kind kind, Index members) {
  Step s = random_step(kind);
  while (!s.out.height || !s.out.width) s = random_step(kind);
  const Layer l = shapes_of(s);
  const Index input = (l.in.pixels() - 1) * l.in.stride + l.in.channels, output = l.out.pixels() * l.out.channels;
  std::vector<Floats> arrays;
  std::vector<Buffer> buffers;
  for (const Index size : {input, is_convolution(kind) ? kernel_size(l) : input, output, l.out.channels, output}) {
    arrays.push_back(random_floats(size));
    buffers.push_back({arrays.back().data(), size, Index(buffers.size()) == Index(s.role)});
  }
  const Doubles want = by_loops(s, l, arrays);
  Index code[kStepFields];
  std::memcpy(code, &s, sizeof code);
  with_team(members, [&](Team& team) { run_program(code, kStepFields, buffers, 0, team); });
  return close(arrays[Index(s.role)], want);
}

// Two layers in a chain must give exactly what they give one after the other.
bool check_chain(Index members) {
  Step steps[2];
  const auto random_link = [](Step& s) {
    do s = random_step(between(0, 1) ? Kind::kDirect : Kind::kDepthwise);
    while (s.role != Role::kOutput || s.options.pooled || !s.out.height || !s.out.width);
  };
  random_link(steps[0]);
  random_link(steps[1]);
  Step& second = steps[1];
  const bool depthwise = second.kind == Kind::kDepthwise;
  second.in = steps[0].out, second.out.batch = second.in.batch, second.out.height = between(1, second.in.height + 2);
  second.options.groups = depthwise ? second.in.channels : 1;
  if (depthwise) second.out.stride = second.out.channels = second.in.channels;

  std::vector<Floats> arrays;
  const auto place = [&](Index size) {
    return arrays.push_back(random_floats(size)), Place{Index(arrays.size()) - 1, 0};
  };
  for (Step& s : steps) {
    s.packed = 1, s.residual.place.buffer = -1;
    const Layer l = shapes_of(s);
    s.in.place = &s == steps ? place((l.in.pixels() - 1) * l.in.stride + l.in.channels) : steps[0].out.place;
    s.kernel = place(packed_size(s.kind, l)), s.bias = place(l.out.channels);
    s.out.place = place(l.out.pixels() * l.out.channels);
  }
  std::vector<Buffer> buffers;
  for (Floats& array : arrays) buffers.push_back({array.data(), Index(array.size()), true});
  Floats results[2];
  for (Floats& result : results) {
    Index code[2 * kStepFields];
    std::memcpy(code, steps, sizeof code);
    with_team(members, [&](Team& team) { run_program(code, 2 * kStepFields, buffers, 0, team); });
    result = arrays.back(), steps[0].chained = 1;
    std::fill(arrays.back().begin(), arrays.back().end(), 0.f);
  }
  return results[0] == results[1];
}

bool check_batch_norm(Index members) {
  const Index pixels = one_of({1, 2, 7, 150, 1100}), channels = channel_count(), size = pixels * channels;
  const Floats x = random_floats(size), scale = random_floats(channels), bias = random_floats(channels);
  const Floats cotangent = random_floats(size);
  const batch_norm::Problem p{pixels,    channels, Activation(one_of({0, 4, 5, 6})), 0.1, false, &x[0],
                              &scale[0], &bias[0]};
  Floats y(size), of_x(size), mean(channels), variance(channels), of_scale(channels), of_bias(channels);
  with_team(members, [&](Team& team) {
    batch_norm::forward(p, &y[0], &mean[0], &variance[0], team);
    batch_norm::backward(p, &mean[0], &variance[0], &cotangent[0], {&of_x[0], &of_scale[0], &of_bias[0]}, team);
  });
  Doubles want_y(size), want_x(size), want_scale(channels), want_bias(channels);
  for (Index c = 0; c < channels; ++c) {
    double sum = 0, squares = 0;
    for (Index i = c; i < size; i += channels) sum += x[i], squares += double(x[i]) * x[i];
    const double centre = sum / pixels, deviation = std::sqrt(squares / pixels - centre * centre + p.epsilon);
    for (Index i = c; i < size; i += channels) {
      const double unit = (x[i] - centre) / deviation, z = unit * scale[c] + bias[c];
      want_y[i] = activate(p.activation, z);
      want_x[i] = cotangent[i] * (activate(p.activation, z + 1e-6) - activate(p.activation, z - 1e-6)) / 2e-6;
      want_bias[c] += want_x[i], want_scale[c] += want_x[i] * unit;
    }
    for (Index i = c; i < size; i += channels) {
      want_x[i] =
          (want_x[i] - (want_bias[c] + want_scale[c] * (x[i] - centre) / deviation) / pixels) * scale[c] / deviation;
    }
  }
  return close(y, want_y) && close(of_x, want_x) && close(of_scale, want_scale) && close(of_bias, want_bias);
}

int main(int argc, char** argv) {
  const int cases = argc > 1 ? std::atoi(argv[1]) : 1000;
  const Kind kinds[] = {Kind::kDirect, Kind::kWinograd, Kind::kDepthwise, Kind::kMaxPool, Kind::kAvgPool};
  for (int i = 0; i < cases; ++i) {
    const Index members = one_of({1, 2, 3, 16});
    const int turn = i % 7;
    if (turn < 5 ? check_step(kinds[turn], members) : turn == 5 ? check_chain(members) : check_batch_norm(members))
      continue;
    std::printf("case %d differs, with %d threads\n", i, int(members));
    return 1;
  }
  std::printf("%d cases match, with %d lanes\n", cases, kLanes);
}
