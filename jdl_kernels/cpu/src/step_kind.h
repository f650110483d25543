// What a program needs to know about a kind of step. Each step_*.h fills this in for one kind.
#pragma once

#include <stdexcept>
#include <string>

#include "layer.h"
#include "team.h"
#include "workspace.h"

#pragma GCC diagnostic error "-Wmissing-field-initializers"

namespace jdl {

// What a step writes. For a gradient, `out` holds the cotangent and there is no epilogue.
enum class Role : Index { kInput, kKernel, kOutput };

// The fields have no defaults, so that leaving one out is a compile error.
struct StepKind {
  const char* name;                   // Python asks for the kind by this name
  void (*check)(const Layer&, Role);  // throws unless the shapes and options suit this kind
  void (*run)(const Layer&, Team&, Workspace&);
  // Each of these is null where the kind has none.
  void (*input_gradient)(const Layer&, Team&, Workspace&);
  void (*kernel_gradient)(const Layer&, float* result, Team&, Workspace&);
  Index (*packed_size)(const Layer&);                                   // null: it has no weights
  void (*pack)(const Layer&, const KernelView&, float* packed, Team&);  // null: it reads HWIO as it is
  bool can_pool;
  bool can_round;  // its input, and take another product than float32
};

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("jdl's CPU kernels: ") + what);
}

inline bool within(Index value, Index low, Index high = (Index{1} << 31) - 1) { return value >= low && value <= high; }

inline Index kernel_size(const Layer& l) { return l.y.size * l.x.size * (l.in.channels / l.groups) * l.out.channels; }

}  // namespace jdl
