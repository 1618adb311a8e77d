// A warpgroup of the main kernel takes one half of a run's frame through the slabs, with tokens as rows. dB and dC stay
// in its registers until all are done. With S the state before the run, dS the gradient after it, d the steps, c the
// running sum of log2 decays, and L[j][i] = 2^(c[i] - c[j]) for j <= i:
//
//   dots      = B x C^T                                                 [j][i], once for all slabs
//   ddots    += (x x dy^T) * L * d                                      [j][i]
//   dx        = ((B x dS^T) * 2^(c[last] - c) + (dots * L) x dy) * d + D * dy
//   dB       += (x * d * 2^(c[last] - c)) x dS + ddots x C
//   dC       += (dy * 2^c) x S + ddots^T x B
//
// Within the half, ddots is summed over the slabs before it is multiplied. There are no registers to do that for the
// part from the first half to the second, so each half works it out with its own tokens as rows, and uses it at once.
//
// Both halves run the same code: two copies would not fit in the instruction cache.
#pragma once

#include "tegula/tile/scatter.h"

#include "ssd/sm90_backward/block.h"
#include "ssd/sm90_backward/strips.h"

namespace tegula::ssd::sm90::backward {

/// What a half sums over a run's slabs.
template <int State>
struct HalfSums {
  using GroupSums = Accumulator<half_tokens, State, warpgroup_warps>;

  GroupSums db = {};
  GroupSums dc = {};
  Square ddots = {};  ///< Below the diagonal it holds nothing of use.
};

/// For a slab that holds only zeros beyond its first `Channels`.
template <class Block, int Channels>
class SlabHalf {
 public:
  /// `own_column` is this lane's `scattered_index` in a strip.
  TEGULA_DEVICE SlabHalf(HalfSums<Block::state>& sums, int own_column)
      : db_(sums.db), dc_(sums.dc), ddots_(sums.ddots), own_column_(own_column) {}

  /// `turn` counts the block's turns. D counts only if `skips`.
  TEGULA_DEVICE void take(unsigned turn, bool skips) {
    // Found anew each time, or the compiler would keep all the addresses that follow from it in registers.
    const unsigned warp = shuffle(static_cast<unsigned>(thread_index()) / warp_size, 0);
    which_ = static_cast<int>(warp / warpgroup_warps) - 1;
    warp_ = static_cast<int>(warp % warpgroup_warps);
    at_ = Block::stage_of(turn);
    Square square;
    PerToken to_later;
    Block::weighed().wait(at_);
    cross_halves(square, to_later);

    Factor mask;
    Slab slab;
    weigh_own(mask, slab, square, to_later);
    find_dx(slab, mask);

    SlabFactor dy;
    write_dx(slab, dy, skips);
    read_state(slab, dy);
    Block::done()[at_].arrive_warp();
  }

 private:
  using T = typename Block::Element;
  using HalfTile = typename Block::HalfTile;
  using Factor = FactorOf<T>;
  using Strip = StripOf<T>;
  using Inputs = StripInputs<T>;
  using Slab = Accumulator<half_tokens, Channels, warpgroup_warps>;
  using SlabFactor = FactorOf<T, Channels>;

  template <class Tile>
  TEGULA_DEVICE static auto filled(Tile tile) {
    return section<Tile::rows, Channels>(tile);
  }

  // Below the diagonal a decay runs backwards, and grows. It meets a zero there, and only has to stay finite.
  static constexpr float largest_log_decay = 64;

