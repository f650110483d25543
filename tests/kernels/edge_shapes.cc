// Runs every kernel at random edge shapes against plain loops, with no JAX, so that it can be built with
// sanitizers and for other processors. Each buffer is exactly as large as its tensor. See .ci/check-kernels.
#include <cstdio>
#include <random>

#include "batch_norm.h"
#include "images.h"
#include "nms.h"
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

Buffer as_buffer(Floats& words, Dtype dtype = Dtype::kFloat32, bool writable = false) {
  return {words.data(), Index(words.size()) * values_per_word(dtype), writable, dtype};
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

bool close(const Floats& got, const Doubles& want, double tolerance = 5e-5, double largest = 1) {
  for (const double value : want) largest = std::max(largest, std::abs(value));
  return std::equal(got.begin(), got.end(), want.begin(), want.end(),
                    [&](double a, double b) { return std::abs(a - b) <= tolerance * largest; });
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
    case Activation::kHardSigmoid: return std::clamp(x + 3, 0., 6.) / 6;
  }
  return NAN;
}

void choose_precision(Kind kind, Options& o) {
  do o.product = Product(kind == Kind::kDirect ? one_of({0, 0, 1, 2, 3, 4, 4}) : one_of({0, 0, 2, 3}));
  while (!is_offered(o.product));
  if (kind == Kind::kDirect && is_integer(o.product) ? false : o.product == Product::kBfloat16 || between(0, 2)) return;
  const Index low = one_of({0, -1, -40, -128, -255});
  o.rounding = {0x3b800000, low, low + 255};  // The scale is 1 / 256, so many inputs are clipped.
}

// Buffers: 0 input, 1 kernel, 2 output, 3 bias, 4 residual, 5 slopes, 6 scales. The map may come out empty.
Step random_step(Kind kind) {
  Step s{};
  Options& o = s.options;
  const bool pool = !is_convolution(kind), deep = between(0, 15) == 0;
  s.kind = kind, s.role = Role(kind >= Kind::kAvgPool ? 2 : pool ? 2 * between(0, 1) : between(0, 2));
  const bool forward = s.role == Role::kOutput;
  // Most cases are thin, so that many geometries can be tried in little time.
  const bool thin = !deep && between(0, 3);
  const auto count = [&] { return thin ? between(1, 6) : channel_count(); };
  o.groups = kind == Kind::kDirect ? one_of({1, 1, 1, 2, 3}) : 1;
  if (forward && kind <= Kind::kWinograd && o.groups == 1) choose_precision(kind, o);
  const Index channels = (deep ? one_of({140, 300, 530}) : count()) * o.groups;
  const Index filters = kind >= Kind::kDepthwise ? channels : count() * (deep ? 2 : 1) * o.groups;
  if (kind == Kind::kDepthwise) o.groups = channels;
  const Index stride = forward ? between(1, 2) : 1;
  o.pooled = forward && kind <= Kind::kWinograd && between(0, 3) == 0;
  o.tile = o.pooled ? 2 * between(1, stride == 1 ? 3 : 1) : between(1, stride == 1 ? 6 : 3);
  o.activation = Activation(!forward || pool ? 0 : between(0, o.pooled ? 3 : 9));
  const Index sides[] = {between(1, deep ? 7 : 14), between(1, deep ? 9 : one_of({40, 40, 110}))};
  Index outputs[2];
  for (int i = 0; i < 2; ++i) {
    Axis& a = i ? o.x : o.y;
    a = {one_of({1, 2, 3, 3, 4, 5}), one_of({1, 1, 1, 2, 2, 3, 4}), pool ? 1 : one_of({1, 1, 1, 2, 3}), 0};
    if (kind == Kind::kWinograd) a = {3, stride, 1, 0};
    const Index widest = pool ? a.size - 1 : thin ? 2 * a.span() + 3 : a.span() + 1;
    const auto padding = [&] { return between(0, 2) ? between(0, widest) : a.size / 2; };
    a.before = padding();
    const Index room = sides[i] + a.before + padding() - a.span();
    outputs[i] = room < 0 ? 0 : (room / a.stride + 1) >> o.pooled;
  }
  const Index batch = between(1, 2), margin = forward ? one_of({0, 0, 5}) : 0;
  s.in = {{0, 0}, channels + margin, batch, sides[0], sides[1], channels};
  s.residual = s.out = {{2, 0}, filters, batch, outputs[0], outputs[1], filters};
  s.kernel = {1, 0}, s.bias = {forward && !pool ? 3 : -1, 0};
  s.slopes = {forward && !pool && between(0, 2) == 0 ? 5 : -1, 0};
  s.scales = {6, 0}, s.residual.stride *= one_of({0, 1, 1});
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
        if (s.kind >= Kind::kAvgPool) sum += x[cell + f], ++cells;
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
      if (!pool && !(sum <= best) && !std::isnan(best)) best = sum;
      if (s.kind >= Kind::kAvgPool) best = s.kind == Kind::kAvgPool ? sum / cells : sum;
    }
    if (pool && s.role == Role::kInput) result[winner] += cotangent[at];
    if (s.role != Role::kOutput) continue;
    result[at] = activate(l.activation, best + (pool ? 0 : arrays[3][f]));
    if (s.residual.place.buffer >= 0) result[at] += arrays[4][s.residual.stride ? at : f];
    if (s.slopes.buffer >= 0 && result[at] < 0) result[at] *= arrays[5][f];
  }
  return result;
}

