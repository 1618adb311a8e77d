// The first kernel of the backward pass. A warp takes one frame of one head: it finds the frame's runs, and turns dt
// into `FrameWeights`.
#pragma once

#include "ssd/sm90_backward/frames.h"
#include "ssd/split.h"
#include "ssd/warp_search.h"

namespace tegula::ssd::sm90::backward {

struct Weighing {
  static constexpr int warps = 8;
  static constexpr int threads = warps * warp_size;
  static constexpr int blocks_per_multiprocessor = 4;

  BackwardProblem problem;
  Frames frames;

  [[nodiscard]] TEGULA_HOST_DEVICE int frame_blocks() const { return ceil_div(problem.heads, warps); }

  TEGULA_DEVICE void operator()() const {
    const int frame = block_index() / frame_blocks();
    const int head = block_index() % frame_blocks() * warps + warp_index();
    wait_for_previous_grid();
    allow_next_grid();
    if (head >= problem.heads) return;

    const int row = frame / frames.per_row;
    const int from = frame % frames.per_row * frame_tokens;
    const int tokens = smaller(problem.length - from, int{frame_tokens});
    const Inputs inputs = read(row, from, tokens, head);
    const float a = problem.A.widen(inputs.a);
    const float skip = problem.D.widen(inputs.skip);
    const LaneTokens step = steps(inputs, frame, tokens, head);

    LaneTokens log_decay{};
    if (frames.most_runs == 1 && head > 0) {
      sum_decays(log_decay, step, a, 0, tokens);
    } else {
      int count = 0;
      for (Runs<WarpSearch> runs(problem, row, from, from + tokens); !runs.done();) {
        const Run run = runs.next();
        if (run.begin == run.end) {
          pass_gradient_through(run, head);
          continue;
        }
        sum_decays(log_decay, step, a, run.begin - from, run.end - from);
        if (head == 0 && lane_index() == 0) list(run, frame, count, from, tokens);
        ++count;
      }
      if (head == 0 && lane_index() == 0) store_global(frames.run_counts + frame, count);
    }

    std::byte* weights = frames.weights_of(problem, frame, head);
    store_tokens(weights, log_decay);
    store_tokens(weights + FrameWeights::vector_bytes, step);
    auto* parameters = reinterpret_cast<Vector<float, 4>*>(weights + 2 * FrameWeights::vector_bytes);
    if (lane_index() == 0) store_global(parameters, {{skip, a}});
  }

 private:
  // As bits, so that all loads are in flight at once.
  struct Inputs {
    uint32_t dt[lane_tokens];
    uint32_t a;
    uint32_t skip;
    uint32_t bias;
  };

  [[nodiscard]] TEGULA_DEVICE Inputs read(int row, int from, int tokens, int head) const {
    Inputs inputs{};
    TEGULA_UNROLL
    for (int i = 0; i < lane_tokens; ++i) {
      inputs.dt[i] = problem.dt.load_bits(row, from + smaller(lane_token(i), tokens - 1), head);
    }
    inputs.a = problem.A.load_bits(head);
    if (problem.D && !problem.D_by_channel) inputs.skip = problem.D.load_bits(head);
    if (problem.dt_bias) inputs.bias = problem.dt_bias.load_bits(head);
    return inputs;
  }

  // Also stores their slopes.
  [[nodiscard]] TEGULA_DEVICE LaneTokens steps(const Inputs& inputs, int frame, int tokens, int head) const {
    const float bias = problem.dt_bias.widen(inputs.bias);
    LaneTokens step;
    LaneTokens slope;
    TEGULA_UNROLL
    for (int i = 0; i < lane_tokens; ++i) {
      step[i] = lane_token(i) < tokens ? problem.step_rule(problem.dt.widen(inputs.dt[i]) + bias) : 0;
      slope[i] = problem.step_slope(problem.dt.widen(inputs.dt[i]) + bias);
    }
    store_global(frames.slopes_of(problem, frame, head), slope);
    return step;
  }

  // Tokens after the run get its total, until a later run claims them.
  TEGULA_DEVICE static void sum_decays(LaneTokens& log_decay, LaneTokens step, float a, int begin, int end) {
    LaneTokens own;
    float sum = 0;
    TEGULA_UNROLL
    for (int i = 0; i < lane_tokens; ++i) {
      sum += lane_token(i) >= begin && lane_token(i) < end ? log2_decay(step[i], a) : 0;
      own[i] = sum;
    }
    const float below = shuffle_up(prefix_sum(sum), 1);
    TEGULA_UNROLL
    for (int i = 0; i < lane_tokens; ++i) {
      if (lane_token(i) >= begin) log_decay[i] = (lane_index() > 0 ? below : 0) + own[i];
    }
  }

  TEGULA_DEVICE static void store_tokens(std::byte* target, LaneTokens values) {
    TEGULA_UNROLL
    for (int i = 0; i < lane_tokens; i += 2) {
      auto* pair = reinterpret_cast<Vector<float, 2>*>(target + TokenValues::offset(lane_token(i)));
      store_global(pair, {{values[i], values[i + 1]}});
    }
  }

  TEGULA_DEVICE void list(const Run& run, int frame, int index, int from, int tokens) const {
    const int row = frame / frames.per_row;
    const auto entry = [&](bool in_dx, int first, int number) {
      return !in_dx ? first + number : tokens == frame_tokens ? entry_in_dx : first + row;
    };
    FrameRun listed{run.begin - from, run.end - from, no_entry, no_entry};
    if (!run.opens || run.initial_slot != no_slot) {
      listed.state_entry = listed.begin == 0 ? entry(frames.states_in_dx, frames.first_state, frame)
                                             : frames.first_initial + run.initial_slot;
    }
    if (run.outlasts || run.final_slot != no_slot) {
      const int in_round = row * frames.per_round + frame % frames.per_row % frames.per_round;
      listed.gradient_entry =
          listed.end == tokens ? entry(frames.gradients_in_dx, 0, in_round) : frames.first_final + run.final_slot;
    }
    store_global(&frames.listed(frame, index)->run, listed);
    store_global(&frames.listed(frame, index)->ends,
                 {run.opens ? 1 : 0, run.outlasts ? 0 : 1, run.initial_slot, run.final_slot});
  }

  // An empty sequence's final state is its initial one.
  TEGULA_DEVICE void pass_gradient_through(const Run& run, int head) const {
    if (!problem.dinitial || run.initial_slot == no_slot) return;
    TEGULA_NO_UNROLL
    for (int i = lane_index(); i < problem.head_dim * problem.state; i += warp_size) {
      const int channel = i / problem.state;
      const int column = i % problem.state;
      const float value =
          run.final_slot == no_slot ? 0 : problem.final.states.load(run.final_slot, head, channel, column);
      problem.dinitial.store(value, run.initial_slot, head, channel, column);
    }
  }
};

}  // namespace tegula::ssd::sm90::backward
