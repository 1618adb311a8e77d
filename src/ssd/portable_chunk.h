// One warp's arithmetic on a chunk of 32 tokens. With d the steps, and c the running sum of log2 decays from the
// chunk's start:
//
//   out[p][t] = 2^c[t] * (state C^T)[p][t] + D * x[p][t] + sum over s <= t of x[p][s] * mask[s][t]
//   mask[s][t] = (B C^T)[s][t] * 2^(c[t] - c[s]) * d[s]
//   state[p][n] = 2^c[31] * state[p][n] + sum over s of x[p][s] * d[s] * 2^(c[31] - c[s]) * B[s][n]
//
// Channels are rows, so x is loaded once for all three of its uses. Each warp works out a quarter of the block's masks.
#pragma once

#include "ssd/portable_layout.h"
#include "ssd/portable_state.h"
#include "ssd/range.h"

namespace tegula::ssd::portable {

template <class T, int Size, int Channels>
class Chunk {
 public:
  using Tiles = Layout<T, Size, Channels>;
  using OwnTile = typename Tiles::OwnTile;
  using OwnState = State<Channels, Size>;

  /// `head` counts within the block, and `done` is the tokens of the run before this chunk.
  TEGULA_DEVICE Chunk(Tiles layout, int warp, int head, unsigned done, int stage)
      : layout_(layout), warp_(warp), head_(head), done_(done), stage_(stage) {}

  [[nodiscard]] TEGULA_DEVICE int turn() const { return done_ / chunk % 2; }
  [[nodiscard]] TEGULA_DEVICE float log2_decay() const { return weights(head_).sums().load(chunk - 1); }

  /// All that needs B, C or the weights. `unit` is what the state's registers must be multiplied by.
  template <bool WithOutput>
  TEGULA_DEVICE void start(OwnState& state, float& unit) {
    Scores scores[Tiles::heads] = {};
    float out_unit = 1;
    if constexpr (WithOutput) out_unit = read_state(state, unit, scores);
    TEGULA_UNROLL
    for (int i = 0; i < 2; ++i) {
      load(x_[i], transposed(x_tile()), 0, square * i);
      if constexpr (WithOutput) decay_and_skip(i, out_unit);
    }
    if constexpr (WithOutput) share_masks(scores);
    unit = update_state(state, unit);
  }

  /// After a barrier: leaves the output in x's tile, from where it can be written in whole sectors.
  TEGULA_DEVICE OwnTile finish() {
    add_own_tokens(0);
    add_own_tokens(1);
    Factor rounded;
    if (layout_.gated) {
      TEGULA_UNROLL
      for (int i = 0; i < 2; ++i) {
        load(rounded, transposed(layout_.z_tile(warp_)), 0, square * i);
        for_each(out_[i], [&](Row p, Column t, float& value) { value *= silu(rounded(p, t)); });
      }
    }
    TEGULA_UNROLL
    for (int i = 0; i < 2; ++i) {
      convert(rounded, out_[i]);
      store(transposed(x_tile()), rounded, 0, square * i);
    }
    return x_tile();
  }

 private:
  using Part = typename OwnState::Part;
  using Factor = tile::Operand<T, Channels, square>;
  using Scores = tile::Accumulator<square, square>;
  using Square = tile::Operand<T, square, square>;

  /// The power of two that values are divided by before they are rounded to T. `each(visit)` visits this lane's
  /// values, which count in `unit`.
  template <class Each>
  TEGULA_DEVICE static float range_of(Each each, float unit = 1) {
    if constexpr (needs_scaling<T>) {
      float most = 0;
      each([&](Row, Column, float value) { most = fmaxf(most, fabsf(value)); });
      return scale_for<15>(tile::reduce_lanes(most, tile::Max{}) * unit);
    } else {
      return 1;
    }
  }
  TEGULA_DEVICE static float inverse(float unit) { return needs_scaling<T> ? inverse_of_scale(unit) : 1; }

  [[nodiscard]] TEGULA_DEVICE Weights weights(int head) const { return Tiles::weights(head).from(done_); }
  [[nodiscard]] TEGULA_DEVICE OwnTile x_tile() const { return Tiles::x_tile(warp_, turn()); }
  [[nodiscard]] TEGULA_DEVICE int mask_head() const { return Tiles::heads == 2 ? warp_ >> 1 : 0; }
  [[nodiscard]] TEGULA_DEVICE int mask_top() const { return (warp_ & 1) * square; }
  [[nodiscard]] TEGULA_DEVICE int mask_left() const { return Tiles::heads == 2 ? 0 : (warp_ >> 1) * square; }

  TEGULA_DEVICE static auto half_of(Tiles::GroupTile tokens, int top) {
    return tokens.template part<square, Size>(top, 0);
  }

