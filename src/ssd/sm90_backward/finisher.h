// The finisher warp turns each head's `TokenSums` into ddt, and into the frame's `HeadSums`.
//
// A token's decay scales everything that passes it: from the start or an earlier token, to itself, a later token or the
// end. Its gradient is the sum of just those terms. Only W is added where it arrives and taken off again where it set
// out, and it has the same float32 value both times. What goes from a token to itself, which under harsh decay dwarfs
// all the rest, is never in the sum.
#pragma once

#include "ssd/sm90_backward/block.h"

namespace tegula::ssd::sm90::backward {

template <class Block>
class Finisher {
 public:
  TEGULA_DEVICE explicit Finisher(const Block& block) : block_(block) {}

  TEGULA_DEVICE void run() {
    Block::for_each_turn(Block::done(), [&](Cursor at, const Progress& progress) {
      if (progress.slabs_left == 0) return Block::finished()[at].arrive_warp();
      const Place place = Block::turn(at).uniform_place();
      const int frame = block_.frame_of(place);
      prefetch_global(block_.frames.slopes_of(block_.problem, frame, place.head));
      add_slab(at, progress.slabs_left == 1);
      if (place.channel + slab_channels >= block_.problem.head_dim) finish_head(place, frame, progress);
    });
  }

 private:
  // Calls `add(i, value)` for each of this lane's tokens.
  template <class Add>
  TEGULA_DEVICE static void with_own(SharedArray<float> values, Add add) {
    const auto own = load_shared<LaneTokens>(values.at(lane_token(0)));
    TEGULA_UNROLL
    for (int i = 0; i < lane_tokens; ++i) add(i, own[i]);
  }

  TEGULA_DEVICE static float sum_below(float value) {
    const float below = shuffle_up(prefix_sum(value), 1);
    return lane_index() > 0 ? below : 0;
  }

  TEGULA_DEVICE static float sum_above(float value) {
    const int mirror = warp_size - 1 - lane_index();
    return shuffle(sum_below(shuffle(value, mirror)), mirror);
  }

  TEGULA_DEVICE void add_slab(Cursor at, bool ends_run) {
    const TokenSums sums{arch::opaque(Block::sums(at).base)};
    const FrameWeights weights{arch::opaque(Block::weights(at).base)};
    LaneTokens decay;  // The gradient of each log decay.
    with_own(Block::diagonal_dots(), [&](int i, float dot) { decay[i] = dot; });
    with_own(sums.to_itself(), [&](int i, float value) {
      dstep_[i] += value * decay[i];
      dskip_ += value;
    });
    if constexpr (Block::scaled) scale_ = Block::scales().dots;
    if (ends_run) Block::group_freed()[{}].arrive_warp();

    // What arrives at a token counts for its decay and all before it.
    const LaneTokens step = load_lane_tokens(weights.step());
    with_own(sums.to_later(), [&](int i, float value) {
      dstep_[i] += value;
      decay[i] = -step[i] * value;
    });
    const int half = lane_token(0) / half_tokens;
    const int skipped = half * (TokenSums::half_columns - half_tokens);
    const auto add = [&](int i, float value) { decay[i] += value; };
    TEGULA_UNROLL
    for (int warp = 0; warp < warpgroup_warps; ++warp) {
      if (lane_token(0) % half_tokens >= warp * mask_square) with_own(sums.from_earlier(0, warp).from(skipped), add);
    }
    with_own(sums.from_start(), add);
    TEGULA_UNROLL
    for (int i = lane_tokens - 1; i > 0; --i) decay[i - 1] += decay[i];
    const float arriving = decay[0];

    // What leaves for the end counts for the decays of all later tokens.
    float leaving = 0;
    with_own(sums.to_end(), [&](int i, float value) {
      dstep_[i] += value;
      decay[i] += leaving;
      leaving += step[i] * value;
    });
    const auto through = load_shared<Vector<float, 2>>(sums.start_to_end().at(2 * lane_index()));
    float others =
        (through[0] + through[1]) * power_of_two(load_shared<float>(weights.log_decay().at(frame_tokens - 1)));
    const auto a = load_shared<float>(weights.rate());
    Block::finished()[at].arrive_warp();

    others = reduce_lanes(others, Sum{}) + sum_above(arriving) + sum_below(leaving);
    TEGULA_UNROLL
    for (int i = 0; i < lane_tokens; ++i) {
      dstep_[i] += a * (decay[i] + others);
      da_ += step[i] * (decay[i] + others);
    }
  }

  TEGULA_DEVICE void finish_head(const Place& place, int frame, const Progress& run) {
    const BackwardProblem& problem = block_.problem;
    const LaneTokens slopes = load_global(block_.frames.slopes_of(problem, frame, place.head));
    if constexpr (Block::scaled) {
      TEGULA_UNROLL
      for (int i = 0; i < lane_tokens; ++i) dstep_[i] *= scale_;
      da_ *= scale_;
    }
    HeadSums sums{.a = reduce_lanes(da_, Sum{}), .skip = reduce_lanes(dskip_, Sum{})};
    const auto write = [&](auto* ddt) {
      ddt += problem.ddt.offset(place.row, place.token + lane_token(0), place.head);
      TEGULA_UNROLL
      for (int i = 0; i < lane_tokens; ++i, ddt += problem.ddt.strides[1]) {
        if (lane_token(i) < run.begin || lane_token(i) >= run.end) continue;
        const float old = block_.adds ? to_float(load_global(ddt)) : 0;
        store_global(ddt, from_float<std::remove_pointer_t<decltype(ddt)>>(old + slopes[i] * dstep_[i]));
        sums.bias += slopes[i] * dstep_[i];
      }
    };
    if (problem.ddt.dtype == DType::bf16) write(problem.ddt.at<bf16>());
    if (problem.ddt.dtype == DType::f16) write(problem.ddt.at<f16>());
    if (problem.ddt.dtype == DType::f32) write(problem.ddt.at<float>());
    sums.bias = reduce_lanes(sums.bias, Sum{});

    // The frame's earlier runs were this lane's too.
    if (lane_index() == 0) {
      HeadSums* target = block_.head_sums + int64_t{frame} * problem.heads + place.head;
      if (block_.adds) sums.skip = 0;
      if (block_.adds || run.begin > 0) sums += load_global(target);
      store_global(target, sums);
    }
    dstep_ = {};
    da_ = 0;
    dskip_ = 0;
  }

  const Block& block_;

  // Of the head's slabs so far, and this lane's tokens.
  LaneTokens dstep_ = {};
  float da_ = 0;
  float dskip_ = 0;
  float scale_ = 1;  // What the first two are still to be multiplied by.
};

}  // namespace tegula::ssd::sm90::backward
