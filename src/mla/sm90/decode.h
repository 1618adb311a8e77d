// A persistent block for each multiprocessor, and the launches of a call.
#pragma once

#include "mla/sm90/dispatcher.h"
#include "mla/sm90/teams.h"

namespace tegula::mla::sm90 {

/// `Family` names a cache format's stages, sources, roles and registers. A block holds 16 or 32 rows, or in a heavy
/// kernel up to 64.
template <class Family>
struct Decode {
  using Stages = typename Family::Stages;
  static constexpr bool heavy = Stages::max_rows == wide_rows;
  static constexpr Budget budget = heavy ? Family::heavy_budget : Family::light_budget;
  static constexpr int threads = block_threads;
  static constexpr int register_cap = (2 * budget.values + budget.scores + budget.loader) / 4;

  typename Family::Sources sources;
  Split split;

  [[nodiscard]] TEGULA_HOST_DEVICE bool clustered() const { return split.own_team.paired || split.schedule; }

  TEGULA_DEVICE void operator()() const {
    Control::init();
    if (thread_index() == threads - warpgroup_size - 1) sources.prefetch_descriptors();
    if (clustered()) {
      arrive_cluster_relaxed();
      wait_cluster();
    } else {
      sync_block();
    }

    const int group = uniform(thread_index() / warpgroup_size);
    if (group == loader_group) {
      take_registers<budget.loader>();
      Dispatcher(split).run(typename Family::Loader(split, sources));
    } else if (group == score_group) {
      wait_for_previous_grid();
      Control::inputs_ready().arrive_warp();
      take_registers<budget.scores>();
      with_rows([&]<int Rows>(const Team&) { typename Family::template Scorer<Rows>(split).run(); });
    } else {
      take_registers<budget.values>();
      wait_for_previous_grid();
      with_rows(
          [&]<int Rows>(const Team& team) { typename Family::template Summer<Rows>(split, group, team.paired).run(); });
    }
  }

  template <int Count>
  TEGULA_DEVICE static void take_registers() {
    if constexpr (Count < register_cap) {
      shrink_registers<Count>();
    } else {
      grow_registers<Count>();
    }
  }

  /// The block's first piece shows which line it is on, and so which loop it runs.
  template <class Body>
  TEGULA_DEVICE void with_rows(Body body) const {
    Control::opened().wait({});
    const Team& team = split.team(uniform(Control::piece({}).of_prefix) != 0);
    choose_rows<Family::min_rows>(team, body);
  }

  template <int Rows, class Body>
  TEGULA_DEVICE static void choose_rows(const Team& team, Body body) {
    if constexpr (Rows < Stages::max_rows) {
      if (team.block_rows > Rows) return choose_rows<Family::more_rows(Rows)>(team, body);
    }
    body.template operator()<Rows>(team);
  }
};

template <class Family>
void launch_decode(const Problem& problem, const Plan& plan, const typename Family::Sources& sources,
                   const Resources& resources) {
  for (int first = 0; first < problem.tokens(); first += plan.launch_tokens) {
    const Decode<Family> decode{sources, make_split(problem, plan, first, resources.workspace)};
    launch(decode, {.blocks = plan.blocks,
                    .shared_bytes = Family::Stages::shared_bytes,
                    .cluster = decode.clustered() ? 2 : 1,
                    .stream = resources.stream,
                    .overlap_previous = true});
    if (plan.whole_requests == 0) launch_combine(decode.split, plan, resources, 512 - 4 * Decode<Family>::register_cap);
  }
}

/// For a quantized cache.
void launch_coded(const Problem& problem, const Plan& plan, const Resources& resources);

}  // namespace tegula::mla::sm90
