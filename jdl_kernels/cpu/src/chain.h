// Runs several convolutions and pools a few rows at a time, so that the wide maps between them never leave a core's
// cache.
#pragma once

#include <deque>
#include <numeric>
#include <vector>

#include "kinds.h"

namespace jdl::chain {

struct Link {
  Layer layer;
  Kind kind;
};

// The rows [first, end) of one image's map.
struct Rows {
  Index image = -1, first = 0, end = 0;
};

inline Rows inputs_of(const Layer& l, const Rows& rows) {
  const Index first = std::clamp<Index>(l.y.start(rows.first), 0, l.in.height - 1);
  return {rows.image, first, std::clamp(l.y.start(rows.end - 1) + l.y.span(), first + 1, l.in.height)};
}

// One team member's windows on the maps between the links. A member mostly takes neighbouring bands, and then keeps the
// rows that they share.
class Worker {
 public:
  Worker(const std::vector<Link>& links, const std::vector<Index>& sizes, float* memory, Workspace& own)
      : links_(links), held_(sizes.size()), own_(own) {
    for (const Index size : sizes) windows_.push_back(memory), memory += size;
  }

  void compute(Index link, const Rows& rows, float* to) {
    Layer l = links_[link].layer;
    const Rows needed = inputs_of(l, rows);
    l.in.data = link ? provide(link - 1, needed) : l.in.pixel(rows.image, needed.first, 0);
    if (l.residual.data) l.residual.data = l.residual.row(l.out.index(rows.image, rows.first, 0));
    l.y.before = needed.first - l.y.start(rows.first);
    l.in.batch = l.out.batch = 1, l.in.height = needed.end - needed.first, l.out.height = rows.end - rows.first;
    l.out.data = to;
    describe(links_[link].kind).run(l, alone_, own_);
  }

 private:
  float* provide(Index link, const Rows& rows) {
    const Tensor& map = links_[link].layer.out;
    const Index row_size = map.width * map.stride;
    const Rows held = std::exchange(held_[link], rows);
    const bool overlap = held.image == rows.image && held.first <= rows.first && rows.first < held.end;
    const Index kept = overlap ? std::min(held.end, rows.end) - rows.first : 0;
    float* const window = windows_[link];
    if (kept) std::memmove(window, window + (rows.first - held.first) * row_size, kept * row_size * sizeof(float));
    if (rows.first + kept < rows.end)
      compute(link, {rows.image, rows.first + kept, rows.end}, window + kept * row_size);
    return window;
  }

  const std::vector<Link>& links_;
  std::vector<float*> windows_;
  std::vector<Rows> held_;
  Workspace& own_;
  Team alone_;
};

// Counts the floats in each window, for bands with this many rows of the last output.
inline std::vector<Index> window_sizes(const std::vector<Link>& links, Index rows) {
  std::vector<Index> sizes(links.size() - 1);
  for (Index i = sizes.size(); i > 0; --i) {
    const Layer& l = links[i].layer;
    rows = std::min(l.in.height, (rows - 1) * l.y.stride + l.y.span());
    sizes[i - 1] = round_up(rows * l.in.width * l.in.stride, kCacheLine);
  }
  return sizes;
}

inline void run(const std::vector<Link>& links, Team& team, Workspace& workspace) {
  constexpr Index kMaxFloats = 80 << 10;  // all windows together may fill most of a level 2 cache
  const Tensor& out = links.back().layer.out;
  const auto total = [&](Index rows) {
    const std::vector<Index> sizes = window_sizes(links, rows);
    return std::accumulate(sizes.begin(), sizes.end(), Index{0});
  };
  Index rows = 1;
  while (rows < out.batch * out.height / (4 * team.size()) && rows < out.height && total(rows + 1) <= kMaxFloats)
    ++rows;
  const Index bands = std::min(out.height, round_up(ceil_div(out.height, rows), out.batch > 1 ? 1 : team.size()));
  const Matrix memory = workspace.work.shares(team.size(), total(rows));
  if (Index(workspace.members.size()) < team.size()) workspace.members.resize(team.size());
  std::deque<Worker> workers;
  for (Index member = 0; member < team.size(); ++member) {
    // Memory is taken here, where running out of it can be reported.
    for (const Link& link : links) {
      if (link.kind == Kind::kDirect) workspace.members[member].work.reserve(direct::max_scratch(link.layer));
    }
    workers.emplace_back(links, window_sizes(links, rows), memory.row(member), workspace.members[member]);
  }
  team.run(out.batch * bands, [&](Index job, Index member) {
    const Rows band{job / bands, Team::cut(out.height, bands, job % bands),
                    Team::cut(out.height, bands, job % bands + 1)};
    workers[member].compute(links.size() - 1, band, out.pixel(band.image, band.first, 0));
  });
}

}  // namespace jdl::chain
