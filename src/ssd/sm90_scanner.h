// A scanner warpgroup keeps one slab's state in registers, and takes it through the chunks. With channels as rows:
//
//   y     = (state x C^T) * decay + D * x + x x mask^T        [channel][token]
//   state = state * decay[63] + (x * intake) x B              [channel][state]
//
// The state and x are then left-hand factors, which wgmma takes from registers: the state never visits shared memory.
#pragma once

#include "ssd/sm90_range.h"
#include "ssd/sm90_state.h"

namespace tegula::ssd::sm90 {

/// Lives from one start of a state to the next.
template <class Block>
class Scanner {
 public:
  TEGULA_DEVICE Scanner(const Block& block, int slab, int flags, Command command) : block_(block), slab_(slab) {
    if constexpr (Block::has_output) start(flags, command.unit(), command.slots().start);
  }

  TEGULA_DEVICE void take_run(Chunks<Block>& chunks) {
    do {
      Block::weighed().wait(chunks.weights);
      Block::loaded().wait(chunks.stage);
      if (chunks.count() < chunk_tokens) Block::masked().wait(chunks.stage);  // The masker clears the tail.
      if constexpr (Block::has_output) {
        scan(chunks.stage, chunks.weights);
      } else {
        summarize(chunks.stage, Block::weights(chunks.weights, slab_));
      }
      Block::done()[chunks.stage].arrive_warp();
    } while (chunks.next_chunk());
    if ((chunks.span.flags & Span::writes_state) != 0) finish(chunks.command().unit(), chunks.command().slots());
  }

 private:
  using T = typename Block::Element;
  using Tokens = Operand<T, slab_channels, chunk_tokens, warpgroup_warps>;
  using Output = Accumulator<slab_channels, chunk_tokens, warpgroup_warps>;
  using PerChannel = PerRow<slab_channels, warpgroup_warps>;
  using PerToken = PerColumn<chunk_tokens>;
  static constexpr int state_size = Block::state;
  static constexpr bool scaled = needs_scaling<T>;

  // A state of 256 leaves registers for only a quarter of its rounded copy.
  static constexpr int rounded_columns = state_size <= 128 ? state_size : 64;
  using RoundedState = Operand<T, slab_channels, rounded_columns, warpgroup_warps>;

  TEGULA_DEVICE void start(int flags, Unit unit, int slot) {
    const Problem& problem = block_.problem;
    const int head = block_.schedule.head_of(unit.first_slab + slab_);
    const int channel = block_.schedule.channel_of(unit.first_slab + slab_);
    if ((flags & Span::starts_from_zero) == 0) {
      load_state(state_, (flags & Span::starts_from_pool) != 0
                             ? StoredState::in_pool(problem, problem.initial, slot, head, channel)
                             : StoredState::in_workspace<state_size>(block_.workspace, slot + slab_));
    }
    for_each(skip_, [&](Row row, float& value) {
      value = problem.D ? problem.D.load(head, std::min(channel + row, problem.head_dim - 1)) : 0;
    });
  }

  TEGULA_DEVICE void finish(Unit unit, Slots slots) {
    if constexpr (Block::has_output) {
      const Problem& problem = block_.problem;
      const int slab = unit.first_slab + slab_;
      TEGULA_NO_UNROLL
      for (int target = 0; target < 2; ++target) {
        const int slot = target == 0 ? slots.final : slots.saved;
        if (slot == no_slot) continue;
        store_state(StoredState::in_pool(problem, target == 0 ? problem.final : problem.saved, slot,
                                         block_.schedule.head_of(slab), block_.schedule.channel_of(slab)),
                    state_, state_scale_);
      }
    } else {
      const int index = slots.piece + slab_;
      store_state(StoredState::in_workspace<state_size>(block_.workspace, index), state_, state_scale_);
      if (thread_index() % warpgroup_size == 0) block_.workspace.summaries[index] = {total_decay_, slots.start};
    }
  }

  TEGULA_DEVICE void summarize(Cursor stage, Weights weights) {
    Tokens weighted;
    start_update(stage, weights, weighted);
    total_decay_ *= weights.decay().load(chunk_tokens - 1);
    state_.await();
  }