  // Addresses are opaque so that the compiler keeps only a lane's few offsets in registers, not their sums with each.
  template <class Tile>
  [[nodiscard]] TEGULA_DEVICE auto own(Tile tile) const {
    auto half = half_of(tile, which_);
    half.base = arch::opaque(half.base);
    return half;
  }
  [[nodiscard]] TEGULA_DEVICE typename Block::DotsTile own_dots() const {
    return {arch::opaque(Block::own_dots(which_).base)};
  }
  [[nodiscard]] TEGULA_DEVICE typename Block::DotsTile cross_dots() const {
    return {arch::opaque(own_dots().base + (2 - which_) * Block::DotsTile::bytes)};
  }
  [[nodiscard]] TEGULA_DEVICE SharedArray<float> own(SharedArray<float> values) const {
    return {arch::opaque(values.at(which_ * half_tokens))};
  }
  TEGULA_DEVICE static TokenValues values_of(TokenValues values, int half) {
    return {arch::opaque(values.base + half * TokenValues::bytes)};
  }
  [[nodiscard]] TEGULA_DEVICE TokenValues log_decays() const {
    return values_of(Block::weights(at_).log_decay(), which_);
  }
  [[nodiscard]] TEGULA_DEVICE PerToken steps() const { return per_row(values_of(Block::weights(at_).step(), which_)); }

  // For float16: what the slab's states and the run's sums are divided by. All are 1 for bfloat16.
  struct Scales {
    float state = 1;
    float gradient = 1;
    RunScales run = {{1, 1}, 1};
  };
  [[nodiscard]] TEGULA_DEVICE Scales scales() const {
    if constexpr (!Block::scaled) return {};
    const auto extents = load_shared<Extents>(Block::extents(at_));
    return {extents.forward.state_scale, extents.backward.state_scale, Block::scales()};
  }

  // The decay from each of this lane's tokens to a later one of the frame.
  [[nodiscard]] TEGULA_DEVICE PerToken decays_to(int token) const {
    const auto later = load_shared<float>(Block::weights(at_).log_decay().at(token));
    PerToken decays = per_row(log_decays());
    for_each(decays, [&](Row, float& value) { value = power_of_two(later - value); });
    return decays;
  }

  TEGULA_DEVICE void write_sums(SharedArray<float> target, PerToken sums, bool adds = false) const {
    const Scattered sum = scatter(sums, Sum{});
    if (sum.is_first_copy) own(target).store(sum.index, adds ? own(target).load(sum.index) + sum.value : sum.value);
  }

  // ptxas moves nothing into or out of a branch, and cannot tell that this one is always taken.
  template <class Work>
  TEGULA_DEVICE void in_order(Work work) const {
    if (which_ < 2) work();
  }

  // A strip of the dots with the other half, whose tokens are the columns, and those tokens' factors.
  [[nodiscard]] TEGULA_DEVICE Inputs cross_inputs(int index) const {
    const auto factors = values_of(Block::across(at_), 1 - which_);
    Inputs inputs{.columns = factors.template per_column<mask_square>(index)};
    if (which_ == 0) {
      inputs.tile = Strips(cross_dots()).load(index);
    } else {
      load(inputs.tile, transposed(cross_dots()), 0, index * mask_square);
    }
    return inputs;
  }

  // Adds the state's part of dB and the other half's part of dB or dC, and starts x x dy^T within the half.
  TEGULA_DEVICE void cross_halves(Square& square, PerToken& to_later) {
    const Shared first_x = Block::x_tile(at_).base;
    const Shared second_dy = half_of(Block::dy_tile(at_), 1).base;
    SlabFactor x;
    load_strips(x, own(Block::x_tile(at_)));
    PerToken intake = decays_to(frame_tokens - 1);
    const Scales scale = scales();
    const PerToken step = steps() * (scale.gradient * inverse_of_scale(scale.run.group[0]));
    start_product(square, filled(HalfTile{which_ == 0 ? first_x : second_dy}),
                  transposed(filled(HalfTile{which_ == 0 ? second_dy : first_x})), false);
    for_each(intake, [&](Row row, float& value) { value *= step[row]; });
    scale_rows(x, intake);
    start_product(db_, x, transposed(filled(Block::gradient_tile(at_))));
    commit_products();

    const PerToken across = per_row(values_of(Block::across(at_), which_));
    const PerToken scaled_across = across * inverse_of_scale(which_ == 0 ? scale.run.group[0] : scale.run.group[1]);
    const Inputs first = cross_inputs(0);
    PerToken sums = {};
    Factor factor;
    wait_products(square, db_);
    const auto load = [&](int index) { return cross_inputs(index); };
    for_each_strip(first, load, [&](int index, const Inputs& inputs) {
      generate_strip(factor, index, [&](Row row, Column column) {
        const float weighted = square(row, shifted<mask_square>(column, index)) * inputs.columns[column];
        sums[row] += weighted * inputs.tile(row, column);
        return weighted * scaled_across[row];
      });
    });

    start_product(square, filled(own(Block::x_tile(at_))), transposed(filled(own(Block::dy_tile(at_)))), false);
    if (which_ == 0) {
      start_product(db_, factor, half_of(Block::c_tile(), 1));
      commit_products();
    } else {
      start_product(dc_, factor, half_of(Block::b_tile(), 0));
      commit_products();
    }
    const PerToken to_middle = decays_to(half_tokens - 1);
    for_each(sums, [&](Row row, float& sum) {
      to_later[row] = which_ == 0 ? sum * to_middle[row] : 0;
      sum = which_ == 0 ? 0 : sum * across[row];
    });
    write_sums(Block::sums(at_).from_start(), sums);
  }

