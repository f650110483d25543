// Greedy non-maximum suppression in about linear time. A box is tested only against those near it and of about its
// size, and only once for all its classes.
#pragma once

#include <cmath>
#include <optional>
#include <tuple>
#include <vector>

#include "simd.h"

namespace jdl::nms {

struct Box {
  float x1, y1, x2, y2;

  float area() const { return rounded((x2 - x1) * (y2 - y1)); }
  double side() const { return std::max(double(x2) - x1, double(y2) - y1); }
};

struct Rule {
  float threshold;
  std::optional<float> exponent;  // of DIoU's distance term
};

// The arithmetic of jdl/_backend/overlaps.py, for boxes that are not empty.
inline bool suppresses(const Box& a, const Box& b, const Rule& rule) {
  const Box shared{std::max(a.x1, b.x1), std::max(a.y1, b.y1), std::min(a.x2, b.x2), std::min(a.y2, b.y2)};
  if (shared.x2 <= shared.x1 || shared.y2 <= shared.y1) return false;
  const auto ratio = [](float part, float whole) { return whole < 1e-18f ? 0 : part / whole; };
  const float overlap = ratio(shared.area(), a.area() + b.area() - shared.area());
  if (!rule.exponent || !(overlap > rule.threshold)) return overlap > rule.threshold;
  const auto squared = [](float x, float y) { return rounded(x * x) + rounded(y * y); };
  const float shift = squared((a.x1 + a.x2 - b.x1 - b.x2) / 2, (a.y1 + a.y2 - b.y1 - b.y2) / 2);
  const float hull = squared(std::max(a.x2, b.x2) - std::min(a.x1, b.x1), std::max(a.y2, b.y2) - std::min(a.y1, b.y1));
  return overlap - std::pow(ratio(shift, hull), *rule.exponent) > rule.threshold;
}

// Sorts boxes into levels by their longer side, each level into strips as tall as its boxes, and each strip by x.
class Neighbourhood {
 public:
  Neighbourhood(const Box* boxes, Index count) : boxes_(boxes) {
    for (Index i = 0; i < count; ++i) {
      const Box& b = boxes[i];
      if (!(b.x2 > b.x1 && b.y2 > b.y1 && std::isfinite(b.side()))) continue;
      const double size = std::ldexp(2., std::ilogb(b.side()));
      entries_.push_back({size, std::floor((double(b.y1) + b.y2) / 2 / size), (double(b.x1) + b.x2) / 2, i});
    }
    std::sort(entries_.begin(), entries_.end());
    for (const auto& [size, strip, x, box] : entries_) {
      if (sizes_.empty() || sizes_.back() != size) sizes_.push_back(size);
    }
  }

  std::vector<int32_t> victims(const Box& best, const Rule& rule) const {
    std::vector<int32_t> found;
    if (!(best.x2 > best.x1 && best.y2 > best.y1)) return found;
    for (const double size : sizes_) {
      // Two boxes overlap by no more than the ratio of their longer sides. The slack allows for rounding.
      const double least = 0.99 * rule.threshold, reach = size / 2;
      if (size < least * best.side() || best.side() < least * size / 2) continue;
      const double left = best.x1 - reach, right = best.x2 + reach, bottom = std::floor((best.y2 + reach) / size);
      auto at = entries_.begin();
      const auto skip_to = [&](double strip, double x) {
        at = std::lower_bound(at, entries_.end(), Entry{size, strip, x, 0});
      };
      skip_to(std::floor((best.y1 - reach) / size), left);
      while (at != entries_.end()) {
        const auto& [level, strip, x, box] = *at;
        if (level != size || strip > bottom) break;
        if (x < left || x > right) {
          skip_to(strip, x < left ? left : INFINITY);
          continue;
        }
        if (suppresses(best, boxes_[box], rule)) found.push_back(box);
        ++at;
      }
    }
    return found;
  }

 private:
  using Entry = std::tuple<double, double, double, Index>;  // the level's size, the strip, the centre's x, the box

  const Box* boxes_;
  std::vector<Entry> entries_;
  std::vector<double> sizes_;
};

// Candidate i is box[i] in group[i]. Those of a group are neighbours, best first. Sets kept[i].
inline void suppress(const Box* boxes, Index box_count, const Index* box, const Index* group, Index count,
                     const Rule& rule, bool* kept) {
  const Neighbourhood neighbourhood(boxes, box_count);
  std::vector<std::optional<std::vector<int32_t>>> victims(box_count);
  std::vector<Index> suppressed_in(box_count, -1);
  for (Index i = 0; i < count; ++i) {
    kept[i] = suppressed_in[box[i]] != group[i];
    if (!kept[i]) continue;
    if (!victims[box[i]]) victims[box[i]] = neighbourhood.victims(boxes[box[i]], rule);
    for (const int32_t victim : *victims[box[i]]) suppressed_in[victim] = group[i];
  }
}

}  // namespace jdl::nms
