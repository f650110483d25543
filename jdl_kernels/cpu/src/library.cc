// The shared library exports XLA FFI handlers, and plain functions for ctypes.
#include <chrono>

#include "batch_norm.h"
#include "images.h"
#include "nms.h"
#include "program.h"
#include "xla/ffi/api/ffi.h"

#define JDL_EXPORT extern "C" __attribute__((visibility("default")))

namespace ffi = xla::ffi;
using jdl::Index;
using jdl::require;

namespace {

using Buffers = std::vector<jdl::Buffer>;

std::atomic<jdl::Recording*> current_recording{nullptr};

jdl::Buffer typed_buffer(const ffi::AnyBuffer& buffer, bool writable) {
  const auto of = [&](jdl::Dtype dtype) {
    return jdl::Buffer{buffer.untyped_data(), Index(buffer.element_count()), writable, dtype};
  };
  if (buffer.element_type() == ffi::S32) return of(jdl::Dtype::kInt32);
  if (buffer.element_type() == ffi::BF16) return of(jdl::Dtype::kBfloat16);
  if (buffer.element_type() == ffi::S16) return of(jdl::Dtype::kInt16);
  if (buffer.element_type() == ffi::S8) return of(jdl::Dtype::kInt8);
  require(buffer.element_type() == ffi::F32, "a buffer has the wrong dtype");
  return of(jdl::Dtype::kFloat32);
}

// Returns a whole buffer of floats.
float* floats(const Buffers& buffers, Index at) { return jdl::find_in(buffers, {at, 0}, buffers[at].size); }

// Calls body(inputs and then outputs, team), and turns what it throws into XLA's errors. A call of one layer is
// part of a program whose other maps XLA holds.
template <typename Body>
ffi::Error guarded(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets outputs, Index threads,
                   bool is_one_layer, const Body& body) {
  try {
    Buffers buffers;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const auto buffer = inputs.get<ffi::AnyBuffer>(i);
      if (!buffer.has_value()) return buffer.error();
      buffers.push_back(typed_buffer(*buffer, false));
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      auto buffer = outputs.get<ffi::AnyBuffer>(i);
      if (!buffer.has_value()) return buffer.error();
      buffers.push_back(typed_buffer(**buffer, true));
      if (is_one_layer) jdl::prefer_huge_mapping(floats(buffers, buffers.size() - 1), buffers.back().size);
      jdl::prefer_huge_pages(floats(buffers, buffers.size() - 1), buffers.back().size);
    }
    jdl::Recording* const recording = current_recording;
    const Index pretended = recording ? recording->members : 0;
    jdl::Team team(pretended ? pretended : std::max<Index>(1, std::min(threads, pool.num_threads())), [&](auto task) {
      if (!pretended) pool.Schedule(std::move(task));
    });
    team.recording = recording;
    body(std::move(buffers), team);
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jdl's CPU kernels: out of memory");
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

ffi::Error run(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets outputs, int64_t threads,
               ffi::Span<const int64_t> code, int64_t scratch) {
  return guarded(pool, inputs, outputs, threads, code.size() == jdl::kStepFields,
                 [&](Buffers buffers, jdl::Team& team) {
                   jdl::run_program(code.begin(), code.size(), std::move(buffers), scratch, team);
                 });
}

// The buffers start with x, scale and bias. Those at `maps` are as large as x, and the others have a value per channel.
jdl::batch_norm::Problem problem_of(const Buffers& b, std::array<size_t, 3> maps, int64_t activation, double epsilon,
                                    bool epsilon_outside) {
  const Index size = b[0].size, channels = b[1].size;
  require(size > 0 && channels > 0 && size % channels == 0, "batch norm: the channels do not fit the map");
  for (size_t i = 0; i < b.size(); ++i) {
    require(b[i].size == (std::count(maps.begin(), maps.end(), i) ? size : channels), "batch norm: sizes differ");
  }
  require(jdl::is_known(jdl::Activation(activation)), "unknown activation");
  return {size / channels, channels,    jdl::Activation(activation), epsilon, epsilon_outside, floats(b, 0),
          floats(b, 1),    floats(b, 2)};
}

// Forwards: x, scale, bias -> y, mean, variance.
// Backwards: x, scale, bias, cotangent, mean, variance -> the gradients of x, scale and bias.
ffi::Error normalize(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets outputs, int64_t threads,
                     int64_t activation, double epsilon, bool epsilon_outside) {
  return guarded(pool, inputs, outputs, threads, true, [&](const Buffers& b, jdl::Team& team) {
    require((inputs.size() == 3 || inputs.size() == 6) && outputs.size() == 3, "batch norm: wrong number of arrays");
    const jdl::batch_norm::Problem problem = problem_of(b, {0, 3, 6}, activation, epsilon, epsilon_outside);
    if (inputs.size() == 3) return jdl::batch_norm::forward(problem, floats(b, 3), floats(b, 4), floats(b, 5), team);
    jdl::batch_norm::backward(problem, floats(b, 4), floats(b, 5), floats(b, 3),
                              {floats(b, 6), floats(b, 7), floats(b, 8)}, team);
  });
}

// Batch norm by fixed statistics. Forwards: x, gain, bias, mean -> y.
// Backwards: x, gain, bias, mean, cotangent -> the gradients of x, gain and bias.
ffi::Error rescale(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets outputs, int64_t threads,
                   int64_t activation) {
  return guarded(pool, inputs, outputs, threads, true, [&](const Buffers& b, jdl::Team& team) {
    const bool forwards = inputs.size() == 4 && outputs.size() == 1;
    require(forwards || (inputs.size() == 5 && outputs.size() == 3), "batch norm: wrong number of arrays");
    const jdl::batch_norm::Problem problem = problem_of(b, {0, 4, 5}, activation, 0, false);
    if (forwards) return jdl::batch_norm::frozen_forward(problem, floats(b, 3), floats(b, 4), team);
    jdl::batch_norm::frozen_backward(problem, floats(b, 3), floats(b, 4), {floats(b, 5), floats(b, 6), floats(b, 7)},
                                     team);
  });
}

auto binding() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attr<int64_t>("threads");
}

}  // namespace

