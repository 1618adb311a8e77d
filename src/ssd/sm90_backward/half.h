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
#pragma once

#include "tegula/math/split_factor.h"
#include "tegula/tile/scatter.h"

#include "ssd/sm90_backward/movers.h"

namespace tegula::ssd::sm90::backward {

template <class Block, int Which>
class FrameHalf {
 public:
  TEGULA_DEVICE static void run(const Block& block) {
    Cursor at;
    Cursor group;
    block.for_each_run([&](const Item& item, const FrameRun& run) {
      const bool shares_frame = block.shares_frame(item, run);
      Block::group_loaded().wait(group);
      if (shares_frame) clear_others(Block::b_tile(), Block::c_tile(), run);
      write_dots();
      FrameHalf half;
      block.for_each_slab(item, at, [&](int /*head*/, int /*channel*/) {
        Block::loaded().wait(at);
        if (shares_frame) {
          clear_weights(Block::weights(at), run);
          clear_others(Block::x_tile(at), Block::dy_tile(at), run);
        }
        half.take_slab(at, block.adds);
        Block::done()[at].arrive_warp();
      });
      half.add_own_ddots();
      Block::group_freed()[group].arrive_warp();
      group.advance(1);
      half.write_groups(block, item, run);
    });
  }

 private:
  using Square = Accumulator<half_tokens, half_tokens, warpgroup_warps>;  // Columns are tokens or channels.
  using Factor = Operand<bf16, half_tokens, half_tokens, warpgroup_warps>;
  using Strip = Operand<bf16, half_tokens, mask_square, warpgroup_warps>;
  using GroupSums = Accumulator<half_tokens, Block::state, warpgroup_warps>;
  using PerToken = PerRow<half_tokens, warpgroup_warps>;
  static constexpr int first_token = Which * half_tokens;
  static constexpr int strips = half_tokens / mask_square;
  static constexpr int both_halves = 1;  // Names of barriers.
  static constexpr int own_half = 2 + Which;

  // How many products may run behind the making of a factor. A state of 128 leaves no registers for theirs.
  static constexpr int behind = Block::state <= 64 ? 1 : 0;

  // Above the diagonal a decay runs backwards, and grows. It meets a zero there, and only has to stay finite.
  static constexpr float largest_log_decay = 64;

  struct Slab {
    Cursor at;
    FrameWeights weights;
    TokenSums sums;
  };

  template <class Tile>
  TEGULA_DEVICE static auto half_of(Tile tile, int half = Which) {
    return tile.template part<half_tokens, Tile::columns>(half * half_tokens, 0);
  }

  TEGULA_DEVICE static PerToken per_row(TokenValues values) {
    PerToken result;
    for_each(result, [&](Row row, float& value) { value = load_shared<float>(values.at(first_token + row)); });
    return result;
  }

  TEGULA_DEVICE static float total_log_decay(const Slab& slab) {
    return load_shared<float>(slab.weights.log_decay().at(frame_tokens - 1));
  }

  TEGULA_DEVICE static PerToken decay_to_end(const Slab& slab) {
    PerToken decay = per_row(slab.weights.log_decay());
    for_each(decay, [&](Row, float& value) { value = power_of_two(total_log_decay(slab) - value); });
    return decay;
  }

  TEGULA_DEVICE static void write_sums(SharedArray<float> target, PerToken& sums) {
    const Scattered sum = scatter_sums(sums);
    if (sum.is_first_copy) target.store(first_token + sum.index, sum.value);
  }

  // column - row, as one value for the lane and a constant: the compiler would keep each column's number in a register.
  TEGULA_DEVICE static bool is_past_diagonal(Row row, Column column, int least, int most = half_tokens) {
    const int lead = Square::Rows::at(0) - Square::Columns::at(0);
    const int distance = Lanes::column(0, column.slot) - Lanes::row(0, row.slot);
    return least == most ? lead == distance - least : lead <= distance - least;
  }

  // This lane's part of the diagonal, and zeros for the rest of it.
  TEGULA_DEVICE static PerToken diagonal_of(const Square& square) {
    PerToken diagonal = {};
    square.for_each([&](Row row, Column column) {
      if (column.slot / 2 % 2 == row.slot && is_past_diagonal(row, column, 0, 0)) diagonal[row] = square(row, column);
    });
    return diagonal;
  }

  // Calls `visit(index, strip)` for the columns of a shared tile, 16 at a time.
  template <class Tile, class Visit>
  TEGULA_DEVICE static void for_each_strip(Tile tile, Visit visit) {
    TEGULA_UNROLL
    for (int index = 0; index < strips; ++index) {
      Strip strip;
      load(strip, tile, 0, index * mask_square);
      visit(index, strip);
    }
  }

