// The main kernel's weigher warp fits each stage to its run, and works out `Block::across`.
#pragma once

#include "ssd/sm90_backward/block.h"

namespace tegula::ssd::sm90::backward {

template <class Block>
TEGULA_DEVICE void weigh_stage(Cursor at, const Progress& run) {
  const FrameWeights weights = Block::weights(at);
  const auto log_decay_at = [&](int token) {
    return token < run.begin ? 0 : load_shared<float>(weights.log_decay().at(smaller(token, run.end - 1)));
  };
  const float total = log_decay_at(frame_tokens - 1);
  const float middle = log_decay_at(half_tokens - 1);

  LaneTokens log_decay = load_lane_tokens(weights.log_decay());
  LaneTokens step = load_lane_tokens(weights.step());
  if (run.end - run.begin < frame_tokens) {
    // The tokens of other runs get no step and no decay.
    TEGULA_UNROLL
    for (int i = 0; i < lane_tokens; ++i) {
      if (lane_token(i) >= run.begin && lane_token(i) < run.end) continue;
      log_decay[i] = lane_token(i) < run.begin ? 0 : total;
      step[i] = 0;
    }
    sync_warp();
    store_lane_tokens(weights.log_decay(), log_decay);
    store_lane_tokens(weights.step(), step);
  }

  const bool is_first_half = lane_token(0) < half_tokens;
  LaneTokens across;
  TEGULA_UNROLL
  for (int i = 0; i < lane_tokens; ++i) {
    across[i] =
        power_of_two(is_first_half ? middle - log_decay[i] : log_decay[i] - middle) * (is_first_half ? step[i] : 1);
  }
  store_lane_tokens(Block::across(at), across);
}

template <class Block>
TEGULA_DEVICE void weigh_slabs(const Block& block) {
  Block::for_each_turn(Block::noted(), [&](Cursor at, const Progress& progress) {
    const bool is_slab = progress.slabs_left > 0;
    if (is_slab) weigh_stage<Block>(at, progress);
    const bool shares_frame = progress.shares_frame(block.problem.length - Block::turn(at).place().token);
    Block::loaded().wait(at);
    if (is_slab && shares_frame) {
      clear_outside<warp_size>(Block::x_tile(at), progress.begin, progress.end, lane_index());
      clear_outside<warp_size>(Block::dy_tile(at), progress.begin, progress.end, lane_index());
      fence_shared_for_async();
    }
    Block::weighed()[at].arrive_warp();
  });
}

}  // namespace tegula::ssd::sm90::backward
