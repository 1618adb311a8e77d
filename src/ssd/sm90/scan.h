// The Hopper scan's kernel: persistent blocks of four warpgroups. docs/ssd-hopper.md describes the schedule.
#pragma once

#include "ssd/sm90/masker.h"
#include "ssd/sm90/mover.h"
#include "ssd/sm90/planner.h"
#include "ssd/sm90/scanner.h"
#include "ssd/sm90/weigher.h"

namespace tegula::ssd::sm90 {

template <class Block>
struct Scan {
  static constexpr int threads = Block::threads;

  // For a thread of each role. With two scanners, they add up to the 512 that the block starts with.
  struct Registers {
    int scanner;
    int masker;
    int feeder;
  };
  static constexpr Registers registers = !Block::has_output    ? Registers{184, 40, 104}
                                         : Block::state == 256 ? Registers{208, 64, 32}
                                         : Block::state == 128 ? Registers{184, 88, 56}
                                                               : Registers{160, 96, 96};

  Block block;

  TEGULA_DEVICE void operator()() const {
    const int warp = warp_index();
    if (warp < warpgroup_warps) {
      shrink_registers<registers.feeder>();
      if (warp == 0 && elect_lane()) prefetch_descriptors();
      if (warp == 3) return Planner(block).run();
      Block::await_barriers();
      if (warp == 0) {
        Mover(block).run();
      } else if (warp <= block.schedule.width) {
        Weigher(block, warp - 1).run();
      }
    } else if (warp < 2 * warpgroup_warps) {
      shrink_registers<registers.masker>();
      Masker(block).run();
    } else {
      block.init_barriers(warp - 2 * warpgroup_warps);
      grow_registers<registers.scanner>();
      Block::await_barriers();
      const int slab = warp / warpgroup_warps - 2;
      if (slab < block.schedule.width) run_scanner(block, slab);
    }
  }

  TEGULA_DEVICE void prefetch_descriptors() const {
    block.B.prefetch_descriptor();
    block.x.prefetch_descriptor();
    if constexpr (Block::has_output) {
      block.C.prefetch_descriptor();
      block.out.prefetch_descriptor();
    }
  }
};

}  // namespace tegula::ssd::sm90