  template <class Element>
  TEGULA_DEVICE static void generate_strip(Factor& factor, int index, Element element) {
    Strip strip;
    generate(strip, element);
    TEGULA_UNROLL
    for (int word = 0; word < 4; ++word) factor.values[0][4 * index + word] = strip.values[0][word];
  }

  TEGULA_DEVICE static void scale_rows(Factor& factor, const PerToken& scales) {
    factor.template for_each<2>([&](Row row, Column column) {
      uint32_t& pair = factor.values[0][factor.index(row, column) / 2];
      pair = SplitFactor<bf16>::of(scales[row], scales[row]).times(pair);
    });
  }

  template <class Tile>
  TEGULA_DEVICE static void clear_others(Tile first, Tile second, const FrameRun& run) {
    clear_outside<warpgroup_size>(Which == 0 ? first : second, run.begin, run.end, thread_index() % warpgroup_size);
    fence_shared_for_async();
    sync_threads(both_halves, 2 * warpgroup_size);
  }

  // The tokens of other runs get no step and no decay.
  TEGULA_DEVICE static void clear_weights(FrameWeights weights, const FrameRun& run) {
    const int token = thread_index() % warpgroup_size;
    if (token >= run.begin && token < run.end) return;
    const float value = Which == 0 && token >= run.end ? load_shared<float>(weights.log_decay().at(run.end - 1)) : 0;
    store_shared((Which == 0 ? weights.log_decay() : weights.step()).at(token), value);
  }

  TEGULA_DEVICE static void write_dots() {
    Square own;
    Square cross;
    Factor rounded;
    start_product(own, half_of(Block::b_tile()), transposed(half_of(Block::c_tile())), false);
    if constexpr (Which == 0) {
      start_product(cross, half_of(Block::b_tile()), transposed(half_of(Block::c_tile(), 1)), false);
    }
    commit_products();
    wait_products(own);
    if constexpr (Which == 0) {
      wait_products(cross);
      convert(rounded, cross);
      store(Block::cross_dots(), rounded);
    }
    PerToken diagonal = diagonal_of(own);
    write_sums(Block::diagonal_dots(), diagonal);
    generate(rounded, [&](Row j, Column i) { return is_past_diagonal(j, i, 1) ? own(j, i) : 0; });
    store(Block::own_dots(Which), rounded);
    sync_threads(both_halves, 2 * warpgroup_size);
  }

  TEGULA_DEVICE void take_slab(Cursor at, bool adds) {
    const Slab slab{at, Block::weights(at), Block::sums(at)};
    const auto x = half_of(Block::x_tile(at));
    const auto dy = half_of(Block::dy_tile(at));
    const auto first_x = half_of(Block::x_tile(at), 0);
    const auto second_dy = half_of(Block::dy_tile(at), 1);
    Square square;
    PerToken to_later = {};
    PerToken from_start = {};

    start_product(square, Which == 0 ? first_x : second_dy, transposed(Which == 0 ? second_dy : first_x), false);
    commit_products();
    Factor intake;
    load(intake, x);
    PerToken scales = decay_to_end(slab);
    const PerToken step = per_row(slab.weights.step());
    for_each(scales, [&](Row row, float& value) { value *= step[row]; });
    scale_rows(intake, scales);
    start_product(db_, intake, transposed(Block::gradient_tile(at)));
    commit_products();
    wait_products<behind>(square);

    Factor cross;
    weigh_cross(cross, Which == 0 ? to_later : from_start, square, slab);
    start_product(square, x, transposed(dy), false);
    commit_products();
    start_product(Which == 0 ? db_ : dc_, cross, half_of(Which == 0 ? Block::c_tile() : Block::b_tile(), 1 - Which));
    commit_products();
    wait_products<behind>(square);

    Factor mask;
    weigh_own(mask, to_later, square, slab);
    // This returns at once, but is a branch. ptxas would put the additions to ddots off until the next, and spill.
    Block::loaded().wait(at);
    write_sums(slab.sums.to_later(), to_later);
    find_dx(square, mask, slab);

    Factor outflow;
    load(outflow, dy);
    write_dx(square, outflow, slab, adds);
    read_state(square, outflow, from_start, slab);
  }

