// The threads of one call. They stay awake between layers, since a wake-up costs more than a small
// layer does. The caller works too and can finish alone, so it never waits for a helper to start.
#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "recording.h"

namespace jdl {

class Team {
 public:
  // `schedule(task)` starts a task on another thread, now or at any later time.
  template <typename Schedule>
  Team(Index size, Schedule&& schedule) : board_(std::make_shared<Board>(size)) {
    const std::thread::id caller = std::this_thread::get_id();
    for (Index member = 1; member < size; ++member) {
      schedule([board = board_, member, caller] {
        // A pool whose queue is full runs the task in the caller, which must not wait for itself.
        if (std::this_thread::get_id() != caller) board->help(member);
      });
    }
  }

  Team() : board_(std::make_shared<Board>(1)) {}
  Team(const Team&) = delete;
  ~Team() { board_->round.store(kDismissed, std::memory_order_release); }

  Recording* recording = nullptr;

  Index size() const { return board_->shares.size(); }

  // Runs job(index, member) for every index below count, and returns when all are done.
  template <typename Job>
  void run(Index count, const Job& job) {
    Board& board = *board_;
    if (recording && recording->members) {
      return recording->time(++recording->round, count, [&](Index i) { job(i, i * size() / count); });
    }
    if (count <= 1 || size() == 1) {
      for (Index i = 0; i < count; ++i) job(i, 0);
      return;
    }
    const Index batch = ceil_div(count, kMaxClaims), claims = ceil_div(count, batch);
    const auto run_batch = [&](Index claim, Index member) {
      for (Index i = claim * batch; i < std::min(count, (claim + 1) * batch); ++i) job(i, member);
    };
    board.job = &run_batch;
    board.call = [](const void* f, Index claim, Index member) {
      (*static_cast<decltype(&run_batch)>(f))(claim, member);
    };
    board.unfinished.store(claims, std::memory_order_relaxed);
    // The same member gets the same part of the image in each layer, and finds it in its own cache.
    for (Index member = size() - 1; member >= 0; --member) {
      const uint64_t first = claims * member / size(), end = claims * (member + 1) / size();
      board.shares[member].range.store(first << 32 | end, std::memory_order_release);
    }
    board.round.fetch_add(1, std::memory_order_release);
    board.work(0);
    wait_until([&] { return board.unfinished.load(std::memory_order_acquire) == 0; });
  }

  // Returns how many jobs to cut `items` into: about `target` items each, and equally many for each member.
  Index jobs(Index items, Index target) const {
    return std::min(items, round_up(ceil_div(items, std::max<Index>(target, 1)), size()));
  }

  // Runs job(first, end, member) over [0, items), in pieces of about `target` items.
  template <typename Job>
  void run_ranges(Index items, Index target, const Job& job) {
    const Index count = jobs(items, target);
    run(count, [&](Index i, Index member) { job(cut(items, count, i), cut(items, count, i + 1), member); });
  }

  // Returns where piece i starts when `items` are cut into `pieces` that differ by one at most.
  static Index cut(Index items, Index pieces, Index i) { return items / pieces * i + std::min(i, items % pieces); }

 private:
  static constexpr Index kDismissed = -1, kMaxClaims = 1 << 16;

  template <typename Condition>
  static void wait_until(const Condition& holds) {
    for (int spins = 0; !holds(); spins += spins < 2000) {
      if (spins == 2000) std::this_thread::yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
  }

  // A member's unclaimed jobs, as first << 32 | end. It takes the first; the others take the last.
  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};

    bool claim(bool own, Index& job) {
      uint64_t seen = range.load(std::memory_order_relaxed);
      while (seen >> 32 < (seen & 0xffffffff)) {
        const uint64_t rest = own ? seen + (uint64_t{1} << 32) : seen - 1;
        if (range.compare_exchange_weak(seen, rest, std::memory_order_acquire)) {
          job = own ? seen >> 32 : rest & 0xffffffff;
          return true;
        }
      }
      return false;
    }
  };

  // This is shared with the helpers, since one may start after the call has returned.
  struct Board {
    explicit Board(Index size) : shares(size) {}

    std::vector<Share> shares;
    const void* job = nullptr;  // read only while holding a claim, which keeps the round open
    void (*call)(const void*, Index, Index) = nullptr;
    alignas(64) std::atomic<Index> round{0};
    alignas(64) std::atomic<Index> unfinished{0};

    void work(Index member) {
      Index done = 0, claim;
      for (size_t i = 0; i < shares.size(); ++i) {
        Share& share = shares[(member + i) % shares.size()];
        for (; share.claim(i == 0, claim); ++done) call(job, claim, member);
      }
      if (done) unfinished.fetch_sub(done, std::memory_order_release);
    }

    void help(Index member) {
      for (Index seen = 0;; work(member)) {
        const Index last = seen;
        wait_until([&] { return (seen = round.load(std::memory_order_acquire)) != last; });
        if (seen == kDismissed) return;
      }
    }
  };

  std::shared_ptr<Board> board_;
};

}  // namespace jdl
