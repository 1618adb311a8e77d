// The mover warp does all of a block's tile traffic: it stores a finished stage's output, and refills the stage.
#pragma once

#include "ssd/sm90/block.h"

namespace tegula::ssd::sm90 {

/// Chunks, with the place of their tiles in the tensors.
template <class Block>
class PlacedChunks : public Chunks<Block> {
 public:
  TEGULA_DEVICE explicit PlacedChunks(const Block& block) : Chunks<Block>(block) { read_unit(); }

  TEGULA_DEVICE void advance() {
    if (this->next_chunk()) return;
    this->next_run();
    read_unit();
  }

  /// Calls `move(corner)` with the place in B and C.
  template <class Move>
  TEGULA_DEVICE void with_group(Move move) const {
    const int corner[] = {unit_.row, this->token, unit_.group, 0};
    move(corner);
  }

  /// Calls `move(slab, corner)` with each slab's place in x, z and out.
  template <class Move>
  TEGULA_DEVICE void for_each_slab(const Schedule& schedule, Move move) const {
    TEGULA_UNROLL
    for (int slab = 0; slab < max_width; ++slab) {
      const int index = unit_.first_slab + slab;
      const int corner[] = {unit_.row, this->token, schedule.head_of(index), schedule.channel_of(index)};
      if (slab == 0 || slab < this->span.slabs) move(slab, corner);
    }
  }

 private:
  TEGULA_DEVICE void read_unit() {
    const Unit read = this->command().unit();
    unit_ = {shuffle(read.row, 0), shuffle(read.group, 0), shuffle(read.first_slab, 0)};
  }

  Unit unit_;
};

/// A thread can wait only for its own stores; `elect_lane` picks the same lane each time.
template <class Block>
class Mover {
 public:
  TEGULA_DEVICE explicit Mover(const Block& block) : block_(block), newest_(block), oldest_(block) {}

  TEGULA_DEVICE void run() {
    block_.await_inputs();
    for (int unused_stages = block_.stages; oldest_.any(); unused_stages = std::max(unused_stages - 1, 0)) {
      if (unused_stages == 0) {
        Block::done().wait(oldest_.stage);
        fence_shared_for_async();  // For the scanners' loads and stores, on their behalf.
        if constexpr (Block::has_output) store_output();
        Block::retired()[oldest_.weights].arrive_warp();
      }
      if (newest_.any()) {
        if (elect_lane()) load();
        newest_.advance();
      }
      if (unused_stages == 0) oldest_.advance();
    }
    wait_stores_read();
  }

 private:
  using T = typename Block::Element;

  TEGULA_DEVICE void load() const {
    const Cursor stage = newest_.stage;
    const bool gated = Block::has_output && block_.problem.z;
    const Barrier loaded = Block::loaded()[stage];

    newest_.with_group([&](const int (&corner)[4]) {
      tma_load(block_.b_tile(stage), block_.B, corner, loaded);
      if constexpr (Block::has_output) tma_load(block_.c_tile(stage), block_.C, corner, loaded);
    });
    if constexpr (Block::has_output) wait_stores_read();  // The last output leaves from where x goes.
    loaded.arrive_and_expect(Block::x_offset + newest_.span.slabs * (gated ? 2 : 1) * Block::SlabTile::bytes);
    newest_.for_each_slab(block_.schedule, [&](int slab, const int (&corner)[4]) {
      tma_load(block_.x_tile(stage, slab), block_.x, corner, loaded);
      if (gated) tma_load(block_.z_tile(stage, slab), block_.z, corner, loaded);
    });
  }

  TEGULA_DEVICE void store_output() const {
    // TMA cuts a tile only at the tensor's edge.
    if (oldest_.count() < chunk_tokens && oldest_.span.end < block_.problem.length) return store_short_output();
    if (elect_lane()) {
      oldest_.for_each_slab(block_.schedule, [&](int slab, const int (&corner)[4]) {
        tma_store(block_.out, corner, block_.x_tile(oldest_.stage, slab));
      });
      commit_stores();
    }
  }

  TEGULA_DEVICE void store_short_output() const {
    const Problem& problem = block_.problem;
    oldest_.for_each_slab(block_.schedule, [&](int slab, const int (&corner)[4]) {
      const Window<T> window{problem.out.template at<T>(corner[0], corner[1], corner[2], corner[3]),
                             problem.out.strides[1], oldest_.count(), problem.head_dim - corner[3]};
      const auto tile = block_.x_tile(oldest_.stage, slab);
      TEGULA_NO_UNROLL
      for (int row = 0; row < window.rows; row += 16) {
        store<warp_size>(window.moved(row, 0), tile.template part<16, slab_channels>(row, 0), lane_index());
      }
    });
    fence_shared_for_async();
  }

  const Block& block_;
  PlacedChunks<Block> newest_;  ///< The next to load.
  PlacedChunks<Block> oldest_;  ///< The next to store.
};

}  // namespace tegula::ssd::sm90
