// The host's choices for the backward pass: its rounds, the shape of its scans, and the deal of its main kernel.
#pragma once

#include <algorithm>
#include <limits>

#include "ssd/sm90_backward/deal.h"

namespace tegula::ssd::sm90::backward {

/// dB and dC of more columns would not fit in registers. The columns of a state do not meet, so a larger one is taken
/// in parts, whose dx and ddt add up.
constexpr int part_columns = 128;

/// Zeros fill those that a state lacks.
inline int tile_columns(const Problem& problem) { return problem.state <= 64 ? 64 : part_columns; }

inline int padded_state(const Problem& problem) { return round_up(problem.state, tile_columns(problem)); }

inline int64_t slabs_of(const Problem& problem) {
  return int64_t{problem.batch} * problem.heads * ceil_div(problem.head_dim, slab_channels);
}

/// Rounds save workspace, and each costs two launches. There are as many as leave both kernels enough to do.
inline int round_frames(const Problem& problem, const Frames& frames, int multiprocessors) {
  constexpr int least_turns = 64;  // For each multiprocessor, against which a round's start and end count.
  const int64_t row_items = int64_t{problem.batch} * problem.groups;
  const auto waves = [&](int count) { return ceil_div(row_items * count, multiprocessors); };
  if (2 * slabs_of(problem) < multiprocessors) return frames.per_row;
  for (int rounds = 4; rounds > 1; --rounds) {
    const int count = ceil_div(frames.per_row, rounds);
    const bool wastes_a_wave = rounds * waves(count) > waves(frames.per_row);
    if (!wastes_a_wave && count >= 8 && slabs_of(problem) * count >= int64_t{least_turns} * multiprocessors)
      return count;
  }
  return frames.per_row;
}

/// Cutting items fills the GPU evenly, but sends their dB and dC through memory. Times are in nanoseconds, fitted on an
/// H100.
inline Deal fastest_deal(const Problem& problem, const Frames& frames, Round round, int multiprocessors) {
  const double task = (tile_columns(problem) == 64 ? 3600.0 : 4300.0) * frames.head_slabs;
  constexpr double item_start = 4000;
  constexpr double second_launch = 3000;
  const double part = tile_columns(problem) * 0.6;
  constexpr double part_in_turn = 80;  // An item's parts are added one after another.

  const int item_tasks = problem.heads / problem.groups;
  const int items = problem.batch * round.frames * problem.groups;
  const int tasks = items * item_tasks;
  if (frames.most_runs > 1) return Deal::of(problem, round, std::min(tasks, multiprocessors), true);

  Deal best = Deal::of(problem, round, std::min(items, multiprocessors), false);
  double best_time = ceil_div(items, multiprocessors) * (item_start + item_tasks * task);
  const int fewest = ceil_div(tasks, multiprocessors);
  for (int own = fewest; own < fewest + 8; ++own) {
    const int blocks = ceil_div(tasks, own);
    const bool aligned = tasks % own == 0 && item_tasks % own == 0;
    const int parts = aligned ? blocks : blocks + std::min(items, blocks);
    const double time = own * task + (ceil_div(own, item_tasks) + (aligned ? 0 : 1)) * item_start + second_launch +
                        parts * part + ceil_div(item_tasks, own) * part_in_turn;
    if (time >= best_time) continue;
    best = Deal::of(problem, round, blocks, true);
    best_time = time;
  }
  return best;
}

/// What one block of `Boundaries` takes.
struct ScanShape {
  int columns;
  int width;
  double frame_time;  ///< In nanoseconds, with the GPU to itself.
};

/// A scan is a chain of frames. Wide blocks read less from L2, and narrow ones fill a GPU that has few scans.
inline ScanShape fastest_scans(const Problem& problem, const Frames& frames, Round round, int multiprocessors) {
  constexpr ScanShape shapes[] = {{128, 2, 1300}, {128, 1, 830}, {64, 2, 930}, {64, 1, 570}};
  const int longest = round.first + round.frames == frames.per_row ? frames.per_row : round.frames;
  const int both = round.first + round.frames == frames.per_row ? frames.per_row + round.frames : round.frames;
  const auto time = [&](const ScanShape& shape) {
    // In float16, a tile of a state has one scale, which one block must find.
    const int fewest_columns = problem.x.dtype == DType::f16 ? tile_columns(problem) : 0;
    if (shape.columns > tile_columns(problem) || shape.columns < fewest_columns)
      return std::numeric_limits<double>::infinity();
    const int64_t units = int64_t{problem.batch} * problem.groups *
                          ceil_div(problem.heads / problem.groups * frames.head_slabs, shape.width);
    const int64_t work = units * padded_state(problem) / shape.columns * both;
    const int64_t chain = std::max<int64_t>(longest, round_up(ceil_div(work, multiprocessors), round.frames));
    return static_cast<double>(chain) * shape.frame_time;
  };
  return *std::ranges::min_element(shapes, {}, time);
}

}  // namespace tegula::ssd::sm90::backward
