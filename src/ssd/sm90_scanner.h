// A scanner warpgroup keeps one slab's state in registers, and takes it through the chunks. With channels as rows:
//
//   y     = (state x C^T) * decay + D * x + x x mask^T        [channel][token]
//   state = state * decay[63] + (x * intake) x B              [channel][state]
//
// The state and x are then left-hand factors, which wgmma takes from registers: the state never visits shared memory.
#pragma once

#include "tegula/math/split_factor.h"

#include "ssd/sm90_range.h"
#include "ssd/sm90_state.h"

#ifdef LOOP
#define ORDER while (block_.stages < 0) pause()
#endif
#ifndef ORDER
#define ORDER
#endif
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

  // A state of 256 leaves registers for one operand of 64 columns at a time, so its products cannot overlap.
  static constexpr bool roomy = state_size <= 128;
  static constexpr int rounded_columns = roomy ? state_size : 64;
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

  // What the state's update needs of shared memory, apart from B.
  struct Update {
    using Factors = Vector<SplitFactor<T>, 2>;

    Tokens x;
    Factors intake[chunk_tokens / mask_square];
    float decay;
    float intake_scale = 1;
  };

  [[nodiscard]] TEGULA_DEVICE Update load_update(Cursor stage, Weights weights) const {
    Update update;
    load(update.x, transposed(block_.x_tile(stage, slab_)));
    TEGULA_UNROLL
    for (int index = 0; index < chunk_tokens / mask_square; ++index) {
      update.intake[index] = weights.intake().square<typename Update::Factors>(index);
    }
    update.decay = load_shared<float>(weights.decay().at(chunk_tokens - 1));
    if constexpr (scaled) update.intake_scale = load_shared<float>(weights.intake_scale());
    return update;
  }

  // Decays the state, and gives x * intake.
  TEGULA_DEVICE Tokens prepare_update(const Update& update) {
    state_.scale(scaled ? update.decay * state_scale_ * inverse_of_scale(update.intake_scale) : update.decay);
    state_scale_ = update.intake_scale;
    Tokens weighted;
    weighted.template for_each<2>([&](Row row, Column token) {
      const int word = weighted.index(row, token) / 2;
      weighted.values[0][word] = update.intake[token.slot / 4][token.slot / 2 % 2].times(update.x.values[0][word]);
    });
    return weighted;
  }

  TEGULA_DEVICE void start_update(Cursor stage, Tokens& weighted) {
    constexpr int columns = SlabState<state_size>::part_columns;
    TEGULA_UNROLL
    for (int part = 0; part < state_.part_count; ++part) {
      const auto b = block_.b_tile(stage).template part<chunk_tokens, columns>(0, part * columns);
      start_product(state_.parts[part], weighted, b);
    }
    commit_products();
  }

  TEGULA_DEVICE void summarize(Cursor stage, Weights weights) {
    const Update update = load_update(stage, weights);
    Tokens weighted = prepare_update(update);
    start_update(stage, weighted);
    total_decay_ *= update.decay;
    state_.await();
  }

  // Loads from shared memory are started ahead of products, behind which they would queue.
  TEGULA_DEVICE void scan(Cursor stage, Cursor weights_at) {
    const Weights weights = Block::weights(weights_at, slab_);
    const auto tile = transposed(block_.x_tile(stage, slab_));
    Output y;
    RoundedState rounded;
    PerChannel read_scale;
    Update update;
    Tokens& x = update.x;
    if constexpr (roomy) update = load_update(stage, weights);
    start_reading_state(stage, y, rounded, read_scale);
    if constexpr (roomy) {
      ORDER;
    } else {
      wait_products(y);
      update = load_update(stage, weights);
    }

    Tokens weighted = prepare_update(update);
    PerToken decay;
#ifdef BOTH
    start_update(stage, weighted);
    wait_products<1>(y);
    decay = weights.decay().per_column();
    load(x, tile);
#else
    if constexpr (roomy) wait_products(y);
    if constexpr (roomy) decay = weights.decay().per_column();
#ifndef KEEP
    if constexpr (roomy) load(x, tile);
#endif
    start_update(stage, weighted);
    if constexpr (roomy) {
      ORDER;
    } else {
      state_.await();
      load(x, tile);
      decay = weights.decay().per_column();
    }
#endif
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
      generate(x, [&](Row row, Column token) { return y(row, token) * silu(x(row, token)); });
    } else {
      convert(x, y);
    }
    store(tile, x);  // Each warp overwrites only the channels that it alone has read.
#ifndef NOFENCE
    fence_shared_for_async();
#endif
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

  template <class Factor>
  TEGULA_DEVICE static void scale_tokens(Output& y, TokenValues scales, Factor factor) {
    const PerToken scale = scales.per_column();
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