  // Turns x x dy^T between the halves into its part of ddots, and sums W over each row.
  TEGULA_DEVICE static void weigh_cross(Factor& ddots, PerToken& sums, const Square& products, const Slab& slab) {
    const PerToken own_log = per_row(slab.weights.log_decay());
    const PerToken own_step = per_row(slab.weights.step());
    const auto weigh = [&](int index, const Strip& dots) {
      const int other = (1 - Which) * strips + index;
      const auto other_log = slab.weights.log_decay().template per_column<mask_square>(other);
      const auto other_step = slab.weights.step().template per_column<mask_square>(other);
      generate_strip(ddots, index, [&](Row row, Column column) {
        const float decay =
            power_of_two(Which == 0 ? other_log[column] - own_log[row] : own_log[row] - other_log[column]);
        const float decayed = products(row, shifted<mask_square>(column, index)) * decay;
        const float weighted = decayed * (Which == 0 ? own_step[row] : other_step[column]);
        sums[row] += (Which == 0 ? decayed : weighted) * dots(row, column);
        return weighted;
      });
    };
    if constexpr (Which == 0) {
      for_each_strip(Block::cross_dots(), weigh);
    } else {
      for_each_strip(transposed(Block::cross_dots()), weigh);
    }
  }

  // Adds x x dy^T within the half to ddots, sums W both ways, and makes the mask dots * L.
  TEGULA_DEVICE void weigh_own(Factor& mask, PerToken& to_later, const Square& products, const Slab& slab) {
    PerToken to_itself = diagonal_of(products);
    write_sums(slab.sums.to_itself(), to_itself);
    const PerToken earlier = per_row(slab.weights.log_decay());
    const PerToken step = per_row(slab.weights.step());
    const auto from_earlier = slab.sums.from_earlier(thread_index() / warp_size % warpgroup_warps).from(first_token);
    for_each_strip(Block::own_dots(Which), [&](int index, const Strip& dots) {
      const auto later = slab.weights.log_decay().template per_column<mask_square>(Which * strips + index);
      PerColumn<mask_square> arriving = {};
      generate_strip(mask, index, [&](Row j, Column column) {
        const Column i = shifted<mask_square>(column, index);
        const float decay = power_of_two(fminf(later[column] - earlier[j], largest_log_decay));
        const float decayed = products(j, i) * decay;
        const float w = decayed * dots(j, column);
        ddots_(j, i) += decayed * step[j];
        to_later[j] += w;
        arriving[column] += w * step[j];
        return dots(j, column) * decay;
      });
      const Scattered sum = scatter_sums(arriving);
      if (sum.is_first_copy) from_earlier.store(index * mask_square + sum.index, sum.value);
    });
  }

  // All of dx but the step, and what a token gives to itself.
  TEGULA_DEVICE void find_dx(Square& dx, Factor& mask, const Slab& slab) {
    start_product(dx, half_of(Block::b_tile()), Block::gradient_tile(slab.at), false);
    commit_products();
    const PerToken decay = decay_to_end(slab);
    wait_products(dx, db_, dc_);

    PerToken to_end = {};
    for_each_strip(half_of(Block::x_tile(slab.at)), [&](int index, const Strip& x) {
      x.for_each([&](Row row, Column column) {
        float& value = dx(row, shifted<mask_square>(column, index));
        value *= decay[row];
        to_end[row] += value * x(row, column);
      });
    });
    start_product(dx, mask, half_of(Block::dy_tile(slab.at)));
    commit_products();
    write_sums(slab.sums.to_end(), to_end);

    Factor cross_mask;
    if constexpr (Which == 0) {
      wait_products<behind>();
      const PerToken earlier = per_row(slab.weights.log_decay());
      for_each_strip(Block::cross_dots(), [&](int index, const Strip& dots) {
        const auto later = slab.weights.log_decay().template per_column<mask_square>(strips + index);
        generate_strip(cross_mask, index,
                       [&](Row j, Column i) { return dots(j, i) * power_of_two(later[i] - earlier[j]); });
      });
      start_product(dx, cross_mask, half_of(Block::dy_tile(slab.at), 1));
      commit_products();
    }
    wait_products(dx);
  }

  TEGULA_DEVICE static void write_dx(Square& dx, const Factor& dy, const Slab& slab, bool adds) {
    const PerToken step = per_row(slab.weights.step());
    const float skip = adds ? 0 : load_shared<float>(slab.weights.skip());
    PerToken own;
    load(own, Block::diagonal_dots().from(first_token));
    for_each(own, [&](Row row, float& value) { value = value * step[row] + skip; });
    for_each(dx, [&](Row row, Column column, float& value) { value = value * step[row] + own[row] * dy(row, column); });
    // Every warp's products read all of dy; only its own read its rows of x.
    if constexpr (Which == 0) sync_threads(own_half, warpgroup_size);
    TEGULA_UNROLL
    for (int column = 0; column < slab_channels; column += mask_square) {
      Strip rounded;
      convert(rounded, dx, column);
      store(Block::dx_tile(slab.at, Which), rounded, 0, column);
    }
  }