  // Adds x x dy^T within the half to ddots, sums W both ways, makes the mask dots * L, and starts B x dS^T.
  TEGULA_DEVICE void weigh_own(Factor& mask, Slab& dx, Square& products, PerToken& to_later) {
    const auto load = [&](int index) -> Inputs {
      return {Strips(own_dots()).load(index), log_decays().template per_column<mask_square>(index)};
    };
    const PerToken earlier = per_row(log_decays());
    const PerToken step = steps();
    Inputs inputs = load(warp_);
    const TokenSums sums = Block::sums(at_);
    wait_products(products, db_, dc_);
    store_diagonal(own(sums.to_itself()), diagonal_of(products));

    // A warp skips the strips left of the diagonal. The branches also keep ptxas from putting work off, and spilling.
    PerColumn<mask_square> arriving[strips] = {};
    const SharedArray<float> from_earlier{arch::opaque(sums.from_earlier(which_, warp_).base)};
    const auto write_columns = [&](int index) {
      const Scattered sum = scatter(arriving[index], Sum{}, own_column_);
      if (index >= warp_) from_earlier.store(index * mask_square + sum.index, sum.value);
    };
    TEGULA_UNROLL
    for (int index = 0; index < strips; ++index) {
      Strip strip = {};
      if (index >= warp_ || index == strips - 1) {
        generate(strip, [&](Row j, Column column) {
          const Column i = shifted<mask_square>(column, index);
          const float decay = power_of_two(fminf(inputs.columns[column] - earlier[j], largest_log_decay));
          const float masked = inputs.tile(j, column) * decay;
          const float stepped = products(j, i) * step[j];
          ddots_(j, i) += stepped * decay;
          arriving[index][column] += stepped * masked;
          to_later[j] += products(j, i) * masked;
          return masked;
        });
        if (index + 1 < strips) inputs = load(index + 1);
        if (index > 0) write_columns(index - 1);
      }
      set_strip(mask, index, strip);
    }

    start_product(dx, own(Block::b_tile()), filled(Block::gradient_tile(at_)), false);
    commit_products();
    in_order([&] {
      write_columns(strips - 1);
      write_sums(sums.to_later(), to_later);
    });
  }

  // All of dx but the step, and what a token gives to itself. B x dS^T has been started.
  TEGULA_DEVICE void find_dx(Slab& dx, Factor& mask) {
    SlabFactor x;
    load_strips(x, own(Block::x_tile(at_)));
    const Scales scale = scales();
    const PerToken decay = decays_to(frame_tokens - 1) * (scale.gradient * inverse_of_scale(scale.run.dots));
    PerToken to_end = {};
    sync_warp();
    wait_products(dx);
    for_each(dx, [&](Row row, Column column, float& value) {
      value *= decay[row];
      to_end[row] += value * x(row, column);
    });

    // As a loop, the two masks share their registers.
    TEGULA_NO_UNROLL
    for (int half = which_;; ++half) {
      start_product(dx, mask, filled(half_of(Block::dy_tile(at_), half)));
      commit_products();
      if (half == which_) write_sums(Block::sums(at_).to_end(), to_end);
      wait_products(dx);
      if (half == 1) break;
      make_cross_mask(mask);
    }
  }

