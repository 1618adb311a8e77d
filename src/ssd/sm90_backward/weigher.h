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

  sync_warp();
  TEGULA_NO_UNROLL
  for (int token = lane_index(); token < frame_tokens; token += warp_size) {
    // The tokens of other runs get no step and no decay.
    const bool inside = token >= run.begin && token < run.end;
    const float log_decay = inside ? load_shared<float>(weights.log_decay().at(token)) : token < run.begin ? 0 : total;
    const float step = inside ? load_shared<float>(weights.step().at(token)) : 0;
    const float to_middle = power_of_two(token < half_tokens ? middle - log_decay : log_decay - middle);
    store_shared(weights.log_decay().at(token), log_decay);
    store_shared(weights.step().at(token), step);
    store_shared(Block::across(at).at(token), token < half_tokens ? to_middle * step : to_middle);
  }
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
