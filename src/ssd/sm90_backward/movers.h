// The three warps that move the main kernel's tiles.
#pragma once

#include "ssd/sm90_backward/block.h"

namespace tegula::ssd::sm90::backward {

template <class Block>
TEGULA_DEVICE void load_groups(const Block& block) {
  Cursor at;
  block.for_each_run([&](const Item& item, const FrameRun&) {
    const int corner[] = {item.row, item.token, item.group, 0};
    if (elect_lane()) {
      for (int column = 0; column < Block::state; column += FrameTile::columns) {
        tma_prefetch(block.B, {item.row, item.token, item.group, column});
        tma_prefetch(block.C, {item.row, item.token, item.group, column});
      }
    }
    Block::group_freed().wait_previous_turn(at);
    if (elect_lane()) {
      const Barrier loaded = Block::group_loaded()[at];
      loaded.arrive_and_expect(2 * Block::GroupTile::bytes);
      tma_load(Block::b_tile(), block.B, corner, loaded);
      tma_load(Block::c_tile(), block.C, corner, loaded);
    }
    at.advance(1);
  });
}

template <class Block>
TEGULA_DEVICE void load_slabs(const Block& block) {
  Cursor at;
  block.for_each_run([&](const Item& item, const FrameRun& run) {
    block.for_each_slab(item, at, [&](int head, int channel) {
      Block::freed().wait_previous_turn(at);
      if (!elect_lane()) return;
      const Barrier loaded = Block::loaded()[at];
      const int corner[] = {item.row, item.token, head, channel};
      loaded.arrive_and_expect(Block::stage_bytes + FrameWeights::bytes);
      bulk_load(Block::weights(at).base, block.frames.weights_of(block.problem, item.frame, head), FrameWeights::bytes,
                loaded);
      tma_load(Block::x_tile(at), block.x, corner, loaded);
      tma_load(Block::dy_tile(at), block.dy, corner, loaded);
      tma_load(Block::gradient_tile(at), block.entries, {run.gradient_entry, 0, head, channel}, loaded);
      if (run.state_entry == entry_in_dx) {
        tma_load(Block::state_tile(at), block.states_in_dx, corner, loaded);
      } else {
        tma_load(Block::state_tile(at), block.entries, {run.state_entry, 0, head, channel}, loaded);
      }
    });
  });
}

/// One warp copies rows [begin, end) of a tile to a window with the same corner, or adds them to it. The window's rows
/// are aligned to 16 bytes, and a multiple of that long.
TEGULA_DEVICE void store_rows(Window<bf16> target, HalfTile tile, int begin, int end, bool adds = false) {
  using Piece = Vector<uint32_t, 4>;
  constexpr int row_pieces = HalfTile::columns / 8;
  const int column = lane_index() % row_pieces * 8;
  if (column >= target.columns) return;
  TEGULA_NO_UNROLL
  for (int row = begin + lane_index() / row_pieces; row < end; row += warp_size / row_pieces) {
    auto* address = reinterpret_cast<Piece*>(target.at(row, column));
    auto piece = load_shared<Piece>(tile.at(row, column));
    if (adds) {
      const Piece old = load_global(address);
      TEGULA_UNROLL
      for (int i = 0; i < 4; ++i) {
        const FloatPair a = unpack<bf16>(old[i]);
        const FloatPair b = unpack<bf16>(piece[i]);
        piece[i] = pack<bf16>(a.first + b.first, a.second + b.second);
      }
    }
    store_global(address, piece);
  }
}

/// A thread can wait only for its own stores; `elect_lane` picks the same lane each time.
template <class Block>
TEGULA_DEVICE void store_slabs(const Block& block) {
  const BackwardProblem& problem = block.problem;
  Cursor at;
  block.for_each_run([&](const Item& item, const FrameRun& run) {
    block.for_each_slab(item, at, [&](int head, int channel) {
      Block::done().wait(at);
      fence_shared_for_async();  // For the halves' stores, on their behalf.
      TEGULA_NO_UNROLL
      for (int half = 0; half * half_tokens < run.end; ++half) {
        const int token = item.token + half * half_tokens;
        const int begin = larger(run.begin - half * half_tokens, 0);
        const int end = smaller(run.end - half * half_tokens, int{half_tokens});
        const HalfTile tile = Block::dx_tile(at, half);
        // TMA cuts a tile only at the tensor's edge.
        if (begin > 0 || (end < half_tokens && token + end < problem.length)) {
          const Window<bf16> target{problem.dx.at<bf16>(item.row, token, head, channel), problem.dx.strides[1], end,
                                    problem.head_dim - channel};
          store_rows(target, tile, begin, end, block.adds);
          sync_warp();
        } else if (elect_lane()) {
          const int corner[] = {item.row, token, head, channel};
          block.adds ? tma_add(block.dx, corner, tile) : tma_store(block.dx, corner, tile);
        }
      }
      if (!elect_lane()) return;
      commit_stores();
      wait_stores_read();
      Block::freed()[at].arrive();
    });
  });
}

}  // namespace tegula::ssd::sm90::backward
