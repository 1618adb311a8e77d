// What the host decides for the Hopper kernel, from shapes alone.
#pragma once

#include "mla/plan.h"

namespace tegula::mla::sm90 {

inline Team choose_team(const Problem& problem, int multiprocessors) {
  // The two kinds of loop round differently, so under batch invariance the choice cannot follow the batch.
  const int rows = ceil_div(problem.tokens(), std::max(problem.batch, 1)) * problem.group();
  if (rows <= 32 && !problem.batch_invariant) return Team::of(round_up(rows, 16), 1);

  // As many blocks as the rows fill, up to four, unless that leaves more than a ninth of them idle.
  const int blocks = ceil_div(rows, wide_rows);
  const int gang = blocks <= 4 ? blocks : round_up(blocks, 4) * 8 <= round_up(blocks, 2) * 9 ? 4 : 2;
  return Team::of(wide_rows, std::min(gang, multiprocessors));
}

inline Plan make_plan(const Problem& problem, int multiprocessors) {
  return mla::make_plan(problem, choose_team(problem, multiprocessors), multiprocessors, Team::of(wide_rows, 2));
}

}  // namespace tegula::mla::sm90
