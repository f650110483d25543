// The table of the kinds of step. A Kind without its row is a compile error.
#pragma once

#include "step_avg_pool.h"
#include "step_depthwise.h"
#include "step_direct.h"
#include "step_grid_sample.h"
#include "step_interpolate.h"
#include "step_max_pool.h"
#include "step_norm.h"
#include "step_softmax.h"
#include "step_sum_pool.h"
#include "step_upsample.h"
#include "step_winograd.h"

namespace jdl {

enum class Kind : Index {
  kDirect,
  kWinograd,
  kDepthwise,
  kMaxPool,
  kUpsample,
  kAvgPool,
  kSumPool,
  kInterpolate,
  kSoftmax,
  kLayerNorm,
  kRmsNorm,
  kGridSample
};

inline const StepKind& describe(Kind kind) {
  switch (kind) {
    case Kind::kDirect: return direct_step::kKind;
    case Kind::kWinograd: return winograd_step::kKind;
    case Kind::kDepthwise: return depthwise_step::kKind;
    case Kind::kMaxPool: return max_pool_step::kKind;
    case Kind::kUpsample: return upsample_step::kKind;
    case Kind::kAvgPool: return avg_pool_step::kKind;
    case Kind::kSumPool: return sum_pool_step::kKind;
    case Kind::kInterpolate: return interpolate_step::kKind;
    case Kind::kSoftmax: return softmax_step::kKind;
    case Kind::kLayerNorm: return norm_step::kKind<true>;
    case Kind::kRmsNorm: return norm_step::kKind<false>;
    case Kind::kGridSample: return grid_sample_step::kKind;
  }
  throw std::invalid_argument("jdl's CPU kernels: unknown kind of step");
}

}  // namespace jdl
