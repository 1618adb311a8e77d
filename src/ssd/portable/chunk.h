// One warp's arithmetic on a chunk of 32 tokens. With d the steps, and c the running sum of log2 decays from the
// chunk's start:
//
//   out[p][t] = 2^c[t] * (state C^T)[p][t] + D * x[p][t] + sum over s <= t of x[p][s] * mask[s][t]
//   state[p][n] = 2^c[31] * state[p][n] + sum over s of x[p][s] * d[s] * 2^(c[31] - c[s]) * B[s][n]
//
// Channels are rows, so x is loaded once for all three of its uses.
#pragma once

#include "tegula/tile/kept.h"

#include "ssd/portable/layout.h"
#include "ssd/portable/units.h"
#include "ssd/strands/state.h"

namespace tegula::ssd::portable {

template <class T, int Size, int Channels>
class Chunk {
 public:
  using Tiles = Layout<T, Size, Channels>;
  using OwnState = State<Channels, Size>;

  /// `head` counts within the block.
  TEGULA_DEVICE Chunk(Tiles layout, int strand, int head)
      : layout_(layout),
        strand_(strand),
        head_(head),
        masks_(transposed(Tiles::mask(Tiles::mask_index(0, head, 0)))),
        b_(transposed(layout.b_tile())),
        c_(layout.c_tile()),
        own_(transposed(Tiles::own_tile(strand))) {}

  TEGULA_DEVICE void load_x(Moment now) {
    TEGULA_UNROLL
    for (int i = 0; i < 2; ++i) (own_ + layout_.x_offset(now)).load(x_[i], 0, square * i);
  }

  /// Loads the first factors of a chunk, which can be done before the one before it is finished.
  TEGULA_DEVICE void look_ahead(Moment next) {
    TEGULA_UNROLL
    for (int step = 0; step < lead; ++step) load_c(next, step);
  }

  /// Starts the output. `unit` is what the state's registers must be multiplied by.
  TEGULA_DEVICE void read_state(Moment now, OwnState& state, float unit) {
    const float out_unit =
        unit_for<T>([&](auto visit) { state.for_each_part([&](Part& part, int) { for_each(part, visit); }); }, unit);
    const float to_out_unit = needs_scaling<T> ? unit * inverse_unit<T>(out_unit) : 1;
    fill(out_[0], 0);
    fill(out_[1], 0);
    state.for_each_part([&](Part& part, int n) {
      Factor rounded;
      generate(rounded, [&](Row p, Column column) { return part(p, column) * to_out_unit; });
      TEGULA_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int step = n / square * 2 + i;
        mma(out_[i], rounded, factors_[step % lead]);
        if (step + lead < steps) load_c(now, step + lead);
      }
    });
    load_x(now);
    decay_and_skip(now, 0, out_unit);
    decay_and_skip(now, 1, out_unit);
  }

  /// Gives log2 of the decay. Where the weights span two chunks, the first decays the state for both.
  template <int Span>
  TEGULA_DEVICE float update_state(Moment now, OwnState& state, float& unit) {
    TEGULA_UNROLL
    for (int step = 0; step < lead; ++step) load_b(now, step);
    const Weights own = weights(now);
    Factor weighted[2];
    const float old_unit = unit;
    unit = weigh_x(weighted, own);
    float log2_decay = 0;
    if (Span == chunk || now.turn() == 0) {
      log2_decay = own.sums().load(Span - 1);
      const float decay = own.decays().load(Span - 1);
      state.scale(needs_scaling<T> ? decay * old_unit * inverse_unit<T>(unit) : decay);
    }
    TEGULA_UNROLL
    for (int step = 0; step < steps; ++step) {
      mma(state.parts[step % parts], weighted[step / parts], factors_[step % lead]);
      if (step + lead < steps) load_b(now, step + lead);
    }
    return log2_decay;
  }

  /// After a barrier.
  TEGULA_DEVICE void add_own_tokens(Moment now) {
    TEGULA_UNROLL
    for (int half = 0; half < 2; ++half) {
      float unit = 1;
      TEGULA_UNROLL
      for (int j = 0; j <= half; ++j) {
        Square mask;
        (masks_ + Tiles::mask_index(now.turn(), 0, j + half) * Tiles::MaskTile::bytes).load(mask);
        const float mask_unit =
            needs_scaling<T> ? Tiles::mask_units().load(Tiles::mask_index(now.turn(), head_, j + half)) : 1;
        for_each(out_[half], [&](Row, Column, float& value) { value *= unit * inverse_unit<T>(mask_unit); });
        mma(out_[half], x_[j], mask);
        unit = mask_unit;
      }
      for_each(out_[half], [&](Row, Column, float& value) { value *= unit; });
    }
  }

