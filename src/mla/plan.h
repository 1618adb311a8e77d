// What the host decides for a split decode, from shapes alone.
#pragma once

#include <algorithm>
#include <optional>

#include "mla/split.h"

namespace tegula::mla {

/// Bounds the workspace under batch invariance.
constexpr int invariant_slots = 1 << 17;

/// Whether every row of a view starts on a multiple of 16 bytes.
inline bool is_aligned(const View<4>& view) {
  const int64_t strides = (view.strides[0] | view.strides[1] | view.strides[2]) * size_of(view.dtype);
  return (reinterpret_cast<intptr_t>(view.data) | strides) % 16 == 0;
}

/// Whether the shapes alone show that all requests have the same number of keys.
inline bool has_equal_requests(const Problem& problem) { return problem.batch == 1 || has_fixed_counts(problem); }

struct Plan {
  Team team;
  Team prefix_team;
  float prefix_weight;  ///< What a pair of blocks spends on a prefix's tile, over what one block spends on another.
  int gangs;
  int blocks;
  int block_slots;
  bool shares_prefixes;
  int max_length;
  int max_parts;       ///< Of a row under batch invariance.
  int launch_tokens;   ///< A batch with more query tokens takes several launches.
  int whole_requests;  ///< If not 0, each gang takes this many, and nothing is left to combine.
};

/// Leaves a few gangs idle if an even batch then splits at the ends of its slabs. That saves pieces and parts, while
/// memory or power is the limit anyway. With many slabs to a gang, one piece more does not count.
inline int choose_gangs(int most, int64_t slabs) {
  for (int gangs = most; slabs < 8 * most && gangs * 100 >= most * 96; --gangs) {
    if (gangs % slabs == 0 || slabs % gangs == 0) return gangs;
  }
  return most;
}

/// The device holds `resident` blocks at once. A kernel that can share prefixes gives the team for those.
inline Plan make_plan(const Problem& problem, const Team& team, int resident, std::optional<Team> prefix_team = {}) {
  Plan plan{};
  plan.team = team;
  plan.prefix_team = prefix_team.value_or(team);
  const int gang = plan.team.gang.divisor();
  const int64_t requests = int64_t{std::max(problem.requests(), 1)} * problem.kv_heads;
  plan.gangs = choose_gangs(resident / gang, requests);
  plan.max_length = problem.most_keys();

  // A line must stay shorter than 2^31, whatever the lengths are.
  const int64_t token_slabs = int64_t{problem.kv_heads} * ceil_div(problem.group(), plan.team.slab_rows.divisor());
  int64_t tokens = INT32_MAX / (token_slabs * (ceil_div(plan.max_length, tile_keys) + 1 + plan.team.slab_cost));
  if (problem.batch_invariant) {
    plan.max_parts = std::clamp(ceil_div(plan.max_length, tile_keys << chunk_tiles_log2(1)), 1, max_chunks);
    tokens = std::min<int64_t>(tokens, invariant_slots / plan.max_parts / problem.heads);
  }
  plan.launch_tokens = static_cast<int>(std::clamp<int64_t>(tokens, 1, problem.tokens()));

  plan.shares_prefixes = prefix_team && problem.schedule != nullptr && problem.batch > 1 && gang == 1 &&
                         !problem.ragged() && !problem.batch_invariant && resident >= 4 &&
                         tokens / 2 >= problem.tokens();
  plan.blocks = plan.shares_prefixes ? resident / 2 * 2 : plan.gangs * gang;
  plan.gangs = std::min(plan.gangs, plan.blocks);
  plan.block_slots = std::max(team.block_rows, plan.shares_prefixes ? plan.prefix_team.block_rows : 0);
  return plan;
}

inline Partials make_partials(const Problem& problem, const Plan& plan, int first_token, int tokens) {
  Partials partials;
  partials.first_row = first_token * problem.heads;
  partials.rows = tokens * problem.heads;
  partials.homes = partials.rows * (plan.shares_prefixes ? 2 : 1);
  partials.slots =
      problem.batch_invariant ? partials.rows * plan.max_parts : partials.homes + plan.blocks * plan.block_slots;
  partials.width = problem.value_width;
  return partials;
}

inline Split make_split(const Problem& problem, const Plan& plan, int first_token, std::byte* workspace) {
  const int tokens = std::min(plan.launch_tokens, problem.tokens() - first_token);
  Split split{
      .problem = problem,
      .schedule = {plan.shares_prefixes ? static_cast<Schedule::Entry*>(problem.schedule) : nullptr, problem.batch},
      .partials = make_partials(problem, plan, first_token, tokens),
      .own_team = plan.team,
      .prefix_team = plan.prefix_team,
      .prefix_weight = plan.prefix_weight,
      .block_slots = plan.block_slots,
      .gangs = plan.gangs,
      .fraction = gang_fraction(plan.gangs),
      .first_token = first_token,
      .end_token = first_token + tokens,
      .whole_requests = plan.whole_requests,
      .may_be_even = false,
      .known_even = false,
      .max_length = plan.max_length,
      .even_slabs = 0,
      .by_even_gangs = {},
      .by_kv_heads = Divider(problem.kv_heads),
      .by_request_rows = Divider(int64_t{problem.request_queries()} * problem.group())};
  if (!problem.ragged() && tokens == problem.tokens())
    split.even_slabs = split.slabs(problem.request_queries() * problem.group(), plan.team);
  const int requests = problem.requests();
  if (split.even_slabs == 1 && requests > 0 && requests <= 32 && plan.gangs % requests == 0) {
    split.may_be_even = true;
    split.by_even_gangs = Divider(plan.gangs / requests);
    split.known_even = has_equal_requests(problem);
  }

  split.partials.place(workspace, static_cast<bool>(problem.max_scores));
  return split;
}

/// Follows each launch of a decode kernel, which leaves `free_registers` for each of 128 more threads.
void launch_combine(const Split& split, const Plan& plan, const Resources& resources, int free_registers = 0);

}  // namespace tegula::mla