  /// out = state C^T, in the unit that is returned. On the way, the warp's part of B C^T.
  TEGULA_DEVICE float read_state(OwnState& state, float unit, Scores (&scores)[Tiles::heads]) {
    const float out_unit =
        range_of([&](auto visit) { state.for_each_part([&](Part& part, int) { for_each(part, visit); }); }, unit);
    const float to_out_unit = needs_scaling<T> ? unit * inverse(out_unit) : 1;
    const auto C = Tiles::c_tile(stage_);
    fill(out_[0], 0);
    fill(out_[1], 0);
    state.for_each_part([&](Part& part, int n) {
      Square b;
      Square c;
      Factor rounded;
      generate(rounded, [&](Row p, Column column) { return part(p, column) * to_out_unit; });
      load(b, half_of(Tiles::b_tile(stage_), mask_top()), 0, n);
      TEGULA_UNROLL
      for (int i = 0; i < 2; ++i) {
        load_right(c, half_of(C, square * i), 0, n);
        mma(out_[i], rounded, c);
        if constexpr (Tiles::heads == 2) mma(scores[i], b, c);
      }
      if constexpr (Tiles::heads == 1) {
        load_right(c, half_of(C, mask_left()), 0, n);
        mma(scores[0], b, c);
      }
    });
    return out_unit;
  }

  /// x at an element of a tile of the whole chunk.
  [[nodiscard]] TEGULA_DEVICE float x_at(Row p, Column t) const {
    constexpr int slots = Factor::Columns::slots;
    return x_[t.slot / slots](p, Column{t % square, t.slot % slots});
  }

  TEGULA_DEVICE void decay_and_skip(int half, float out_unit) {
    tile::PerColumn<square> decay;
    tile::PerRow<Channels> skip;
    load(decay, weights(head_).sums().from(square * half));
    load(skip, Tiles::notes(warp_).skips);
    for_each(decay, [&](Column, float& value) { value = power_of_two(value) * out_unit; });
    for_each(out_[half], [&](Row p, Column t, float& value) { value = value * decay[t] + skip[p] * x_[half](p, t); });
  }

  /// Turns the scores for the tokens from `left` on into a square of the mask.
  TEGULA_DEVICE void weigh_scores(Scores& scores, int left) const {
    const Weights head = weights(mask_head());
    tile::PerColumn<square> later;
    tile::PerRow<square> earlier;
    tile::PerRow<square> step;
    load(later, head.sums().from(left));
    load(earlier, head.sums().from(mask_top()));
    load(step, head.steps.from(mask_top()));
    const int lead = left + Scores::Columns::at(0) - Scores::Rows::at(0) - mask_top();
    for_each(scores, [&](Row s, Column t, float& value) {
      const float weight = value * step[s] * power_of_two(later[t] - earlier[s]);
      value = tile::Lanes::row(0, s.slot) - tile::Lanes::column(0, t.slot) <= lead ? weight : 0.0F;
    });
  }

  TEGULA_DEVICE void share_masks(Scores (&scores)[Tiles::heads]) const {
    TEGULA_UNROLL
    for (int i = 0; i < Tiles::heads; ++i) weigh_scores(scores[i], mask_left() + square * i);
    TEGULA_UNROLL
    for (int i = 0; i < Tiles::heads; ++i) {
      const float unit = range_of([&](auto visit) { for_each(scores[i], visit); });
      const int index = Tiles::mask_index(turn(), mask_head(), mask_top() / square, mask_left() / square + i);
      Square mask;
      generate(mask, [&](Row s, Column t) { return scores[i](s, t) * inverse(unit); });
      store(Tiles::mask(index), mask);
      if (needs_scaling<T> && tile::lane_index() == 0) Tiles::mask_units().store(index, unit);
    }
  }

  TEGULA_DEVICE void add_own_tokens(int half) {
    float unit = 1;
    TEGULA_UNROLL
    for (int j = 0; j <= half; ++j) {
      const int index = Tiles::mask_index(turn(), head_, j, half);
      const float mask_unit = needs_scaling<T> ? Tiles::mask_units().load(index) : 1;
      Square mask;
      load_right(mask, transposed(Tiles::mask(index)));
      for_each(out_[half], [&](Row, Column, float& value) { value *= unit * inverse(mask_unit); });
      mma(out_[half], x_[j], mask);
      unit = mask_unit;
    }
    for_each(out_[half], [&](Row, Column, float& value) { value *= unit; });
  }

  /// Gives the new unit of the state's registers.
  TEGULA_DEVICE float update_state(OwnState& state, float old_unit) const {
    tile::PerColumn<chunk> intake;
    tile::Accumulator<Channels, chunk> exact;
    tile::Operand<T, Channels, chunk> weighted;
    load(intake, weights(head_).intakes());
    for_each(exact, [&](Row p, Column s, float& value) { value = x_at(p, s) * intake[s]; });
    const float unit = range_of([&](auto visit) { for_each(exact, visit); });
    generate(weighted, [&](Row p, Column s) { return exact(p, s) * inverse(unit); });
    const float factor = power_of_two(log2_decay()) * old_unit * inverse(unit);
    state.for_each_part([&](Part& part, int n) {
      tile::Operand<T, square, chunk> b;
      load_right(b, transposed(Tiles::b_tile(stage_)), n, 0);
      for_each(part, [&](Row, Column, float& value) { value *= factor; });
      mma(part, weighted, b);
    });
    return unit;
  }

  Tiles layout_;
  int warp_;
  int head_;
  unsigned done_;
  int stage_;
  Factor x_[2];  ///< By halves of the chunk, as is the output.
  tile::Accumulator<Channels, square> out_[2];
};

}  // namespace tegula::ssd::portable