JDL_EXPORT XLA_FFI_Error* jdl_program(XLA_FFI_CallFrame* frame) {
  static auto* handler = binding().Attr<ffi::Span<const int64_t>>("code").Attr<int64_t>("scratch").To(run).release();
  return handler->Call(frame);
}

JDL_EXPORT XLA_FFI_Error* jdl_batch_norm(XLA_FFI_CallFrame* frame) {
  static auto* handler = binding()
                             .Attr<int64_t>("activation")
                             .Attr<double>("epsilon")
                             .Attr<bool>("epsilon_outside")
                             .To(normalize)
                             .release();
  return handler->Call(frame);
}

JDL_EXPORT XLA_FFI_Error* jdl_frozen_norm(XLA_FFI_CallFrame* frame) {
  static auto* handler = binding().Attr<int64_t>("activation").To(rescale).release();
  return handler->Call(frame);
}

// Writes the words and the scales that a step's packed kernel has to `sizes`, and packs it unless `packed` is null.
// Returns 1 for a bad step, or if memory ran out.
JDL_EXPORT int jdl_pack(const jdl::Step* step, Index fields, const float* kernel, Index size, Index* sizes,
                        float* packed, float* scales) {
  try {
    if (fields != jdl::kStepFields) return 1;
    jdl::Layer layer = jdl::shapes_of(*step);
    if (!jdl::is_convolution(step->kind) || size != jdl::unpacked_size(step->kind, layer)) return 1;
    const jdl::Operands operands = jdl::describe(step->kind).operands(layer);
    sizes[0] = operands.kernel_words, sizes[1] = operands.scales;
    layer.kernel = kernel, layer.scales = scales;
    jdl::Team alone;
    if (packed) jdl::pack(step->kind, layer, packed, alone);
    return 0;
  } catch (const std::exception&) {
    return 1;
  }
}

// Returns the number of the kind of step with this name, or -1 if there is none.
JDL_EXPORT Index jdl_kind(const char* name) {
  try {
    Index kind = 0;
    while (std::strcmp(jdl::describe(jdl::Kind(kind)).name, name)) ++kind;
    return kind;
  } catch (const std::invalid_argument&) {
    return -1;
  }
}

JDL_EXPORT int jdl_is_offered(jdl::Product product) { return jdl::is_offered(product); }

// Returns how many of a product's instructions one core runs in a second, or 0 if it has no such instruction.
JDL_EXPORT double jdl_instruction_rate(jdl::Product product) {
  constexpr int kSums = jdl::kRegisters * 3 / 4, kTurns = 500, kTries = 25;
  std::chrono::duration<double> best = std::chrono::hours(1);
  const bool offered = jdl::with_instruction(product, [&](auto instruction) {
    for (int attempt = 0; attempt < kTries; ++attempt) {
      volatile jdl::Vec hidden = {};  // from the optimiser
      jdl::Vec sums[kSums];
      for (jdl::Vec& sum : sums) sum = hidden;
      const auto start = std::chrono::steady_clock::now();
      for (int turn = 0; turn < kTurns; ++turn) {
        const jdl::Vec x = hidden;
        JDL_UNROLL for (int i = 0; i < kSums; ++i)
          instruction.add(sums[i], x, x);
      }
      JDL_UNROLL for (int i = 0; i < kSums; ++i)
        hidden = sums[i];
      best = std::min<std::chrono::duration<double>>(best, std::chrono::steady_clock::now() - start);
    }
  });
  return offered ? kSums * kTurns / best.count() : 0;
}

// These two return 1 if memory ran out.
JDL_EXPORT int jdl_resize(const jdl::images::Resize* job, Index first, Index end) {
  try {
    return jdl::images::resize(*job, first, end), 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

// An exponent that is NaN means plain NMS.
JDL_EXPORT int jdl_suppress(const jdl::nms::Box* boxes, const Index* box, const Index* group, bool* kept,
                            Index box_count, Index count, float threshold, float exponent) {
  try {
    const jdl::nms::Rule rule{threshold, std::isnan(exponent) ? std::nullopt : std::optional(exponent)};
    return jdl::nms::suppress(boxes, box_count, box, group, count, rule, kept), 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

JDL_EXPORT void jdl_record(jdl::Recording* recording) { current_recording = recording; }

JDL_EXPORT Index jdl_release_scratch() { return jdl::WorkspaceLease::release_idle() * sizeof(float); }

// Python asks the baseline build for each feature in instruction_sets.py, from which hatch_build.py makes JDL_FEATURES.
JDL_EXPORT int jdl_has_feature([[maybe_unused]] const char* name) {
#define JDL_FEATURE(feature) \
  if (!std::strcmp(name, #feature)) return __builtin_cpu_supports(#feature);
#ifdef JDL_FEATURES
  JDL_FEATURES
#endif
  return 0;
}
