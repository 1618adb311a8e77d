// What a half does once for each run, with B and C: it finds their dot products, and after the slabs it writes their
// gradients.
#pragma once

#include "ssd/sm90_backward/half.h"

namespace tegula::ssd::sm90::backward {

/// The slabs have at most `Channels` by turns.
template <class Block, int... Channels>
class GroupHalf {
 public:
  TEGULA_DEVICE GroupHalf(const Block& block, int which) : block_(block), which_(which) {}

  TEGULA_DEVICE void run() const {
    unsigned turn = 0;
    Cursor group;
    for (bool more = true; more; group.advance(1)) {
      Block::group_loaded().wait(group);
      const Progress progress = Block::opening().progress();
      const bool shares_frame = progress.shares_frame(block_.problem.length - Block::opening().place().token);
      const unsigned end = shuffle(turn + progress.slabs_left, 0);
      if (shuffle(shares_frame ? 1 : 0, 0) != 0) clear_other_runs(progress);
      write_dots(progress.slabs_left);
      // ptxas would work this out anew for each use, but cannot see through the shuffle.
      const int own_column = shuffle(scattered_index<ColumnMap<mask_square>>(), lane_index());
      Sums half;
      TEGULA_NO_UNROLL
      do {
        // A branch between two widths would make ptxas move the sums between registers.
        (SlabHalf<Block, Channels>(half, own_column).take(turn++, !block_.adds), ...);
      } while (turn != end);
      add_ddots(half);
      Block::group_freed()[group].arrive_warp();
      more = write_gradients(half, Block::stage_of(turn++));
    }
  }

 private:
  using Factor = FactorOf<typename Block::Element>;
  using Sums = HalfSums<Block::state>;
  using RunPeak = Peak<Block::half_warps>;
  using GroupSums = typename Sums::GroupSums;

  TEGULA_DEVICE static void sync_halves() { sync_threads(Block::halves_barrier, 2 * warpgroup_size); }

  [[nodiscard]] TEGULA_DEVICE auto own_b() const { return half_of(Block::b_tile(), which_); }
  [[nodiscard]] TEGULA_DEVICE auto own_c() const { return half_of(Block::c_tile(), which_); }

  TEGULA_DEVICE void clear_other_runs(const Progress& run) const {
    const typename Block::GroupTile tile{which_ == 0 ? Block::b_tile().base : Block::c_tile().base};
    clear_outside<warpgroup_size>(tile, run.begin, run.end, thread_index() % warpgroup_size);
    fence_shared_for_async();
    sync_halves();
  }

  TEGULA_DEVICE void write_dots(int slabs) const {
    const auto multiply = [&](Square& dots, int c_half) {
      start_product(dots, own_b(), transposed(half_of(Block::c_tile(), c_half)), false);
      commit_products();
    };
    Square own;
    Square cross;
    multiply(own, which_);
    multiply(cross, 1);
    if constexpr (Block::scaled) offer_bounds(slabs);
    wait_products(own, cross);
    if constexpr (Block::scaled) {
      const float largest = largest_held(own, [](Row j, Column i) { return is_above_diagonal(j, i, 1); });
      const float factor = inverse_of_scale(find_scales(which_ == 0 ? fmaxf(largest, largest_held(cross)) : largest));
      scale_all(own, factor);
      scale_all(cross, factor);
    }

    Factor rounded;
    store_diagonal(Block::diagonal_dots().from(which_ * half_tokens), diagonal_of(own));
    generate(rounded, [&](Row j, Column i) { return is_above_diagonal(j, i, 1) ? own(j, i) : 0; });
    store_strips(Block::own_dots(which_), rounded);
    if (which_ == 0) {
      convert(rounded, cross);
      store_strips(Block::cross_dots(), rounded);
    }
    sync_halves();
  }

