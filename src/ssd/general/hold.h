// What a holder of the general scan does during a run. For each chunk, with the weights of weights.h:
//
//   readout[p][t] = (state C^T)[p][t] / c_magnitude[t]
//   state[p][n] = decay[31] * state[p][n] + sum over s of x[p][s] * intake[s] * B[s][n] / B's magnitude[s]
#pragma once

#include "tegula/tile/kept.h"

#include "ssd/general/layout.h"
#include "ssd/general/tokens.h"
#include "ssd/strands/decay_chain.h"

namespace tegula::ssd::general {

/// With output, the state's registers are scaled during the run, so that they can be split as they are.
template <int Size, int Channels, bool WithOutput>
class Hold {
 public:
  using OwnState = State<Channels, Size, true>;

  TEGULA_DEVICE Hold(const Stages& stages, const Place& place, OwnState& state)
      : stages_(stages), place_(place), state_(state), b_(transposed(Own::b())), c_(Own::c()) {}

  /// Gives log2 of the decay.
  TEGULA_DEVICE float run(int length) {
    if constexpr (WithOutput) scale_state();
    double log2_decay = 0;
    sync_strands();
    TEGULA_NO_UNROLL
    for (Moment now{}; static_cast<int>(now.done) < length; now = now.next()) {
      if (place_.channels > 0) {
        if constexpr (WithOutput) read_state(now);
        log2_decay += update_state(now);
      }
      sync_strands();
      if (stages_.count == 1) sync_strands();
    }
    sync_strands();
    if constexpr (WithOutput) for_each_value([&](Row p, float& value) { value *= magnitudes_[p] / full_scale; });
    return static_cast<float>(log2_decay);
  }

 private:
  using Own = Tiles<Size, Channels>;
  using Part = OwnState::Part;
  using PerChannel = tile::PerRow<Channels>;

  static constexpr int parts = Size / square;

  template <class Visit>
  TEGULA_DEVICE void for_each_value(Visit visit) {
    state_.for_each_part(
        [&](Part& part, int) { for_each(part, [&](Row p, Column, float& value) { visit(p, value); }); });
  }

  [[nodiscard]] TEGULA_DEVICE PerChannel largest() {
    PerChannel most{};
    for_each_value([&](Row p, float value) { most[p] = fmaxf(most[p], fabsf(value)); });
    reduce_copies(most, tile::Max{});
    return most;
  }

  TEGULA_DEVICE void scale_state() {
    most_ = largest();
    for_each(most_, [&](Row p, float& most) {
      magnitudes_[p] = magnitude_of(most);
      most *= scale_of(magnitudes_[p]);
    });
    for_each_value([&](Row p, float& value) { value *= scale_of(magnitudes_[p]); });
  }

  TEGULA_DEVICE void read_state(Moment now) {
    const auto c = c_ + stages_.offset(now);
    Tokens<Channels> readout{};
    state_.for_each_part([&](Part& part, int n) {
      Scaled<Channels> terms;
      generate(terms, part);
      TEGULA_UNROLL
      for (int i = 0; i < 2; ++i) multiply_add(readout.halves[i], terms, load_scaled(c, i * square, n, 0, Size));
    });
    readout.for_each([&](int, Row p, Column, float& value) { value *= magnitudes_[p] * product_unit; });
    readout.store(typename Own::Own{Own::readout(place_.strand).base + stages_.offset(now)});
  }

  // Tensor cores round towards zero, which would add up in the state. So what a chunk adds is summed apart.
  TEGULA_DEVICE float update_state(Moment now) {
    const Weights weights = stages_.weights(place_.head - place_.first_head, now);
    const float exponent = weights.line(Weights::high).load(chunk - 1);
    const float decay = decays_.next(exponent);
    Scaled<Channels> weighted[2];
    const PerChannel bounds = weigh_x(weighted, weights, now);

    PerChannel kept;
    PerChannel taken;
    // The bound counts the old state as at least 1, so that a magnitude cannot fall by more than a float holds.
    for_each(kept, [&](Row p, float& factor) {
      factor = decay;
      taken[p] = magnitude_of(bounds[p]) * product_unit;
      if constexpr (WithOutput) {
        const float unit = decay * (magnitudes_[p] / full_scale);
        magnitudes_[p] = magnitude_of(unit * fmaxf(most_[p], 1) + 2 * bounds[p]);
        factor = unit * scale_of(magnitudes_[p]);
        taken[p] *= scale_of(magnitudes_[p]);
      }
    });

    const auto b = b_ + stages_.offset(now);
    state_.for_each_part([&](Part& part, int n) {
      Part added{};
      TEGULA_UNROLL
      for (int i = 0; i < 2; ++i) multiply_add(added, weighted[i], load_scaled(b, n, i * square, Size, 0));
      for_each(part,
               [&](Row p, Column column, float& value) { value = fmaf(kept[p], value, taken[p] * added(p, column)); });
    });
    if constexpr (WithOutput) most_ = largest();
    return exponent;
  }

  // Gives each channel's sum of absolute values, by whose magnitude it is scaled.
  TEGULA_DEVICE PerChannel weigh_x(Scaled<Channels> (&weighted)[2], Weights weights, Moment now) const {
    Tokens<Channels> x{};
    x.load(typename Own::Own{Own::x(place_.strand).base + stages_.offset(now)});
    const tile::PerColumn<square> intakes[2] = {weights.read(Weights::intake, 0),
                                                weights.read(Weights::intake, square)};
    PerChannel bounds{};
    x.for_each([&](int i, Row p, Column s, float& value) {
      value *= intakes[i][s];
      bounds[p] += fabsf(value);
    });
    reduce_copies(bounds, tile::Sum{});
    TEGULA_UNROLL
    for (int i = 0; i < 2; ++i) {
      generate(weighted[i], [&](Row p, Column s) { return x.halves[i](p, s) * scale_of(magnitude_of(bounds[p])); });
    }
    return bounds;
  }

  Stages stages_;
  const Place& place_;
  OwnState& state_;
  tile::KeptTile<tile::Transposed<typename Own::Group>, tile::Factor::right> b_;
  tile::KeptTile<typename Own::Group, tile::Factor::right> c_;
  DecayChain decays_;
  PerChannel magnitudes_;  ///< Of a bound on the state.
  PerChannel most_;        ///< The largest of the state's registers.
};

}  // namespace tegula::ssd::general
