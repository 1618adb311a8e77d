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
  TEGULA_DEVICE GroupGradients(const Place& at, int piece)
      : w_(at.w),
        at_(at),
        piece_(piece),
        states_(w_.states.from(w_.round_chunk(at.unit, at.segment.chunk()), 0, piece, 0)),
        dstates_(at.dstates.from(0, 0, piece, 0)) {}

  TEGULA_DEVICE void run(Ring<Count>& ring) {
    const auto fetch = [&](const Stage<Count>& stage) { start_next(stage); };
    ring.start(fetch);
    const auto C = ring.next(fetch).left.template read<side, side, warps>(0, 0);
    Square dB{};
    Square dC{};
    TEGULA_NO_UNROLL
    for (int head = 0; head < at_.unit.heads; ++head) {
      TEGULA_NO_UNROLL
      for (int slab = 0; slab < w_.slabs; ++slab) {
        const bool is_narrow = Count > 1 && w_.is_narrow(slab);
        Stage<Count> stage = ring.next(fetch);
        PoolPiece{at_.segment.initial_slot, at_.unit.first_head + head, slab, piece_}.fill(stage.right, w_.p,
                                                                                           w_.p.initial.states);
        const RowValues from_start = stage.rows_of(TokenLine::from_start);
        RowValues after{};
        add_weighted(dC, stage, is_narrow, from_start,
                     [&](Row t, Column n, float product) { after[t] += product * C(t, n); });
        for_each(after, [&](Row t, float& value) { value *= from_start[t]; });
        const auto state = stage.right.template read<side, side, warps>(0, 0);

        stage = ring.next(fetch);
        PoolPiece{at_.segment.final_slot, at_.unit.first_head + head, slab, piece_}.fill(stage.right, w_.p,
                                                                                         w_.p.final.states);
        leave_through(state, stage);
        add_weighted(dB, stage, is_narrow, stage.rows_of(TokenLine::to_end), [](Row, Column, float) {});
        write_sums(after, at_.sums(head, slab) + (SumLine::after + piece_) * side);
      }
    }
    store_sums(w_.square_of(at_.unit.index, piece_, at_.segment), at_.segment.count, dB);
    store_sums(w_.square_of(at_.unit.index, w_.pieces + piece_, at_.segment), at_.segment.count, dC);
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
    if (head == at_.unit.heads) return;
    const Segment& segment = at_.segment;
    Source left;
    Source right;
    if (head < 0) {
      left = w_.C.from(at_.unit.row, segment.begin, at_.unit.group, piece_ * side).first(segment.count);
      right = states_.first(true);
    } else if (is_second) {
      left = at_.slab_of(at_.x, head, slab);
      right = dstates_.from(0, head, 0, slab).first(segment.closes);
    } else {
      left = at_.slab_of(at_.dy, head, slab);
      right = states_.from(0, head, 0, slab).first(segment.opens);
    }
    stage.start_load(stage.left, left);
    stage.start_load(stage.right, right);
    stage.template start_tokens<TokenLine::from_start, TokenLine::to_end>(at_.tokens(larger(head, 0)), segment.count);
    is_second = !is_second;
    if (is_second || ++slab < w_.slabs) return;
    slab = 0;
    ++head;
  }

  template <class Also>
  TEGULA_DEVICE static void add_weighted(Square& sums, const Stage<Count>& stage, bool is_narrow,
                                         const RowValues& weights, Also also) {
    Square products{};
    multiply_tiles<true>(products, stage, is_narrow);
    for_each(products, [&](Row token, Column n, float product) {
      sums(token, n) += weights[token] * product;
      also(token, n, product);
    });
  }

  // Leaves this warp's part of decay * <S, E>: the diagonal of its rows of S E^T.
  TEGULA_DEVICE void leave_through(const Terms<Count, side, side, warps>& state, const Stage<Count>& stage) const {
    const int warp = tile::thread_index() / tile::warp_size;
    Strip products{};
    multiply_add(products, state, stage.template factor<strip, side>(warp * strip, 0));
    float total = 0;
    for_each(products,
             [&](Row row, Column column, float value) { total += row == warp * strip + column ? value : 0.0F; });
    total = tile::reduce_lanes(total, tile::Sum{}) * stage.line(TokenLine::from_start).load(at_.segment.count - 1);
    if (tile::lane_index() == 0) scratch().store(warp, total);
  }

  // The last token carries what belongs to all.
  TEGULA_DEVICE void write_sums(RowValues& after, float* line) const {
    reduce_copies(after, tile::Sum{});
    tile::sync_block();
    const auto through = tile::load_shared<tile::Vector<float, warps>>(scratch().base);
    if (!holds_first_copy(after)) return;
    for_each(after, [&](Row t, float value) {
      if (t == at_.segment.count - 1) value += (through[0] + through[1]) + (through[2] + through[3]);
      if (t < at_.segment.count) line[t] = value;
    });
  }

  TEGULA_DEVICE static tile::SharedArray<float> scratch() { return {tile::shared_memory()}; }

  const Work& w_;
  const Place& at_;
  int piece_;
  States states_;
  States dstates_;
  Step ahead_{-1, w_.slabs - 1, true};
};

}  // namespace tegula::ssd::general_backward
