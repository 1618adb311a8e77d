// The gradients of a segment that have a value for each head. Rows are tokens s, and columns tokens t >= s or channels.
// With G = B C^T, M = x dy^T and L = the decay from s to t:
//
//   dx[s] = step[s] * (decay(s, end) * B[s] E^T + sum over t of G L dy[t]) + D dy[s]
//   dG = sum over heads of step[s] * M L
//
// The term step[s] * M G L belongs to the log decay of each token in (s, t].
#pragma once

#include <cmath>

#include "ssd/gpu_backward/tiles.h"

namespace tegula::ssd::general_backward {

template <int Count>
class HeadGradients {
 public:
  /// Each warp's sums of columns.
  static constexpr int scratch_bytes = warps * side * sizeof(float);

  TEGULA_DEVICE explicit HeadGradients(const Place<Count>& at)
      : w_(at.w),
        at_(at),
        dx_offset_(w_.dx.view.offset(at.unit.row, at.segment.begin, at.unit.first_head)),
        B_(w_.B.from(at.unit.row, at.segment.begin, at.unit.group, 0)),
        warp_(tile::warp_index()),
        ahead_{-1, w_.slabs - 1, 0} {}

  TEGULA_DEVICE void run(Ring<Count>& ring) {
    const auto fetch = [&](const Stage<Count>& stage) { start_next(stage); };
    ring.start(fetch);
    TEGULA_NO_UNROLL
    for (int piece = 0; piece < w_.pieces; ++piece) add_scores(ring.next(fetch));

    TEGULA_NO_UNROLL
    for (int head = 0; head < at_.unit.heads; ++head) {
      const uint32_t skip = w_.p.D ? w_.p.D.load_bits(at_.unit.first_head + head) : 0;
      TEGULA_NO_UNROLL
      for (int slab = 0; slab < w_.slabs; ++slab) {
        w_.with_width<Count>(slab, [&]<int Width>() { take_slab<Width>(ring, fetch, head, slab, skip); });
      }
    }
    float* corner = w_.square_of(at_.unit.index, 2 * w_.pieces, at_.segment);
    TEGULA_UNROLL
    for (int i = 0; i < warps; ++i) store_sums(corner + i * strip, at_.segment.count, dscores_[i]);
  }

 private:
  // Steps take B and C of each piece, as if for a head before the first; then for each slab, B and E of each piece, and
  // x and dy.
  struct Step {
    int head;
    int slab;
    int piece;
  };

  // What this lane has added up for its tokens s.
  struct Sums {
    RowValues own{};    ///< M G, where t = s.
    RowValues skip{};   ///< M there.
    RowValues later{};  ///< What step[s] multiplies in later tokens, and in the state.
  };

  TEGULA_DEVICE void start_next(const Stage<Count>& stage) {
    auto& [head, slab, piece] = ahead_;
    if (head == at_.unit.heads) return;
    const Segment& segment = at_.segment;
    const bool is_first = head < 0;
    if (piece == w_.pieces) {
      stage.start_load(stage.left, at_.slab_of(at_.x, head, slab));
      stage.start_load(stage.right, at_.slab_of(at_.dy, head, slab));
      stage.template start_tokens<TokenLine::step, TokenLine::high>(at_.tokens(head), segment.count);
    } else {
      Source<bf16> right = at_.dstates.from(0, head, piece, slab * side).first(segment.closes);
      if (is_first) right = w_.C.from(at_.unit.row, segment.begin, at_.unit.group, piece * side).first(segment.count);
      stage.start_load(stage.left, at_.slab_of(B_, 0, piece));
      stage.start_load(stage.right, right);
    }
    if (++piece < w_.pieces + (is_first ? 0 : 1)) return;
    piece = 0;
    if (++slab < w_.slabs) return;
    slab = 0;
    ++head;
  }

  TEGULA_DEVICE void add_scores(const Stage<Count>& stage) {
    const auto B = stage.template own_rows<side>(stage.left);
    TEGULA_UNROLL
    for (int i = 0; i < warps; ++i) multiply_add(scores_[i], B, stage.template factor<strip, side>(i * strip, 0));
  }

  template <int Width, class Fetch>
  TEGULA_DEVICE void take_slab(Ring<Count>& ring, Fetch fetch, int head, int slab, uint32_t skip_bits) {
    tile::Accumulator<side, Width, warps> dx{};
    TEGULA_NO_UNROLL
    for (int piece = 0; piece < w_.pieces; ++piece) {
      const Stage<Count> stage = ring.next(fetch);
      PoolPiece{at_.segment.final_slot, at_.unit.first_head + head, slab * side, piece}.fill(stage.right, w_.p,
                                                                                             w_.p.final.states);
      TEGULA_UNROLL
      for (int k = 0; k < side; k += strip) {
        multiply_add(dx, stage.template own_rows<strip>(stage.left, k), stage.template factor<Width, strip>(0, k));
      }
    }
    finish_slab(dx, ring.next(fetch), head, slab, skip_bits);
  }

  // One term's rounding hides what `low` holds.
  TEGULA_DEVICE static float decay_between(float high, float low, float later_high, float later_low) {
    return power_of_two(Count == 1 ? later_high - high : (later_high - high) + (later_low - low));
  }

