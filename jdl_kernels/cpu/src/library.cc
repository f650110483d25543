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

jdl::Buffer float_buffer(const ffi::AnyBuffer& buffer, bool writable) {
  require(buffer.element_type() == ffi::F32, "every buffer must be float32");
  return {static_cast<float*>(buffer.untyped_data()), Index(buffer.element_count()), writable};
}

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
      buffers.push_back(float_buffer(*buffer, false));
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      auto buffer = outputs.get<ffi::AnyBuffer>(i);
      if (!buffer.has_value()) return buffer.error();
      buffers.push_back(float_buffer(**buffer, true));
      if (is_one_layer) jdl::prefer_huge_mapping(buffers.back().data, buffers.back().size);
      jdl::prefer_huge_pages(buffers.back().data, buffers.back().size);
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
  return {size / channels, channels, jdl::Activation(activation), epsilon, epsilon_outside, b[0].data,
          b[1].data,       b[2].data};
}

// Forwards: x, scale, bias -> y, mean, variance.
// Backwards: x, scale, bias, cotangent, mean, variance -> the gradients of x, scale and bias.
ffi::Error normalize(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets outputs, int64_t threads,
                     int64_t activation, double epsilon, bool epsilon_outside) {
  return guarded(pool, inputs, outputs, threads, true, [&](const Buffers& b, jdl::Team& team) {
    require((inputs.size() == 3 || inputs.size() == 6) && outputs.size() == 3, "batch norm: wrong number of arrays");
    const jdl::batch_norm::Problem problem = problem_of(b, {0, 3, 6}, activation, epsilon, epsilon_outside);
    if (inputs.size() == 3) return jdl::batch_norm::forward(problem, b[3].data, b[4].data, b[5].data, team);
    jdl::batch_norm::backward(problem, b[4].data, b[5].data, b[3].data, {b[6].data, b[7].data, b[8].data}, team);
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
    if (forwards) return jdl::batch_norm::frozen_forward(problem, b[3].data, b[4].data, team);
    jdl::batch_norm::frozen_backward(problem, b[3].data, b[4].data, {b[5].data, b[6].data, b[7].data}, team);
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

// Returns the packed size of a step's kernel, or -1 for a bad step. Packs it if `packed` is not null.
JDL_EXPORT Index jdl_pack(const jdl::Step* step, Index fields, const float* kernel, Index size, float* packed) {
  try {
    if (fields != jdl::kStepFields) return -1;
    jdl::Layer layer = jdl::shapes_of(*step);
    if (!jdl::is_convolution(step->kind) || size != jdl::unpacked_size(step->kind, layer)) return -1;
    layer.kernel = kernel;
    jdl::Team alone;
    if (packed) jdl::pack(step->kind, layer, packed, alone);
    return jdl::packed_size(step->kind, layer);
  } catch (const std::exception&) {
    return -1;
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

// Python calls this in the baseline build, before it loads any other.
JDL_EXPORT int jdl_can_run(const char* build) {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (!std::strcmp(build, "avx2")) return avx2;
  if (!std::strcmp(build, "avx512")) {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  }
#endif
  return !std::strcmp(build, "baseline");
}
