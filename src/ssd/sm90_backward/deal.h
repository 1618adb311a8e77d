// How the main kernel's work is dealt to its blocks. A task is one head of one frame, and an item the tasks of a group.
// Each block takes a range of tasks. One that has only a part of an item leaves its dB and dC in the workspace.
#pragma once

#include "ssd/sm90_backward/streams.h"

namespace tegula::ssd::sm90::backward {

/// In place of a slot, for a block that has a whole item.
constexpr int no_part = -1;

/// Tasks are numbered as [row][frame of the round][head].
struct Deal {
  Round round;
  int tasks;
  int item_tasks;
  int blocks;

  // Where all tasks weigh the same, each block takes `least` of them, and the first `fuller` take `grain` more.
  int grain;
  int least;
  int fuller;

  int* cuts;     ///< Otherwise: each block's first task, and the end.
  float* parts;  ///< [slot][token][dB, dC][the state's columns, and padding]

  static Deal evenly(const Problem& problem, Round round, int blocks, int grain) {
    const int tasks = problem.batch * round.frames * problem.heads;
    const int grains = tasks / grain;
    return {round, tasks, problem.heads / problem.groups, blocks, grain, grains / blocks * grain, grains % blocks};
  }

  [[nodiscard]] TEGULA_HOST_DEVICE int items() const { return tasks / item_tasks; }
  [[nodiscard]] bool cuts_items() const { return grain < item_tasks; }
  [[nodiscard]] int slots() const { return cuts_items() ? blocks + std::min(items(), blocks) : 0; }

  [[nodiscard]] TEGULA_DEVICE int first_task(int block) const {
    return cuts != nullptr ? load_global(cuts + block) : block * least + smaller(block, fuller) * grain;
  }

  /// The part with which an item starts. A later part is its block's first, and has the block's number.
  [[nodiscard]] TEGULA_DEVICE int first_slot(int block, int item) const {
    return blocks + (tasks < int64_t{blocks} * item_tasks ? item : block);
  }

  [[nodiscard]] TEGULA_DEVICE float* part(int slot, int token, int columns) const {
    return parts + (int64_t{slot} * frame_tokens + token) * 2 * columns;
  }

  /// The row, first token and group of an item.
  [[nodiscard]] TEGULA_DEVICE Place corner(unsigned item, unsigned groups) const {
    const unsigned frame = item / groups;
    const auto frames = static_cast<unsigned>(round.frames);
    return {static_cast<int>(frame / frames), (round.first + static_cast<int>(frame % frames)) * frame_tokens,
            static_cast<int>(item % groups), 0};
  }
};

/// For packed sequences, where a task weighs as much as its frame has runs. A warp finds each cut.
struct FindCuts {
  Frames frames;
  Deal deal;
  int heads;

  [[nodiscard]] TEGULA_HOST_DEVICE int64_t places() const { return int64_t{deal.blocks + 1} * warp_size; }

  TEGULA_DEVICE void take(int64_t index) const {
    const int64_t block = index / warp_size;
    const int count = deal.tasks / heads;
    const auto weight_of = [&](int frame) -> int64_t {
      const int in_all = frame / deal.round.frames * frames.per_row + deal.round.first + frame % deal.round.frames;
      return frame < count ? int64_t{load_global(frames.run_counts + in_all)} * heads : 0;
    };
    int64_t total = 0;
    for (int frame = lane_index(); frame < count; frame += warp_size) total += weight_of(frame);
    const int64_t wanted = reduce_lanes(total, Sum{}) * block / deal.blocks;

    // The cut counts the tasks that end within that weight.
    int64_t passed = 0;
    int64_t cut = 0;
    for (int first = 0; first < count && passed < wanted; first += warp_size) {
      const int64_t weight = weight_of(first + lane_index());
      const int64_t end = passed + prefix_sum(weight);
      if (weight > 0) cut += within<int64_t>(wanted - (end - weight), 0, weight) * heads / weight;
      passed = shuffle(end, warp_size - 1);
    }
    cut = reduce_lanes(cut, Sum{});
    if (lane_index() == 0) store_global(deal.cuts + block, static_cast<int>(cut));
  }
};

/// Adds up the parts of dB and dC, in the order of their heads. An item is taken at the first cut inside it.
struct AddParts {
  BackwardProblem problem;
  Deal deal;
  int columns;

  [[nodiscard]] TEGULA_HOST_DEVICE int64_t places() const {
    return int64_t{deal.blocks - 1} * frame_tokens * 2 * (columns / 8);
  }

  TEGULA_DEVICE void take(int64_t index) const {
    const Place own = place_of(index, frame_tokens, 2, columns);
    const int first_block = own.row;
    const int item = deal.first_task(first_block + 1) / deal.item_tasks;
    const int start = item * deal.item_tasks;
    if (deal.first_task(first_block + 1) == start || deal.first_task(first_block) > start) return;
    Place place = deal.corner(item, problem.groups);
    place.token += own.token;
    place.channel = own.channel;
    if (place.token >= problem.length || place.channel >= problem.state) return;

    float totals[8] = {};
    const auto add = [&](int slot) {
      const float* first = deal.part(slot, own.token, columns) + own.head * columns + own.channel;
      const auto* quads = reinterpret_cast<const Vector<float, 4>*>(first);
      const Vector<float, 4> low = load_global(quads);
      const Vector<float, 4> high = load_global(quads + 1);
      TEGULA_UNROLL
      for (int i = 0; i < 8; ++i) totals[i] += i < 4 ? low[i % 4] : high[i % 4];
    };
    add(deal.first_slot(first_block, item));
    int end = first_block + 2;
    while (deal.first_task(end) < start + deal.item_tasks) ++end;
    if (deal.cuts == nullptr) {
      for (int block = first_block + 1; block < end; ++block) add(block);
    } else {
      for (int block = first_block + 1; block < end; ++block) {
        if (deal.first_task(block) < deal.first_task(block + 1)) add(block);
      }
    }

    Eight rounded;
    TEGULA_UNROLL
    for (int i = 0; i < 8; ++i) rounded[i] = from_float<bf16>(totals[i]);
    store_global(own.head == 0 ? place.in<Eight>(problem.dB) : place.in<Eight>(problem.dC), rounded);
  }
};

}  // namespace tegula::ssd::sm90::backward
