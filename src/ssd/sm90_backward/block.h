// What the roles of the backward pass's main kernel share: its parameters, its work and its shared memory.
//
//   B and C, for each run:      group loader -> group_loaded -> halves, finisher -> group_freed
//   two stages, for each slab:  loader -> loaded -> halves -> done -> storer, finisher -> freed
#pragma once

#include "ssd/sm90_backward/frames.h"

namespace tegula::ssd::sm90::backward {

/// A frame of one row, with all the heads of a group or a share of them.
struct Item {
  int frame;
  int row;
  int token;  ///< The frame's first.
  int group;
  int share;
  int first_head;
  int end_head;
};

/// What the halves tell the finisher about one slab. With W[j][i] = (x[j] . dy[i]) (B[j] . C[i]) 2^(c[i] - c[j]) for
/// j < i, S the state before the run and dS the gradient after it:
struct TokenSums {
  static constexpr int vector_bytes = FrameWeights::vector_bytes;
  static constexpr int bytes = (4 + warpgroup_warps) * vector_bytes + 16;

  Shared base;

  [[nodiscard]] TEGULA_DEVICE SharedArray<float> to_later() const { return vector(0); }   ///< The sum of W[j] over i.
  [[nodiscard]] TEGULA_DEVICE SharedArray<float> to_itself() const { return vector(1); }  ///< x . dy
  [[nodiscard]] TEGULA_DEVICE SharedArray<float> to_end() const { return vector(2); }     ///< x dS B * 2^(c[last] - c)

  /// dy S C * 2^c. The second half adds the sum of d[j] W[j] over the first half.
  [[nodiscard]] TEGULA_DEVICE SharedArray<float> from_start() const { return vector(3); }

  /// The sum of d[j] W[j] over one warp's tokens j of the same half.
  [[nodiscard]] TEGULA_DEVICE SharedArray<float> from_earlier(int warp) const { return vector(4 + warp); }

  /// Each warp's share of S . dS * 2^c[last].
  [[nodiscard]] TEGULA_DEVICE SharedArray<float> start_to_end() const { return vector(4 + warpgroup_warps); }

 private:
  [[nodiscard]] TEGULA_DEVICE SharedArray<float> vector(int index) const { return {base + index * vector_bytes}; }
};

using HalfTile = SharedTile<bf16, half_tokens, slab_channels>;

template <int State>
struct Block {
  using GroupTile = SharedTile<bf16, frame_tokens, State>;
  using DotsTile = SharedTile<bf16, half_tokens, half_tokens>;

  static constexpr int state = State;
  static constexpr int stages = 2;
  static constexpr int half_warps = 2 * warpgroup_warps;

  static constexpr int dots_offset = 2 * GroupTile::bytes;
  static constexpr int stages_offset = dots_offset + 3 * DotsTile::bytes;
  static constexpr int stage_bytes = 2 * FrameTile::bytes + 2 * StateTile<State>::bytes;
  static constexpr int notes_offset = stages_offset + stages * stage_bytes;
  static constexpr int notes_bytes = FrameWeights::bytes + TokenSums::bytes;
  static constexpr int diagonal_offset = notes_offset + stages * notes_bytes;
  static constexpr int barriers_offset = diagonal_offset + FrameWeights::vector_bytes;
  static constexpr int shared_bytes = barriers_offset + (3 * stages + 2) * Barrier::bytes;

  FrameView x;
  FrameView dy;
  TmaView<HalfTile, 4> dx;
  FrameView B;
  FrameView C;
  StateView<State> entries;
  StateView<State> states_in_dx;
  BackwardProblem problem;
  Frames frames;
  int shares;           ///< A group's heads are dealt to this many items.
  float* group_sums;    ///< With several shares: [share][row][token][group][dB, dC][state].
  HeadSums* head_sums;  ///< [frame][head]
  bool adds;            ///< dx and ddt already hold what other columns of the state give.

  [[nodiscard]] TEGULA_HOST_DEVICE int items() const {
    return problem.batch * frames.per_row * problem.groups * shares;
  }

  [[nodiscard]] TEGULA_DEVICE Item item(int index) const {
    const int group_heads = problem.heads / problem.groups;
    const int share = index % shares;
    const int group = index / shares % problem.groups;
    const int frame = index / shares / problem.groups;
    const auto start = [&](int i) { return group * group_heads + group_heads * i / shares; };
    return {frame,        frame / frames.per_row, frame % frames.per_row * frame_tokens, group, share,
            start(share), start(share + 1)};
  }

