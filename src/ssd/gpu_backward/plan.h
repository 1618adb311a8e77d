// How the general backward pass fills a GPU. Larger units leave fewer sums, and more rounds need less workspace, but
// both leave fewer blocks to a launch, whose last wave may be nearly empty.
#pragma once

#include <algorithm>

#include "ssd/gpu_backward/work.h"
#include "ssd/windows.h"

namespace tegula::ssd::general_backward {

/// Blocks that share a multiprocessor, for their registers.
constexpr int resident_scans(int terms) { return terms == 1 ? 3 : 2; }
constexpr int resident_chunks = 2;

struct Cut {
  int unit_heads;
  int group_units;
  int units;
  int round_units;  ///< All states together are many times the size of x, so units take turns in the workspace.
  Windows windows;  ///< Of the scans, in chunks.
};

/// Times are in microseconds, and were fitted on an H100.
class Planner {
 public:
  /// Of `w`, it reads the problem, and the counts of chunks, slabs and pieces.
  Planner(const Work& w, int terms, int multiprocessors)
      : w_(w), terms_(terms), resident_(resident_scans(terms)), multiprocessors_(multiprocessors) {}

  [[nodiscard]] Cut best_cut() const {
    constexpr int most_unit_heads = 48;
    constexpr int most_rounds = 4;
    constexpr double memory_price = 0.06;  // The time that is worth saving the whole workspace.
    const int group_heads = w_.p.heads / w_.p.groups;
    Cut best{};
    double best_cost = INFINITY;
    for (int most = most_unit_heads; most > 0;) {
      const int group_units = ceil_div(group_heads, most);
      const int unit_heads = ceil_div(group_heads, group_units);
      const int units = w_.p.batch * w_.p.groups * group_units;
      for (int rounds = 1; rounds <= std::min(units, most_rounds); ++rounds) {
        Cut cut{unit_heads, group_units, units, ceil_div(units, rounds), {}};
        cut.windows = windows(walks(cut, cut.round_units));
        const double cost = time(cut) * (1 + memory_price * cut.round_units / units);
        if (cost >= best_cost) continue;
        best = cut;
        best_cost = cost;
      }
      most = unit_heads - 1;
    }
    return best;
  }

  /// A walk takes one piece of 64 channels of states, or of their gradients, along a row.
  [[nodiscard]] int64_t walks(const Cut& cut, int units) const {
    return int64_t{2} * units * w_.pairs_of_halves(cut.unit_heads) * w_.pieces;
  }

  /// Blocks of the scans that should share a multiprocessor.
  [[nodiscard]] int sharing(int64_t blocks) const {
    int best = 1;
    for (int count = 2; count <= resident_; ++count) {
      if (step_time(blocks, count) < step_time(blocks, best)) best = count;
    }
    return best;
  }

 private:
  [[nodiscard]] double waves(int64_t blocks, int sharing) const {
    return static_cast<double>(ceil_div(blocks, int64_t{sharing} * multiprocessors_));
  }

  [[nodiscard]] double step_time(int64_t blocks, int sharing) const {
    return waves(blocks, sharing) * (0.42 + 0.45 * sharing);
  }

  // Two passes are nearly twice the work, and need windows that are worth a launch.
  [[nodiscard]] Windows windows(int64_t walks) const {
    constexpr int least_chunks = 4;
    const int64_t room = int64_t{resident_} * multiprocessors_ / walks;
    const auto count = static_cast<int>(std::min<int64_t>(room + 1, w_.chunks / least_chunks));
    const int length = ceil_div(w_.chunks, count < 4 ? 1 : count);
    return {ceil_div(w_.chunks, length), length, length};
  }

  [[nodiscard]] double round_time(const Cut& cut, int units) const {
    constexpr double launches = 8;
    if (units == 0) return 0;
    const int64_t scans = walks(cut, units) * cut.windows.per_pass();
    const int64_t chunks = int64_t{units} * w_.chunks;
    const double slabs = cut.unit_heads * w_.slabs;
    const double heads_block = (slabs + 1) * (3 + 0.8 * w_.pieces);
    const double group_block = (slabs + 1.5) * 2.4;
    const double all_blocks = static_cast<double>(chunks) * (heads_block + w_.pieces * group_block);
    const double scan_time = std::min(cut.windows.count, 2) * step_time(scans, sharing(scans)) * cut.windows.length;
    const double chunk_time = std::max(waves(chunks, resident_chunks) * heads_block,
                                       all_blocks / (resident_chunks * multiprocessors_) + group_block / 2);
    return launches + terms_ * (scan_time + chunk_time);
  }

  [[nodiscard]] double time(const Cut& cut) const {
    const int whole_rounds = cut.units / cut.round_units;
    const double squares = 1.0 * cut.units * w_.chunks * w_.squares();
    return whole_rounds * round_time(cut, cut.round_units) + round_time(cut, cut.units % cut.round_units) +
           squares / multiprocessors_;
  }

  const Work& w_;
  int terms_;
  int resident_;
  int multiprocessors_;
};

}  // namespace tegula::ssd::general_backward
