// The main kernel's loader warp walks the block's work. It fills the stages, and tells the other roles of each `Turn`.
#pragma once

#include "ssd/sm90_backward/block.h"

namespace tegula::ssd::sm90::backward {

template <class Block>
class Loader {
 public:
  TEGULA_DEVICE explicit Loader(const Block& block) : block_(block) {}

  TEGULA_DEVICE void run() {
    const Deal& deal = block_.deal;
    const int end = shuffle(deal.end_task(block_index()), 0);
    for (int task = shuffle(deal.first_task(block_index()), 0); task < end;) {
      const Item item = find_item(task, end);
      task += item.heads + deal.gap();
      const int runs = block_.frames.runs_in(item.frame);
      for (int number = 0; number < runs; ++number) {
        load_run(item, number, number == runs - 1 && task >= end);
      }
    }
  }

 private:
  // As much of one as this block has.
  struct Item {
    int frame;
    int row;
    int token;
    int group;
    int first_head;
    int heads;
    int slot;
  };

  [[nodiscard]] TEGULA_DEVICE Item find_item(unsigned task, int end) const {
    const Deal& deal = block_.deal;
    const auto number = static_cast<int>(task / static_cast<unsigned>(deal.item_tasks));
    const int skipped = static_cast<int>(task) - number * deal.item_tasks;
    const int heads = smaller(deal.item_tasks - skipped, end - static_cast<int>(task));
    const int slot = skipped > 0 ? block_index() : deal.first_slot(block_index(), number);
    const Place corner = deal.corner(number, block_.problem.groups);
    return {.frame = corner.row * block_.frames.per_row + corner.token / frame_tokens,
            .row = corner.row,
            .token = corner.token,
            .group = corner.head,
            .first_head = corner.head * deal.item_tasks + skipped,
            .heads = heads,
            .slot = heads == deal.item_tasks ? no_part : slot};
  }

  TEGULA_DEVICE void load_run(const Item& item, int number, bool is_last) {
    const FrameRun run = load_global(&block_.frames.listed(item.frame, number)->run);
    const int slabs = item.heads * block_.frames.head_slabs;
    Place place{item.row, item.token, item.first_head, 0};
    if (has_begun_ && elect_lane()) prefetch_start(item, place, run);
    has_begun_ = true;
    load_group(item, {place.row, place.token, place.head, number}, {run.begin, run.end, slabs});
    TEGULA_NO_UNROLL
    for (int left = slabs; left >= 0; --left, at_.advance(Block::stages)) {
      if (left == 0) place = {item.row, item.token, item.group, item.slot};
      // A run's second turn follows dB and dC, which fill the stage.
      (left == slabs - 1 ? Block::stored() : Block::done()).wait_previous_turn(at_);
      if (elect_lane()) left == 0 ? Block::loaded()[at_].arrive() : load_states(place, run);
      Block::stored().wait_previous_turn(at_);
      if (left > 0 && elect_lane()) load_tokens(place);
      Block::finished().wait_previous_turn(at_);
      if (elect_lane()) {
        Block::turn(at_).write(place, {run.begin, run.end, left, is_last && left == 0 ? 1 : 0});
        left == 0 ? Block::noted()[at_].arrive() : load_weights(item.frame, number, place);
      }
      place.channel += slab_channels;
      if (place.channel >= block_.problem.head_dim) place = {item.row, item.token, place.head + 1, 0};
    }
  }

  // Calls `move(tile, view, corner)` for a slab's state and its gradient.
  template <class Move>
  TEGULA_DEVICE void for_each_state(const Place& place, const FrameRun& run, Move move) const {
    const auto visit = [&](typename Block::EntryTile tile, int entry, int half) {
      const bool in_dx = entry == entry_in_dx;
      const int corner[] = {in_dx ? place.row : entry, in_dx ? place.token + half * half_tokens : 0, place.head,
                            place.channel};
      move(tile, block_.states[in_dx ? 1 : 0], corner);
    };
    visit(Block::gradient_tile(at_), run.gradient_entry, 1);
    visit(Block::state_tile(at_), run.state_entry, 0);
  }

  TEGULA_DEVICE void load_states(const Place& place, const FrameRun& run) const {
    const Barrier loaded = Block::loaded()[at_];
    loaded.arrive_and_expect(Block::stage_bytes);
    for_each_state(place, run,
                   [&](auto tile, const auto& view, const auto& corner) { tma_load(tile, view, corner, loaded); });
  }

  TEGULA_DEVICE void load_tokens(const Place& place) const {
    const int corner[] = {place.row, place.token, place.head, place.channel};
    tma_load(Block::x_tile(at_), block_.x, corner, Block::loaded()[at_]);
    tma_load(Block::dy_tile(at_), block_.dy, corner, Block::loaded()[at_]);
  }

  TEGULA_DEVICE void load_weights(int frame, int run, const Place& place) const {
    const Barrier noted = Block::noted()[at_];
    fence_shared_for_async();  // For the finisher's loads, on its behalf.
    noted.arrive_and_expect(FrameWeights::bytes + Block::extents_bytes);
    bulk_load(Block::weights(at_).base, block_.frames.weights_of(block_.problem, frame, place.head),
              FrameWeights::bytes, noted);
    if constexpr (Block::scaled) {
      const Extents* extents = block_.extents_of(frame, run, place.head, place.channel / slab_channels);
      bulk_load(Block::extents(at_), extents, sizeof(Extents), noted);
    }
  }

  // There is no room for these until the run before has ended, and then the halves wait for them.
  TEGULA_DEVICE void prefetch_start(const Item& item, const Place& place, const FrameRun& run) const {
    for (int column = 0; column < Block::state; column += Block::SlabTile::columns) {
      tma_prefetch(block_.B, {item.row, item.token, item.group, column});
      tma_prefetch(block_.C, {item.row, item.token, item.group, column});
    }
    tma_prefetch(block_.x, {place.row, place.token, place.head, 0});
    tma_prefetch(block_.dy, {place.row, place.token, place.head, 0});
    for_each_state(place, run, [](auto, const auto& view, const auto& corner) {
      if (corner[0] != no_entry) tma_prefetch(view, corner);
    });
  }

  TEGULA_DEVICE void load_group(const Item& item, const Place& place, const Progress& progress) {
    Block::group_freed().wait_previous_turn(group_);
    if (elect_lane()) {
      const Barrier loaded = Block::group_loaded()[group_];
      const int corner[] = {item.row, item.token, item.group, 0};
      Block::opening().write(place, progress);
      loaded.arrive_and_expect(2 * Block::GroupTile::bytes);
      tma_load(Block::b_tile(), block_.B, corner, loaded);
      tma_load(Block::c_tile(), block_.C, corner, loaded);
    }
    group_.advance(1);
  }

  const Block& block_;
  Cursor at_;
  Cursor group_;
  bool has_begun_ = false;
};

}  // namespace tegula::ssd::sm90::backward
