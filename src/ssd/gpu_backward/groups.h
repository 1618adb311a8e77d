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
  TEGULA_DEVICE GroupGradients(const Place<Count>& at, int piece)
      : w_(at.w),
        at_(at),
        piece_(piece),
        states_(w_.states.from(w_.round_chunk(at.unit, at.segment.chunk()), 0, piece, 0)),
        dstates_(at.dstates.from(0, 0, piece, 0)) {}

  TEGULA_DEVICE void run(Ring<Count>& ring) {
    const auto fetch = [&](const Stage<Count>& stage) { start_next(stage); };
    ring.start(fetch);
    const Stage<Count> first = ring.next(fetch);
    C_ = first.template own_rows<side>(first.left);
    TEGULA_NO_UNROLL
    for (int head = 0; head < at_.unit.heads; ++head) {
      TEGULA_NO_UNROLL
      for (int slab = 0; slab < w_.slabs; ++slab) {
        w_.with_width<Count>(slab, [&]<int Width>() { take_slab<Width>(ring, fetch, head, slab); });
      }
    }
    store_sums(w_.square_of(at_.unit.index, piece_, at_.segment), at_.segment.count, dB_);
    store_sums(w_.square_of(at_.unit.index, w_.pieces + piece_, at_.segment), at_.segment.count, dC_);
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
    if (head < 0) {
      stage.start_load(stage.left,
                       w_.C.from(at_.unit.row, segment.begin, at_.unit.group, piece_ * side).first(segment.count));
    } else {
      Source<Value<Count>> left = at_.slab_of(at_.dy, head, slab);
      Source<bf16> right = states_.from(0, head, 0, slab * side).first(segment.opens);
      if (is_second) {
        left = at_.slab_of(at_.x, head, slab);
        right = dstates_.from(0, head, 0, slab * side).first(segment.closes);
      }
      stage.start_load(stage.left, left);
      stage.start_load(stage.right, right);
      stage.template start_tokens<TokenLine::from_start, TokenLine::to_end>(at_.tokens(head), segment.count);
    }
    is_second = !is_second;
    if (is_second || ++slab < w_.slabs) return;
    slab = 0;
    ++head;
  }

  template <int Width, class Fetch>
  TEGULA_DEVICE void take_slab(Ring<Count>& ring, Fetch fetch, int head, int slab) {
    const Stage<Count> first = ring.next(fetch);
    PoolPiece{at_.segment.initial_slot, at_.unit.first_head + head, slab * side, piece_}.fill(first.right, w_.p,
                                                                                              w_.p.initial.states);
    const RowValues from_start = first.rows_of(TokenLine::from_start);
    RowValues after{};
    add_weighted<Width>(dC_, first, from_start,
                        [&](Row t, Column n, float product) { after[t] += product * C_(t, n); });
    for_each(after, [&](Row t, float& value) { value *= from_start[t]; });
    const auto state = first.template own_rows<side>(first.right);

    const Stage<Count> second = ring.next(fetch);
    PoolPiece{at_.segment.final_slot, at_.unit.first_head + head, slab * side, piece_}.fill(second.right, w_.p,
                                                                                            w_.p.final.states);
    const float through = product_through(state, second, at_.segment.count);
    add_weighted<Width>(dB_, second, second.rows_of(TokenLine::to_end), [](Row, Column, float) {});
    write_sums(after, through, at_.sums(head, slab) + (SumLine::after + piece_) * side);
  }

  template <int Width, class Also>
  TEGULA_DEVICE static void add_weighted(Square& sums, const Stage<Count>& stage, const RowValues& weights, Also also) {
    Square products{};
    TEGULA_UNROLL
    for (int k = 0; k < Width; k += strip) {
      multiply_add(products, stage.template as_terms<strip>(stage.template values<strip>(stage.left, k)),
                   stage.template factor<side, strip, true>(0, k));
    }
    for_each(products, [&](Row token, Column n, float product) {
      sums(token, n) += weights[token] * product;
      also(token, n, product);
    });
  }

  // This lane's part of decay * <S, E>, which is the diagonal of S E^T.
  TEGULA_DEVICE static float product_through(const Terms<Count, side, side, warps>& state, const Stage<Count>& stage,
                                             int count) {
    const auto dstate = stage.template own_rows<side>(stage.right);
    Strip products{};
    multiply_add(products, state, std::bit_cast<Terms<Count, strip, side>>(dstate));
    float total = 0;
    for_each(products, [&](Row row, Column column, float value) { total += row % strip == column ? value : 0.0F; });
    return total * stage.line(TokenLine::from_start).load(count - 1);
  }

  // The last token carries what belongs to all.
  TEGULA_DEVICE void write_sums(RowValues& after, float own_through, float* line) const {
    own_through = tile::reduce_lanes(own_through, tile::Sum{});
    reduce_copies(after, tile::Sum{});
    if (tile::lane_index() == 0) scratch().store(tile::thread_index() / tile::warp_size, own_through);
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
  const Place<Count>& at_;
  int piece_;
  States states_;
  States dstates_;
  Step ahead_{-1, w_.slabs - 1, true};
  Terms<Count, side, side, warps> C_;
  Square dB_{};
  Square dC_{};
};

}  // namespace tegula::ssd::general_backward
