// The only work that follows the order of tokens. A block takes one piece of a slab's state through a row's segments,
// or its gradient back through them, and leaves it in the workspace at each edge of a chunk:
//
//   forward:   S = decay * S + sum over s of x[s][p] * to_end[s] * B[s][n]
//   backward:  E = decay * E + sum over t of dy[t][p] * from_start[t] * C[t][n]
#pragma once

#include "ssd/gpu_backward/tiles.h"
#include "ssd/recurrence.h"

namespace tegula::ssd::general_backward {

template <int Count>
struct PassStates {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = Count == 1 ? 3 : 2;
  static constexpr int staging_bytes = tile::SharedTile<bf16, side, side>::bytes;

  Work w;
  int stages;

  static int64_t blocks(const Work& w, int units) { return int64_t{2} * units * w.unit_heads * w.slabs * w.pieces; }
  [[nodiscard]] int shared_bytes() const { return staging_bytes + stages * Ring<Count>::stage_bytes; }

  TEGULA_DEVICE void operator()() const {
    int rest = tile::block_index();
    const auto take = [&](int size) {
      const int digit = rest % size;
      rest /= size;
      return digit;
    };
    const int piece = take(w.pieces);
    const int slab = take(w.slabs);
    const int head_in_unit = take(w.unit_heads);
    const bool is_forward = take(2) == 0;
    const Unit unit = w.unit(w.first_unit + rest);
    const int head = unit.first_head + head_in_unit;
    if (head >= unit.end_head) return;
    if (is_forward) {
      Walk<Direction::forward>{w, unit, head, slab, piece}.run(stages);
    } else {
      Walk<Direction::backward>{w, unit, head, slab, piece}.run(stages);
    }
  }

 private:
  template <Direction Way>
  struct Walk {
    static constexpr bool is_forward = Way == Direction::forward;

    const Work& w;
    Unit unit;
    int head;
    int slab;
    int piece;

    TEGULA_DEVICE void run(int stages) const {
      Segment segment = around(is_forward ? 0 : w.p.length - 1);
      Segment ahead = segment;
      const auto fetch = [&](const Stage<Count>& stage) {
        if (ahead.count == 0) return;
        const Planes& left = is_forward ? w.x : w.dy;
        const Planes& right = is_forward ? w.B : w.C;
        stage.start_load(stage.left, left.window(unit.row, ahead, head, slab * side), left.term_stride);
        stage.start_load(stage.right, right.window(unit.row, ahead, unit.group, piece * side), right.term_stride);
        stage.start_tokens(w.tokens_of(unit.row, head, ahead), ahead.count);
        ahead = after(ahead);
      };
      Ring<Count> ring(staging_bytes, stages);
      ring.start(fetch);

      Square state{};
      TEGULA_NO_UNROLL
      while (segment.count > 0) {
        const Segment following = after(segment);
        if (is_forward ? segment.opens : segment.closes) {
          const PoolPiece source{is_forward ? segment.initial_slot : segment.final_slot, head, slab, piece};
          state = source.read(w.p, is_forward ? w.p.initial.states : w.p.final.states);
        } else {
          leave(state, segment);
        }
        advance(state, ring.next(fetch), segment.count);
        if (!is_forward && segment.initial_slot != no_slot && w.p.dinitial) {
          PoolPiece{segment.initial_slot, head, slab, piece}.for_each_inside(
              w.p, state, 0, [&](float value, int channel, int n) {
                w.p.dinitial.store(value, segment.initial_slot, head, channel, n);
              });
        }
        segment = following;
      }
    }

    // Outside the row, a segment has no tokens.
    [[nodiscard]] TEGULA_DEVICE Segment around(int token) const {
      Segment segment{};
      if (token >= 0 && token < w.p.length) segment = tile::load_global(w.segment_at(unit.row, token));
      return segment;
    }

    [[nodiscard]] TEGULA_DEVICE Segment after(const Segment& segment) const {
      return around(is_forward ? segment.end() : segment.begin - 1);
    }

    TEGULA_DEVICE void leave(const Square& state, const Segment& segment) const {
      Terms<Count, side, side, warps> terms;
      generate(terms, state);
      tile::Window<bf16> target = w.state_of(Way, unit, head, segment, slab, piece);
      TEGULA_UNROLL
      for (int i = 0; i < Count; ++i, target.corner += w.state_term_stride())
        store_rows(target, terms.terms[i], tile::shared_memory());
    }

    TEGULA_DEVICE static void advance(Square& state, const Stage<Count>& stage, int count) {
      Square added{};
      TEGULA_UNROLL
      for (int k = 0; k < side; k += strip) {
        tile::PerColumn<strip> weights;
        load(weights, stage.line(is_forward ? TokenLine::to_end : TokenLine::from_start).from(k));
        const auto inputs = stage.left.template read<side, strip, warps, true>(0, k);
        Terms<Count, side, strip, warps> weighted;
        generate(weighted, [&](Row channel, Column token) { return inputs(channel, token) * weights[token]; });
        multiply_add(added, weighted, stage.right.template read<side, strip, 1, true>(0, k));
      }
      const float exponent = stage.line(TokenLine::high).load(count - 1);
      const Decay<float> decay = Count == 1 ? Decay<float>{0, power_of_two(exponent)} : decay_of(exponent);
      for_each(state, [&](Row row, Column column, float& value) {
        value = Count == 1 ? decay.rest * value + added(row, column) : decay.apply(value, added(row, column));
      });
    }
  };
};

}  // namespace tegula::ssd::general_backward