// Returns a value as a layer's product sees it.
float as_multiplied(const Layer& l, float x) {
  if (l.rounding) return std::clamp<float>(std::rint(x * 256), l.rounding.low, l.rounding.high) / 256;
  int exponent;
  const float fraction = std::frexp(x, &exponent);
  return l.product == Product::kBfloat16 ? std::ldexp(std::rint(fraction * 256), exponent - 8) : x;
}

bool check_step(Kind kind, Index members) {
  Step s = random_step(kind);
  while (!s.out.height || !s.out.width) s = random_step(kind);
  const Layer l = shapes_of(s);
  const Index input = (l.in.pixels() - 1) * l.in.stride + l.in.channels, output = l.out.pixels() * l.out.channels;
  std::vector<Floats> arrays;
  std::vector<Buffer> buffers;
  for (const Index size :
       {input, is_convolution(kind) ? kernel_size(l) : input, output, l.out.channels, output, l.out.channels}) {
    arrays.push_back(random_floats(size));
    buffers.push_back({arrays.back().data(), size, Index(buffers.size()) == Index(s.role)});
  }
  const bool integers = kind == Kind::kDirect && is_integer(l.product);
  Floats& kernel = arrays[1];
  for (float& w : kernel)
    w = integers ? std::clamp(std::rint(w * 150), -128.f, 127.f) : l.rounding ? w : as_multiplied(l, w);
  const Operands sizes = l.product == Product::kFloat32 ? Operands{} : describe(kind).operands(l);
  Floats packed(sizes.kernel_words), scales(sizes.scales);
  if (!packed.empty()) {
    Floats given = kernel;
    for (Index f = 0; f < l.out.channels && integers; ++f) given.push_back((f % 5 - 2.5f) / 256);
    for (size_t i = 0; i < kernel.size() && integers; ++i) kernel[i] *= given[kernel.size() + i % l.out.channels];
    Layer unpacked = l;
    unpacked.kernel = given.data(), unpacked.scales = scales.data();
    with_team(members, [&](Team& team) { pack(kind, unpacked, packed.data(), team); });
    buffers[1] = as_buffer(packed, sizes.dtype), s.packed = 1;
    buffers.push_back(as_buffer(scales));
  }
  // One no-data value must leave the outputs of the other windows as they were.
  const bool has_no_data = kind <= Kind::kWinograd && s.role == Role::kOutput && between(0, 2) == 0;
  float& cell = arrays[0][between(0, l.in.pixels() - 1) * l.in.stride + between(0, l.in.channels - 1)];
  std::vector<Floats> rounded = arrays;
  for (float& x : rounded[0]) x = as_multiplied(l, x);
  Doubles want = by_loops(s, l, rounded), spoiled = want;
  if (has_no_data) {
    cell = Floats{NAN, INFINITY, -1e6, -3.4e38}[between(0, 3)];
    rounded[0][&cell - &arrays[0][0]] = NAN;
    spoiled = by_loops(s, l, rounded);
  }
  Index code[kStepFields];
  std::memcpy(code, &s, sizeof code);
  with_team(members, [&](Team& team) { run_program(code, kStepFields, buffers, 0, team); });
  Floats& got = arrays[Index(s.role)];
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::isnan(spoiled[i]) && (!std::isnan(cell) || std::isnan(got[i]))) got[i] = want[i];
  }
  const bool narrow_tiles = kind == Kind::kWinograd && is_integer(l.product);
  // Winograd's errors follow the size of the sums, even where an activation then shrinks them.
  const double sums = kind == Kind::kWinograd && s.role == Role::kOutput ? std::sqrt(9. * l.in.channels) : 1;
  if (close(got, want, narrow_tiles ? (l.tile > 4 ? 1e-2 : 2e-3) : 5e-5, sums)) return true;
  std::printf("With %g in one cell, this step is wrong:", cell);
  for (const Index field : code) std::printf(" %lld", static_cast<long long>(field));
  return std::puts(""), false;
}

