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
        load_run(item, load_global(&block_.frames.listed(item.frame, number)->run), number == runs - 1 && task >= end);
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

  TEGULA_DEVICE void load_run(const Item& item, const FrameRun& run, bool is_last) {
    const int slabs = item.heads * block_.frames.head_slabs;
    Place place{item.row, item.token, item.first_head, 0};
    TEGULA_NO_UNROLL
    for (int left = slabs; left >= 0; --left, at_.advance(Block::stages)) {
      Block::freed().wait_previous_turn(at_);
      if (elect_lane()) {
        if (left == 0) place = {item.row, item.token, item.group, item.slot};
        Block::turn(at_).write(place, {run.begin, run.end, left, is_last && left == 0 ? 1 : 0});
        left == 0 ? Block::loaded()[at_].arrive() : load_slab(place, item.frame, run);
      }
      // A run's first slab has room before its B and C have.
      if (left == slabs) load_group(item);
      place.channel += slab_channels;
      if (place.channel >= block_.problem.head_dim) place = {item.row, item.token, place.head + 1, 0};
    }
  }

  TEGULA_DEVICE void load_slab(const Place& place, int frame, const FrameRun& run) const {
    const Barrier loaded = Block::loaded()[at_];
    const int corner[] = {place.row, place.token, place.head, place.channel};
    loaded.arrive_and_expect(Block::stage_bytes + FrameWeights::bytes);
    bulk_load(Block::weights(at_).base, block_.frames.weights_of(block_.problem, frame, place.head),
              FrameWeights::bytes, loaded);
    tma_load(Block::x_tile(at_), block_.x, corner, loaded);
    tma_load(Block::dy_tile(at_), block_.dy, corner, loaded);
    const auto load_state = [&](StateTile<Block::state> tile, int entry, int half) {
      if (entry == entry_in_dx) {
        tma_load(tile, block_.states_in_dx, {place.row, place.token + half * half_tokens, place.head, place.channel},
                 loaded);
      } else {
        tma_load(tile, block_.entries, {entry, 0, place.head, place.channel}, loaded);
      }
    };
    load_state(Block::gradient_tile(at_), run.gradient_entry, 1);
    load_state(Block::state_tile(at_), run.state_entry, 0);
  }

  TEGULA_DEVICE void load_group(const Item& item) {
    if (elect_lane()) {
      for (int column = 0; column < Block::state; column += FrameTile::columns) {
        tma_prefetch(block_.B, {item.row, item.token, item.group, column});
        tma_prefetch(block_.C, {item.row, item.token, item.group, column});
      }
    }
    Block::group_freed().wait_previous_turn(group_);
    if (elect_lane()) {
      const Barrier loaded = Block::group_loaded()[group_];
      const int corner[] = {item.row, item.token, item.group, 0};
      loaded.arrive_and_expect(2 * Block::GroupTile::bytes);
      tma_load(Block::b_tile(), block_.B, corner, loaded);
      tma_load(Block::c_tile(), block_.C, corner, loaded);
    }
    group_.advance(1);
  }

  const Block& block_;
  Cursor at_;
  Cursor group_;
};

}  // namespace tegula::ssd::sm90::backward
