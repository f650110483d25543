// Times the steps of a program, and their jobs, for benchmarks/thread_benchmark.py.
#pragma once

#include <chrono>

#include "simd.h"

namespace jdl {

struct Recording {
  struct Row {
    Index step, round;  // A round is one call of Team::run, and round 0 is the whole step.
    double seconds;
  };

  Index members;  // If not 0, work is cut up for a team of this size, and one thread runs and times each job.
  Row* rows;
  Index capacity, count, step, round;

  // Runs body(i) for each i below `calls`, and gives each a row.
  template <typename Body>
  void time(Index which, Index calls, const Body& body) {
    auto start = std::chrono::steady_clock::now();
    for (Index i = 0; i < calls; ++i) {
      body(i);
      const auto end = std::chrono::steady_clock::now();
      if (count < capacity) rows[count++] = {step, which, std::chrono::duration<double>(end - start).count()};
      start = end;
    }
  }
};

}  // namespace jdl
