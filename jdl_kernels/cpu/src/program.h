// A program is a list of steps over numbered buffers, sent from steps.py as int64 values.
// Nothing in it is trusted: every step is checked against the real buffers before any runs.
#pragma once

#include <vector>

#include "chain.h"
#include "kinds.h"
#include "loop.h"

namespace jdl {

struct View {
  Place place;
  Index stride, batch, height, width, channels;
};

struct Step {
  Kind kind;
  Role role;
  Options options;
  View in, out, residual;
  Place kernel, bias, slopes, scales;
  Index packed;
  Index chained;  // the output has no place: it goes only to the next step, a few rows at a time
};

constexpr Index kStepFields = sizeof(Step) / sizeof(Index);

// A step of this kind is a LoopStep, followed by zeros.
constexpr Kind kLoop = Kind(-1);

struct Strided {
  Place place;
  loop::Axes strides;
};

struct LoopStep {
  Kind kind;
  loop::Operation operation;
  Activation activation;
  loop::Axes sizes;
  Strided out, a, b;
};

static_assert(sizeof(LoopStep) <= sizeof(Step));

// Returns the product of positive sizes, kept small enough that no offset made from it can overflow.
inline Index product(std::initializer_list<Index> sizes) {
  Index result = 1;
  for (const Index size : sizes) {
    require(size >= 1 && size <= (Index{1} << 48) / result, "a size is empty or too large");
    result *= size;
  }
  return result;
}

inline bool is_convolution(Kind kind) { return describe(kind).kernel_gradient != nullptr; }

// Checks what does not depend on the buffers.
inline Layer shapes_of(const Step& step) {
  const Options& o = step.options;
  const StepKind& kind = describe(step.kind);
  require(is_known(o.activation), "unknown activation");
  for (const Axis& a : {o.y, o.x}) {
    require(within(a.size, 1, 1 << 15) && within(a.stride, 1, 1 << 15) && within(a.dilation, 1, 1 << 15) &&
                within(a.before, 0, 1 << 15),
            "a window is out of range");
  }
  const auto tensor = [](const View& v) {
    require(within(v.channels, 1) && within(v.stride, v.channels), "channels do not fit the pixel stride");
    product({v.batch, v.height, v.width, v.stride});
    return Tensor{{nullptr, v.stride}, v.batch, v.height, v.width, v.channels};
  };
  Layer l{o, tensor(step.in), tensor(step.out), {}, nullptr, nullptr, nullptr, nullptr};
  require(l.in.batch == l.out.batch, "batches differ");
  if (step.residual.place.buffer >= 0) {
    // With a stride of 0 it is one vector for all pixels: a shift after the activation.
    View residual = step.residual;
    if (!residual.stride) residual.stride = residual.channels;
    l.residual = tensor(residual), l.residual.stride = step.residual.stride;
    require(l.residual.pixels() == l.out.pixels() && l.residual.channels == l.out.channels,
            "the residual does not have the output's shape");
  }
  require(within(o.groups, 1) && l.in.channels % o.groups == 0 && l.out.channels % o.groups == 0,
          "groups do not divide the channels");
  require(within(o.pooled, 0, kind.can_pool), "this step cannot pool");
  const Rounding& r = o.rounding;
  require(is_offered(o.product), "this processor has no such product");
  require(within(r.scale_bits, 0, 0x7e000000) && within(r.low, -(1 << 22) + 1, 0) && within(r.high, 0, (1 << 22) - 1),
          "the rounding is out of range");
  require((kind.can_round && step.role == Role::kOutput) || (o.product == Product::kFloat32 && !r),
          "this step takes only plain floats");
  if (is_convolution(step.kind)) product({o.y.size, o.x.size, l.in.channels / o.groups, l.out.channels});
  kind.check(l, step.role);
  if (step.role != Role::kOutput) {
    require((step.role == Role::kInput && kind.input_gradient) || (step.role == Role::kKernel && kind.kernel_gradient),
            "this step has no such gradient");
    require(o.activation == Activation::kLinear && !o.pooled && !step.packed && step.bias.buffer < 0 &&
                step.residual.place.buffer < 0 && l.in.stride == l.in.channels && l.out.stride == l.out.channels,
            "a gradient takes whole tensors, an unpacked kernel and no epilogue");
  }
  return l;
}

// Counts the floats that `pack` reads. A direct convolution's integers come with their scales.
inline Index unpacked_size(Kind kind, const Layer& l) {
  return kernel_size(l) + (kind == Kind::kDirect && is_integer(l.product) ? l.out.channels : 0);
}

// Takes only convolutions. It also writes the layer's scales.
inline void pack(Kind kind, const Layer& l, float* packed, Team& team) {
  if (const auto run = describe(kind).pack) return run(l, KernelView(l), packed, team);
  std::copy_n(l.kernel, kernel_size(l), packed);
}

inline void check_link(const Step& step, const Step& next) {
  for (const Step* s : {&step, &next}) {
    require((s->kind == Kind::kDirect || s->kind == Kind::kDepthwise || s->kind == Kind::kMaxPool) &&
                s->role == Role::kOutput && s->packed && !s->options.pooled,
            "this step cannot be chained");
  }
  require(!std::memcmp(&step.out, &next.in, sizeof(View)), "chained steps do not fit each other");
}

inline loop::Loop resolve_loop(const Step& step, const std::vector<Buffer>& buffers) {
  LoopStep s;
  std::memcpy(static_cast<void*>(&s), &step, sizeof s);
  require(within(Index(s.operation), 0, Index(loop::Operation::kTanhGelu)), "unknown operation");
  require(is_known(s.activation), "unknown activation");
  require(s.out.strides[loop::kColumn] == 1, "the output's columns are not contiguous");
  Index count = 1;
  for (const Index size : s.sizes) count = product({count, size});
  const auto operand = [&](const Strided& array) {
    Index span = 1;
    for (int axis = 0; axis < loop::kRank; ++axis) {
      if (array.strides[axis]) span += product({s.sizes[axis], array.strides[axis]}) - array.strides[axis];
    }
    return loop::Operand{find_in(buffers, array.place, span), array.strides};
  };
  const loop::Loop resolved{s.operation, s.activation, s.sizes, operand(s.out), operand(s.a), operand(s.b)};
  require(buffers[s.out.place.buffer].writable, "an input would be overwritten");
  return resolved;
}

inline Layer resolve(const Step& step, bool follows_link, const std::vector<Buffer>& buffers) {
  const auto find = [&](const Place& place, Index size) { return find_in(buffers, place, size); };
  const auto attach = [&](Tensor& t, const View& view) {
    t.data = find(view.place, (t.pixels() - 1) * t.stride + t.channels);
  };
  Layer l = shapes_of(step);
  if (!follows_link) attach(l.in, step.in);
  if (!step.chained) attach(l.out, step.out);
  if (step.residual.place.buffer >= 0) attach(l.residual, step.residual);
  if (step.bias.buffer >= 0) l.bias = find(step.bias, l.out.channels);
  if (step.slopes.buffer >= 0) {
    const bool is_elementwise = step.kind == Kind::kUpsample && upsample_step::is_elementwise(l);
    require(step.role == Role::kOutput && (is_convolution(step.kind) || is_elementwise), "this step has no slopes");
    l.slopes = find(step.slopes, l.out.channels);
  }
  require(step.packed || l.product == Product::kFloat32, "only float32 weights are packed on the fly");
  if (const StepKind& kind = describe(step.kind); kind.operands) {
    const auto [dtype, words, scales] = kind.operands(l);
    if (words) l.kernel = find_in(buffers, step.kernel, step.packed || !kind.pack ? words : kernel_size(l), dtype);
    if (scales) l.scales = find(step.scales, scales);
  } else if (step.role == Role::kInput) {
    l.kernel = find(step.kernel, l.in.pixels() * l.in.channels);
  }
  const Place written[] = {step.in.place, step.kernel, step.out.place};
  require(step.chained || buffers[written[Index(step.role)].buffer].writable, "an input would be overwritten");
  return l;
}

inline void run_step(const Step& step, Layer l, Team& team, Workspace& workspace) {
  const StepKind& kind = describe(step.kind);
  switch (step.role) {
    case Role::kInput: return kind.input_gradient(l, team, workspace);
    case Role::kKernel: return kind.kernel_gradient(l, const_cast<float*>(l.kernel), team, workspace);
    case Role::kOutput: break;
  }
  if (kind.pack && !step.packed) {
    float* const packed = workspace.weights.reserve(kind.operands(l).kernel_words);
    kind.pack(l, KernelView(l), packed, team);
    l.kernel = packed;
  }
  kind.run(l, team, workspace);
}

// Runs a step, or the chain that starts with it, and returns how many steps that was.
inline Index run_from(const Step* step, const Layer* layer, Team& team, Workspace& workspace) {
  if (!step->chained) return run_step(*step, *layer, team, workspace), 1;
  std::vector<chain::Link> links;
  do links.push_back({*layer++, step->kind});
  while (step++->chained);
  chain::run(links, team, workspace);
  return links.size();
}

// The buffers are the call's inputs and outputs; one more, of `scratch` floats, is added here.
inline void run_program(const Index* code, Index length, std::vector<Buffer> buffers, Index scratch, Team& team) {
  require(length % kStepFields == 0, "the program does not match this build; reinstall jdl");
  require(within(scratch, 0, Index{1} << 48), "the scratch size is out of range");
  std::vector<Step> steps(length / kStepFields);
  std::copy_n(code, length, reinterpret_cast<Index*>(steps.data()));
  WorkspaceLease lease;
  buffers.push_back({(*lease).tensors.reserve(scratch), scratch, true});
  std::vector<Layer> layers(steps.size());
  std::vector<loop::Loop> loops;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (steps[i].kind == kLoop) {
      loops.push_back(resolve_loop(steps[i], buffers));
      continue;
    }
    require(!steps[i].chained || i + 1 < steps.size(), "the last step is chained");
    if (steps[i].chained) check_link(steps[i], steps[i + 1]);
    layers[i] = resolve(steps[i], i && steps[i - 1].kind != kLoop && steps[i - 1].chained, buffers);
  }
  for (size_t i = 0, next_loop = 0; i < steps.size();) {
    const auto run_next = [&](Index = 0) {
      if (steps[i].kind == kLoop) {
        loop::run(loops[next_loop++], team), ++i;
      } else {
        i += run_from(&steps[i], &layers[i], team, *lease);
      }
    };
    if (team.recording) team.recording->step = i;
    team.recording ? team.recording->time(0, 1, run_next) : run_next();
  }
}

}  // namespace jdl
