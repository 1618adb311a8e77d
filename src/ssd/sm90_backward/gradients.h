// The main kernel of the backward pass: persistent blocks of three warpgroups. docs/ssd-hopper-backward.md describes
// the schedule.
#pragma once

#include "ssd/sm90_backward/finisher.h"
#include "ssd/sm90_backward/groups.h"
#include "ssd/sm90_backward/loader.h"
#include "ssd/sm90_backward/storer.h"
#include "ssd/sm90_backward/weigher.h"

namespace tegula::ssd::sm90::backward {

template <Half T, int State, int... Channels>
struct Gradients {
  static constexpr int threads = 3 * warpgroup_size;

  // For a thread of each role. They add up to the 504 that the block starts with.
  static constexpr int half_registers = State == 128 ? 240 : 216;
  static constexpr int feeder_registers = 504 - 2 * half_registers;

  Block<T, State> block;

  TEGULA_DEVICE void operator()() const {
    const int warp = warp_index();
    if (thread_index() == 0) Block<T, State>::init_barriers();
    if (thread_index() == warp_size) block.prefetch_descriptors();
    sync_block();
    wait_for_previous_grid();
    allow_next_grid();
    if (shuffle(block.deal.is_idle(block_index()) ? 1 : 0, 0) != 0) return;
    if (warp < warpgroup_warps) {
      shrink_registers<feeder_registers>();
      if (warp == 0) Loader(block).run();
      if (warp == 1) weigh_slabs(block);
      if (warp == 2) Storer(block).run();
      if (warp == 3) Finisher(block).run();
    } else {
      grow_registers<half_registers>();
      GroupHalf<Block<T, State>, Channels...>(block, warp / warpgroup_warps - 1).run();
    }
  }
};

}  // namespace tegula::ssd::sm90::backward