  /// Calls `visit(item, run)` for each of the block's runs. Whole warps call this; the shuffles tell the compiler
  /// that their lanes agree.
  template <class Visit>
  TEGULA_DEVICE void for_each_run(Visit visit) const {
    for (int index = block_index(); index < items(); index += block_count()) {
      const Item current = item(index);
      const int runs = frames.runs_in(current.frame);
      for (int number = 0; number < runs; ++number) {
        const FrameRun run = load_global(frames.runs + frames.run_index(current.frame, number));
        visit(current, FrameRun{shuffle(run.begin, 0), shuffle(run.end, 0), shuffle(run.state_entry, 0),
                                shuffle(run.gradient_entry, 0)});
      }
    }
  }

  /// Calls `visit(head, channel)` for each slab of an item, and moves `at` on to the next stage after each.
  template <class Visit>
  TEGULA_DEVICE void for_each_slab(const Item& item, Cursor& at, Visit visit) const {
    TEGULA_NO_UNROLL
    for (int head = item.first_head; head < item.end_head; ++head) {
      TEGULA_NO_UNROLL
      for (int channel = 0; channel < problem.head_dim; channel += slab_channels, at.advance(stages)) {
        visit(head, channel);
      }
    }
  }

  /// Whether the frame has tokens of other runs.
  [[nodiscard]] TEGULA_DEVICE bool shares_frame(const Item& item, const FrameRun& run) const {
    return run.end - run.begin < smaller(problem.length - item.token, int{frame_tokens});
  }

  TEGULA_DEVICE static StageBarriers loaded() { return barriers(0); }
  TEGULA_DEVICE static StageBarriers done() { return barriers(stages); }
  TEGULA_DEVICE static StageBarriers freed() { return barriers(2 * stages); }
  TEGULA_DEVICE static StageBarriers group_loaded() { return barriers(3 * stages); }
  TEGULA_DEVICE static StageBarriers group_freed() { return barriers(3 * stages + 1); }

  TEGULA_DEVICE static void init_barriers() {
    loaded().init(stages, 1);
    done().init(stages, half_warps);
    freed().init(stages, 2);
    group_loaded().init(1, 1);
    group_freed().init(1, half_warps + 1);
    fence_shared_for_async();
  }

  TEGULA_DEVICE static GroupTile b_tile() { return {shared_memory()}; }
  TEGULA_DEVICE static GroupTile c_tile() { return {shared_memory() + GroupTile::bytes}; }

  /// B[j] . C[i] as [j][i]: within a half for j < i, from the first half to the second, and for j = i.
  TEGULA_DEVICE static DotsTile own_dots(int half) { return {shared_memory() + dots_offset + half * DotsTile::bytes}; }
  TEGULA_DEVICE static DotsTile cross_dots() { return own_dots(2); }
  TEGULA_DEVICE static SharedArray<float> diagonal_dots() { return {shared_memory() + diagonal_offset}; }

  TEGULA_DEVICE static FrameTile x_tile(Cursor at) {
    return {shared_memory() + stages_offset + at.stage * stage_bytes};
  }
  TEGULA_DEVICE static FrameTile dy_tile(Cursor at) { return {x_tile(at).base + FrameTile::bytes}; }

  /// Each half's dx takes the place of what only that half reads: the first's dy, and the second's x.
  TEGULA_DEVICE static HalfTile dx_tile(Cursor at, int half) {
    return {half == 0 ? dy_tile(at).base : x_tile(at).base + HalfTile::bytes};
  }

  TEGULA_DEVICE static StateTile<State> state_tile(Cursor at) { return {dy_tile(at).base + FrameTile::bytes}; }
  TEGULA_DEVICE static StateTile<State> gradient_tile(Cursor at) {
    return {state_tile(at).base + StateTile<State>::bytes};
  }
  TEGULA_DEVICE static FrameWeights weights(Cursor at) {
    return {shared_memory() + notes_offset + at.stage * notes_bytes};
  }
  TEGULA_DEVICE static TokenSums sums(Cursor at) { return {weights(at).base + FrameWeights::bytes}; }

 private:
  TEGULA_DEVICE static StageBarriers barriers(int index) {
    return {shared_memory() + barriers_offset + index * Barrier::bytes};
  }
};

}  // namespace tegula::ssd::sm90::backward
