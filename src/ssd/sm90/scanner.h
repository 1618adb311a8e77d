// A scanner warpgroup keeps one slab's state in registers, and takes it through the chunks. With channels as rows:
//
//   y     = (state x C^T) * decay + D * x + x x mask^T        [channel][token]
//   state = state * decay[63] + (x * intake) x B              [channel][state]
//
// The state and x are then left-hand factors, which wgmma takes from registers: the state never visits shared memory.
#pragma once

#include "tegula/math/split_factor.h"

#include "ssd/range.h"
#include "ssd/sm90/block.h"

namespace tegula::ssd::sm90 {

/// Lives from one start of a state to the next.
template <class Block>
class Scanner {
 public:
  TEGULA_DEVICE Scanner(const Block& block, int slab, int flags, Command command) : block_(block), slab_(slab) {
    start(flags, command.unit(), command.slots());
  }

  TEGULA_DEVICE void take_run(Chunks<Block>& chunks) {
    do {
      Block::loaded().wait(chunks.stage);
      if constexpr (Block::has_output) {
        scan(chunks.stage, chunks.weights);
      } else {
        Block::weighed().wait(chunks.weights);
        if (chunks.count() < chunk_tokens) Block::masked().wait(chunks.stage);  // The masker clears the tail.
        summarize(chunks.stage, Block::weights(chunks.weights, slab_));
      }
      Block::done()[chunks.stage].arrive_warp();
    } while (chunks.next_chunk());
    if ((chunks.span.flags & Span::writes_state) == 0) return;
    finish(chunks.span.flags, chunks.command().unit(), chunks.command().slots());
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

  TEGULA_DEVICE void start(int flags, Unit unit, Slots slots) {
    const Problem& problem = block_.problem;
    const int head = block_.schedule.head_of(unit.first_slab + slab_);
    const int channel = block_.schedule.channel_of(unit.first_slab + slab_);
    uint32_t skip_bits[Lanes::row_slots] = {};
    if (Block::has_output && problem.D) {
      for_each(skip_, [&](Row row, float&) {
        skip_bits[row.slot] = problem.D.load_bits(head, std::min(channel + row, problem.head_dim - 1));
      });
    }
    const Workspace& workspace = block_.workspace;
    if ((flags & Span::starts_from_pool) != 0) {
      // The summary pass keeps a copy, since the output pass may overwrite the slot before it has read it.
      PoolState::of(problem, problem.initial.states, slots.initial, head, channel).load(state_);
      if (!Block::has_output) PieceState<state_size>(workspace.copies, slots.piece + slab_).store(state_);
    } else if (Block::has_output && (flags & Span::starts_from_copy) != 0) {
      PieceState<state_size>(workspace.copies, slots.piece + slab_).add_to(state_, 1);
    } else if (Block::has_output && (flags & Span::starts_from_pieces) != 0) {
      add_pieces(state_, workspace, block_.schedule, slots.piece + slab_);
    }
    for_each(skip_, [&](Row row, float& value) { value = problem.D.widen(skip_bits[row.slot]); });
  }

  TEGULA_DEVICE void finish(int flags, Unit unit, Slots slots) {
    if constexpr (scaled) {
      state_.scale(state_scale_);
      state_scale_ = 1;
    }
    if constexpr (Block::has_output) {
      const Problem& problem = block_.problem;
      const int slab = unit.first_slab + slab_;
      TEGULA_NO_UNROLL
      for (int target = 0; target < 2; ++target) {
        const int slot = target == 0 ? slots.final : slots.saved;
        if (slot == no_slot) continue;
        PoolState::of(problem, (target == 0 ? problem.final : problem.saved).states, slot,
                      block_.schedule.head_of(slab), block_.schedule.channel_of(slab))
            .store(state_);
      }
    } else {
      const int index = slots.piece + slab_;
      PieceState<state_size>(block_.workspace.states, index).store(state_);
      if (thread_index() % warpgroup_size != 0) return;
      store_global(block_.workspace.summaries + index, {total_decay_, flags & Span::opens_sequence});
    }
  }

  struct Intake {
    using Factors = Vector<SplitFactor<T>, 2>;

    Factors squares[chunk_tokens / mask_square];

    TEGULA_DEVICE explicit Intake(Weights weights) {
      TEGULA_UNROLL
      for (int index = 0; index < chunk_tokens / mask_square; ++index) {
        squares[index] = weights.intake().square<Factors>(index);
      }
    }

    [[nodiscard]] TEGULA_DEVICE Tokens times(const Tokens& x) const {
      Tokens weighted;
      weighted.template for_each<2>([&](Row row, Column token) {
        const int word = weighted.index(row, token) / 2;
        weighted.values[0][word] = squares[token.slot / 4][token.slot / 2 % 2].times(x.values[0][word]);
      });
      return weighted;
    }
  };

  // What the state is multiplied by before the chunk is added to it.
  struct Decay {
    float factor;
    float intake_scale = 1;

    TEGULA_DEVICE explicit Decay(Weights weights) : factor(load_shared<float>(weights.total_decay())) {
      if constexpr (scaled) intake_scale = load_shared<float>(weights.intake_scale());
    }
  };

  TEGULA_DEVICE void decay_state(Decay decay) {
    state_.scale(scaled ? decay.factor * state_scale_ * inverse_of_scale(decay.intake_scale) : decay.factor);
    state_scale_ = decay.intake_scale;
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
    Tokens x;
    load(x, transposed(block_.x_tile(stage, slab_)));
    const Intake intake(weights);
    const Decay decay(weights);
    Tokens weighted = intake.times(x);
    decay_state(decay);
    start_update(stage, weighted);
    total_decay_ *= decay.factor;
    state_.await();
  }

  TEGULA_DEVICE void scan(Cursor stage, Cursor weights_at) {
    const Weights weights = Block::weights(weights_at, slab_);
    Output y;
    RoundedState rounded;
    PerChannel read_scale;
    start_reading_state(stage, y, rounded, read_scale);
    Block::masked().wait(stage);  // The weights are there too, then, and a short chunk's tail is cleared.
    wait_products(y);

    Tokens x;
    load(x, transposed(block_.x_tile(stage, slab_)));
    const int mask = std::min(slab_, block_.schedule.masks() - 1);
    const Weights mask_weights = Block::weights(weights_at, mask);
    const PerToken token_decay = (scaled ? mask_weights : weights).decay().per_column();
    for_each(y, [&](Row row, Column token, float& value) {
      value = scaled ? value * read_scale[row] * token_decay[token]
                     : value * token_decay[token] + skip_[row] * x(row, token);
    });

    // For float16, y is in the mask's scale until its product is done.
    const auto finish_output = [&]<int Pending>() {
      [[maybe_unused]] PerToken scale;
      if constexpr (scaled) scale = mask_weights.mask_scale().per_column();
      wait_products<Pending>(y);
      if constexpr (scaled) {
        for_each(
            y, [&](Row row, Column token, float& value) { value = value * scale[token] + skip_[row] * x(row, token); });
      }
      write_output(stage, y);
    };
    const auto start_adding_chunk = [&] {
      start_product(y, x, transposed(block_.mask_tile(stage, mask)));
      commit_products();
    };
    Tokens weighted;
    if constexpr (roomy) {
      // Loaded ahead of the product, behind which they would queue.
      const Intake intake(weights);
      const Decay decay(weights);
      start_adding_chunk();
      weighted = intake.times(x);
      decay_state(decay);
      start_update(stage, weighted);
      finish_output.template operator()<1>();
    } else {
      start_adding_chunk();
      finish_output.template operator()<0>();
      const Decay decay(weights);
      weighted = Intake(weights).times(x);
      decay_state(decay);
      start_update(stage, weighted);
    }
    state_.await();
  }

  // Each warp overwrites only the channels of x that it alone has read. The mover fences these stores for TMA.
  TEGULA_DEVICE void write_output(Cursor stage, const Output& y) const {
    const auto write = [&](auto element) {
      TEGULA_UNROLL
      for (int index = 0; index < chunk_tokens / mask_square; ++index) {
        Operand<T, slab_channels, mask_square, warpgroup_warps> part;
        element(part, index);
        store(transposed(block_.x_tile(stage, slab_)), part, 0, index * mask_square);
      }
    };
    if (!block_.problem.z) return write([&](auto& part, int index) { convert(part, y, index * mask_square); });
    Tokens z;
    if constexpr (roomy) load(z, transposed(block_.z_tile(stage, slab_)));
    write([&](auto& part, int index) {
      if constexpr (!roomy) load(part, transposed(block_.z_tile(stage, slab_)), 0, index * mask_square);
      generate(part, [&](Row row, Column column) {
        const Column token = shifted<mask_square>(column, index);
        return y(row, token) * silu(roomy ? z(row, token) : part(row, column));
      });
    });
  }

  // Starts y = state x C^T. For float16, each row of y is still to be multiplied by `read_scale`.
  TEGULA_DEVICE void start_reading_state(Cursor stage, Output& y, RoundedState& rounded, PerChannel& read_scale) {
    if constexpr (scaled) {
      fill(read_scale, 0);  // A lane's sum bounds its values, and is cheaper than their maximum.
      state_.for_each_pair(
          [&](Row row, Column, float first, float second) { read_scale[row] += fabsf(first) + fabsf(second); });
      reduce_copies(read_scale, Max{});
      for_each(read_scale, [](Row, float& value) { value = scale_for<15>(value); });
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
  wait_for_previous_grid();
  allow_next_grid();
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