  // `dx` arrives as B E^T.
  template <int Width>
  TEGULA_DEVICE void finish_slab(tile::Accumulator<side, Width, warps>& dx, const Stage<Count>& stage, int head,
                                 int slab, uint32_t skip_bits) {
    stage.template split_right<Width>();
    const auto values = stage.template values<Width>(stage.left);
    const auto x = stage.template as_terms<Width>(values);
    const RowValues step = stage.rows_of(TokenLine::step);
    const RowValues high = stage.rows_of(TokenLine::high);
    const RowValues low = stage.rows_of(TokenLine::low);
    const float last_high = stage.line(TokenLine::high).load(at_.segment.count - 1);
    const float last_low = stage.line(TokenLine::low).load(at_.segment.count - 1);
    RowValues to_end;
    for_each(to_end, [&](Row s, float& value) { value = decay_between(high[s], low[s], last_high, last_low); });
    Sums sums;
    for_each(dx, [&](Row s, Column channel, float& value) {
      value *= to_end[s];
      sums.later[s] += value * values(s, channel);
    });

    TEGULA_UNROLL
    for (int i = 0; i < warps; ++i) {
      if (i < warp_) continue;
      Strip products{};
      multiply_add(products, x, stage.template factor<strip, Width>(i * strip, 0));
      const auto mixer = weigh(products, sums, decays(stage, i, high, low), step, i);
      multiply_add(dx, mixer, stage.template factor<Width, strip, true>(0, i * strip));
    }

    const auto dy = stage.template own_rows<Width>(stage.right);
    if (w_.p.D_by_channel) {
      tile::PerColumn<Width> skips;
      for_each(skips, [&](Column c, float& value) {
        value = w_.p.D.load(at_.unit.first_head + head, smaller(slab * side + c, w_.p.head_dim - 1));
      });
      for_each(dx, [&](Row s, Column c, float& value) { value = value * step[s] + skips[c] * dy(s, c); });
    } else {
      const float skip = w_.p.D.widen(skip_bits);
      for_each(dx, [&](Row s, Column c, float& value) { value = value * step[s] + skip * dy(s, c); });
    }
    // Only this warp read its rows of x.
    write_gradient<Count>(w_.dx, dx, dx_offset_ + w_.dx.view.offset(0, 0, head, slab * side), slab * side,
                          at_.segment.count, stage.left.base);
    write_sums(sums, step, at_.sums(head, slab));
  }

  // L, for the tokens t of strip `i`.
  [[nodiscard]] TEGULA_DEVICE Strip decays(const Stage<Count>& stage, int i, const RowValues& high,
                                           const RowValues& low) const {
    tile::PerColumn<strip> later_high;
    tile::PerColumn<strip> later_low;
    load(later_high, stage.line(TokenLine::high).from(i * strip));
    load(later_low, stage.line(TokenLine::low).from(i * strip));
    for_each(later_high,
             [&](Column t, float& value) { value = i * strip + t < at_.segment.count ? value : -INFINITY; });
    Strip result;
    for_each(result, [&](Row s, Column t, float& value) {
      value = decay_between(high[s], low[s], later_high[t], later_low[t]);
    });
    if (i == warp_) for_each(result, [&](Row s, Column t, float& value) { value = s <= i * strip + t ? value : 0.0F; });
    return result;
  }

  // Takes M of strip `i` into the sums, and gives G L. Tokens t = s have no decay between them, so they are kept out of
  // the decay's gradient, in which they would cancel only up to rounding.
  [[nodiscard]] TEGULA_DEVICE auto weigh(Strip& products, Sums& sums, Strip decays, const RowValues& step, int i) {
    for_each(decays, [&](Row s, Column t, float& value) {
      dscores_[i](s, t) += products(s, t) * step[s] * value;
      value *= scores_[i](s, t);
    });
    if (i == warp_) {
      for_each(products, [&](Row s, Column t, float& value) {
        if (s != i * strip + t) return;
        sums.skip[s] = value;
        sums.own[s] = value * decays(s, t);
        value = 0;
      });
    }
    for_each(products, [&](Row s, Column t, float& value) {
      value *= decays(s, t);
      sums.later[s] += value;
      value *= step[s];
    });
    tile::PerColumn<strip> ends;
    reduce_columns(ends, products, tile::Sum{});
    if (holds_first_copy(ends))
      for_each(ends, [&](Column t, float value) { scratch(warp_).store(i * strip + t, value); });

    Terms<Count, side, strip, warps> mixer;
    generate(mixer, decays);
    return mixer;
  }

  // A term starts after its token s, and ends with its token t.
  TEGULA_DEVICE void write_sums(Sums& sums, const RowValues& step, float* lines) const {
    reduce_copies(sums.own, tile::Sum{});
    reduce_copies(sums.skip, tile::Sum{});
    reduce_copies(sums.later, tile::Sum{});
    tile::sync_block();
    if (!holds_first_copy(sums.later)) return;
    for_each(sums.later, [&](Row s, float later) {
      float ends = 0;
      TEGULA_UNROLL
      for (int warp = 0; warp < warps; ++warp) {
        if (warp <= warp_) ends += scratch(warp).load(s);
      }
      if (s >= at_.segment.count) return;
      lines[SumLine::step * side + s] = sums.own[s] + later;
      lines[SumLine::skip * side + s] = sums.skip[s];
      lines[SumLine::before * side + s] = later * step[s] - ends;
    });
  }

  TEGULA_DEVICE static tile::SharedArray<float> scratch(int warp) {
    return tile::SharedArray<float>{tile::shared_memory()}.from(warp * side);
  }

  const Work& w_;
  const Place<Count>& at_;
  int64_t dx_offset_;
  Planes<bf16> B_;
  int warp_;
  Step ahead_;
  Strip scores_[warps] = {};
  Strip dscores_[warps] = {};
};

}  // namespace tegula::ssd::general_backward
