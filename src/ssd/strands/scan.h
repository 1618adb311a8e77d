// The kernel around a loop over chunks: it deals units and windows to blocks, and roles to warps.
#pragma once

#include "tegula/math/divider.h"

#include "ssd/strands/plan.h"
#include "ssd/strands/roles.h"

namespace tegula::ssd::by_strands {

/// A strand's part of what a block does: a unit, or a window of one.
struct Item {
  Place place;
  Windows windows;
  int window;
  int handed;  ///< The number of the state that the strand's first window hands on.
};

template <class Loop>
struct Scan {
  static constexpr int threads = block_threads;

  Problem p;
  Plan plan;
  Loop loop;
  float* states;  ///< [strand][window], as are the handovers.
  Handover* handovers;
  Divider by_split_units;
  Divider by_group_units;
  Divider by_groups;
  Divider by_head_strands;
  bool first_pass = true;

  [[nodiscard]] TEGULA_HOST_DEVICE int whole_items() const { return first_pass ? 0 : plan.whole_units; }
  [[nodiscard]] int items() const { return whole_items() + plan.split_items(); }

  TEGULA_DEVICE void operator()() const {
    const int warp = tile::warp_index();
    const Item own = item(tile::block_index(), warp % strands);
    tile::wait_for_previous_grid();
    tile::allow_next_grid();
    warp < strands ? hold(own) : feed(own);
  }

  /// Neighbouring blocks get the same tokens of neighbouring units, so that they find B and C in L2.
  [[nodiscard]] TEGULA_DEVICE Item item(int index, int strand) const {
    const bool whole = index < whole_items();
    const auto [later, split_unit] = by_split_units.divide(whole ? 0 : index - whole_items());
    const auto [row_group, group_unit] = by_group_units.divide(whole ? index : plan.whole_units + split_unit);
    const auto [row, group] = by_groups.divide(row_group);
    const int group_heads = by_groups.quotient(p.heads);
    const int head = smaller(by_head_strands.quotient(group_unit * strands + strand), group_heads - 1);
    const int first_channel = (group_unit * strands + strand - head * plan.head_strands) * Loop::channels;
    return {.place = {.strand = strand,
                      .row = row,
                      .group = group,
                      .first_head = group * group_heads + by_head_strands.quotient(group_unit * strands),
                      .head = group * group_heads + head,
                      .first_channel = first_channel,
                      .channels = smaller(p.head_dim - first_channel, int{Loop::channels})},
            .windows = whole ? Windows{} : plan.windows,
            .window = whole ? 0 : plan.windows.first_of_pass(first_pass) + later,
            .handed = (split_unit * strands + strand) * (plan.windows.count - 1)};
  }

  TEGULA_DEVICE void hold(const Item& own) const {
    Holder<Loop> holder(p, loop, own.place, states + int64_t{own.handed} * Loop::OwnState::floats);
    const Handover handover =
        scan_window(holder, p, own.place.row, own.windows, own.window, first_pass, handovers + own.handed);
    if (!first_pass) return;
    holder.hand_on(own.window);
    if (tile::lane_index() == 0) tile::store_global(handovers + own.handed + own.window, handover);
  }

  TEGULA_DEVICE void feed(const Item& own) const {
    const Feeder<Loop> feeder{p, loop, own.place};
    scan_window(feeder, p, own.place.row, own.windows, own.window, first_pass, handovers + own.handed);
  }
};

/// Queues both passes. The workspace has the plan's bytes.
template <class Loop>
void launch_passes(const Problem& problem, const Plan& plan, const Loop& loop, const Resources& resources) {
  Scan<Loop> scan{problem,
                  plan,
                  loop,
                  reinterpret_cast<float*>(resources.workspace),
                  reinterpret_cast<Handover*>(resources.workspace + plan.state_bytes()),
                  Divider(std::max(plan.split_units, 1)),
                  Divider(plan.group_units),
                  Divider(problem.groups),
                  Divider(plan.head_strands)};
  for (const bool first_pass : {true, false}) {
    scan.first_pass = first_pass;
    tile::launch(scan, {.blocks = scan.items(),
                        .shared_bytes = loop.layout.bytes(),
                        .stream = resources.stream,
                        .overlap_previous = true});
  }
}

}  // namespace tegula::ssd::by_strands