// Two layers in a chain must give exactly what they give one after the other.
bool check_chain(Index members) {
  Step steps[2];
  const auto random_link = [](Step& s) {
    do s = random_step(Kind(one_of({Index(Kind::kDirect), Index(Kind::kDepthwise), Index(Kind::kMaxPool)})));
    while (s.role != Role::kOutput || s.options.pooled || !s.out.height || !s.out.width);
  };
  random_link(steps[0]);
  random_link(steps[1]);
  Step& second = steps[1];
  const bool depthwise = second.kind != Kind::kDirect;
  second.in = steps[0].out, second.out.batch = second.in.batch, second.out.height = between(1, second.in.height + 2);
  second.options.groups = depthwise ? second.in.channels : 1;
  if (depthwise) second.out.stride = second.out.channels = second.in.channels;

  std::vector<Floats> arrays;
  const auto place = [&](Index size) {
    return arrays.push_back(random_floats(size)), Place{Index(arrays.size()) - 1, 0};
  };
  for (Step& s : steps) {
    s.packed = 1, s.residual.place.buffer = s.slopes.buffer = -1;
    const Layer l = shapes_of(s);
    s.in.place = &s == steps ? place((l.in.pixels() - 1) * l.in.stride + l.in.channels) : steps[0].out.place;
    if (is_convolution(s.kind)) {
      const Operands sizes = describe(s.kind).operands(l);
      s.kernel = place(sizes.kernel_words), s.scales = place(sizes.scales), s.bias = place(l.out.channels);
    }
    s.out.place = place(l.out.pixels() * l.out.channels);
    if (l.product == Product::kFloat32) continue;
    Floats kernel = random_floats(unpacked_size(s.kind, l));
    for (Index i = 0; i < kernel_size(l); ++i) kernel[i] = std::rint(kernel[i] * 127);
    Layer unpacked = l;
    unpacked.kernel = kernel.data(), unpacked.scales = arrays[s.scales.buffer].data();
    with_team(1, [&](Team& team) { pack(s.kind, unpacked, arrays[s.kernel.buffer].data(), team); });
  }
  std::vector<Buffer> buffers;
  for (Floats& array : arrays) buffers.push_back(as_buffer(array, Dtype::kFloat32, true));
  for (const Step& s : steps) {
    const Index at = s.kernel.buffer;
    if (is_convolution(s.kind)) buffers[at] = as_buffer(arrays[at], dtype_of(s.options.product));
  }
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

// The last buffer is the output.
template <typename AnyStep>
void run_alone(const AnyStep& step, std::vector<Floats>& arrays, Index members, Dtype second = Dtype::kFloat32) {
  std::vector<Buffer> buffers;
  for (Floats& array : arrays) buffers.push_back({array.data(), Index(array.size()), &array == &arrays.back()});
  buffers[1].dtype = second;
  Index code[kStepFields] = {};
  std::memcpy(code, &step, sizeof step);
  with_team(members, [&](Team& team) { run_program(code, kStepFields, buffers, 0, team); });
}

// Each input has its axes in a random order, and may have gaps or be broadcast.
bool check_loop(Index members) {
  LoopStep s{kLoop, loop::Operation(one_of({0, 0, 0, 1, 2, 3, 5, 6, 7, 8})), Activation(one_of({0, 0, 4})), {}, {}, {},
             {}};
  s.sizes = {1, between(1, 2), 1, between(1, 3), one_of({1, 3, 8, 21, 70}), one_of({1, 2, 2, 3, 8, 17, 70})};
  std::vector<Floats> arrays;
  for (Strided* x : {&s.a, &s.b, &s.out}) {
    Index order[] = {5, 4, 3, 2, 1, 0}, stride = 1, span = 1;
    if (x != &s.out) std::shuffle(order, order + one_of({1, 2, 2, 6}), generator);
    for (const Index axis : order) {
      x->strides[axis] = stride * (x == &s.out ? 1 : one_of({0, 1, 1, 1, 1, 1, 2}));
      span += (s.sizes[axis] - 1) * x->strides[axis];
      stride = std::max(stride, s.sizes[axis] * x->strides[axis]);
    }
    x->place = {Index(arrays.size()), 0};
    arrays.push_back(random_floats(span));
  }
  Doubles want(arrays[2].size());
  for (size_t i = 0; i < want.size(); ++i) {
    Index at[2] = {};
    for (Index axis = 5, rest = i; axis >= 0; rest /= s.sizes[axis--]) {
      at[0] += rest % s.sizes[axis] * s.a.strides[axis], at[1] += rest % s.sizes[axis] * s.b.strides[axis];
    }
    const double a = arrays[0][at[0]], b = arrays[1][at[1]];
    const double results[] = {activate(s.activation, a),
                              a + b,
                              a - b,
                              a * b,
                              a / b,
                              std::max(a, b),
                              std::min(a, b),
                              a * std::erfc(-a / std::sqrt(2.)) / 2,
                              a * (1 + std::tanh(std::sqrt(2 / M_PI) * (a + 0.044715 * a * a * a))) / 2};
    want[i] = results[Index(s.operation)];
  }
  run_alone(s, arrays, members);
  return close(arrays[2], want);
}

// A softmax, or an interpolation of rows or of columns. Buffers: 0 input, 1 pixels, 2 weights, 3 output.
bool check_softmax_or_interpolation(Index members) {
  const Index which = between(0, 2), channels = channel_count(), height = between(1, 9), width = between(1, 60);
  Step s{};
  s.kind = which ? Kind::kInterpolate : Kind::kSoftmax, s.role = Role::kOutput;
  s.options = {{which == 1 ? 2 : 1, 1, 1, 0}, {which == 2 ? 2 : 1, 1, 1, 0}, 1, 0, 0, Activation::kLinear, {}, {}};
  s.in = {{0, 0}, channels, 1, height, width, channels};
  s.out = {{3, 0}, channels, 1, which == 1 ? between(1, 12) : height, which == 2 ? between(1, 70) : width, channels};
  s.kernel = {1, 0}, s.scales = {2, 0}, s.residual.place = s.bias = s.slopes = {-1, 0};
  const Index length = which == 1 ? s.out.height : s.out.width;
  std::vector<Floats> arrays{random_floats(height * width * channels), Floats(2 * length), random_floats(2 * length),
                             Floats(s.out.height * s.out.width * channels)};
  std::vector<int32_t> pixels(2 * length);
  for (int32_t& pixel : pixels) pixel = between(0, (which == 1 ? height : width) - 1);
  std::memcpy(arrays[1].data(), pixels.data(), pixels.size() * sizeof(int32_t));
  Doubles want(arrays[3].size());
  for (size_t i = 0; i < want.size(); ++i) {
    const Index c = i % channels, x = i / channels % s.out.width, y = i / channels / s.out.width;
    for (Index k = 0; !which && k < channels; ++k) want[i] += std::exp(double(arrays[0][i - c + k]) - arrays[0][i]);
    if (!which) want[i] = 1 / want[i];
    for (Index k = 0; which && k < 2; ++k) {
      const Index entry = (which == 1 ? y : x) * 2 + k;
      const Index pixel = which == 1 ? pixels[entry] * width + x : y * width + pixels[entry];
      want[i] += double(arrays[0][pixel * channels + c]) * arrays[2][entry];
    }
  }
  run_alone(s, arrays, members, Dtype::kInt32);
  return close(arrays[3], want);
}

// Buffers: 0 input, 1 kernel or bias, 2 scales, 3 output.
Step plain_step(Kind kind, View in, Index height, Index width) {
  const Axis pointwise{1, 1, 1, 0};
  const Options options{pointwise, pointwise, 1, 0, 0, Activation::kLinear, {}, {}};
  const View out{{3, 0}, in.channels, in.batch, height, width, in.channels}, none{{-1, 0}, 0, 0, 0, 0, 0};
  return {kind, Role::kOutput, options, in, out, none, {1, 0}, {-1, 0}, {-1, 0}, {2, 0}, 0, 0};
}

bool check_norm(Index members) {
  const Index channels = channel_count(), rows = between(1, 300), is_centred = between(0, 1);
  Step s =
      plain_step(is_centred ? Kind::kLayerNorm : Kind::kRmsNorm, {{0, 0}, channels, 1, 1, rows, channels}, 1, rows);
  s.bias = {1, 0};
  std::vector<Floats> arrays{random_floats(rows * channels), random_floats(channels), random_floats(channels + 1),
                             Floats(rows * channels)};
  arrays[2].back() = 0.01;
  Doubles want(rows * channels);
  for (Index row = 0; row < rows; ++row) {
    const float* const x = &arrays[0][row * channels];
    const double mean = is_centred * std::accumulate(x, x + channels, 0.) / channels;
    double variance = 0.01;
    for (Index c = 0; c < channels; ++c) variance += (x[c] - mean) * (x[c] - mean) / channels;
    for (Index c = 0; c < channels; ++c)
      want[row * channels + c] = (x[c] - mean) / std::sqrt(variance) * arrays[2][c] + arrays[1][c];
  }
  run_alone(s, arrays, members);
  return close(arrays[3], want);
}

// The points reach well beyond the map, and one is far away.
bool check_grid_sample(Index members) {
  const Index channels = channel_count(), height = between(1, 5), width = between(1, 7), points = between(1, 200);
  const Step s = plain_step(Kind::kGridSample, {{0, 0}, channels, 2, height, width, channels}, 1, points);
  std::vector<Floats> arrays{random_floats(2 * height * width * channels),
                             random_floats(4 * points),
                             {6, 3, 4, 2},
                             Floats(2 * points * channels)};
  arrays[1][between(0, 4 * points - 1)] = one_of({-1, 1}) * 1e30;
  Doubles want(arrays[3].size());
  for (size_t i = 0; i < want.size(); ++i) {
    const Index point = i / channels;
    const double x = arrays[1][2 * point] * 6. + 3, y = arrays[1][2 * point + 1] * 4. + 2;
    for (Index cell = 0; cell < height * width; ++cell) {
      const double weight = std::max(0., 1 - std::abs(x - cell % width)) * std::max(0., 1 - std::abs(y - cell / width));
      want[i] += weight * arrays[0][(point / points * height * width + cell) * channels + i % channels];
    }
  }
  run_alone(s, arrays, members);
  return close(arrays[3], want);
}

bool check_resize() {
  const Index height = between(1, 5), width = between(1, 30), step = between(3, 4), reversed = between(0, 1);
  const Index counts[] = {between(1, 5), between(1, 30)};
  std::vector<uint8_t> pixels(height * width * step - step + 3);
  for (uint8_t& value : pixels) value = between(0, 255);
  const Index cubic = between(0, 1), taps = cubic ? 4 : 2;
  const Floats shares[] = {random_floats(counts[0] * (cubic ? 4 : 1)), random_floats(counts[1] * (cubic ? 4 : 1))};
  std::vector<Index> places[2];
  for (int i = 0; i < 2; ++i) {
    while (Index(places[i].size()) < counts[i] * taps) places[i].push_back(between(0, (i ? width : height) - 1));
  }
  const auto axis = [&](int i) { return images::Taps{counts[i], &places[i][0], &shares[i][0]}; };
  const auto weight = [&](int i, Index at, Index k) {
    return cubic ? shares[i][4 * at + k] : k ? shares[i][at] : 1. - shares[i][at];
  };
  Floats out(counts[0] * counts[1] * 3);
  images::resize({&pixels[0],
                  width * step,
                  width,
                  step,
                  cubic,
                  axis(0),
                  axis(1),
                  &out[0],
                  counts[1] * 3,
                  reversed,
                  {0, 1, 2},
                  {1, 2, 3}},
                 0, counts[0]);
  Doubles want(out.size());
  for (size_t i = 0; i < want.size(); ++i) {
    const Index c = i % 3, x = i / 3 % counts[1], y = i / 3 / counts[1];
    for (Index k = 0; k < taps * taps; ++k) {
      const Index pixel = places[0][y * taps + k / taps] * width + places[1][x * taps + k % taps];
      want[i] += weight(0, y, k / taps) * weight(1, x, k % taps) * pixels[pixel * step + (reversed ? 2 - c : c)] / 255;
    }
    want[i] = ((cubic ? std::clamp(want[i], 0., 1.) : want[i]) - c) / (c + 1);
  }
  return close(out, want);
}

bool check_nms() {
  constexpr Index kCount = 60;
  std::vector<nms::Box> boxes;
  std::vector<Index> index(kCount), group(kCount);
  for (Index i = 0; i < kCount; ++i) {
    const Floats r = random_floats(4);
    const float scale = one_of({1, 1, 1, 1, 1, 1, 1, 0}) ? std::ldexp(1.f, between(-3, 1))
                        : one_of({0, 1})                 ? 1e30
                                                         : NAN;
    boxes.push_back({r[0], r[1], r[0] + (r[2] + 0.9f) * scale, r[1] + (r[3] + 0.9f) * scale}), index[i] = i;
  }
  const nms::Rule rule{between(0, 5) / 10.f, std::nullopt};
  bool kept[kCount];
  nms::suppress(&boxes[0], kCount, &index[0], &group[0], kCount, rule, kept);
  for (Index i = 0; i < kCount; ++i) {
    bool want = true;
    for (Index j = 0; j < i; ++j) want &= !(kept[j] && nms::suppresses(boxes[j], boxes[i], rule));
    if (kept[i] != want) return false;
  }
  return true;
}

bool check_case(int turn, Index members) {
  const Kind kinds[] = {Kind::kDirect, Kind::kWinograd, Kind::kDepthwise, Kind::kMaxPool};
  switch (turn) {
    case 9:
    case 10:
    case 11: return check_step(Kind::kDirect, members);
    case 4: return check_step(between(0, 1) ? Kind::kAvgPool : Kind::kSumPool, members);
    case 5: return check_chain(members);
    case 6: return check_batch_norm(members);
    case 7:
      return check_loop(members) && check_loop(members) && check_softmax_or_interpolation(members) &&
             check_norm(members) && check_grid_sample(members);
    case 8: return check_resize() && check_nms();
    default: return check_step(kinds[turn], members);
  }
}

int main(int argc, char** argv) {
  const int cases = argc > 1 ? std::atoi(argv[1]) : 1000;
  for (int i = 0; i < cases; ++i) {
    const Index members = one_of({1, 2, 3, 16});
    if (check_case(i % 12, members)) continue;
    std::printf("case %d differs, with %d threads\n", i, int(members));
    return 1;
  }
  std::printf("%d cases match, with %d lanes, in", cases, kLanes);
  const char* const names[] = {"float32", "bfloat16", "int16", "fused-int16", "int8"};
  for (int i = 0; i < 5; ++i) std::printf(is_offered(Product(i)) ? " %s" : "", names[i]);
  std::puts("");
}
