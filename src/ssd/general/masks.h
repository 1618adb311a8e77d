// A chunk's masks, which the block's strands share. With the weights of weights.h, and for s <= t:
//
//   mask[s][t] = (B C^T)[s][t] * 2^(c[t] - c[s]) * step[s]
//
// Each of three feeders works out one square, for all the block's heads.
#pragma once

#include "tegula/tile/kept.h"

#include "ssd/general/layout.h"
#include "ssd/general/tokens.h"

namespace tegula::ssd::general {

template <int Size, int Channels>
class Masks {
  using Own = Tiles<Size, Channels>;
  using Rows = tile::SharedTile<bf16, square, exact_terms * Size, Own::Group::swizzle_bytes, chunk>;
  using Scores = tile::Accumulator<square, square>;

 public:
  TEGULA_DEVICE Masks(const Stages& stages, const Place& place)
      : stages_(stages),
        which_{place.strand},
        b_(Own::b().template part<square, exact_terms * Size>(which_.top(), 0)),
        c_(Own::c().template part<square, exact_terms * Size>(which_.left(), 0)),
        target_(Own::mask(0, which_.index)),
        own_(transposed(Own::mask(place.head - place.first_head, 0))) {}

  TEGULA_DEVICE void write(Moment now) const {
    const Scores scores = multiply(stages_.offset(now));
    TEGULA_NO_UNROLL
    for (int head = 0; head < stages_.heads; ++head) {
      const Weights weights = stages_.weights(head, now);
      const auto high = weights.read<tile::PerRow<square>>(Weights::high, which_.top());
      const auto low = weights.read<tile::PerRow<square>>(Weights::low, which_.top());
      const auto step = weights.read<tile::PerRow<square>>(Weights::step, which_.top());
      const auto later_high = weights.read(Weights::high, which_.left());
      const auto later_low = weights.read(Weights::low, which_.left());
      Exact<square> mask;
      generate(mask, [&](Row s, Column t) {
        const float value = scores(s, t) * step[s] * power_of_two((later_high[t] - high[s]) + (later_low[t] - low[s]));
        return MaskSquare::is_causal(s, t, lead_) ? value : 0.0F;
      });
      TEGULA_UNROLL
      for (int i = 0; i < exact_terms; ++i) {
        (target_ + (stages_.offset(now) + head * mask_bytes) + i * MaskTile::bytes).store(mask.terms[i]);
      }
    }
  }

  /// sums += x times the mask of this strand's head. A barrier comes between `write` and this.
  TEGULA_DEVICE void apply(Tokens<Channels>& sums, const Tokens<Channels>& x, Moment now) const {
    TEGULA_UNROLL
    for (int earlier = 0; earlier < 2; ++earlier) {
      Exact<Channels> terms;
      generate(terms, x.halves[earlier]);
      TEGULA_UNROLL
      for (int later = earlier; later < 2; ++later) {
        Exact<square> mask;
        TEGULA_UNROLL
        for (int i = 0; i < exact_terms; ++i) {
          (own_ + stages_.offset(now) + ((earlier + later) * mask_square_bytes + i * MaskTile::bytes))
              .load(mask.terms[i]);
        }
        multiply_add(sums.halves[later], terms, mask);
      }
    }
  }

 private:
  // The products go in two chains, which halves both their latency and their rounding.
  [[nodiscard]] TEGULA_DEVICE Scores multiply(int offset) const {
    Scores chains[2] = {};
    TEGULA_UNROLL
    for (int n = 0; n < Size; n += square) {
      multiply_add(chains[n / square % 2], load_exact(b_ + offset, 0, n, 0, Size),
                   load_exact(c_ + offset, 0, n, 0, Size));
    }
    for_each(chains[0], [&](Row s, Column t, float& value) { value += chains[1](s, t); });
    return chains[0];
  }

  Stages stages_;
  MaskSquare which_;
  int lead_ = tile::kept(which_.lead());
  tile::KeptTile<Rows> b_;
  tile::KeptTile<Rows, tile::Factor::right> c_;
  tile::KeptTile<MaskTile> target_;
  tile::KeptTile<tile::Transposed<MaskTile>, tile::Factor::right> own_;
};

}  // namespace tegula::ssd::general
