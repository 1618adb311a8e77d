// The planner warp turns the block's items into commands, one for each run.
#pragma once

#include "ssd/sm90_block.h"
#include "ssd/split.h"
#include "ssd/warp_search.h"

namespace tegula::ssd::sm90 {

template <class Block>
class Planner {
 public:
  TEGULA_DEVICE explicit Planner(const Block& block) : block_(block) {}

  TEGULA_DEVICE void run() {
    const Schedule& schedule = block_.schedule;
    const int items = Block::has_output ? schedule.output_items() : schedule.summary_items();
    for (int index = block_index(); index < items; index += block_count()) {
      if constexpr (Block::has_output) {
        plan_output(schedule.output_item(index));
      } else {
        plan_summary(schedule.summary_item(index));
      }
    }
    publish({.flags = Span::stop}, {}, {});
  }

 private:
  TEGULA_DEVICE void plan_output(Item item) {
    const Schedule& schedule = block_.schedule;
    const Unit unit = schedule.unit(item.unit);
    bool first = true;
    for (Runs<WarpSearch> runs(block_.problem, unit.row, item.from, item.to); !runs.done(); first = false) {
      const Run run = runs.next();
      Slots slots{run.initial_slot, run.final_slot, run.saved_slot};
      int flags = run.final_slot != no_slot || run.saved_slot != no_slot ? Span::writes_state : 0;
      if (run.opens && run.initial_slot == no_slot) {
        flags |= Span::starts_from_zero;
      } else if (run.opens && !run.outlasts) {
        flags |= Span::starts_from_pool;
      } else if (run.opens || first) {
        // The block that ends a split sequence may already have overwritten its initial state, so a copy is read.
        flags |= Span::starts_from_workspace;
        slots.start = run.opens ? schedule.copied_state(item.unit, item.part) : schedule.start_state(item.unit, item.part);
      }
      publish({flags, run.begin, run.end, unit.slabs}, unit, slots);
    }
  }

  // Only the last sequence of a piece has a share in the state at its end.
  TEGULA_DEVICE void plan_summary(Item item) {
    const Unit unit = block_.schedule.unit(item.unit);
    Slots slots{.start = Summary::carries_on, .piece = block_.schedule.piece_state(item.unit, item.part)};
    int begin = item.from;
    for (Runs<WarpSearch> runs(block_.problem, unit.row, item.from, item.to); !runs.done();) {
      const Run run = runs.next();
      if (!run.opens) continue;
      begin = run.begin;
      slots.start = run.initial_slot;
    }
    publish({Span::starts_from_zero | Span::writes_state, begin, item.to, unit.slabs}, unit, slots);
  }

  TEGULA_DEVICE void publish(Span span, Unit unit, Slots slots) {
    Block::obeyed().wait_previous_turn(at_);
    if (elect_lane()) {
      Block::command(at_).write(span, unit, slots);
      Block::planned()[at_].arrive();
    }
    at_.advance(Block::commands);
  }

  const Block& block_;
  Cursor at_;
};

}  // namespace tegula::ssd::sm90