  TEGULA_DEVICE void make_cross_mask(Factor& mask) const {
    const auto load = [&](int index) -> Inputs {
      return {Strips(cross_dots()).load(index),
              values_of(Block::across(at_), 1).template per_column<mask_square>(index)};
    };
    const PerToken to_middle = decays_to(half_tokens - 1);
    for_each_strip(load(0), load, [&](int index, const Inputs& inputs) {
      generate_strip(mask, index,
                     [&](Row j, Column i) { return inputs.tile(j, i) * inputs.columns[i] * to_middle[j]; });
    });
  }

  // Leaves dy in registers.
  TEGULA_DEVICE void write_dx(Slab& dx, SlabFactor& dy, bool skips) const {
    const PerToken step = steps() * scales().run.dots;
    const float skip = skips ? load_shared<float>(Block::weights(at_).skip()) : 0;
    PerToken itself;
    load(itself, own(Block::diagonal_dots()));
    for_each(itself, [&](Row row, float& value) { value = value * step[row] + skip; });
    load_strips(dy, own(Block::dy_tile(at_)));

    // Every warp's products read all of dy; only its own read its rows of x.
    if (which_ == 0) sync_threads(Block::half_barrier(0), warpgroup_size);
    TEGULA_UNROLL
    for (int index = 0; index < Channels / mask_square; ++index) {
      Strip rounded;
      generate(rounded, [&](Row row, Column column) {
        const Column channel = shifted<mask_square>(column, index);
        return dx(row, channel) * step[row] + itself[row] * dy(row, channel);
      });
      Strips(HalfTile{arch::opaque(Block::dx_tile(at_, which_).base)}).store(index, rounded);
    }
  }

  // All that involves S. `dy` is scaled in place.
  TEGULA_DEVICE void read_state(Slab& slab, SlabFactor& dy) {
    const auto state = filled(Block::state_tile(at_));
    PerToken decay = per_row(log_decays());
    for_each(decay, [](Row, float& value) { value = power_of_two(value); });
    start_product(slab, own(Block::c_tile()), state, false);
    commit_products();
    const Scales scale = scales();
    const float to_sums = scale.state * inverse_of_scale(scale.run.dots);
    PerToken from_start = {};
    if constexpr (Block::scaled) {
      // Under dC's scale, a head could vanish beside a larger one. Its ddt must not, and so takes dy as it came.
      const PerToken factor = decay * (scale.state * inverse_of_scale(scale.run.group[1]));
      wait_products(slab);
      generate(dy, [&](Row row, Column column) {
        from_start[row] += slab(row, column) * dy(row, column);
        return dy(row, column) * factor[row];
      });
      for_each(from_start, [&](Row row, float& sum) { sum *= decay[row] * to_sums; });
    } else {
      scale_rows(dy, decay);
    }
    start_product(dc_, dy, transposed(state));
    commit_products();
    if constexpr (!Block::scaled) {
      wait_products<1>(slab);
      for_each(slab, [&](Row row, Column column, float value) { from_start[row] += value * dy(row, column); });
    }

    // The second half has one mask fewer to make, so it takes S . dS, as the trace of a product.
    if (which_ == 1) {
      Square square;
      TEGULA_UNROLL
      for (int part = 0; part < Block::state / half_tokens; ++part) {
        start_product(square, filled(half_of(Block::state_tile(at_), part)),
                      transposed(filled(half_of(Block::gradient_tile(at_), part))), part > 0);
      }
      commit_products();
      wait_products(square);
      store_diagonal(Block::sums(at_).start_to_end(), diagonal_of(square) * (to_sums * scale.gradient));
    }
    write_sums(Block::sums(at_).from_start(), from_start, true);
    wait_products(dc_);
  }

  typename HalfSums<Block::state>::GroupSums& db_;
  typename HalfSums<Block::state>::GroupSums& dc_;
  Square& ddots_;
  int own_column_;
  int which_ = 0;
  int warp_ = 0;  // In the half.
  Cursor at_;
};

}  // namespace tegula::ssd::sm90::backward