  TEGULA_DEVICE void gate(Moment now) {
    TEGULA_UNROLL
    for (int i = 0; i < 2; ++i) {
      Factor z;
      out_tile(now).load(z, 0, square * i);
      for_each(out_[i], [&](Row p, Column t, float& value) { value *= silu(z(p, t)); });
    }
  }

  /// Leaves the output in z's tile, from where it can be written in whole sectors.
  TEGULA_DEVICE void round_output(Moment now) const {
    TEGULA_UNROLL
    for (int i = 0; i < 2; ++i) {
      Factor rounded;
      convert(rounded, out_[i]);
      out_tile(now).store(rounded, 0, square * i);
    }
  }

 private:
  using Part = typename OwnState::Part;
  using Factor = tile::Operand<T, Channels, square>;
  using Square = tile::Operand<T, square, square>;

  static constexpr int parts = Size / square;
  static constexpr int steps = 2 * parts;

  /// The steps by which loads of B and C run ahead. On CDNA, more would spill.
  static constexpr int lead = TEGULA_CDNA ? 2 : Channels == square ? 8 : 4;

  [[nodiscard]] TEGULA_DEVICE Weights weights(Moment now) const { return Tiles::weights(head_).from(now.done); }
  [[nodiscard]] TEGULA_DEVICE auto out_tile(Moment now) const { return own_ + layout_.out_offset(now); }

  // A step takes one square. C is taken part by part, and B half by half, so that only half the weighted x is live.
  TEGULA_DEVICE void load_c(Moment now, int step) {
    (c_ + layout_.group_offset(now)).load(factors_[step % lead], step % 2 * square, step / 2 * square);
  }
  TEGULA_DEVICE void load_b(Moment now, int step) {
    (b_ + layout_.group_offset(now)).load(factors_[step % lead], step % parts * square, step / parts * square);
  }

  TEGULA_DEVICE void decay_and_skip(Moment now, int half, float out_unit) {
    tile::PerColumn<square> decay;
    tile::PerRow<Channels> skip;
    load(decay, weights(now).decays().from(square * half));
    load(skip, Tiles::skips(strand_));
    for_each(decay, [&](Column, float& value) { value *= out_unit; });
    for_each(out_[half], [&](Row p, Column t, float& value) { value = value * decay[t] + skip[p] * x_[half](p, t); });
  }

  /// Multiplies x by the intakes, and gives the result's unit.
  TEGULA_DEVICE float weigh_x(Factor (&weighted)[2], Weights own) const {
    tile::PerColumn<square> intakes[2];
    TEGULA_UNROLL
    for (int i = 0; i < 2; ++i) load(intakes[i], own.intakes().from(square * i));
    if constexpr (splits_intakes<T>) {
      TEGULA_UNROLL
      for (int i = 0; i < 2; ++i) {
        Factor::template for_each<2>([&](Row p, Column s) {
          const SplitFactor<T> intake{std::bit_cast<uint32_t>(intakes[i].values[s.slot]),
                                      std::bit_cast<uint32_t>(intakes[i].values[s.slot + 1])};
          const int word = Factor::index(p, s) / 2;
          weighted[i].values[Factor::strip(p)][word] = intake.times(x_[i].values[Factor::strip(p)][word]);
        });
      }
      return 1;
    } else {
      tile::Accumulator<Channels, square> exact[2];
      TEGULA_UNROLL
      for (int i = 0; i < 2; ++i)
        for_each(exact[i], [&](Row p, Column s, float& value) { value = x_[i](p, s) * intakes[i][s]; });
      const float unit = unit_for<T>([&](auto visit) {
        for_each(exact[0], visit);
        for_each(exact[1], visit);
      });
      TEGULA_UNROLL
      for (int i = 0; i < 2; ++i)
        generate(weighted[i], [&](Row p, Column s) { return exact[i](p, s) * inverse_unit<T>(unit); });
      return unit;
    }
  }

  Tiles layout_;
  int strand_;
  int head_;
  tile::KeptTile<tile::Transposed<typename Tiles::MaskTile>, tile::Factor::right> masks_;
  tile::KeptTile<tile::Transposed<typename Tiles::GroupTile>, tile::Factor::right> b_;
  tile::KeptTile<typename Tiles::GroupTile, tile::Factor::right> c_;
  tile::KeptTile<tile::Transposed<typename Tiles::OwnTile>> own_;
  Square factors_[lead];
  Factor x_[2];  ///< By halves of the chunk, as is the output.
  tile::Accumulator<Channels, square> out_[2];
};

}  // namespace tegula::ssd::portable