  // Bounds the factors of dB and dC: the weighted x or dy that meets a state, and x . dy, which meets C or B.
  TEGULA_DEVICE void offer_bounds(int slabs) const {
    const Place first = Block::opening().place();
    float db = 0;
    float dc = 0;
    TEGULA_NO_UNROLL
    for (int slab = thread_index() - warpgroup_size; slab < slabs; slab += 2 * warpgroup_size) {
      const auto [x, dy] = load_global(block_.extents_of(block_.frame_of(first), first.channel, first.head, slab));
      db = fmaxf(db, x.tokens * fmaxf(dy.state_scale, slab_channels * dy.tokens));
      dc = fmaxf(dc, dy.tokens * fmaxf(x.state_scale, slab_channels * x.tokens));
    }
    RunPeak{Block::peak(0)}.offer(db);
    RunPeak{Block::peak(1)}.offer(dc);
  }

  // Sets the run's scales, and returns that of the dots.
  TEGULA_DEVICE static float find_scales(float largest_dot) {
    RunPeak{Block::peak(2)}.offer(largest_dot);
    sync_halves();
    const auto scale = [](int index) { return scale_or_nan<factor_bits>(RunPeak{Block::peak(index)}.largest()); };
    const RunScales scales{{scale(0), scale(1)}, scale(2)};
    if (thread_index() == warpgroup_size) Block::set_scales(scales);
    return scales.dots;
  }

  // ddots goes through the place of the dots, to be read the other way round.
  TEGULA_DEVICE void add_ddots(Sums& half) const {
    const auto counts = [](Row j, Column i) { return is_above_diagonal(j, i, 0); };
    float scale = 1;
    if constexpr (Block::scaled) {
      const Peak<warpgroup_warps> peak{Block::peak(which_)};
      peak.offer(largest_held(half.ddots, counts));
      sync_threads(Block::half_barrier(which_), warpgroup_size);
      scale = scale_or_nan<factor_bits>(peak.largest());
      scale_all(half.db, Block::scales().group[0] * inverse_of_scale(scale));
      scale_all(half.dc, Block::scales().group[1] * inverse_of_scale(scale));
    }
    Factor ddots;
    generate(ddots, [&](Row j, Column i) { return counts(j, i) ? half.ddots(j, i) * inverse_of_scale(scale) : 0; });
    store_strips(Block::own_dots(which_), ddots);
    fence_shared_for_async();
    sync_threads(Block::half_barrier(which_), warpgroup_size);
    start_product(half.db, ddots, own_c());
    start_product(half.dc, transposed(Block::own_dots(which_)), own_b());
    commit_products();
    wait_products(half.db, half.dc);
    scale_all(half.db, scale);
    scale_all(half.dc, scale);
  }

  // False after the block's last run.
  TEGULA_DEVICE bool write_gradients(Sums& half, Cursor at) const {
    Block::weighed().wait(at);
    const Progress run = Block::turn(at).progress();
    const int slot = shuffle(Block::turn(at).place().channel, 0);
    if (slot == no_part) {
      write_rounded(half.db, at, which_);
      write_rounded(half.dc, at, 2 + which_);
    } else {
      write_part(block_.deal.part(slot, Block::state), half, run);
    }
    Block::done()[at].arrive_warp();
    return shuffle(run.is_last, 0) == 0;
  }

  TEGULA_DEVICE static void write_rounded(const GroupSums& sums, Cursor at, int first_tile) {
    TEGULA_UNROLL
    for (int index = 0; index < Block::state / mask_square; ++index) {
      StripOf<typename Block::Element> rounded;
      convert(rounded, sums, index * mask_square);
      Strips(Block::group_tile(at, first_tile + index / strips * 4)).store(index % strips, rounded);
    }
  }

  TEGULA_DEVICE void write_part(Part part, const Sums& half, const Progress& run) const {
    using Columns = typename GroupSums::Columns;
    constexpr int count = Block::state / mask_square;
    TEGULA_UNROLL
    for (int slot = 0; slot < GroupSums::Rows::slots; ++slot) {
      const Row row = GroupSums::Rows::at(slot);
      const int token = which_ * half_tokens + row;
      if (token < run.begin || token >= run.end) continue;
      TEGULA_UNROLL
      for (int strip = 0; strip < 2 * count; ++strip) {
        const auto value = [&](int i) {
          return (strip < count ? half.db : half.dc)(row, Columns::at(strip % count * 4 + i));
        };
        store_global(part.at(strip, token, Columns::at(0)), {{value(0), value(1), value(2), value(3)}});
      }
    }
  }

  const Block& block_;
  int which_;
};

}  // namespace tegula::ssd::sm90::backward
