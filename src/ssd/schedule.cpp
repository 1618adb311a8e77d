#include "ssd/schedule.h"

#include <bit>
#include <cmath>
#include <limits>

namespace tegula::ssd {
namespace {

// Nanoseconds, fitted on an H100.
constexpr double read_byte = 1 / 2900.0;
constexpr double mixed_byte = 1 / 2700.0;
constexpr double item_start = 4000;
constexpr double hidden_start = 2800;
constexpr double late_launch = 6500;
constexpr double added_state_byte = 1 / 128.0;  // One multiprocessor, from L2.
constexpr double chain_start = 2400;
constexpr double passed_state_byte = 1 / 20.0;  // From one pass's registers to the other's.

// What one multiprocessor needs for a chunk when memory keeps up, by padded state size and by width.
constexpr double output_chunk[3][max_width] = {{780, 1150}, {950, 1430}, {1900, 2550}};
constexpr double summary_chunk[3][max_width] = {{320, 390}, {410, 560}, {540, 770}};

// The larger of two times that overlap, and up to 9% more where they are close: the 8-norm.
double overlapped(double a, double b) {
  const auto eighth_power = [](double x) { return x * x * x * x * (x * x * x * x); };
  return std::sqrt(std::sqrt(std::sqrt(eighth_power(a) + eighth_power(b))));
}

// All that a schedule depends on.
struct Sizes {
  int batch;
  int length;
  int heads;
  int head_dim;
  int groups;
  int state;
  bool gated;
  int multiprocessors;

  bool operator==(const Sizes&) const = default;
};

int slab_shift(int head_dim) { return std::bit_width(static_cast<unsigned>(head_dim - 1) / slab_channels); }

// Each wave of blocks goes at the pace of one multiprocessor or of the memory that they share.
double pass_time(const Sizes& sizes, int items, int tokens, double compute, double memory) {
  const auto wave = [&](int blocks) {
    return blocks == 0 ? 0 : item_start + ceil_div(tokens, chunk_tokens) * overlapped(compute, blocks * memory);
  };
  const int full_waves = items / sizes.multiprocessors;
  return (full_waves > 0 ? full_waves * wave(sizes.multiprocessors) : 0) + wave(items % sizes.multiprocessors);
}

// A block fills a multiprocessor. Those of the second pass that find one free start up while the first pass runs.
double handover(const Sizes& sizes, const Schedule& schedule) {
  const double late =
      (schedule.summary_items() + schedule.output_items()) / static_cast<double>(sizes.multiprocessors) - 1;
  return late <= 0 ? -hidden_start : (late_launch + hidden_start / 2) * std::min(late, 1.0) - hidden_start / 2;
}

double modelled_time(const Sizes& sizes, const Schedule& schedule) {
  const int size_class = padded_state(sizes.state) / 128;
  const int group_channels = sizes.heads / sizes.groups * sizes.head_dim;
  const double x_bytes = 2.0 * chunk_tokens * group_channels / schedule.group_units;
  const double b_bytes = 2.0 * chunk_tokens * sizes.state / schedule.group_units;

  const double output_memory = ((sizes.gated ? 3 : 2) * x_bytes + 2 * b_bytes) * mixed_byte;
  const double output = output_chunk[size_class][schedule.width - 1];
  const double whole = pass_time(sizes, schedule.whole_units, sizes.length, output, output_memory);
  if (schedule.split_units == 0) return whole;

  const double summary = summary_chunk[size_class][schedule.width - 1];
  const double state_bytes = 4.0 * slab_channels * padded_state(sizes.state) * schedule.width;
  const int segment_tokens = schedule.piece_tokens * schedule.segment_pieces;
  const double adding = schedule.chained
                            ? chain_start + state_bytes * (schedule.summary_items() * read_byte + added_state_byte)
                            : schedule.unit_pieces() * state_bytes * added_state_byte;
  return whole + handover(sizes, schedule) + state_bytes * passed_state_byte + adding +
         pass_time(sizes, schedule.summary_items(), schedule.piece_tokens, summary, (x_bytes + b_bytes) * read_byte) +
         pass_time(sizes, schedule.split_units * schedule.segments, segment_tokens, output, output_memory);
}

Schedule unsplit(const Sizes& sizes, int width) {
  const int shift = slab_shift(sizes.head_dim);
  const int group_slabs = sizes.heads / sizes.groups << shift;
  const int group_units = ceil_div(group_slabs, width);
  return {shift, group_slabs, sizes.groups, sizes.length, width, group_units, sizes.batch * sizes.groups * group_units};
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

Schedule fastest_schedule(const Sizes& sizes) {
  Schedule best = unsplit(sizes, 1);
  double best_time = std::numeric_limits<double>::infinity();
  const auto consider = [&](const Schedule& schedule) {
    const double time = modelled_time(sizes, schedule);
    if (time >= best_time) return;
    best = schedule;
    best_time = time;
  };

  // With a state of 256, a gate and two masks, shared memory would hold a single stage.
  const bool crowded = sizes.state > 128 && sizes.gated && sizes.head_dim <= slab_channels;
  for (int width = 1; width <= (crowded ? 1 : max_width); ++width) {
    const Schedule whole = unsplit(sizes, width);
    consider(whole);
    const int left_over = whole.whole_units % sizes.multiprocessors;
    if (left_over == 0) continue;
    // Segments that fill two waves, one, or less; or that fit in one together with their pieces.
    const int wave = sizes.multiprocessors / left_over;
    for (const int most :
         {2 * sizes.multiprocessors / left_over, wave, wave * 3 / 4, (wave + 1) / 2, wave / 3, wave / 4}) {
      const int segments = std::min(most, ceil_div(sizes.length, chunk_tokens));
      if (segments <= 1) continue;
      // One piece for each, or enough to fill one wave or two.
      for (int waves = 0; waves <= 2; ++waves) {
        const int pieces = std::max(waves * sizes.multiprocessors / (left_over * (segments - 1)), 1);
        Schedule cut = split(whole, left_over, segments, pieces);
        if (cut.segments == 1) continue;
        consider(cut);
        cut.chained = true;
        consider(cut);
      }
    }
  }
  return best;
}

}  // namespace

bool can_schedule(const Problem& problem) {
  return (int64_t{problem.batch} * problem.heads << slab_shift(problem.head_dim)) < (1 << 30);
}

Schedule make_schedule(const Problem& problem, int multiprocessors) {
  const Sizes sizes{problem.batch,  problem.length, problem.heads,   problem.head_dim,
                    problem.groups, problem.state,  bool{problem.z}, multiprocessors};
  // A call asks for its workspace first, and the layers of a model ask the same one after another.
  thread_local Sizes last_sizes{};
  thread_local Schedule last_schedule{};
  if (sizes != last_sizes) {
    last_schedule = fastest_schedule(sizes);
    last_sizes = sizes;
  }
  return last_schedule;
}

}  // namespace tegula::ssd
