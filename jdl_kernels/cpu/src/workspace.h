// Scratch memory that is kept between calls: faulting in fresh pages can cost as much as the network.
#pragma once

#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

#include "epilogue.h"
#include "pages.h"

namespace jdl {

class Scratch {
 public:
  // Returns room for `floats` values. What it held before may be lost.
  float* reserve(Index floats) {
    if (floats > capacity_ || (kExact && floats != capacity_)) {
      release();
      const size_t bytes = floats * sizeof(float);
      const bool huge = !kExact && is_large(floats);
      void* memory = nullptr;
      if (posix_memalign(&memory, huge ? kHugePage : 64, huge ? round_up(bytes, kHugePage) : bytes)) {
        throw std::bad_alloc();
      }
      data_.reset(static_cast<float*>(memory));
      prefer_huge_pages(data_.get(), floats);
      capacity_ = floats;
    }
    return data_.get();
  }

  // Returns a row of `floats` values for each member. Its place stays the same from layer to layer, since writing
  // a cache line that another core holds is slow.
  Matrix shares(Index members, Index floats) {
    float* const data = reserve(members * round_up(floats, kCacheLine));
    return {data, capacity_ / members / kCacheLine * kCacheLine};
  }

  void release() { data_.reset(), capacity_ = 0; }
  Index capacity() const { return capacity_; }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr bool kExact = true;  // spare room would hide an overrun
#else
  static constexpr bool kExact = false;
#endif

  std::unique_ptr<float, decltype(&std::free)> data_{nullptr, &std::free};
  Index capacity_ = 0;
};

struct Workspace {
  Scratch tensors;                 // what one step hands to another
  Scratch weights;                 // a kernel that arrived unpacked
  Scratch work;                    // a step's own temporaries, in shares
  Scratch common;                  // those that all members read
  std::vector<Workspace> members;  // for steps that each member runs alone

  Index capacity() const {
    Index floats = tensors.capacity() + weights.capacity() + work.capacity() + common.capacity();
    for (const Workspace& own : members) floats += own.capacity();
    return floats;
  }
};

// Lends each running call a workspace of its own.
class WorkspaceLease {
 public:
  WorkspaceLease() {
    std::lock_guard<std::mutex> lock(shelf().mutex);
    if (shelf().idle.empty()) return;
    workspace_ = std::move(shelf().idle.back());
    shelf().idle.pop_back();
  }

  ~WorkspaceLease() {
    for (Scratch* scratch : {&workspace_.tensors, &workspace_.weights, &workspace_.work, &workspace_.common}) {
      if (scratch->capacity() > kMaxKept) scratch->release();
    }
    std::lock_guard<std::mutex> lock(shelf().mutex);
    shelf().idle.push_back(std::move(workspace_));
  }

  Workspace& operator*() { return workspace_; }

  // Frees the workspaces that no call is using, and returns how many floats they held.
  static Index release_idle() {
    std::lock_guard<std::mutex> lock(shelf().mutex);
    Index floats = 0;
    for (const Workspace& w : shelf().idle) floats += w.capacity();
    shelf().idle.clear();
    return floats;
  }

 private:
  static constexpr Index kMaxKept = Index{128} << 20;  // in floats, which is 512 MiB

  struct Shelf {
    std::mutex mutex;
    std::vector<Workspace> idle;
  };

  static Shelf& shelf() {
    static Shelf* shelf = new Shelf;  // never destroyed: a call may outlive the main thread's exit
    return *shelf;
  }

  Workspace workspace_;
};

}  // namespace jdl
