// What the host decides for the Hopper kernel, from shapes alone.
#pragma once

#include <algorithm>

#include "mla/split.h"

namespace tegula::mla::sm90 {

struct Plan {
  Team team;
  int gangs;
  int blocks;
  bool shares_prefixes;
  int max_length;
  int max_parts;      ///< Of a row under batch invariance.
  int launch_tokens;  ///< A batch with more query tokens takes several launches.
};

inline Team choose_team(const Problem& problem, int multiprocessors) {
  // The two kinds of loop round differently, so under batch invariance the choice cannot follow the batch.
  const int rows = ceil_div(problem.tokens(), std::max(problem.batch, 1)) * problem.group();
  if (rows <= 32 && !problem.batch_invariant) return Team::of(round_up(rows, 16), 1);

  // As many blocks as the rows fill, up to four, unless that leaves more than a ninth of them idle.
  const int blocks = ceil_div(rows, wide_rows);
  const int gang = blocks <= 4 ? blocks : round_up(blocks, 4) * 8 <= round_up(blocks, 2) * 9 ? 4 : 2;
  return Team::of(wide_rows, std::min(gang, multiprocessors));
}

/// Leaves a few gangs idle if an even batch then splits at the ends of its slabs. That saves pieces and parts, while
/// memory or power is the limit anyway.
inline int choose_gangs(int most, int64_t slabs) {
  for (int gangs = most; gangs * 100 >= most * 96; --gangs) {
    if (gangs % slabs == 0 || slabs % gangs == 0) return gangs;
  }
  return most;
}

inline Plan make_plan(const Problem& problem, int multiprocessors) {
  Plan plan{};
  plan.team = choose_team(problem, multiprocessors);
  const int gang = plan.team.gang.divisor();
  plan.gangs = choose_gangs(multiprocessors / gang, int64_t{std::max(problem.batch, 1)} * problem.kv_heads);
  plan.max_length =
      static_cast<int>(std::min<int64_t>(int64_t{problem.pages.entries} * problem.pages.size, Problem::max_length));

  // A line must stay shorter than 2^31, whatever the lengths are.
  const int64_t token_slabs = int64_t{problem.kv_heads} * ceil_div(problem.group(), plan.team.slab_rows.divisor());
  int64_t tokens = INT32_MAX / (token_slabs * (ceil_div(plan.max_length, tile_keys) + 1 + plan.team.slab_cost));
  if (problem.batch_invariant) {
    plan.max_parts = std::clamp(ceil_div(plan.max_length, tile_keys << chunk_tiles_log2(1)), 1, max_chunks);
    tokens = std::min<int64_t>(tokens, Partials::max_step / plan.max_parts / problem.heads);
  }
  plan.launch_tokens = static_cast<int>(std::clamp<int64_t>(tokens, 1, problem.tokens()));

  plan.shares_prefixes = problem.schedule != nullptr && gang == 1 && !problem.ragged() && !problem.batch_invariant &&
                         multiprocessors >= 4 && tokens / 2 >= problem.tokens();
  plan.blocks = plan.shares_prefixes ? multiprocessors / 2 * 2 : plan.gangs * gang;
  plan.gangs = std::min(plan.gangs, plan.blocks);
  return plan;
}

inline Partials make_partials(const Problem& problem, const Plan& plan, int first_token, int tokens) {
  Partials partials;
  partials.first_row = first_token * problem.heads;
  partials.rows = tokens * problem.heads;
  partials.homes = partials.rows * (plan.shares_prefixes ? 2 : 1);
  partials.slots = problem.batch_invariant ? partials.rows * plan.max_parts : partials.homes + plan.blocks * wide_rows;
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
      .prefix_team = Team::of(wide_rows, 2),
      .gangs = plan.gangs,
      .fraction = gang_fraction(plan.gangs),
      .first_token = first_token,
      .end_token = first_token + tokens,
      .max_length = plan.max_length,
      .even_slabs = 0,
      .by_kv_heads = Divider(problem.kv_heads),
      .by_request_rows = Divider(int64_t{problem.queries} * problem.group())};
  if (!problem.ragged() && tokens == problem.tokens())
    split.even_slabs = split.slabs(problem.queries * problem.group(), plan.team);

  split.partials.place(workspace);
  return split;
}

}  // namespace tegula::mla::sm90
