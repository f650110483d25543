// What a program needs to know about a kind of step. Each step_*.h fills this in for one kind.
#pragma once

#include "buffers.h"
#include "layer.h"
#include "team.h"
#include "workspace.h"

#pragma GCC diagnostic error "-Wmissing-field-initializers"

namespace jdl {

// What a step writes. For a gradient, `out` holds the cotangent and there is no epilogue.
enum class Role : Index { kInput, kKernel, kOutput };

// What a step reads besides its maps and its bias.
struct Operands {
  Dtype dtype;         // of the kernel
  Index kernel_words;  // once it is packed
  Index scales = 0;
};

// The fields have no defaults, so that leaving one out is a compile error.
struct StepKind {
  const char* name;                   // Python asks for the kind by this name
  void (*check)(const Layer&, Role);  // throws unless the shapes and options suit this kind
  void (*run)(const Layer&, Team&, Workspace&);
  // Each of these is null where the kind has none.
  void (*input_gradient)(const Layer&, Team&, Workspace&);
  void (*kernel_gradient)(const Layer&, float* result, Team&, Workspace&);
  Operands (*operands)(const Layer&);
  void (*pack)(const Layer&, const KernelView&, float* packed, Team&);  // null: it reads HWIO as it is
  bool can_pool;
  bool can_round;  // its input, and take another product than float32
};

inline Index kernel_size(const Layer& l) { return l.y.size * l.x.size * (l.in.channels / l.groups) * l.out.channels; }

}  // namespace jdl