  TEGULA_DEVICE void scan(Cursor stage, Cursor weights_at) {
    const Weights weights = Block::weights(weights_at, slab_);
    const auto tile = transposed(block_.x_tile(stage, slab_));
    Output y;
    RoundedState rounded;
    PerChannel read_scale;
    start_reading_state(stage, y, rounded, read_scale);
    if constexpr (rounded_columns < state_size) wait_products(y);

    Tokens weighted;
    start_update(stage, weights, weighted);
    if constexpr (rounded_columns < state_size) {
      state_.await();
    } else {
      wait_products<1>(y);
    }

    // x is read a second time, as there were no registers to keep it in.
    Tokens x;
    load(x, tile);
    PerToken decay;
    load(decay, weights.decay());
    for_each(y, [&](Row row, Column token, float& value) {
      value = value * (scaled ? decay[token] * read_scale[row] : decay[token]) + skip_[row] * x(row, token);
    });

    const int mask = std::min(slab_, block_.schedule.masks() - 1);
    Block::masked().wait(stage);
    if constexpr (scaled) scale_tokens(y, Block::weights(weights_at, mask).mask_scale(), inverse_of_scale);
    start_product(y, x, transposed(block_.mask_tile(stage, mask)));
    commit_products();
    state_.await(y);
    if constexpr (scaled) scale_tokens(y, Block::weights(weights_at, mask).mask_scale(), [](float scale) { return scale; });

    if (block_.problem.z) {
      load(x, transposed(block_.z_tile(stage, slab_)));
      for_each(y, [&](Row row, Column token, float& value) { value *= silu(x(row, token)); });
    }
    // Each warp overwrites only the channels that it alone has read.
    convert(x, y);
    store(tile, x);
    fence_shared_for_async();
  }

  // Starts y = state x C^T. For float16, each row of y is still to be multiplied by `read_scale`.
  TEGULA_DEVICE void start_reading_state(Cursor stage, Output& y, RoundedState& rounded, PerChannel& read_scale) {
    if constexpr (scaled) {
      fill(read_scale, 0);
      state_.for_each_pair([&](Row row, Column, float first, float second) {
        read_scale[row] = fmaxf(read_scale[row], fmaxf(fabsf(first), fabsf(second)));
      });
      reduce_copies(read_scale, Max{});
      for_each(read_scale, [](Row, float& value) { value = scale_for<14>(value); });
    }
    TEGULA_UNROLL
    for (int part = 0; part < state_size / rounded_columns; ++part) {
      if (part > 0) wait_products(y);
      generate(rounded, [&](Row row, Column column) {
        const float value = state_(row, shifted<rounded_columns>(column, part));
        return scaled ? value * inverse_of_scale(read_scale[row]) : value;
      });
      const auto c = block_.c_tile(stage).template part<chunk_tokens, rounded_columns>(0, part * rounded_columns);
      start_product(y, rounded, transposed(c), part > 0);
      commit_products();
    }
    if constexpr (scaled) for_each(read_scale, [&](Row, float& value) { value *= state_scale_; });
  }

  // Starts state = state * decay + (x * intake) x B.
  TEGULA_DEVICE void start_update(Cursor stage, Weights weights, Tokens& weighted) {
    float decay = weights.decay().load(chunk_tokens - 1);
    if constexpr (scaled) {
      const auto intake_scale = load_shared<float>(weights.intake_scale());
      decay *= state_scale_ * inverse_of_scale(intake_scale);
      state_scale_ = intake_scale;
    }
    PerToken intake;
    load(intake, weights.intake());
    load(weighted, transposed(block_.x_tile(stage, slab_)));
    state_.scale(decay);
    generate(weighted, [&](Row row, Column token) { return weighted(row, token) * intake[token]; });
    constexpr int columns = SlabState<state_size>::part_columns;
    TEGULA_UNROLL
    for (int part = 0; part < state_.part_count; ++part) {
      const auto b = block_.b_tile(stage).template part<chunk_tokens, columns>(0, part * columns);
      start_product(state_.parts[part], weighted, b);
    }
    commit_products();
  }

  template <class Factor>
  TEGULA_DEVICE static void scale_tokens(Output& y, SharedArray<float> scales, Factor factor) {
    PerToken scale;
    load(scale, scales);
    for_each(y, [&](Row, Column token, float& value) { value *= factor(scale[token]); });
  }

  const Block& block_;
  int slab_;
  SlabState<state_size> state_ = {};
  PerChannel skip_ = {};   ///< D
  float state_scale_ = 1;  ///< For float16: the true state is `state_` times this.
  float total_decay_ = 1;  ///< For the summary pass.
};

template <class Block>
TEGULA_DEVICE void run_scanner(const Block& block, int slab) {
  Chunks<Block> chunks(block);
  while (chunks.any()) {
    if (slab < chunks.span.slabs) {
      Scanner scanner(block, slab, chunks.span.flags, chunks.command());
      do {
        scanner.take_run(chunks);
        chunks.next_run();
      } while ((chunks.span.flags & (Span::stop | Span::starts)) == 0);
    } else {
      // A group's last unit may have no slab for this warpgroup. The wait keeps it from running a turn ahead.
      do {
        Block::loaded().wait(chunks.stage);
        Block::done()[chunks.stage].arrive_warp();
      } while (chunks.next_chunk());
      chunks.next_run();
    }
  }
}

}  // namespace tegula::ssd::sm90
