// A chunk's masks, which the block's strands share. With d the steps, and c the running sum of log2 decays:
//
//   mask[s][t] = (B C^T)[s][t] * 2^(c[t] - c[s]) * d[s], for s <= t
//
// That leaves three squares of the four, and each of three feeders works one out, for all the block's heads.
#pragma once

#include "tegula/tile/kept.h"

#include "ssd/portable/layout.h"
#include "ssd/portable/units.h"

namespace tegula::ssd::portable {

template <class T, int Size, int Channels>
class MaskWriter {
  using Tiles = Layout<T, Size, Channels>;
  using Tokens = tile::SharedTile<T, square, Size, Tiles::GroupTile::swizzle_bytes, chunk>;
  using Scores = tile::Accumulator<square, square>;
  using Square = tile::Operand<T, square, square>;

 public:
  TEGULA_DEVICE MaskWriter(Tiles layout, MaskSquare which)
      : layout_(layout),
        which_(which),
        b_(layout.b_tile().template part<square, Size>(which_.top(), 0)),
        c_(layout.c_tile().template part<square, Size>(which_.left(), 0)),
        target_(Tiles::mask(which.index)) {}

  TEGULA_DEVICE void write(Moment now) const {
    Scores weighted[Tiles::heads];
    TEGULA_UNROLL
    for (int head = 0; head < Tiles::heads; ++head) weighted[head] = factors(Tiles::weights(head).from(now.done));

    // The block waits for this, so the loads go together, and the products in two chains.
    constexpr int depth = smaller(Size / square, 8);
    Scores chains[2] = {};
    TEGULA_UNROLL
    for (int first = 0; first < Size; first += depth * square) {
      Square earlier[depth];
      Square later[depth];
      TEGULA_UNROLL
      for (int i = 0; i < depth; ++i) {
        (b_ + layout_.group_offset(now)).load(earlier[i], 0, first + i * square);
        (c_ + layout_.group_offset(now)).load(later[i], 0, first + i * square);
      }
      tile::sync_warp();
      TEGULA_UNROLL
      for (int i = 0; i < depth; ++i) mma(chains[i % 2], earlier[i], later[i]);
    }
    for_each(chains[0], [&](Row s, Column t, float& score) { score += chains[1](s, t); });
    TEGULA_UNROLL
    for (int head = 0; head < Tiles::heads; ++head) {
      for_each(weighted[head], [&](Row s, Column t, float& value) {
        value = MaskSquare::is_causal(s, t, lead_) ? value * chains[0](s, t) : 0.0F;
      });
    }
    TEGULA_UNROLL
    for (int head = 0; head < Tiles::heads; ++head) {
      const float unit = unit_for<T>([&](auto visit) { for_each(weighted[head], visit); });
      const int index = Tiles::mask_index(now.turn(), head, 0);
      Square mask;
      generate(mask, [&](Row s, Column t) { return weighted[head](s, t) * inverse_unit<T>(unit); });
      (target_ + index * Tiles::MaskTile::bytes).store(mask);
      if (needs_scaling<T> && tile::lane_index() == 0) Tiles::mask_units().store(index + which_.index, unit);
    }
  }

 private:
  [[nodiscard]] TEGULA_DEVICE Scores factors(Weights head) const {
    tile::PerColumn<square> later;
    tile::PerRow<square> earlier;
    tile::PerRow<square> step;
    tile::load(later, head.sums().from(which_.left()));
    tile::load(earlier, head.sums().from(which_.top()));
    tile::load(step, head.steps.from(which_.top()));
    Scores scores;
    for_each(scores, [&](Row s, Column t, float& value) { value = step[s] * power_of_two(later[t] - earlier[s]); });
    return scores;
  }

  Tiles layout_;
  MaskSquare which_;
  int lead_ = tile::kept(which_.lead());
  tile::KeptTile<Tokens> b_;
  tile::KeptTile<Tokens, tile::Factor::right> c_;
  tile::KeptTile<typename Tiles::MaskTile> target_;
};

}  // namespace tegula::ssd::portable
