// How the main kernel's work is dealt to its blocks. A task is one head of one frame, and an item the tasks of a group.
// Blocks take whole items in turn, or a range of tasks each. One that has only a part of an item leaves its dB and dC
// in the workspace.
#pragma once

#include "ssd/sm90_backward/streams.h"

namespace tegula::ssd::sm90::backward {

/// In place of a slot, for a block that has a whole item.
constexpr int no_part = -1;

/// dB and dC of a part lie as [dB, dC][strip of 16 columns][token], and a strip's columns as `TokenValues`.
struct Part {
  using Quad = TokenValues::Four;
  static constexpr int strip_quads = frame_tokens * mask_square / 4;

  Quad* quads;

  TEGULA_HOST_DEVICE static int size(int columns) { return 2 * columns / mask_square * strip_quads; }

  /// `column` is the first of a quad.
  [[nodiscard]] TEGULA_DEVICE Quad* at(int strip, int token, int column) const {
    return quads + strip * strip_quads + token * 4 + column / 2;
  }
};

/// Tasks are numbered as [row][frame of the round][head].
struct Deal {
  Round round;
  int tasks;
  int item_tasks;
  int items;
  int blocks;
  bool cuts_items;

  // Where all tasks weigh the same, each block takes `least` of them, and the first `fuller` take one more.
  int least;
  int fuller;

  int* cuts;  ///< Otherwise: each block's first task, and the end.
  Part::Quad* parts;

  static Deal of(const Problem& problem, Round round, int blocks, bool cuts_items) {
    const int tasks = problem.batch * round.frames * problem.heads;
    const int item_tasks = problem.heads / problem.groups;
    const int least = cuts_items ? tasks / blocks : item_tasks;
    return {round, tasks, item_tasks, tasks / item_tasks, blocks, cuts_items, least, cuts_items ? tasks % blocks : 0};
  }

  [[nodiscard]] TEGULA_HOST_DEVICE int most_cut_items() const {
    return cuts_items && item_tasks > 1 ? smaller(items, blocks) : 0;
  }
  [[nodiscard]] int slots() const { return most_cut_items() > 0 ? blocks + most_cut_items() : 0; }

  [[nodiscard]] TEGULA_DEVICE int first_task(int block) const {
    return cuts != nullptr ? load_global(cuts + block) : block * least + smaller(block, fuller);
  }
  [[nodiscard]] TEGULA_DEVICE int end_task(int block) const { return cuts_items ? first_task(block + 1) : tasks; }

  [[nodiscard]] TEGULA_DEVICE bool is_idle(int block) const {
    return cuts != nullptr && first_task(block) == first_task(block + 1);
  }

  /// The tasks that a block passes over after each item.
  [[nodiscard]] TEGULA_DEVICE int gap() const { return cuts_items ? 0 : (blocks - 1) * item_tasks; }

  [[nodiscard]] TEGULA_DEVICE int block_of(int task) const {
    if (cuts == nullptr) return task < fuller * (least + 1) ? task / (least + 1) : (task - fuller) / least;
    int block = 0;
    for (int end = blocks; block + 1 < end;) {
      const int middle = (block + end) / 2;
      (first_task(middle) <= task ? block : end) = middle;
    }
    return block;
  }

  /// Of the part with which an item starts. A later part is its block's first, and has the block's number.
  [[nodiscard]] TEGULA_DEVICE int first_slot(int block, int item) const {
    return blocks + (items < blocks ? item : block);
  }
  [[nodiscard]] TEGULA_DEVICE Part part(int slot, int columns) const { return {parts + slot * Part::size(columns)}; }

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

/// Adds up the parts of dB and dC, in the order of their heads. Threads go by items or by cuts, whichever are fewer.
template <Half T>
struct AddParts {
  BackwardProblem problem;
  Deal deal;
  int columns;

  [[nodiscard]] TEGULA_HOST_DEVICE int64_t places() const {
    return int64_t{deal.most_cut_items()} * Part::size(columns);
  }

  TEGULA_DEVICE void take(int64_t index) const {
    const int number = static_cast<int>(index) / Part::size(columns);
    const int quad = static_cast<int>(index) % Part::size(columns);
    const bool by_items = deal.items < deal.blocks;
    const int item = by_items ? number : deal.first_task(number + 1) / deal.item_tasks;
    if (item == deal.items) return;
    const int first = deal.block_of(item * deal.item_tasks);
    const int last = deal.block_of((item + 1) * deal.item_tasks - 1);
    if (first == last || (!by_items && first != number)) return;

    const int column = quad / Part::strip_quads * mask_square + quad % 4 * 2;
    Place place = deal.corner(item, problem.groups);
    place.token += quad % Part::strip_quads / 4;
    place.channel = column % columns;
    if (place.token >= problem.length || place.channel >= problem.state) return;

    const Part::Quad totals = add_up(item, first, last, quad);
    auto* pairs = column < columns ? place.in<uint32_t>(problem.dB) : place.in<uint32_t>(problem.dC);
    store_global(pairs, pack<T>(totals[0], totals[1]));
    if (place.channel + 8 < problem.state) store_global(pairs + 4, pack<T>(totals[2], totals[3]));
  }

 private:
  [[nodiscard]] TEGULA_DEVICE Part::Quad add_up(int item, int first, int last, int quad) const {
    constexpr int in_flight = 8;
    Part::Quad totals = load_global(deal.part(deal.first_slot(first, item), columns).quads + quad);
    for (int next = first + 1; next <= last; next += in_flight) {
      bool is_there[in_flight];
      TEGULA_UNROLL
      for (int i = 0; i < in_flight; ++i) is_there[i] = !deal.is_idle(smaller(next + i, last)) && next + i <= last;
      Part::Quad read[in_flight] = {};
      TEGULA_UNROLL
      for (int i = 0; i < in_flight; ++i) {
        if (is_there[i]) read[i] = load_global(deal.part(next + i, columns).quads + quad);
      }
      TEGULA_UNROLL
      for (int i = 0; i < in_flight; ++i) {
        TEGULA_UNROLL
        for (int k = 0; k < 4; ++k) totals[k] += read[i][k];
      }
    }
    return totals;
  }
};

}  // namespace tegula::ssd::sm90::backward
