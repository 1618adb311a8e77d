#include "ssd/schedule.h"

#include <bit>
#include <cstdio>
#include <cstdlib>

namespace tegula::ssd {
namespace {

// Nanoseconds on an H100.
constexpr double read_byte = 1 / 3100.0;
constexpr double mixed_byte = 1 / 2850.0;
constexpr double item_start = 1500;
constexpr double extra_launches = 4000;

// What one multiprocessor needs for a chunk when memory keeps up, by padded state size and by width.
constexpr double output_chunk[3][max_width] = {{520, 750}, {720, 1100}, {1350, 2000}};
constexpr double summary_chunk[3][max_width] = {{260, 320}, {350, 450}, {550, 750}};

int slab_shift(const Problem& problem) {
  return std::bit_width(static_cast<unsigned>(problem.head_dim - 1) / slab_channels);
}

class Model {
 public:
  Model(const Problem& problem, int multiprocessors) : problem_(problem), multiprocessors_(multiprocessors) {}

  [[nodiscard]] double time(const Schedule& schedule) const {
    const int size = padded_state(problem_.state) / 128;
    const double x_bytes = 2.0 * chunk_tokens * (problem_.heads / problem_.groups) * problem_.head_dim;
    const double b_bytes = 2.0 * chunk_tokens * problem_.state;

    const double output_memory = ((problem_.z ? 3 : 2) * x_bytes + 2 * b_bytes) / schedule.group_units * mixed_byte;
    const double output = output_chunk[size][schedule.width - 1];
    const double whole = pass(schedule.whole_units, problem_.length, output, output_memory);
    if (schedule.split_units == 0) return whole;

    const double summary_memory = (x_bytes + b_bytes) / schedule.group_units * read_byte;
    const double state_bytes = 4.0 * slab_channels * padded_state(problem_.state) * schedule.width;
    return whole + extra_launches + schedule.summary_items() * state_bytes * mixed_byte +
           pass(schedule.summary_items(), schedule.piece_tokens, summary_chunk[size][schedule.width - 1],
                summary_memory) +
           pass(schedule.split_units * schedule.segments, schedule.piece_tokens * schedule.segment_pieces, output,
                output_memory);
  }

 private:
  // Each wave of blocks goes at the pace of one multiprocessor or of the memory that they share, whichever is slower.
  [[nodiscard]] double pass(int items, int tokens, double compute, double memory) const {
    const auto wave = [&](int blocks) {
      return blocks == 0 ? 0 : item_start + ceil_div(tokens, chunk_tokens) * std::max(compute, blocks * memory);
    };
    const int full_waves = items / multiprocessors_;
    return full_waves * wave(multiprocessors_) + wave(items % multiprocessors_);
  }

  const Problem& problem_;
  int multiprocessors_;
};

Schedule unsplit(const Problem& problem, int width) {
  const int shift = slab_shift(problem);
  const int group_slabs = problem.heads / problem.groups << shift;
  const int group_units = ceil_div(group_slabs, width);
  return {shift, group_slabs, problem.groups, problem.length, width, group_units,
          problem.batch * problem.groups * group_units};
}

// Cuts the last `units` units into about `segments` segments of `pieces` pieces.
Schedule split(Schedule schedule, int units, int segments, int pieces) {
  const int piece_chunks = ceil_div(ceil_div(schedule.length, chunk_tokens), segments * pieces);
  schedule.piece_tokens = piece_chunks * chunk_tokens;
  schedule.segment_pieces = pieces;
  schedule.segments = ceil_div(schedule.length, schedule.piece_tokens * pieces);
  schedule.split_units = units;
  schedule.whole_units -= units;
  return schedule;
}

}  // namespace

bool can_schedule(const Problem& problem) {
  return (int64_t{problem.batch} * problem.heads << slab_shift(problem)) < (1 << 30);
}

Schedule make_schedule(const Problem& problem, int multiprocessors) {
  if (const char* forced = getenv("PLAN")) {  // TUNING
    int width, segments, pieces;              // TUNING
    sscanf(forced, "%d,%d,%d", &width, &segments, &pieces);  // TUNING
    const Schedule whole = unsplit(problem, width);  // TUNING
    const int left = whole.whole_units % multiprocessors;  // TUNING
    return segments > 1 && left ? split(whole, left, segments, pieces) : whole;  // TUNING
  }  // TUNING
  const Model model(problem, multiprocessors);
  Schedule best = unsplit(problem, 1);
  double best_time = model.time(best);
  const auto consider = [&](const Schedule& schedule) {
    const double time = model.time(schedule);
    if (time >= best_time) return;
    best = schedule;
    best_time = time;
  };

  for (int width = 1; width <= max_width; ++width) {
    const Schedule whole = unsplit(problem, width);
    consider(whole);
    const int left_over = whole.whole_units % multiprocessors;
    if (left_over == 0) continue;
    // Segment counts that fill a quarter of a wave, a half, one or two; piece counts that fill one.
    for (int blocks = ceil_div(multiprocessors, 4); blocks < 3 * multiprocessors; blocks *= 2) {
      const int segments = std::min(blocks / left_over, ceil_div(problem.length, chunk_tokens));
      if (segments < 2) continue;
      consider(split(whole, left_over, segments, 1));
      const int pieces = multiprocessors / (left_over * (segments - 1));
      if (pieces > 1) consider(split(whole, left_over, segments, pieces));
    }
  }
  if (getenv("SHOW")) printf("[%d,%d,%d model %.1f]\n", best.width, best.segments, best.segment_pieces, best_time / 1000), fflush(stdout);  // TUNING
  return best;
}

}  // namespace tegula::ssd
