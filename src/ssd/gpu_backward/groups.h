// What a segment's states give to one piece of dB and dC, summed over a unit's heads. Rows are tokens.
//
//   dC[t] += from_start[t] * dy[t] S        dB[s] += to_end[s] * x[s] E
//
// C[t] times its term belongs to the log decay of the tokens up to t, and decay * <S, E> to that of all.
#pragma once

#include "ssd/gpu_backward/tiles.h"

namespace tegula::ssd::general_backward {

template <int Count>
class GroupGradients {
 public:
  TEGULA_DEVICE GroupGradients(const Work& w, const Unit& unit, const Segment& segment, int piece)
      : w_(w), unit_(unit), segment_(segment), piece_(piece), ahead_{unit.first_head - 1, w.slabs - 1, true} {}

  TEGULA_DEVICE void run(Ring<Count>& ring) {
    const auto fetch = [&](const Stage<Count>& stage) { start_next(stage); };
    ring.start(fetch);
    const auto C = ring.next(fetch).left.template read<side, side, warps>(0, 0);
    Square dB{};
    Square dC{};
    TEGULA_NO_UNROLL
    for (int head = unit_.first_head; head < unit_.end_head; ++head) {
      TEGULA_NO_UNROLL
      for (int slab = 0; slab < w_.slabs; ++slab) {
        Stage<Count> stage = ring.next(fetch);
        PoolPiece{segment_.initial_slot, head, slab, piece_}.fill(stage.right, w_.p, w_.p.initial.states);
        const RowValues from_start = stage.rows_of(TokenLine::from_start);
        RowValues after{};
        add_weighted(dC, stage, from_start, [&](Row t, Column n, float product) { after[t] += product * C(t, n); });
        for_each(after, [&](Row t, float& value) { value *= from_start[t]; });
        const auto state = stage.right.template read<side, side, warps>(0, 0);

        stage = ring.next(fetch);
        PoolPiece{segment_.final_slot, head, slab, piece_}.fill(stage.right, w_.p, w_.p.final.states);
        const auto dstate = stage.right.template read<side, side, warps>(0, 0);
        float through = 0;
        Square::for_each([&](Row channel, Column n) { through += state(channel, n) * dstate(channel, n); });
        through *= stage.line(TokenLine::from_start).load(segment_.count - 1);
        through = tile::reduce_lanes(through, tile::Sum{});
        if (tile::lane_index() == 0) scratch().store(tile::thread_index() / tile::warp_size, through);
        add_weighted(dB, stage, stage.rows_of(TokenLine::to_end), [](Row, Column, float) {});
        write_sums(after, w_.sums_of(unit_.row, head, slab, segment_) + (SumLine::after + piece_) * side);
      }
    }
    store_sums(w_.square_of(unit_.index, piece_, segment_), segment_.count, dB);
    store_sums(w_.square_of(unit_.index, w_.pieces + piece_, segment_), segment_.count, dC);
  }

 private:
  // One step takes C, as if for a head before the first; then for each slab, dy and S, and x and E.
  struct Step {
    int head;
    int slab;
    bool is_second;
  };

  TEGULA_DEVICE void start_next(const Stage<Count>& stage) {
    auto& [head, slab, is_second] = ahead_;
    if (head == unit_.end_head) return;
    if (head < unit_.first_head) {
      stage.start_load(stage.left, w_.C.window(unit_.row, segment_, unit_.group, piece_ * side), w_.C.term_stride);
    } else {
      const Window x = w_.x.window(unit_.row, segment_, head, slab * side);
      const Window dy = w_.dy.window(unit_.row, segment_, head, slab * side);
      const Direction direction = is_second ? Direction::backward : Direction::forward;
      stage.start_load(stage.left, is_second ? x : dy, is_second ? w_.x.term_stride : w_.dy.term_stride);
      stage.start_load(stage.right, w_.state_of(direction, unit_, head, segment_, slab, piece_),
                       w_.state_term_stride());
      stage.start_tokens(w_.tokens_of(unit_.row, head, segment_), segment_.count);
    }
    is_second = !is_second;
    if (is_second || ++slab < w_.slabs) return;
    slab = 0;
    ++head;
  }

  template <class Also>
  TEGULA_DEVICE static void add_weighted(Square& sums, const Stage<Count>& stage, const RowValues& weights, Also also) {
    Square products{};
    multiply_tiles<true>(products, stage);
    for_each(products, [&](Row token, Column n, float product) {
      sums(token, n) += weights[token] * product;
      also(token, n, product);
    });
  }

  // The last token carries what belongs to all.
  TEGULA_DEVICE void write_sums(RowValues& after, float* line) const {
    reduce_copies(after, tile::Sum{});
    tile::sync_block();
    const auto through = tile::load_shared<tile::Vector<float, warps>>(scratch().base);
    if (!holds_first_copy(after)) return;
    for_each(after, [&](Row t, float value) {
      if (t == segment_.count - 1) value += (through[0] + through[1]) + (through[2] + through[3]);
      if (t < segment_.count) line[t] = value;
    });
  }

  TEGULA_DEVICE static tile::SharedArray<float> scratch() { return {tile::shared_memory()}; }

  const Work& w_;
  Unit unit_;
  Segment segment_;
  int piece_;
  Step ahead_;
};

}  // namespace tegula::ssd::general_backward