  // All that involves S. `dy` is scaled in place.
  TEGULA_DEVICE void read_state(Square& square, Factor& dy, PerToken& from_start, const Slab& slab) {
    const auto state = Block::state_tile(slab.at);
    start_product(square, half_of(Block::c_tile()), state, false);
    commit_products();
    PerToken decay = per_row(slab.weights.log_decay());
    for_each(decay, [](Row, float& value) { value = power_of_two(value); });
    scale_rows(dy, decay);
    start_product(dc_, dy, transposed(state));
    commit_products();
    wait_products<1>(square);
    for_each(square, [&](Row row, Column column, float value) { from_start[row] += value * dy(row, column); });

    // The second half has one mask fewer to make, so it takes S . dS, as the trace of a product.
    if constexpr (Which == 1) {
      TEGULA_UNROLL
      for (int part = 0; part < Block::state / half_tokens; ++part) {
        start_product(square, half_of(state, part), transposed(half_of(Block::gradient_tile(slab.at), part)), part > 0);
      }
      commit_products();
    }
    write_sums(slab.sums.from_start(), from_start);
    wait_products(square, dc_);
    if constexpr (Which == 1) {
      PerToken diagonal = diagonal_of(square);
      float trace = 0;
      for_each(diagonal, [&](Row, float value) { trace += value; });
      trace = reduce_lanes(trace, Sum{}) * power_of_two(total_log_decay(slab));
      if (lane_index() == 0) slab.sums.start_to_end().store(thread_index() / warp_size % warpgroup_warps, trace);
    }
  }

  // ddots goes through the place of the dots, to be read the other way round.
  TEGULA_DEVICE void add_own_ddots() {
    Factor ddots;
    generate(ddots, [&](Row j, Column i) { return is_past_diagonal(j, i, 0) ? ddots_(j, i) : 0; });
    store(Block::own_dots(Which), ddots);
    fence_shared_for_async();
    sync_threads(own_half, warpgroup_size);
    start_product(db_, ddots, half_of(Block::c_tile()));
    start_product(dc_, transposed(Block::own_dots(Which)), half_of(Block::b_tile()));
    commit_products();
    wait_products(db_, dc_);
    sync_threads(own_half, warpgroup_size);
  }

  TEGULA_DEVICE void write_groups(const Block& block, const Item& item, const FrameRun& run) {
    const BackwardProblem& problem = block.problem;
    const int token = item.token + first_token;
    const int begin = run.begin - first_token;
    const int end = run.end - first_token;
    if (block.shares == 1) {
      const auto window = [&](const View<4>& view) {
        return Window<bf16>{view.at<bf16>(item.row, token, item.group), view.strides[1], end, problem.state};
      };
      write_rounded(window(problem.dB), db_, begin);
      write_rounded(window(problem.dC), dc_, begin);
    } else {
      const int64_t line = ((int64_t{item.share} * problem.batch + item.row) * problem.length + token) * problem.groups;
      const Window<float> window{block.group_sums + (line + item.group) * 2 * problem.state,
                                 int64_t{problem.groups} * 2 * problem.state, end, problem.state};
      write_share(window, db_, begin);
      write_share({window.at(0, problem.state), window.row_stride, end, problem.state}, dc_, begin);
    }
  }

  // Each warp passes its rows through its own part of the dots' tile, to store whole lines.
  TEGULA_DEVICE static void write_rounded(Window<bf16> target, const GroupSums& sums, int begin) {
    const int top = GroupSums::Rows::strip_start(0);
    TEGULA_UNROLL
    for (int column = 0; column < Block::state; column += half_tokens) {
      Factor rounded;
      convert(rounded, sums, column);
      store(Block::own_dots(Which), rounded);
      sync_warp();
      store_rows(target.moved(0, column), Block::own_dots(Which), larger(begin, top),
                 smaller(target.rows, top + Lanes::strip_rows));
      sync_warp();
    }
  }

  TEGULA_DEVICE static void write_share(Window<float> target, GroupSums& sums, int begin) {
    TEGULA_UNROLL
    for (int slot = 0; slot < GroupSums::Rows::slots; ++slot) {
      const Row row = GroupSums::Rows::at(slot);
      if (row < begin || row >= target.rows) continue;
      float* first = target.at(row, GroupSums::Columns::at(0));
      TEGULA_UNROLL
      for (int pair = 0; pair < GroupSums::Columns::slots; pair += 2) {
        const int skipped = Lanes::column(0, pair);
        if (skipped >= target.columns) break;
        store_global(reinterpret_cast<Vector<float, 2>*>(first + skipped),
                     {{sums(row, GroupSums::Columns::at(pair)), sums(row, GroupSums::Columns::at(pair + 1))}});
      }
    }
  }

  GroupSums db_ = {};
  GroupSums dc_ = {};
  Square ddots_ = {};
};

}  // namespace tegula::ssd::sm90::backward
